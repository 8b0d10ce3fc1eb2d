"""Tests that leased pages are neither leaked nor reused too early when a process fails."""

import contextlib
import signal

import pytest

import kvkeep
from support.daemon.process import replace_server, stop_server
from support.errors import expect_error
from support.opaque_pools import (
    SCOPE,
    fill_pages,
    get_page_counts,
    make_entries,
    make_keys,
    open_in_new_client,
    read_pages,
    store_pages,
)
from support.waiting import wait_until

# Evaluates each line of its input, and prints the result.
INTERPRETER_SOURCE = """
import sys
import kvkeep

client = kvkeep.connect()
pool = client.pool(sys.argv[1])
for line in sys.stdin:
    print(eval(line))
"""


class EngineProcess:
    def __init__(self, process):
        self._process = process

    def evaluate(self, expression):
        print(expression, file=self._process.stdin, flush=True)
        return self._process.stdout.readline().strip()

    def attach_worker(self, shard):
        return int(self.evaluate(f"(worker := pool.attach(shard={shard})).id"))

    def kill(self):
        self._process.kill()
        self._process.wait(60)


@pytest.fixture
def start_engine(daemon):
    with contextlib.ExitStack() as stack:

        def start_process(pool):
            process = stack.enter_context(daemon.spawn_client(INTERPRETER_SOURCE, pool.name))
            stack.callback(process.kill)
            return EngineProcess(process)

        yield start_process


def start_ranks(start_engine, pool):
    """Returns one process for each shard, and their worker ids."""
    ranks = [start_engine(pool) for _ in range(pool.shards)]
    return ranks, [rank.attach_worker(shard) for shard, rank in enumerate(ranks)]


def test_fence_waits_for_every_rank(make_opaque_pool, start_engine):
    pool = make_opaque_pool(shards=2)
    ranks, worker_ids = start_ranks(start_engine, pool)
    pool.bind_workers(worker_ids)
    keys, pages = make_keys(2), pool.allocate_pages(3)
    pool.publish_pages(SCOPE, make_entries(keys[:1], pages[:1]), fence=1)
    pool.publish_pages(SCOPE, make_entries(keys[1:], pages[1:2]), fence=2)
    pool.release_pages(pages, fence=2)
    assert ranks[0].evaluate("worker.signal_fence(2)") == "None"
    assert pool.match(keys=keys, scope=SCOPE) == 0
    ranks[1].evaluate("worker.signal_fence(1)")
    wait_until(lambda: pool.match(keys=keys, scope=SCOPE) == 1)
    assert get_page_counts(pool) == (0, 3, 0)
    ranks[1].evaluate("worker.signal_fence(2)")
    wait_until(lambda: get_page_counts(pool) == (0, 0, 2))


def test_pages_of_killed_scheduler_wait_for_its_ranks(make_opaque_pool, start_engine):
    pool = make_opaque_pool(pages=4, shards=2)
    scheduler = start_engine(pool)
    ranks, worker_ids = start_ranks(start_engine, pool)
    scheduler.evaluate(f"pool.bind_workers({worker_ids}), (pages := pool.allocate_pages(4))")
    scheduler.evaluate(f"pool.publish_pages({SCOPE!r}, [(b'written', None, pages[0])])")
    scheduler.evaluate(f"pool.publish_pages({SCOPE!r}, [(b'unwritten', None, pages[1])], fence=1)")
    assert get_page_counts(pool) == (4, 0, 0)
    scheduler.kill()
    wait_until(lambda: get_page_counts(pool) == (0, 4, 0))

    # A rank that has only closed its client can still write through its page buffer.
    ranks[0].evaluate("(memory := worker.get_page_buffer()), client.close()")
    ranks[1].kill()
    wait_until(lambda: worker_ids[1] not in [worker.id for worker in pool.workers()])
    assert (pool.allocate_pages(1), get_page_counts(pool)) == ([], (0, 4, 0))
    assert ranks[0].evaluate("worker.detach()") == "None"
    wait_until(lambda: get_page_counts(pool) == (0, 0, 1))
    assert pool.match(keys=[b"written"], scope=SCOPE) == 1


