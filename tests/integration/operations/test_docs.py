"""The manual's examples run unchanged, its links resolve, and its generated pages are current."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.arrays import DEVICES
from support.commands import run_command
from support.daemon.process import Daemon
from support.doc_examples import find_code_blocks, read_code_blocks, run_readme_commands
from support.paths import BIN, ROOT

RELEASED_COMMIT = "2a78180"
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def read_released_page(path):
    command = ["git", "show", f"{RELEASED_COMMIT}:{path}"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if result.returncode != 0:
        pytest.skip(f"commit {RELEASED_COMMIT} is not in this checkout")
    return result.stdout


def run_first_python_example(daemon, markdown):
    example = find_code_blocks(markdown, "python")[0]
    assert "assert " in example
    with daemon.spawn_client(example) as process:
        assert process.wait(300) == 0


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("is_released", [False, True])
def test_readme_example_runs(is_released, device):
    readme = read_released_page("README.md") if is_released else (ROOT / "README.md").read_text()
    with Daemon(device) as daemon:
        run_readme_commands(daemon, readme)
        run_first_python_example(daemon, readme)


def test_custom_engine_example_runs():
    with Daemon() as daemon:
        run_first_python_example(daemon, (ROOT / "docs/guides/custom-engine.md").read_text())


def test_released_integration_example_runs():
    with Daemon() as daemon:
        run_first_python_example(daemon, read_released_page("docs/integration.md"))


def test_quickstart_prints_the_documented_output():
    page = "docs/quickstart.md"
    transcript = "".join(read_code_blocks(page, "console"))
    commands = re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", transcript, re.MULTILINE)
    assert len(commands) == 5
    with Daemon() as daemon:
        (daemon.directory / "config.json").write_text(read_code_blocks(page, "json")[0])
        (daemon.directory / "prefill.py").write_text(read_code_blocks(page, "python")[0])
        search_path = f"{BIN}:{Path(sys.executable).parent}:{os.environ['PATH']}"
        environment = {**daemon.env, "PATH": search_path}
        for command, expected_output in commands:
            output = run_command("sh", "-c", command, cwd=daemon.directory, env=environment)
            assert output == expected_output


def test_relative_links_resolve():
    broken_links = []
    for page in PAGES:
        text = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", text):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in list_anchors(target)):
                broken_links.append(f"{page.name}: {path}#{anchor}")
    assert broken_links == []


def test_cited_source_paths_exist():
    pattern = r"`((?:client|deploy|kernels|proto|server|tests)/[\w./@-]*)[` ]"
    pages = [page for page in PAGES if page.name != "CHANGELOG.md"]
    paths = {path for page in pages for path in re.findall(pattern, page.read_text())}
    assert sorted(path for path in paths if not (ROOT / path).exists()) == []


@pytest.mark.parametrize("page", ["python", "cpp", "rpc"])
def test_generated_reference_is_current(page):
    api_reference = pytest.importorskip("support.api_reference")
    path = f"docs/reference/{page}.md"
    assert (ROOT / path).read_text() == api_reference.render_page(path), "run ./run format"
