"""The processes of the soak test: a daemon with tiers and TCP, its peer, and their clients."""

import contextlib
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from soak.clients import HEAD_DIM, LAYERS, PAGE_TOKENS, PRIVATE_PROMPT, Counters
from soak.lease_client import CHAIN_COUNT, LEASE_PAGE_BYTES, MAX_CHAIN_PAGES
from support.daemon.process import Daemon
from support.daemon.stalled_disk import StalledDisk
from support.lease_engine import LeaseEngine
from support.page_contents import make_chain_keys
from support.paths import BIN, ROOT
from support.procfs import list_open_files
from support.waiting import wait_until

# Each name is a role, followed by its launch mode, its transport or a number.
CLIENT_NAMES = (
    "engine-worker",
    "engine-daemon",
    "worker-worker",
    "worker-daemon",
    "scheduler-unix",
    "scheduler-tcp",
    "lease-1",
    "lease-2",
)
DESCRIPTOR_LIMIT = 400
PROGRESS_TIMEOUT_SECONDS = 90


class ClientProcess:
    def __init__(self, daemon, name, environment=None):
        self.daemon, self.name = daemon, name
        self.environment = {**daemon.env, "OPENBLAS_NUM_THREADS": "1", **(environment or {})}
        self.environment["PYTHONPATH"] = os.pathsep.join([str(ROOT / "tests"), *sys.path])
        self.counters = Counters(daemon.directory, name)
        self.log_path = daemon.directory / f"{name}.log"
        self.process = None

    def start(self, seed):
        command = [
            sys.executable,
            "-m",
            "soak.clients",
            self.daemon.directory,
            self.name,
            str(seed),
        ]
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen(command, env=self.environment, stderr=log)

    def expect_exit_code(self, code):
        """Asserts that the process exited with `code`, or is still running if `code` is None."""
        assert self.process.poll() == code, f"{self.name} failed:\n{self.log_path.read_text()}"

    def suspend_process_during_step(self):
        def has_stopped():
            self.expect_exit_code(None)
            return os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WNOHANG)

        self.counters.increment_counter("suspend_process_during_step")
        wait_until(has_stopped, PROGRESS_TIMEOUT_SECONDS)

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.expect_exit_code(-signal.SIGKILL)
        assert "Traceback" not in self.log_path.read_text(), self.log_path.read_text()


def get_server_pid(daemon, other_than=None):
    """Returns the server's pid as soon as the process exists, before the server is ready."""
    command = ["pgrep", "--parent", str(daemon.process.pid)]

    def list_servers():
        output = subprocess.run(command, stdout=subprocess.PIPE).stdout
        return set(map(int, output.split())) - {other_than}

    return wait_until(list_servers, PROGRESS_TIMEOUT_SECONDS).pop()


def kill_server(daemon):
    pid = get_server_pid(daemon)
    os.kill(pid, signal.SIGKILL)
    get_server_pid(daemon, other_than=pid)


def create_pool(client, name, pages, **options):
    shape = {"layers": LAYERS, "kv_heads": 1, "head_dim": HEAD_DIM}
    options |= {"dtype": "fp32", "page_tokens": PAGE_TOKENS, "max_tokens": 1 << 16}
    return client.create_pool(name, shape=shape, pages=pages, **options)


