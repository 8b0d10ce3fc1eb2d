"""Tests kvkeep.PageLease with a daemon that hangs, restarts, exits or releases the client."""

import contextlib
import os
import signal
import time

import pytest

from support.daemon.cli import parse_json_output
from support.daemon.process import replace_server, stop_server
from support.engines.lease_engine import LeaseEngine
from support.opaque_pools import SCOPE, get_page_counts, make_entries, make_keys, read_pages
from support.procfs import stop_process
from support.waiting import wait_until

POOL_NAME = "opaque"
CAPACITY = 32
# This is longer than a takeover that nothing blocks, so that a premature one would be seen.
TAKEOVER_SECONDS = 1.5

# Holds 20 pages until it is killed.
ENGINE_SOURCE = """
import sys
import kvkeep

pool = kvkeep.connect().pool(sys.argv[1])
worker = pool.attach()
lease = pool.lease([worker.id])
lease.ensure_spare_pages(20)
print(*lease.take_pages(20))
input()
"""


@pytest.fixture
def daemon(isolated_daemon):
    return isolated_daemon


@pytest.fixture
def pool(daemon):
    return daemon.connect().create_pool(POOL_NAME, page_bytes=4096, pages=CAPACITY)


@pytest.fixture
def start_engine(daemon):
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(
            contextlib.closing(LeaseEngine(daemon, POOL_NAME, **options))
        )


def assert_no_leak(pool, engine):
    engine.lease.close()
    wait_until(lambda: get_page_counts(pool)[:2] == (0, 0))


def serve_requests(engine, page_count):
    """Runs requests that each publish and release `page_count` pages. Returns the pages used."""
    used_pages = set()
    for request in range(10):
        pages = engine.store_pages(make_keys(page_count, b"request%d/" % request))
        used_pages.update(pages)
        engine.release_pages(pages)
    return used_pages


def test_engine_keeps_serving_while_the_daemon_is_stopped(daemon, pool, start_engine):
    engine = start_engine(spare_pages=8, timeout=0.3)
    keys = make_keys(3)
    cached_pages = engine.store_pages(keys)
    engine.release_pages(cached_pages)
    wait_until(lambda: get_page_counts(pool) == (8, 0, 3) and engine.lease.spare_page_count == 8)
    with stop_server(daemon), contextlib.ExitStack() as stack:
        stop_process(daemon.process.pid)
        stack.callback(os.kill, daemon.process.pid, signal.SIGCONT)
        assert engine.lease.acquire_pages(SCOPE, keys) == [0, 0, 0]
        assert engine.lease.state == "unresponsive"
        assert engine.lease.ensure_spare_pages(9) == 8
        assert serve_requests(engine, 8).isdisjoint(cached_pages)
    engine.wait_for_state("connected")
    assert engine.lease.held_page_count == 0
    assert wait_until(lambda: engine.lease.acquire_pages(SCOPE, keys) == cached_pages)
    assert read_pages(engine.worker, cached_pages) == [1, 2, 3]
    assert_no_leak(pool, engine)


def test_late_allocation_of_a_closed_lease_is_returned(daemon, pool, start_engine):
    engine = start_engine(timeout=0.2)
    wait_until(lambda: engine.lease.spare_page_count == 4)
    with stop_server(daemon):
        assert engine.lease.ensure_spare_pages(20) == 4
        engine.lease.close()
    wait_until(lambda: get_page_counts(pool) == (0, 0, 0))


def test_wait_is_interruptible(daemon, pool, start_engine):
    engine = start_engine(timeout=600)
    keys = make_keys(3)
    engine.release_pages(engine.store_pages(keys))
    previous_handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with stop_server(daemon):
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            with pytest.raises(KeyboardInterrupt):
                engine.lease.acquire_pages(SCOPE, keys)
    finally:
        signal.signal(signal.SIGALRM, previous_handler)
    assert engine.lease.acquire_pages(SCOPE, [b"absent"]) == [0]
    assert engine.lease.held_page_count == 0
    assert_no_leak(pool, engine)


@pytest.mark.parametrize("trigger", [signal.SIGKILL, "restart"])
def test_lease_survives_a_server_replacement(daemon, pool, start_engine, trigger):
    engine = start_engine()
    keys = make_keys(3)
    pages = engine.store_pages(keys)
    replace_server(daemon, trigger)
    assert engine.lease.acquire_pages(SCOPE, keys) == pages
    assert serve_requests(engine, CAPACITY - 3).isdisjoint(pages)
    assert engine.lease.state == "connected"
    assert_no_leak(pool, engine)


def test_message_is_resent_to_the_next_server(daemon, pool, start_engine):
    engine = start_engine(timeout=0.2)
    keys = make_keys(3)
    wait_until(lambda: engine.lease.spare_page_count == 4)
    with stop_server(daemon) as server_pid:
        pages = engine.store_pages(keys)
        assert engine.lease.ensure_spare_pages(10) == 1
        os.kill(server_pid, signal.SIGKILL)
    wait_until(lambda: engine.lease.acquire_pages(SCOPE, keys) == pages)
    assert_no_leak(pool, engine)


