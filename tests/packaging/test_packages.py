"""Tests installations from the wheel, a git URL and the tarball, outside the checkout."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support.commands import run_command
from support.daemon.process import Daemon
from support.doc_examples import read_code_blocks, run_readme_commands
from support.paths import ROOT
from support.waiting import wait_until

# The timeout allows for a build with a cold ccache. With a warm ccache, a build only links.
BUILD_TIMEOUT_SECONDS = 3600
RUNTIMES = re.compile(r"ld-linux|lib(c|m|dl|rt|pthread|resolv|gcc_s|stdc\+\+)\.so")
README_EXAMPLE = read_code_blocks("README.md", "python")[0]


@pytest.fixture(scope="module", autouse=True)
def isolate_from_checkout():
    """Removes the checkout from the search paths, and selects the CUDA architectures of build/."""
    cache = (ROOT / "build/CMakeCache.txt").read_text()
    with pytest.MonkeyPatch.context() as patch:
        for name in ("PYTHONPATH", "LD_LIBRARY_PATH"):
            patch.delenv(name, raising=False)
        patch.setenv("CUDAARCHS", re.search(r"^CMAKE_CUDA_ARCHITECTURES:\w+=(.*)", cache, re.M)[1])
        yield


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dist")
    output = run_command(
        ROOT / "run", "package", "out", cwd=directory, timeout=BUILD_TIMEOUT_SECONDS
    )
    wheel, tarball = map(Path, output.splitlines())
    assert sorted((directory / "out").iterdir()) == sorted([wheel, tarball])
    return wheel, tarball


def install_pip_package(python, *arguments):
    pip = [sys.executable, "-m", "pip", "--python", python]
    run_command(*pip, "install", "--no-compile", *arguments, cwd="/", timeout=BUILD_TIMEOUT_SECONDS)


def create_environment(directory, requirement):
    run_command(sys.executable, "-m", "venv", "--without-pip", directory)
    install_pip_package(directory / "bin/python", requirement)
    return directory


@pytest.fixture(scope="module")
def from_wheel(packages, tmp_path_factory):
    return create_environment(tmp_path_factory.mktemp("wheel"), packages[0])


@pytest.fixture(scope="module")
def from_git(tmp_path_factory):
    repository = tmp_path_factory.mktemp("repository")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    run_command(*git, "init", repository)
    git += ["--git-dir", repository / ".git", "--work-tree", ROOT]  # Includes uncommitted changes.
    run_command(*git, "add", "--all", cwd=ROOT)
    run_command(*git, "commit", "--no-gpg-sign", "--no-verify", "--message", "All", cwd=ROOT)
    return create_environment(tmp_path_factory.mktemp("git"), f"git+{repository.as_uri()}")


@pytest.fixture(scope="module")
def from_tarball(packages, tmp_path_factory):
    directory = tmp_path_factory.mktemp("moved here")
    run_command("tar", "-xzf", packages[1], "-C", directory, "--strip-components=1")
    return directory


def count_cached_tokens(daemon):
    """Returns the number of cached tokens of the prompt in the README's example."""
    scope = re.search(r'"(llama-[^"]*@\w+)"', README_EXAMPLE)[1]
    return daemon.connect().pool("llama").admit(list(range(100)), scope=scope).cached_tokens


def run_readme(daemon, python):
    run_readme_commands(daemon)
    run_command(python, "-c", README_EXAMPLE, cwd="/", env=daemon.env)
    assert count_cached_tokens(daemon) == 96


@pytest.mark.parametrize("source", ["from_wheel", "from_git", "from_tarball"])
def test_readme_example_runs_on_installed_package(source, request, from_wheel):
    prefix = request.getfixturevalue(source)
    python = (from_wheel if source == "from_tarball" else prefix) / "bin/python"
    with Daemon(program=prefix / "bin/kvkeepd") as daemon:
        run_readme(daemon, python)
        cli = prefix / "bin/kvkeep"
        model = run_command(cli, "model", "inspect", daemon.directory / "Llama-3.1-8B", "--json")
        assert json.loads(model)["num_layers"] == 32
        completion = prefix / "share/bash-completion/completions/kvkeep"
        assert completion.read_text() == run_command(cli, "completion", "bash")
        server_pid = daemon.pid
        run_command(cli, "restart", env=daemon.env)
        assert daemon.pid != server_pid
        assert Path(f"/proc/{daemon.pid}/exe").resolve() == prefix / "bin/kvkeepd"
        assert count_cached_tokens(daemon) == 96


@pytest.mark.parametrize("source", ["from_wheel", "target_directory", "from_tarball"])
def test_only_c_and_cpp_runtimes_are_loaded_from_system(source, request):
    prefix = request.getfixturevalue(source)
    modules = list(prefix.glob("**/kvkeep/_core*.so"))
    assert len(modules) == (source != "from_tarball")
    for binary in [prefix / "bin/kvkeepd", prefix / "bin/kvkeep", *modules]:
        libraries = dict(re.findall(r"(\S+) => (.*)", run_command("ldd", binary)))
        assert any("libgrpc" in name for name in libraries)
        system_libraries = [
            name for name, path in libraries.items() if not path.startswith(str(prefix))
        ]
        assert [name for name in system_libraries if not RUNTIMES.match(name)] == []
        # The host's C++ standard library may be older than the compiler's.
        if binary in modules:
            assert "GLIBCXX" not in run_command("readelf", "--version-info", binary)
        else:
            assert "libstdc++.so.6" in libraries and "libstdc++.so.6" not in system_libraries