class Deployment:
    def __init__(self, daemon, peer, disk, scheduler_token):
        self.daemon, self.peer, self.disk = daemon, peer, disk
        self.admin = daemon.connect()
        remote = {
            "KVKEEP_ADDRESS": self.admin.status().listen_address,
            "KVKEEP_TOKEN": scheduler_token,
        }
        self.clients = [
            ClientProcess(daemon, name, remote if name.endswith("tcp") else None)
            for name in CLIENT_NAMES
        ]
        self.clients.append(ClientProcess(peer, "sender-worker"))
        self.pools = {}
        self.reclaim_seconds = []

    def create_pools(self):
        """Creates all pools. Each tier of the "soak" pool is larger than the next faster tier."""
        disk = {"disk_dir": self.disk.directory, "disk_size": 512 * 4096}
        host_size = 160 * 2 * LAYERS * PAGE_TOKENS * HEAD_DIM * 4
        self.pools["soak"] = create_pool(
            self.admin, "soak", 96, max_pages=128, host_size=host_size, **disk
        )
        self.pools["probe"] = create_pool(self.admin, "probe", 4, **disk)
        for name in CLIENT_NAMES:
            if not name.startswith("worker"):
                self.pools[name] = create_pool(self.admin, name, 5)
        create_pool(self.peer.connect(), "soak", 512)

        # The tiers hold only half of the keys, so the clients keep computing and fetching pages.
        options = {"page_bytes": LEASE_PAGE_BYTES, "host_size": 64 * LEASE_PAGE_BYTES}
        options |= {**disk, "disk_size": 96 * 2 * 4096}
        self.pools["leased"] = self.admin.create_pool("leased", pages=24, max_pages=40, **options)
        sender_pool = self.peer.connect().create_pool(
            "leased", page_bytes=LEASE_PAGE_BYTES, pages=128
        )
        sender = LeaseEngine(sender_pool)
        for chain_number in range(CHAIN_COUNT):
            sender.store_keys(make_chain_keys(chain_number, MAX_CHAIN_PAGES)[::2], "soak")

    def count_resources(self):
        """Counts descriptors by type, and shared memory mappings, in the keeper and server."""
        self.admin.status()  # Reconnect, so that the connection is always counted.
        counts = Counter()
        pids = {"keeper": self.daemon.process.pid, "server": get_server_pid(self.daemon)}
        for name, pid in pids.items():
            for target in list_open_files(pid).values():
                counts[name, target.split(":")[0]] += 1
            counts[name, "mappings"] = Path(f"/proc/{pid}/maps").read_text().count("memfd:")
        # After a restart, the keeper also holds a descriptor of the previous binary for rollback.
        del counts["keeper", str((BIN / "kvkeepd").resolve())]
        return counts

    def count_resources_without_pools(self):
        create_pool(self.admin, "soak", 8).match([], scope="soak")  # Opens a client session.
        self.admin.delete_pool("soak")
        self.admin.restart()  # The new server retains no resources of the deleted pool.
        return self.count_resources()

    def choose_client(self, rng, role=""):
        return rng.choice(
            [
                client
                for client in self.clients
                if client.name.startswith(role) and client.daemon is self.daemon
            ]
        )

    def start_clients(self, rng):
        """Starts the clients that are not running, and waits until all of them make progress."""
        for client in self.clients:
            if client.process is None or client.process.returncode == -signal.SIGKILL:
                client.start(rng.random())
        self.wait_for_progress(self.clients)

    def stop_clients(self):
        for client in sorted(self.clients, key=lambda client: client.name.startswith("worker")):
            client.counters.increment_counter("quit")
            client.process.wait(PROGRESS_TIMEOUT_SECONDS)
            client.expect_exit_code(0)

    def wait_for_progress(self, clients, iteration_count=2):
        targets = {client: client.counters["iterations"] + iteration_count for client in clients}

        def have_all_clients_progressed():
            for client in clients:
                client.expect_exit_code(None)
            return all(
                client.counters["iterations"] >= target for client, target in targets.items()
            )

        wait_until(have_all_clients_progressed, PROGRESS_TIMEOUT_SECONDS)

    def wait_for_reclaim(self, client):
        """Waits until a killed client's private pool holds no page. Returns the seconds taken."""
        pool, start = self.pools.get(client.name), time.monotonic()
        if pool is None:
            return 0
        wait_until(
            lambda: (stats := pool.stats()).held + stats.quarantined == 0, PROGRESS_TIMEOUT_SECONDS
        )
        seconds = time.monotonic() - start
        assert pool.match(PRIVATE_PROMPT, scope="soak") == len(PRIVATE_PROMPT) - 1
        return seconds

    def kill_client(self, client):
        client.kill()
        seconds = self.wait_for_reclaim(client)
        if not client.name.endswith("tcp"):  # A remote client is reclaimed only at lease expiry.
            self.reclaim_seconds.append(seconds)


@contextlib.contextmanager
def start_deployment():
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        directory = Path(name)
        peer_token, scheduler_token = secrets.token_hex(16), secrets.token_hex(16)
        (directory / "token").write_text(peer_token)
        (directory / "credentials").write_text(
            f"receiver peer token={peer_token}\nscheduler schedule token={scheduler_token}\n"
        )
        flags = ["--listen", "127.0.0.1:0", "--credentials", directory / "credentials"]
        flags += ["--peer-timeout", "0.5"]
        peer = stack.enter_context(Daemon(arguments=flags))
        flags += ["--peer", f"a={peer.connect().status().listen_address}"]
        flags += ["--peer-token-file", directory / "token"]
        disk = StalledDisk(directory)
        wrapper = ["prlimit", f"--nofile={DESCRIPTOR_LIMIT}"]
        daemon = disk.start_daemon(metrics="127.0.0.1:0", arguments=flags, wrapper=wrapper)
        stack.enter_context(daemon)
        deployment = Deployment(daemon, peer, disk, scheduler_token)
        try:
            yield deployment
        finally:
            for client in deployment.clients:
                if client.process:
                    client.process.kill()
                    client.process.wait()
