"""Starts real kvkeepd processes, each with its own runtime directory."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

import kvkeep
from support.paths import BIN
from support.procfs import stop_process
from support.waiting import wait_until


def install_program(source, destination):
    """Replaces `destination` atomically, as a package manager does, even while it is running."""
    shutil.copy(source, destination.with_suffix(".new"))
    destination.with_suffix(".new").replace(destination)
    return destination


class Daemon:
    """A running kvkeepd. As a context manager, it stops the daemon and removes its files.

    `wrapper` is a command prefix, such as prlimit. Benchmarks pass `detect_deadlocks=False`,
    because deadlock detection slows down every mutex operation.
    """

    def __init__(
        self,
        device="cpu",
        metrics="off",
        program=BIN / "kvkeepd",
        arguments=(),
        wrapper=(),
        cwd=None,
        detect_deadlocks=True,
    ):
        self.device = device
        self.cwd = cwd
        self.supervisors = []
        # The paths of pytest's temporary directories can exceed the length limit of a Unix socket.
        self.directory = Path(tempfile.mkdtemp(prefix="kvkeep-"))
        self.runtime_dir = self.directory / "run"
        self.env = {
            **os.environ,
            "KVKEEP_RUNTIME_DIR": str(self.runtime_dir),
            "STATE_DIRECTORY": str(self.directory / "state"),
        }
        if detect_deadlocks:
            self.env["KVKEEP_DETECT_DEADLOCKS"] = "1"
        self.command = [*wrapper, program, "--device", device, *arguments]
        if metrics:
            self.command += ["--metrics-address", metrics]
        self.start()

    def start(self):
        (self.directory / "log").write_text("")
        with (self.directory / "log").open("a") as log:
            self.process = subprocess.Popen(
                self.command, env=self.env, cwd=self.cwd, stdout=log, stderr=log
            )
        ready_message = "keeping in" if "keeper" in self.command else "serving in"
        wait_until(lambda: ready_message in self.read_log() or self.process.poll() is not None, 60)
        assert self.process.poll() is None, self.read_log()

    def start_server(self, *arguments, program=BIN / "kvkeepd"):
        """Starts `kvkeepd --role server` for this keeper, and returns the supervisor process.

        Blocks until the server accepts requests.
        """
        command = [program, "--role", "server", "--device", self.device, *arguments]
        if "--metrics-address" not in arguments:
            command += ["--metrics-address", "off"]
        start_count = self.read_log().count("serving in")
        with (self.directory / "log").open("a") as log:
            process = subprocess.Popen(command, env=self.env, cwd=self.cwd, stdout=log, stderr=log)
        self.supervisors.append(process)
        wait_until(lambda: self.read_log().count("serving in") > start_count or process.poll(), 60)
        assert process.poll() is None, self.read_log()
        return process

    @property
    def pid(self):
        """The pid of the server. The keeper's pid is `process.pid`."""
        return self.connect().status().server_pid

    def read_log(self):
        return (self.directory / "log").read_text(errors="replace")

    def wait_for_log(self, text):
        """Waits until the log contains `text`. The daemon writes its log asynchronously."""
        with contextlib.suppress(AssertionError):
            wait_until(lambda: text in self.read_log(), 60)
        assert text in self.read_log(), f"{text!r} is not in the log:\n{self.read_log()}"

    def connect(self):
        return kvkeep.connect(self.runtime_dir)

    def run_cli(self, *arguments):
        command = [BIN / "kvkeep", *map(str, arguments)]
        return subprocess.run(command, env=self.env, capture_output=True, text=True, timeout=60)

    def spawn_client(self, source, *arguments):
        """Starts a Python client of this daemon from `source`, with piped stdin and stdout."""
        path = os.pathsep.join(sys.path)
        return subprocess.Popen(
            [sys.executable, "-u", "-c", source, *map(str, arguments)],
            env={**self.env, "PYTHONPATH": path},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def stop(self, stop_signal=signal.SIGTERM):
        self.process.send_signal(stop_signal)
        return self.process.wait(60)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in self.supervisors:
            process.terminate()
            process.send_signal(signal.SIGCONT)
            process.wait(60)
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGCONT)
            assert self.stop() == 0, self.read_log()
        shutil.rmtree(self.directory)


def replace_server(daemon, trigger=signal.SIGKILL):
    """Triggers a server replacement, and waits until the new server responds.

    `trigger` is "restart" for the CLI command, SIGHUP for the keeper, or a signal for the server.
    """
    old_pid = daemon.pid
    if trigger == "restart":
        assert daemon.run_cli("restart").returncode == 0
    else:
        os.kill(daemon.process.pid if trigger == signal.SIGHUP else old_pid, trigger)
    wait_until(lambda: daemon.pid != old_pid)


@contextlib.contextmanager
def stop_server(daemon):
    """Suspends the server with SIGSTOP, yields its pid, and resumes it if it still exists.

    The block must finish before the keeper's hang timeout replaces the server.
    """
    pid = daemon.pid
    try:
        stop_process(pid)
        yield pid
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def scrape_metrics(daemon):
    """Returns {metric name with labels: value} from the daemon's Prometheus endpoint."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    address = daemon.connect().status().metrics_address
    text = opener.open(f"http://{address}/metrics").read().decode()
    pairs = (line.rsplit(" ", 1) for line in text.splitlines() if not line.startswith("#"))
    return {name: float(value) for name, value in pairs}


def get_startup_error(flags, wrapper=()):
    """Starts a daemon that must exit with code 1, and returns its standard error."""
    command = [*wrapper, BIN / "kvkeepd", "--device", "cpu", "--metrics-address", "off", *flags]
    with tempfile.TemporaryDirectory() as directory:
        env = {**os.environ, "KVKEEP_RUNTIME_DIR": directory, "KVKEEP_DETECT_DEADLOCKS": "1"}
        # One log message of UCX 1.13 contains uninitialized bytes.
        result = subprocess.run(command, env=env, capture_output=True, errors="replace", timeout=30)
    assert result.returncode == 1
    return result.stderr