def test_wheel_tag_covers_required_glibc_version(packages, target_directory):
    binaries = [*target_directory.glob("bin/*"), *target_directory.glob("**/*.so*")]
    versions = run_command("readelf", "--version-info", *binaries)
    required_minor_version = max(map(int, re.findall(r"GLIBC_2\.(\d+)", versions)))
    assert int(re.search(r"manylinux_2_(\d+)_", packages[0].name)[1]) >= required_minor_version


@pytest.mark.skipif(not shutil.which("dpkg-query"), reason="needs dpkg")
def test_bundled_libraries_have_copyright_files(from_tarball):
    names = " ".join(path.name for path in (from_tarball / "lib/kvkeep/licenses").iterdir())
    assert [
        name for name in ("libgrpc", "libssl", "libstdc++", "libzmq", "zlib") if name not in names
    ] == []


@pytest.fixture(scope="module")
def target_directory(packages, tmp_path_factory):
    """A directory in which only the wheel is installed, for use on PYTHONPATH."""
    directory = tmp_path_factory.mktemp("target")
    install_pip_package(sys.executable, "--no-deps", "--target", directory, packages[0])
    return directory


@pytest.mark.parametrize("order", ["kvkeep, torch, grpc, ssl", "ssl, grpc, torch, kvkeep"])
def test_wheel_coexists_with_torch_and_grpcio(order, target_directory):
    pytest.importorskip("torch")
    source = f"""
import os, {order}
assert kvkeep.__file__.startswith(os.environ["PYTHONPATH"])
ssl.create_default_context()
shape = dict(layers=1, kv_heads=1, head_dim=16)
pool = kvkeep.connect().create_pool("tiny", shape=shape, pages=4, dtype="fp32")
worker, seq = pool.attach(), pool.admit([1, 2, 3], scope="s")
step, k = pool.step([(seq, 3)]), torch.rand(3, 1, 16)
with worker.run(step):
    worker.append(0, k, k)
step.commit()
assert torch.equal(torch.from_dlpack(seq.read(0)[0]), k)
with grpc.insecure_channel("unix:" + os.environ["KVKEEP_RUNTIME_DIR"] + "/grpc.sock") as channel:
    assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=60) == b"\\x08\\x01"
"""
    with Daemon(program=target_directory / "bin/kvkeepd") as daemon:
        run_command(
            sys.executable, "-c", source, env={**daemon.env, "PYTHONPATH": str(target_directory)}
        )


def test_type_checker_reads_wheel_stubs(from_wheel, tmp_path):
    source = "import kvkeep\nname: str = kvkeep.connect().pool('llama').num_layers"
    mypy = [sys.executable, "-m", "mypy", "--python-executable", from_wheel / "bin/python"]
    result = subprocess.run([*mypy, "-c", source], cwd=tmp_path, capture_output=True, text=True)
    assert 'expression has type "int", variable has type "str"' in result.stdout
    assert "Found 1 error" in result.stdout


def test_cmake_project_finds_tarball(from_tarball, tmp_path):
    shutil.copytree(ROOT / "tests/packaging/cmake_consumer", tmp_path / "source")
    prefix = f"-DCMAKE_PREFIX_PATH={from_tarball}"
    run_command("cmake", "-S", "source", "-B", ".", "-G", "Ninja", prefix, cwd=tmp_path)
    run_command("ninja", cwd=tmp_path)
    assert str(ROOT) not in (tmp_path / "build.ninja").read_text()
    with Daemon(program=from_tarball / "bin/kvkeepd") as daemon:
        assert run_command(tmp_path / "engine", env=daemon.env) == "96 tokens were cached\n"


def test_cache_survives_crash_after_upgrade_removed_old_libraries(
    from_tarball, from_wheel, tmp_path
):
    old, current = tmp_path / "old", tmp_path / "current"
    shutil.copytree(from_tarball, old)
    current.symlink_to(old)
    with Daemon(program=current / "bin/kvkeepd") as daemon:
        run_readme(daemon, from_wheel / "bin/python")
        current.unlink()
        current.symlink_to(from_tarball)
        # The library is replaced by an empty file, because the loader would find the system's copy.
        library = next(old.glob("lib/kvkeep/libgrpc.so*"))
        library.unlink()
        library.touch()
        os.kill(daemon.pid, signal.SIGKILL)
        wait_until(lambda: daemon.read_log().count("serving in") == 2)
        assert Path(f"/proc/{daemon.pid}/exe").resolve() == from_tarball / "bin/kvkeepd"
        assert count_cached_tokens(daemon) == 96