def test_released_client_keeps_only_its_own_pages(daemon, pool, start_engine):
    engine = start_engine(spare_pages=8)
    keys = make_keys(3)
    shared_pages = engine.store_pages(keys)
    wait_until(lambda: pool.match(keys=keys, scope=SCOPE) == 3)
    wait_until(lambda: engine.lease.spare_page_count == 8)
    clients = parse_json_output(daemon.run_cli("client", "list", "--json"))
    (client,) = (entry for entry in clients if entry["workers"])
    assert daemon.run_cli("client", "release", client["name"], "--yes").returncode == 0
    engine.wait_for_state("disconnected")
    engine.release_pages(shared_pages)
    other_pages = pool.allocate_pages(CAPACITY)
    time.sleep(TAKEOVER_SECONDS)
    assert engine.lease.ensure_spare_pages(9) == 8
    assert serve_requests(engine, 8).isdisjoint(shared_pages + other_pages)
    engine.worker.detach()
    engine.wait_for_state("worker_lost")
    assert engine.lease.ensure_spare_pages(1) == 0
    wait_until(lambda: get_page_counts(pool) == (len(other_pages), 0, 3))


@pytest.mark.parametrize("cause", ["exit", "kill", "deletion"])
def test_survivors_divide_the_pool(daemon, pool, start_engine, cause):
    first, second = start_engine(), start_engine()
    keys = make_keys(3)
    shared_pages = first.store_pages(keys)
    first.lease.flush()
    wait_until(lambda: pool.match(keys=keys, scope=SCOPE) == 3)
    assert second.lease.acquire_pages(SCOPE, keys) == shared_pages
    private_pages = second.take_pages(5)
    replace_server(daemon)
    if cause == "deletion":
        daemon.connect().delete_pool(POOL_NAME, force=True)
    else:
        daemon.stop(signal.SIGTERM if cause == "exit" else signal.SIGKILL)
    first.wait_for_state("takeover")
    assert first.lease.acquire_pages(SCOPE, keys) == [0, 0, 0]

    first.lease.set_minimum(CAPACITY - 8)
    first.release_pages(shared_pages)
    first.release_pages(first.wait_for_pages(CAPACITY - 8))
    assert serve_requests(first, CAPACITY - 8).isdisjoint(shared_pages + private_pages)
    assert read_pages(second.worker, shared_pages) == [1, 2, 3]

    first.lease.set_minimum(0)
    second.lease.set_minimum(CAPACITY)
    second.release_pages(shared_pages + private_pages)
    first.lease.flush()
    assert sorted(second.wait_for_pages(CAPACITY)) == list(range(1, CAPACITY + 1))
    assert first.lease.ensure_spare_pages(1) == 0


def test_takeover_respects_fences(daemon, pool, start_engine):
    first, second = start_engine(spare_pages=0), start_engine(spare_pages=0)

    def release_in_unfinished_step(pages):
        fence = first.lease.advance_fence()
        first.lease.publish_pages(SCOPE, make_entries(make_keys(len(pages)), pages))
        first.release_pages(pages)
        return fence

    fence = release_in_unfinished_step(first.take_pages(10))
    wait_until(lambda: get_page_counts(pool)[1] == 10)
    daemon.stop()
    time.sleep(TAKEOVER_SECONDS)
    assert second.lease.ensure_spare_pages(1) == 0
    first.worker.signal_fence(fence)
    first.wait_for_state("takeover")
    second.wait_for_state("takeover")

    fence = release_in_unfinished_step(first.take_pages(10))
    time.sleep(0.2)
    assert second.lease.ensure_spare_pages(CAPACITY) == CAPACITY - 10
    first.worker.signal_fence(fence)
    second.wait_for_pages(CAPACITY)


def test_takeover_waits_for_a_worker_without_a_lease(daemon, pool, start_engine):
    engine, other_worker = start_engine(), pool.attach()
    other_pages = pool.allocate_pages(10)
    daemon.stop()
    time.sleep(TAKEOVER_SECONDS)
    assert engine.lease.state == "disconnected"
    assert serve_requests(engine, 4).isdisjoint(other_pages)
    other_worker.detach()
    engine.wait_for_pages(CAPACITY)


def test_pages_of_an_exited_survivor_are_reused(daemon, pool, start_engine):
    engine = start_engine()
    with daemon.spawn_client(ENGINE_SOURCE, POOL_NAME) as process:
        try:
            other_pages = set(map(int, process.stdout.readline().split()))
            daemon.stop()
            engine.wait_for_state("takeover")
            assert serve_requests(engine, CAPACITY - 20).isdisjoint(other_pages)
            assert engine.lease.ensure_spare_pages(CAPACITY) == CAPACITY - 20
        finally:
            process.kill()
    engine.wait_for_pages(CAPACITY)


def test_takeover_uses_only_the_mapped_pages_of_an_elastic_pool(daemon, start_engine):
    pool = daemon.connect().create_pool(POOL_NAME, page_bytes=4096, pages=8, max_pages=64)
    engine = start_engine()
    assert pool.resize(pages=24)
    daemon.stop()
    engine.wait_for_state("takeover")
    assert engine.lease.ensure_spare_pages(64) == 24
    assert serve_requests(engine, 24) == set(range(1, 25))
