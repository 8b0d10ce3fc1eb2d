"""Tests the files in deploy/ without running systemd, a container engine or a cluster.

Each file is validated with its official tool, and the tests then execute its commands directly.
"""

import contextlib
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import yaml

import kvkeep
from support.commands import run_command
from support.doc_examples import write_llama_config
from support.paths import BIN, ROOT
from support.waiting import wait_until

DEPLOY = ROOT / "deploy"
UNITS = ["kvkeep.service", "kvkeep@.service"]
KEEPER_UNITS = {unit: unit.replace("kvkeep", "kvkeep-keeper") for unit in UNITS}
PROMPT = list(range(33))
needs_systemd = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")


class Host:
    """Runs a deployment's commands on the cpu device, with its paths relocated into `directory`."""

    def __init__(self, directory):
        self.directory = directory
        self.env = {**os.environ, "KVKEEP_RUNTIME_DIR": str(directory / "run/kvkeep")}
        self.env["KVKEEP_DETECT_DEADLOCKS"] = "1"
        self.env["STATE_DIRECTORY"] = str(directory / "state")
        self.env["PATH"] = f"{BIN}:{self.env['PATH']}"
        self.processes = []

    def relocate_paths(self, text):
        text = text.replace("/usr/local/bin", str(BIN)).replace("%i", "user")
        return re.sub(r"/(run|etc|var/cache)/kvkeep", rf"{self.directory}\g<0>", text)

    def write_file(self, path, text):
        path = Path(self.relocate_paths(path))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(self.relocate_paths(text))

    def start_daemon(self, command):
        command = [
            self.relocate_paths(argument).replace("0.0.0.0:9477", "127.0.0.1:0")
            for argument in command
        ]
        if "--metrics-address" not in command:
            command += ["--metrics-address", "off"]
        process = subprocess.Popen(
            [*command, "--device", "cpu"], env=self.env, start_new_session=True
        )
        self.processes.append(process)
        return process

    def command_succeeds(self, command):
        return subprocess.run(list(map(self.relocate_paths, command)), env=self.env).returncode == 0

    def connect(self):
        return kvkeep.connect(self.env["KVKEEP_RUNTIME_DIR"])

    def store_prompt(self):
        shape = {"layers": 1, "kv_heads": 1, "head_dim": 16}
        tiers = {
            "host_size": "1MiB",
            "disk_dir": str(self.directory / "disk"),
            "disk_size": "16MiB",
        }
        pool = self.connect().create_pool("test", shape=shape, pages=4, dtype="fp32", **tiers)
        worker = pool.attach(launch="daemon")
        step = pool.step([(pool.admit(PROMPT, scope="s"), len(PROMPT))])
        with worker.run(step):
            worker.append(0, *np.ones((2, len(PROMPT), 1, 16), np.float32))
        step.commit()

    def has_prompt(self):
        return self.connect().pool("test").admit(PROMPT, scope="s").cached_tokens == 32


@pytest.fixture
def host():
    with tempfile.TemporaryDirectory(prefix="kvkeep-") as directory:
        host = Host(Path(directory))
        yield host
        for process in host.processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def test_example_configuration_with_pool_is_valid(host):
    head, pools = (DEPLOY / "kvkeep.yaml").read_text().split("# pools:")
    pools = re.sub("^# ", "", pools, flags=re.MULTILINE).replace("/models", str(host.directory))
    write_llama_config(host.directory)
    host.write_file("/etc/kvkeep/kvkeep.yaml", f"{head}pools:{pools}")
    assert host.command_succeeds(["kvkeepd", "--config", "/etc/kvkeep/kvkeep.yaml", "--check"])


def get_unit_settings(unit, key):
    return re.findall(rf"^{key}=(.*)", (DEPLOY / unit).read_text(), re.MULTILINE)


def get_unit_command(unit, key):
    return shlex.split(get_unit_settings(unit, key)[0])


@needs_systemd
@pytest.mark.parametrize("unit", UNITS)
def test_systemd_accepts_unit(unit, host):
    paths = [host.directory / name for name in (unit, KEEPER_UNITS[unit])]
    for path in paths:
        path.write_text(
            host.relocate_paths((DEPLOY / path.name).read_text()).replace("@user", "@%i")
        )
    result = subprocess.run(["systemd-analyze", "verify", *paths], capture_output=True)
    assert result.returncode == 0, result.stderr
    assert b"kvkeep" not in result.stderr  # An unknown key causes only a warning, with exit code 0.


