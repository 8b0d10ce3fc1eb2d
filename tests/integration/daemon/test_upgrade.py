"""Tests that an upgrade from release 0.2 preserves all state.

KVKEEP_OLD_BUILD names a build directory of commit 2a78180, with bin/ and python/. Without it, only
the stored state in STATE_FILE is tested. KVKEEP_WRITE_STATE=1 regenerates that file.
"""

import contextlib
import json
import lzma
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import kvkeep
from support.daemon.credentials import TOKENS, write_credentials
from support.daemon.keeper_state import KeeperConnection, dump_state, restore_state
from support.daemon.process import Daemon, install_program, replace_server
from support.paths import BIN, DATA, ROOT
from support.prefixes import count_hit_pages, get_tier_status, make_prompt

OLD_BUILD = Path(os.environ.get("KVKEEP_OLD_BUILD", ""))
STATE_FILE = DATA / "state_release_0_2.json.xz"
needs_old_build = pytest.mark.skipif(
    "KVKEEP_OLD_BUILD" not in os.environ, reason="needs KVKEEP_OLD_BUILD"
)
# The paths are relative to the daemon's working directory, so the stored state is relocatable.
CONFIGURATION = """
listen: 127.0.0.1:0
credentials: who
pools:
  p:
    shape: {layers: 2, kv_heads: 2, head_dim: 16}
    dtype: fp16
    pages: 12
    max_tokens: 256
    host_size: 64KiB
    disk_dir: /proc/self/cwd/disk
    disk_size: 256KiB
    events: {endpoint: "@ipc:///proc/self/cwd/events", scope: s, engine: e, model: m}
"""
PREFIX_COUNT = 8  # With 3 pages each, the prefixes exceed the pool and the host tier.

OLD_CLIENTS_SOURCE = f"""
import sys

import numpy as np

import kvkeep
from support.prefixes import (
    admit_and_write_prompt, assert_rows_match, count_hit_pages, make_prompt, store_prefix
)

assert kvkeep.__file__.startswith(sys.argv[2])
client = kvkeep.connect()
pool = client.pool("p")
for number in range(1, {PREFIX_COUNT} + 1):
    store_prefix(pool, make_prompt(number, 3))
remote = kvkeep.connect(address=client.status().listen_address, token=sys.argv[1], lease=600)
remote_pool = remote.pool("p")
remote_sequence = admit_and_write_prompt(remote_pool, make_prompt(20, 1))
worker = pool.attach("daemon")
local_worker = pool.attach()
buffer = client.buffer((17, 2, 16), "fp16")
np.from_dlpack(buffer)[:] = 5
sequences = [pool.admit(make_prompt(number, 1), "s") for number in (21, 22)]
workers = (worker, local_worker)
steps = [pool.step([(seq, 17)], workers=[each.id]) for seq, each in zip(sequences, workers)]
pool.sync()
with worker.run(steps[0]), local_worker.run(steps[1]):
    worker.append(0, buffer, buffer)
    local_worker.append(0, buffer, buffer)
    print("ready")
    input()
    worker.append(1, buffer, buffer)
    local_worker.append(1, buffer, buffer)
for number, step, sequence in zip((21, 22), steps, sequences):
    step.commit()
    assert all((np.asarray(sequence.read(layer)[1]) == 5).all() for layer in range(2))
    assert pool.match(make_prompt(number, 1), "s") == 16
assert_rows_match(remote_pool, remote_sequence, make_prompt(20, 1))
for number in range(1, {PREFIX_COUNT} + 1):
    assert count_hit_pages(remote_pool, make_prompt(number, 3)) == 3
new_worker, sequence = pool.attach(), pool.admit(make_prompt(23, 1), "s")
with new_worker.run(step := pool.step([(sequence, 17)], workers=[new_worker.id])):
    for layer in range(2):
        new_worker.append(layer, buffer, buffer)
step.commit()
assert count_hit_pages(pool, make_prompt(1, 3)) == 3
print("verified")
"""
SERVER_ARGUMENTS = ["--config", "kvkeep.yaml"]


@pytest.fixture
def directory(tmp_path):
    write_credentials(tmp_path)
    (tmp_path / "kvkeep.yaml").write_text(CONFIGURATION)
    return tmp_path


@contextlib.contextmanager
def run_old_clients(daemon):
    """Yields while old clients are inside a step, and then waits for them to verify their data."""
    path = os.pathsep.join(map(str, [OLD_BUILD / "python", ROOT / "tests"]))
    command = [sys.executable, "-Buc", OLD_CLIENTS_SOURCE, TOKENS["engine"], OLD_BUILD]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env={**daemon.env, "PYTHONPATH": path}, **pipes) as clients:
        assert clients.stdout.readline() == "ready\n"
        yield
        assert clients.communicate("\n", 120)[0] == "verified\n", daemon.read_log()


