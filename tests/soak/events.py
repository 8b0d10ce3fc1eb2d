"""The faults that the soak injects. Each takes the Deployment and a random number generator."""

import contextlib
import os
import signal
import time

import pytest

import kvkeep
from soak.deployment import DESCRIPTOR_LIMIT, get_server_pid, kill_server
from support.waiting import wait_until


@contextlib.contextmanager
def suspend_process(pid, rng):
    """Suspends `pid` for the duration of the block, which must not terminate the process."""
    os.kill(pid, signal.SIGSTOP)
    try:
        time.sleep(rng.uniform(0.01, 0.1))
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def kill_client(deployment, rng):
    deployment.kill_client(deployment.choose_client(rng))


def kill_worker_during_step(deployment, rng, role="worker"):
    worker = deployment.choose_client(rng, role)
    worker.suspend_process_during_step()
    deployment.kill_client(worker)


def kill_lease_client_before_fence(deployment, rng):
    kill_worker_during_step(deployment, rng, role="lease")


def kill_client_and_stopped_server(deployment, rng):
    client = deployment.choose_client(rng)
    os.kill(get_server_pid(deployment.daemon), signal.SIGSTOP)
    client.kill()
    kill_server(deployment.daemon)
    deployment.wait_for_reclaim(client)


def suspend_client(deployment, rng):
    with suspend_process(deployment.choose_client(rng).process.pid, rng):
        pass


def suspend_worker_during_step(deployment, rng, role="worker"):
    """Keeps the worker stopped while the other clients compete for its step's pages."""
    worker = deployment.choose_client(rng, role)
    worker.suspend_process_during_step()
    other_clients = [client for client in deployment.clients if client is not worker]
    deployment.wait_for_progress(other_clients, iteration_count=20)
    worker.process.send_signal(signal.SIGCONT)


def suspend_lease_client_before_fence(deployment, rng):
    suspend_worker_during_step(deployment, rng, role="lease")


def kill_server_before_fence(deployment, rng):
    """Checks that a new server keeps the pages of a pending fence away from other clients."""
    client = deployment.choose_client(rng, "lease")
    client.suspend_process_during_step()
    kill_server(deployment.daemon)
    other_clients = [other for other in deployment.clients if other is not client]
    deployment.wait_for_progress(other_clients, iteration_count=10)
    client.process.send_signal(signal.SIGCONT)


def kill_server_once(deployment, rng):
    kill_server(deployment.daemon)


def kill_server_twice(deployment, rng):
    kill_server(deployment.daemon)
    time.sleep(rng.uniform(0, 0.05))
    kill_server(deployment.daemon)


def kill_server_while_client_is_stopped(deployment, rng):
    with suspend_process(deployment.choose_client(rng).process.pid, rng):
        kill_server(deployment.daemon)
        deployment.admin.status()


def restart_server(deployment, rng):
    deployment.admin.restart()


def suspend_server(deployment, rng):
    with suspend_process(get_server_pid(deployment.daemon), rng):
        pass


def suspend_keeper(deployment, rng):
    with suspend_process(deployment.daemon.process.pid, rng):
        deployment.wait_for_progress(deployment.clients, iteration_count=10)


def kill_peer_server(deployment, rng):
    kill_server(deployment.peer)


def suspend_peer_server(deployment, rng):
    with suspend_process(get_server_pid(deployment.peer), rng):
        receiver_clients = [
            client for client in deployment.clients if client.daemon is deployment.daemon
        ]
        deployment.wait_for_progress(receiver_clients, iteration_count=10)


def stall_disk_and_kill_client(deployment, rng):
    with deployment.disk.stall_operations():
        wait_until(deployment.disk.has_blocked)
        deployment.kill_client(deployment.choose_client(rng, "engine"))
        deployment.pools["soak"].describe()


def exhaust_descriptors(deployment, rng):
    """Checks that only new clients are rejected at the descriptor limit."""
    with contextlib.ExitStack() as new_clients:
        with pytest.raises(kvkeep.Error, match="limit"):
            for _ in range(DESCRIPTOR_LIMIT):
                new_clients.enter_context(deployment.daemon.connect()).pool("probe").match([], "s")
        deployment.wait_for_progress(deployment.clients, iteration_count=5)
        assert deployment.daemon.run_cli("status").returncode == 0


def suspend_server_until_replaced(deployment, rng):
    pid = get_server_pid(deployment.daemon)
    os.kill(pid, signal.SIGSTOP)
    get_server_pid(deployment.daemon, other_than=pid)


def stall_disk_past_timeout(deployment, rng):
    with deployment.disk.stall_operations():
        wait_until(deployment.disk.has_blocked)
        deployment.wait_for_progress(deployment.clients, iteration_count=200)


EVENT_WEIGHTS = {
    kill_client: 2,
    kill_worker_during_step: 1,
    kill_lease_client_before_fence: 1,
    suspend_lease_client_before_fence: 1,
    kill_server_before_fence: 1,
    kill_client_and_stopped_server: 1,
    suspend_client: 1,
    suspend_worker_during_step: 2,
    kill_server_once: 2,
    kill_server_twice: 1,
    kill_server_while_client_is_stopped: 1,
    restart_server: 1,
    suspend_server: 1,
    suspend_keeper: 2,
    kill_peer_server: 1,
    suspend_peer_server: 1,
    stall_disk_and_kill_client: 2,
    exhaust_descriptors: 1,
}
# The events that wait for a daemon timeout to expire.
SLOW_EVENTS = (suspend_server_until_replaced, stall_disk_past_timeout)