@needs_systemd
def test_system_unit_meets_security_threshold():
    run_command(
        "systemd-analyze", "security", "--offline=true", "--threshold=25", DEPLOY / UNITS[1]
    )


def test_keeper_and_server_units_share_sandbox_and_directories():
    server, keeper = (
        re.search(r"^LimitMEMLOCK(.+\n|\n(?!\[))*", (DEPLOY / unit).read_text(), re.MULTILINE)[0]
        for unit in (UNITS[1], KEEPER_UNITS[UNITS[1]])
    )
    assert "SystemCallFilter" in server
    assert "StateDirectory=kvkeep/%i" in server
    assert keeper == server


@contextlib.contextmanager
def listen_for_notifications(host, address):
    """Yields a function that waits until the daemon sends a given sd_notify line."""
    host.write_file("/etc/kvkeep/%i.yaml", (DEPLOY / "kvkeep.yaml").read_text())
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notifications:
        notifications.bind(re.sub("^@", "\0", address))
        notifications.settimeout(60)
        host.env["NOTIFY_SOCKET"] = address

        def wait_for_line(line):
            while line not in notifications.recv(4096).decode().splitlines():
                pass

        yield wait_for_line


def start_unit(host, unit, wait_for_line, wrapper=()):
    assert get_unit_settings(unit, "Type") == ["notify"]
    process = host.start_daemon([*wrapper, *get_unit_command(unit, "ExecStart")])
    wait_for_line("READY=1")
    return process


@pytest.mark.parametrize(("unit", "abstract"), [(UNITS[0], ""), (UNITS[1], "@")])
def test_units_notify_and_keep_cache_across_reload_and_restart(unit, abstract, host):
    keeper_unit = KEEPER_UNITS[unit]
    # The unit's dependencies make systemd stop the keeper on a unit stop, but not on a restart.
    assert get_unit_settings(unit, "Requires") == [keeper_unit.replace("@", "@%i")]
    assert get_unit_settings(unit, "Requires")[0] in get_unit_settings(unit, "After")
    assert get_unit_settings(keeper_unit, "StopWhenUnneeded") == ["yes"]
    with listen_for_notifications(host, f"{abstract}{host.directory}/notify") as wait_for_line:
        keeper = start_unit(host, keeper_unit, wait_for_line)
        process = start_unit(host, unit, wait_for_line)
        host.store_prompt()
        first_pid = host.connect().status().server_pid
        assert host.command_succeeds(get_unit_command(unit, "ExecReload"))
        wait_for_line("READY=1")
        second_pid = host.connect().status().server_pid
        assert second_pid != first_pid
        os.kill(second_pid, signal.SIGKILL)
        wait_for_line("STATUS=Starting another server")
        wait_for_line("STATUS=Serving")
        process.terminate()
        wait_for_line("STOPPING=1")
        assert process.wait(60) == 0
        process = start_unit(host, unit, wait_for_line)
        assert host.has_prompt()
        for unit_process in (process, keeper):
            unit_process.terminate()
            assert unit_process.wait(60) == 0


def list_system_calls(group):
    lines = [
        line.strip()
        for line in run_command("systemd-analyze", "syscall-filter", group).splitlines()
    ]
    names = [line for line in lines[1:] if line and not line.startswith("#")]
    return set().union(*(list_system_calls(name) if name[0] == "@" else {name} for name in names))


@needs_systemd
@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_system_unit_allows_every_daemon_system_call(host):
    unit, running = UNITS[1], []
    with listen_for_notifications(host, f"{host.directory}/notify") as wait_for_line:
        for name in (KEEPER_UNITS[unit], unit):
            trace = host.directory / f"trace-{len(running)}"
            strace = ["strace", "--follow-forks", "--output", str(trace)]
            running.append((start_unit(host, name, wait_for_line, strace), trace))
        host.store_prompt()
        assert host.command_succeeds(get_unit_command(unit, "ExecReload"))
        assert host.has_prompt()
        for process, trace in reversed(running):
            os.kill(int(trace.read_text().split()[0]), signal.SIGTERM)
            assert process.wait(60) == 0
    allowed, denied = get_unit_settings(unit, "SystemCallFilter")
    traces = "".join(trace.read_text() for _, trace in running)
    used = set(re.findall(r"^\d+ +(\w+)\(", traces, re.MULTILINE))
    assert "memfd_create" in used
    assert used - (list_system_calls(allowed) - list_system_calls(denied.lstrip("~"))) == set()