def test_killed_rank_discards_pending_publications(make_opaque_pool, start_engine):
    pool = make_opaque_pool(shards=2)
    ranks, worker_ids = start_ranks(start_engine, pool)
    pool.bind_workers(worker_ids)
    pages = pool.allocate_pages(2)
    pool.publish_pages(SCOPE, make_entries(make_keys(2), pages), fence=1)
    pool.release_pages(pages, fence=1)
    ranks[1].kill()
    wait_until(lambda: len(pool.workers()) == 1)
    assert get_page_counts(pool) == (0, 2, 0)
    ranks[0].evaluate("worker.signal_fence(1)")
    wait_until(lambda: get_page_counts(pool) == (0, 0, 0))


@pytest.mark.parametrize("max_pages", [None, 32], ids=["fixed", "elastic"])
def test_close_frees_pages_unless_a_page_buffer_exists(daemon, make_opaque_pool, max_pages):
    pool = make_opaque_pool(max_pages=max_pages)
    with open_in_new_client(daemon, pool) as engine_pool:
        worker = engine_pool.attach()
        engine_pool.allocate_pages(2)
    wait_until(lambda: get_page_counts(pool) == (0, 0, 0))
    with expect_error("has detached"):
        worker.get_page_buffer()

    with open_in_new_client(daemon, pool) as engine_pool:
        memory = engine_pool.attach().get_page_buffer()
        engine_pool.allocate_pages(2)
    assert get_page_counts(pool) == (0, 2, 0)
    del memory
    wait_until(lambda: get_page_counts(pool) == (0, 0, 0))


@pytest.mark.parametrize("trigger", [signal.SIGKILL, "restart"])
def test_leases_survive_server_replacement(daemon, make_opaque_pool, trigger):
    pool = make_opaque_pool(pages=8)
    worker = pool.attach()
    cached_keys, pending_keys = make_keys(2, b"cached"), make_keys(2, b"pending")
    cached_pages = store_pages(pool, cached_keys, worker=worker)
    pages = pool.allocate_pages(3)
    fill_pages(worker, pages, [7, 8, 9])
    pool.publish_pages(SCOPE, make_entries(pending_keys, pages[:2]), fence=1)
    pool.release_pages(pages[:2], fence=1)
    pool.reserve_pages(4)

    replace_server(daemon, trigger)
    assert get_page_counts(pool) == (1, 2, 2)
    worker.signal_fence(1)
    wait_until(lambda: get_page_counts(pool) == (1, 0, 4))
    with open_in_new_client(daemon, pool) as other_pool:
        acquired_pages = other_pool.acquire_pages(SCOPE, cached_keys + pending_keys)
        assert acquired_pages == cached_pages + pages[:2]
        assert read_pages(other_pool.attach(), acquired_pages) == [1, 2, 7, 8]
        assert other_pool.allocate_pages(1) == []
    pool.release_pages(pages[2:])
    assert get_page_counts(pool) == (0, 0, 4)


@contextlib.contextmanager
def interrupt_after(seconds):
    previous_handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)


@pytest.mark.parametrize("operation", ["allocate", "acquire"])
def test_interrupted_call_leaks_no_page(daemon, make_opaque_pool, operation):
    pool = make_opaque_pool(pages=2)
    store_pages(pool, make_keys(2))
    with stop_server(daemon), interrupt_after(0.2):
        if operation == "allocate":
            pool.allocate_pages(2)
        else:
            pool.acquire_pages(SCOPE, make_keys(3))
    stats = pool.stats()
    assert (stats.held, stats.evicted_pages + stats.hit_tokens) == (0, 2)


def test_batch_that_timed_out_receives_its_pages_once(daemon, make_opaque_pool):
    with kvkeep.connect(daemon.runtime_dir, timeout=2) as client:
        pool = client.pool(make_opaque_pool().name)
        pool.allocate_pages(0)
        batch = pool.batch()
        allocated = batch.allocate_pages(3)
        with stop_server(daemon), pytest.raises(kvkeep.Error) as error:
            batch.send()
        assert error.value.code == "DEADLINE_EXCEEDED"
        batch.send()
        assert (len(allocated.take()), get_page_counts(pool)) == (3, (3, 0, 0))