def check_recovered_state(daemon, directory):
    client = daemon.connect()
    pool = client.pool("p")
    assert (pool.stats().sequences, len(pool.workers())) == (3, 2)
    assert client.status().config_problems == []
    assert [stream.problem for stream in pool.describe().events] == [""]
    assert (get_tier_status(pool, "host").stored, get_tier_status(pool, "disk").stored) == (
        16,
        3 * PREFIX_COUNT + 1,
    )
    remote = kvkeep.connect(address=client.status().listen_address, token=TOKENS["engine"])
    for number in range(PREFIX_COUNT, 0, -1):
        assert count_hit_pages(remote.pool("p"), make_prompt(number, 3)) == 3
    assert get_tier_status(pool, "host").loaded > 0
    assert get_tier_status(pool, "disk").loaded > 0
    with socket.socket(socket.AF_UNIX) as subscriber, contextlib.chdir(directory):
        subscriber.settimeout(20)
        subscriber.connect("events")
        assert subscriber.recv(1) == b"\xff"  # A ZeroMQ greeting starts with 0xff.
    assert "dropped" not in daemon.read_log()


def terminate_supervisor(supervisor):
    supervisor.terminate()
    assert supervisor.wait(60) == 0


def test_stored_state_of_release_0_2_is_fully_recovered(directory):
    state = json.loads(lzma.decompress(STATE_FILE.read_bytes()))
    with (
        Daemon(arguments=["--role", "keeper"], cwd=directory) as daemon,
        contextlib.ExitStack() as stack,
    ):
        restore_state(state, daemon.runtime_dir, directory / "disk", stack)
        terminate_supervisor(daemon.start_server(*SERVER_ARGUMENTS))
        supervisor = daemon.start_server(*SERVER_ARGUMENTS)  # The entries now have checksums.
        check_recovered_state(daemon, directory)
        terminate_supervisor(supervisor)
        with KeeperConnection(daemon.runtime_dir) as keeper:
            assert state["entries"].keys() <= keeper.entries.keys()
    assert any("/buffer/" in name for name in state["entries"])


@needs_old_build
def test_restart_upgrades_daemon_with_live_clients(directory):
    program = install_program(OLD_BUILD / "bin/kvkeepd", directory / "kvkeepd")
    with (
        Daemon(program=program, arguments=SERVER_ARGUMENTS, cwd=directory) as daemon,
        run_old_clients(daemon),
    ):
        install_program(BIN / "kvkeepd", program)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            edited = CONFIGURATION.replace(":0", f":{listener.getsockname()[1]}")
            (directory / "kvkeep.yaml").write_text(edited)
            replace_server(daemon, signal.SIGHUP)
        daemon.wait_for_log("going back to the one before it")  # The old supervisor logs this.
        assert not Path(f"/proc/{daemon.pid}/exe").samefile(program)

        (directory / "kvkeep.yaml").write_text(CONFIGURATION)
        replace_server(daemon, "restart")
        replace_server(daemon, signal.SIGSEGV)  # The old supervisor must not roll back now.
        assert Path(f"/proc/{daemon.pid}/exe").samefile(program)
        replace_server(daemon, "restart")
        check_recovered_state(daemon, directory)


@needs_old_build
@pytest.mark.parametrize("keeper", ["old", "new"])
def test_new_server_replaces_old_server_under_either_keeper(directory, keeper):
    old_program = OLD_BUILD / "bin/kvkeepd"
    program = old_program if keeper == "old" else BIN / "kvkeepd"
    with Daemon(program=program, arguments=["--role", "keeper"], cwd=directory) as daemon:
        old_server = daemon.start_server(*SERVER_ARGUMENTS, program=old_program)
        with run_old_clients(daemon):
            terminate_supervisor(old_server)
            if keeper == "old" and "KVKEEP_WRITE_STATE" in os.environ:
                state = dump_state(daemon.runtime_dir, directory / "disk")
                STATE_FILE.write_bytes(lzma.compress(json.dumps(state).encode()))
            # A recovery that exits without serving must leave the state readable by the old binary.
            command = [BIN / "kvkeepd", "--supervised", "kvkeepd", "--flush-only"]
            subprocess.run(command, env=daemon.env, cwd=directory, check=True, timeout=60)
            old_server = daemon.start_server(*SERVER_ARGUMENTS, program=old_program)
            assert "[warning]" not in daemon.read_log()
            terminate_supervisor(old_server)
            daemon.start_server(*SERVER_ARGUMENTS)
            check_recovered_state(daemon, directory)