def check_server_replacement(host, keeper, keeper_probe, server, server_probe):
    host.start_daemon(["kvkeepd", *keeper])
    wait_until(lambda: host.command_succeeds(keeper_probe))
    old_server = host.start_daemon(["kvkeepd", *server])
    wait_until(lambda: host.command_succeeds(server_probe))
    host.store_prompt()
    host.start_daemon(["kvkeepd", *server])
    old_server.terminate()
    assert old_server.wait(60) == 0
    wait_until(lambda: host.command_succeeds(server_probe))
    assert host.has_prompt()


def test_compose_file_is_valid_and_server_replacement_keeps_cache(host):
    file = DEPLOY / "compose.yaml"
    run_command(
        sys.executable, "-m", "check_jsonschema", "--builtin-schema", "vendor.compose-spec", file
    )
    services = yaml.safe_load(file.read_text())["services"]
    for service in services.values():
        for source, target, *_ in (volume.split(":") for volume in service["volumes"]):
            assert not source.startswith(".") or (DEPLOY / source).exists()
            if service is services["server"] and source.startswith("."):
                host.write_file(target, (DEPLOY / source).read_text())
    image_probe = re.search(r"^HEALTHCHECK .* CMD (.*)", (ROOT / "Dockerfile").read_text(), re.M)[1]
    check_server_replacement(
        host,
        services["keeper"]["command"],
        services["keeper"]["healthcheck"]["test"][1:],
        services["server"]["command"],
        yaml.safe_load(image_probe),
    )


def test_compose_rebuild_does_not_replace_keeper(host):
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    keeper, install = services["keeper"], services["install"]
    assert not {"build", "depends_on"} & keeper.keys()
    assert keeper["image"] not in [
        service["image"] for service in services.values() if "build" in service
    ]

    def relocate_paths(arguments):
        pattern, replacement = "/(programs|opt/kvkeep)", rf"{host.directory}/\1"
        return [re.sub(pattern, replacement, argument).replace("$$", "$") for argument in arguments]

    (host.directory / "programs").mkdir()
    (host.directory / "opt/kvkeep/bin").mkdir(parents=True)
    shutil.copy(BIN / "kvkeepd", host.directory / "opt/kvkeep/bin")
    process = host.start_daemon(relocate_paths(keeper["entrypoint"]) + keeper["command"])
    assert host.command_succeeds(relocate_paths(install["entrypoint"]))
    wait_until(lambda: host.command_succeeds(keeper["healthcheck"]["test"][1:]))
    server = host.start_daemon(["kvkeepd", "--role", "server"])
    host.store_prompt()
    assert host.command_succeeds(relocate_paths(install["entrypoint"]))
    server.terminate()
    assert server.wait(60) == 0
    host.start_daemon(["kvkeepd", "--role", "server"])
    assert host.has_prompt()
    assert process.poll() is None


def test_manifests_are_valid_and_rollout_keeps_cache(host):
    validator = pytest.importorskip("kubernetes_validate")
    files = set((DEPLOY / "kubernetes").glob("*.yaml")) - {DEPLOY / "kubernetes/kustomization.yaml"}
    objects = {}
    for manifest in (item for file in files for item in yaml.safe_load_all(file.read_text())):
        validator.validate(manifest, "1.31", strict=True)
        objects[manifest["kind"], manifest["metadata"]["name"]] = manifest
    pods = [
        objects["DaemonSet", name]["spec"]["template"]["spec"]
        for name in ("kvkeep-keeper", "kvkeep-server")
    ]
    quota = objects["ResourceQuota", "critical-pods"]["spec"]["scopeSelector"]["matchExpressions"]
    assert all(pod["priorityClassName"] in quota[0]["values"] for pod in pods)
    keeper, server = (pod["containers"][0] for pod in pods)
    check_command = ["kvkeepd", *pods[1]["initContainers"][0]["args"]]
    assert not host.command_succeeds(check_command)
    for name, text in objects["ConfigMap", "kvkeep"]["data"].items():
        host.write_file(f"/etc/kvkeep/{name}", text)
    assert host.command_succeeds(check_command)
    probes = [probe["readinessProbe"]["exec"]["command"] for probe in (keeper, server)]
    assert not any(map(host.command_succeeds, probes))
    check_server_replacement(host, keeper["args"], probes[0], server["args"], probes[1])
