"""Tests that a daemon serves, recovers and stops while its standard error is a full pipe."""

import fcntl
import os
import select
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

import kvkeep
from support.paths import BIN
from support.waiting import wait_until

SHAPE = {"layers": 1, "kv_heads": 1, "head_dim": 16}


class BlockedStderrDaemon:
    """A kvkeepd process whose standard error is a pipe that is full before it starts."""

    def __init__(self, directory, *arguments):
        self.runtime_dir = Path(directory) / "run"
        self.read_fd, write_fd = os.pipe()
        os.write(write_fd, b"\n" * fcntl.fcntl(write_fd, fcntl.F_GETPIPE_SZ))
        self.process = subprocess.Popen(
            [BIN / "kvkeepd", "--device", "cpu", "--metrics-address", "off", *arguments],
            env={
                **os.environ,
                "KVKEEP_RUNTIME_DIR": str(self.runtime_dir),
                "KVKEEP_DETECT_DEADLOCKS": "1",
                "STATE_DIRECTORY": directory,
            },
            stderr=write_fd,
        )
        os.close(write_fd)
        self.log_text = ""

    def connect(self):
        wait_until(lambda: len(list(self.runtime_dir.glob("*.sock"))) >= 3)
        return kvkeep.connect(self.runtime_dir)

    def read_log(self):
        """Drains the pipe, and returns all text that has been read from it."""
        if select.select([self.read_fd], [], [], 0)[0]:
            self.log_text += os.read(self.read_fd, 1 << 20).decode()
        return self.log_text


@pytest.fixture
def start_daemon():
    daemons = []
    with tempfile.TemporaryDirectory(prefix="kvkeep-") as directory:

        def start_blocked_daemon(*arguments):
            daemons.append(BlockedStderrDaemon(directory, *arguments))
            return daemons[-1]

        yield start_blocked_daemon
        for daemon in daemons:
            os.close(daemon.read_fd)
            daemon.process.terminate()
            daemon.process.wait(60)


def test_daemon_serves_recovers_and_stops_while_stderr_is_blocked(start_daemon):
    daemon = start_daemon()
    client = daemon.connect()
    client.create_pool("p", shape=SHAPE, dtype="fp16", pages=4)
    server_pid = client.status().server_pid
    os.kill(server_pid, signal.SIGKILL)  # The keeper logs a warning before it starts a server.
    wait_until(lambda: client.status().server_pid != server_pid)
    assert client.pools() == ["p"]
    daemon.process.terminate()
    assert daemon.process.wait(20) == 0


def test_queued_lines_are_written_when_stderr_is_drained(start_daemon):
    daemon = start_daemon()
    daemon.connect().create_pool("p", shape=SHAPE, dtype="fp16", pages=4)
    wait_until(lambda: "created pool p" in daemon.read_log())
    assert "serving in" in daemon.log_text


def test_failed_start_exits_while_stderr_is_blocked(start_daemon):
    assert start_daemon("--listen", "127.0.0.1:0").process.wait(20) == 1
