"""Tests that an operating-system limit rejects new clients and does not affect existing ones."""

import contextlib
import os
import resource
import socket
from concurrent.futures import ThreadPoolExecutor, as_completed, wait
from pathlib import Path

import numpy as np
import pytest

import kvkeep
from support.daemon.credentials import TOKENS, write_credentials
from support.daemon.process import Daemon, replace_server, scrape_metrics
from support.daemon.stalled_disk import StalledDisk
from support.prefixes import (
    PAGE_BYTES,
    PAGE_TOKENS,
    count_hit_pages,
    create_pool_with_prefix,
    make_prompt,
)
from support.procfs import ESTABLISHED, has_ipv6_loopback, list_tcp_sockets
from support.waiting import wait_until

STACK_BYTES = 1 << 30
LARGE_STACK_WRAPPER = ["prlimit", f"--stack={STACK_BYTES}"]


def open_clients_until_rejected(daemon):
    """Opens clients until one is rejected, and returns the pool handles of the accepted clients."""
    pools = []
    with pytest.raises(kvkeep.Error, match="limit"):
        for _ in range(200):
            pool = daemon.connect().pool("p")
            pool.match([1], "s")
            pools.append(pool)
    assert pools
    return pools


def check_daemon_serves(daemon, pools):
    assert all(count_hit_pages(pool, make_prompt(1, 3)) == 3 for pool in pools)
    assert daemon.run_cli("client", "list").returncode == 0
    assert daemon.connect().status().crashes == 0


@pytest.mark.parametrize("process", ["server", "keeper"])
def test_descriptor_limit_rejects_only_new_clients(process):
    with Daemon(metrics="127.0.0.1:0") as daemon, contextlib.ExitStack() as stack:
        first = create_pool_with_prefix(daemon, max_tokens=1 << 18)
        pid = daemon.pid if process == "server" else daemon.process.pid
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (64, 64))
        pools = [first, *open_clients_until_rejected(daemon)]
        with pytest.raises(kvkeep.Error, match="limit"):
            create_pool_with_prefix(daemon, "rejected")
        for _ in range(20):
            idle = stack.enter_context(socket.socket(socket.AF_UNIX))
            idle.connect(str(daemon.runtime_dir / "grpc.sock"))
        for _ in range(10):  # The admissions fill more than one journal segment.
            first.admit(np.arange(1 << 18), scope="bulk").release()
        check_daemon_serves(daemon, pools)
        assert scrape_metrics(daemon)["kvkeep_clients"] >= len(pools)
        stack.close()
        replace_server(daemon, "restart")
        check_daemon_serves(daemon, pools)


def test_admin_connects_when_no_descriptor_is_free():
    with Daemon() as daemon:
        pool, pid = create_pool_with_prefix(daemon), daemon.pid
        descriptors = set(map(int, os.listdir(f"/proc/{pid}/fd")))
        limit = min(set(range(len(descriptors) + 1)) - descriptors)
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (limit, limit))
        assert daemon.run_cli("client", "list").returncode == 0
        assert count_hit_pages(pool, make_prompt(1, 3)) == 3


def limit_new_threads(daemon, thread_count):
    """Lets a server that runs under LARGE_STACK_WRAPPER start only `thread_count` more threads."""
    # RLIMIT_NPROC does not apply to root, so large stacks exhaust the address space instead.
    pid = daemon.pid
    used_bytes = int(Path(f"/proc/{pid}/statm").read_text().split()[0]) * resource.getpagesize()
    if used_bytes > 1 << 40:
        pytest.skip("a sanitizer cannot run under RLIMIT_AS")
    limit = used_bytes + thread_count * STACK_BYTES + STACK_BYTES * 9 // 10
    resource.prlimit(pid, resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))


def test_thread_limit_rejects_only_new_clients():
    with Daemon(wrapper=LARGE_STACK_WRAPPER) as daemon:
        first = create_pool_with_prefix(daemon)
        limit_new_threads(daemon, 10)
        pools = open_clients_until_rejected(daemon)
        daemon.wait_for_log("limit of threads")
        check_daemon_serves(daemon, [first, *pools])


def test_large_blocking_request_is_rejected_if_polling_cannot_be_handed_off(tmp_path):
    # The server parses a request of more than 64 KiB only after it has tried to hand off polling.
    large_prompt = np.arange(1 << 16)
    client_count = 10  # More than the server's spare polling threads.
    disk = StalledDisk(tmp_path)
    with (
        disk.start_daemon(wrapper=LARGE_STACK_WRAPPER) as daemon,
        ThreadPoolExecutor(client_count) as executor,
    ):
        pool = create_pool_with_prefix(daemon, max_tokens=1 << 16)
        # An admission to a pool with a tier may block on a load.
        disk_pool = create_pool_with_prefix(
            daemon, "disk", max_tokens=1 << 16, disk_dir=disk.directory, disk_size=64 * PAGE_BYTES
        )
        handles = [daemon.connect().pool("disk") for _ in range(client_count)]
        assert all(count_hit_pages(handle, make_prompt(1, 3)) == 3 for handle in handles)
        limit_new_threads(daemon, 0)
        with disk.stall_operations():
            # Each accepted drop occupies a polling thread until the disk responds.
            drops = [executor.submit(handle.drop_scope, "s") for handle in handles]
            assert next(as_completed(drops, 20)).exception().code == "RESOURCE_EXHAUSTED"
            with pytest.raises(kvkeep.Error, match="cannot start a thread"):
                disk_pool.admit(large_prompt, "s")
            pool.admit(large_prompt, "s").release()
            assert pool.match(make_prompt(1, 3), "s") == 3 * PAGE_TOKENS
        wait(drops)
        resource.prlimit(daemon.pid, resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
        disk_pool.admit(large_prompt, "s").release()


@pytest.mark.parametrize("host", ["127.0.0.1", "[::1]"])
def test_unauthenticated_connections_evict_only_each_other(tmp_path, host):
    if host == "[::1]" and not has_ipv6_loopback():
        pytest.skip("needs IPv6")
    arguments = ["--listen", f"{host}:0", *write_credentials(tmp_path)[2:]]
    wrapper = ["prlimit", "--nofile=128"]
    with Daemon(arguments=arguments, wrapper=wrapper) as daemon, contextlib.ExitStack() as stack:
        create_pool_with_prefix(daemon)
        address = daemon.connect().status().listen_address
        endpoint = (host.strip("[]"), int(address.rsplit(":", 1)[1]))
        established = kvkeep.connect(address=address, token=TOKENS["engine"])
        connections = list_tcp_sockets(daemon.pid, ESTABLISHED)
        idle_connections = [
            stack.enter_context(socket.create_connection(endpoint, 20)) for _ in range(200)
        ]
        new_client = kvkeep.connect(address=address, token=TOKENS["engine"])
        while idle_connections[0].recv(4096):
            pass
        wait_until(lambda: len(list_tcp_sockets(daemon.pid, ESTABLISHED)) <= 128 // 8 + 2)
        assert connections.keys() <= list_tcp_sockets(daemon.pid, ESTABLISHED).keys()
        check_daemon_serves(
            daemon, [client.pool("p") for client in (established, new_client, daemon.connect())]
        )
