"""Tests kvkeep.PageLease while the daemon is running."""

import contextlib
import itertools

import pytest

from support.engines.lease_engine import LeaseEngine
from support.errors import expect_error
from support.opaque_pools import SCOPE, get_page_counts, make_entries, make_keys, read_pages
from support.waiting import wait_until


@pytest.fixture
def start_engine(daemon, make_opaque_pool):
    """Returns an engine factory. Closing the leases must release every page of their pools."""
    engines = []

    def create_engine(pool, **options):
        engines.append(LeaseEngine(daemon, pool.name, **options))
        return engines[-1]

    with contextlib.ExitStack() as stack:
        yield create_engine
        for engine in engines:
            stack.callback(engine.close)
            engine.lease.close()
        for engine in engines:
            wait_until(lambda engine=engine: get_page_counts(engine.pool)[:2] == (0, 0))


def count_cached_keys(pool, keys, **options):
    return pool.match(keys=keys, scope=SCOPE, **options)


def test_pages_are_shared_after_their_fence(make_opaque_pool, start_engine):
    pool = make_opaque_pool(pages=32)
    writer, reader = start_engine(pool), start_engine(pool)
    keys, pages = make_keys(3), writer.take_pages(3)
    fence = writer.lease.advance_fence()
    writer.lease.publish_pages(SCOPE, make_entries(keys, pages))
    writer.lease.release_pages(pages)
    writer.lease.flush(wait=True)
    assert get_page_counts(pool)[1] == 3
    assert reader.lease.acquire_pages(SCOPE, keys) == [0, 0, 0]
    writer.worker.signal_fence(fence)
    wait_until(lambda: count_cached_keys(pool, keys) == 3)
    assert reader.lease.acquire_pages(SCOPE, [keys[0], b"absent", keys[2]]) == [
        pages[0],
        0,
        pages[2],
    ]
    assert (writer.lease.held_page_count, reader.lease.held_page_count) == (0, 2)


def test_spare_pages_are_refilled_and_a_surplus_is_returned(make_opaque_pool, start_engine):
    pool = make_opaque_pool(pages=64)
    engine = start_engine(pool, spare_pages=8)
    assert (engine.lease.spare_page_count, engine.lease.available_page_count) == (8, 56)
    pages = []
    for _ in range(5):
        pages += engine.lease.take_pages(6)
        wait_until(lambda: engine.lease.spare_page_count == 8)
    assert len(set(pages)) == 30
    fence = engine.lease.advance_fence()
    engine.release_pages(pages)
    # The step that used the pages has not completed, so no other client may get them yet.
    wait_until(lambda: get_page_counts(pool)[0] == 8)
    assert get_page_counts(pool)[1] >= 22
    engine.worker.signal_fence(fence)
    wait_until(lambda: get_page_counts(pool) == (8, 0, 0))


def test_engine_reuses_a_full_pool(make_opaque_pool, start_engine):
    pool = make_opaque_pool(pages=16)
    engine = start_engine(pool)
    for request in range(20):
        keys = make_keys(16, b"request%d/" % request)
        pages = engine.store_pages(keys)
        assert engine.lease.acquire_pages(SCOPE, keys) == pages
        engine.release_pages(pages + pages)


def test_wait_for_an_unsignaled_fence_times_out(make_opaque_pool, start_engine):
    pool = make_opaque_pool(pages=8)
    engine = start_engine(pool, timeout=0.3)
    pages = engine.wait_for_pages(8)
    fence = engine.lease.advance_fence()
    engine.lease.publish_pages(SCOPE, make_entries(make_keys(8), pages))
    engine.lease.flush(wait=True)
    engine.release_pages(pages)
    wait_until(lambda: get_page_counts(pool)[1] == 8)
    assert engine.lease.ensure_spare_pages(8) == 0
    engine.worker.signal_fence(fence)
    assert sorted(engine.wait_for_pages(8)) == sorted(pages)


def test_idle_engine_yields_the_whole_pool(make_opaque_pool, start_engine):
    pool = make_opaque_pool(pages=32)
    engines = [start_engine(pool), start_engine(pool)]
    for engine in engines:
        engine.lease.set_minimum(32)
        pages = engine.wait_for_pages(32)
        engine.lease.set_minimum(0)
        engine.release_pages(pages)


def test_partial_allocations_do_not_deadlock(make_opaque_pool, start_engine):
    pool = make_opaque_pool(pages=32)
    waiting = [start_engine(pool, spare_pages=2) for _ in range(2)]
    for engine in waiting:
        assert engine.lease.ensure_spare_pages(12) >= 12
    for engine in waiting:
        engine.lease.set_minimum(24)
    turns = itertools.cycle(list(waiting))

    def serve_next_engine():
        engine = next(turns)
        if engine in waiting and engine.lease.ensure_spare_pages(24) >= 24:
            engine.lease.set_minimum(0)
            engine.release_pages(engine.lease.take_pages(24))
            waiting.remove(engine)
        return not waiting

    wait_until(serve_next_engine)


def test_prefetch_loads_from_the_host_tier(make_opaque_pool, start_engine):
    pool = make_opaque_pool(pages=16, host_size="8MiB")
    engine = start_engine(pool, spare_pages=0)
    keys = make_keys(6)
    engine.release_pages(engine.store_pages(keys))
    wait_until(lambda: count_cached_keys(pool, keys) == 6)
    assert engine.lease.prefetch_pages(SCOPE, [*keys, b"absent"]).is_done()
    pool.sync()

    def evict_pages():
        engine.release_pages(engine.wait_for_pages(16))
        wait_until(lambda: get_page_counts(pool) == (0, 0, 0))
        assert engine.lease.acquire_pages(SCOPE, keys) == [0] * 6

    evict_pages()
    assert engine.lease.prefetch_pages(SCOPE, keys).wait()
    assert count_cached_keys(pool, keys, resident_only=True) == 6
    evict_pages()
    pages = engine.lease.acquire_pages(SCOPE, keys, resident_only=False)
    assert read_pages(engine.worker, pages) == [1, 2, 3, 4, 5, 6]


def test_prefetch_waits_although_most_of_its_prefix_is_in_use(make_opaque_pool, start_engine):
    pool = make_opaque_pool(pages=16, host_size="8MiB")
    engine = start_engine(pool, spare_pages=0)
    keys = make_keys(14)
    pages = engine.store_pages(keys)
    engine.release_pages(pages[10:])
    wait_until(lambda: count_cached_keys(pool, keys) == 14)
    pool.sync()
    engine.release_pages(engine.wait_for_pages(6))
    wait_until(lambda: get_page_counts(pool) == (10, 0, 0))

    assert engine.lease.prefetch_pages(SCOPE, keys).wait()
    assert all(engine.lease.acquire_pages(SCOPE, keys))


def test_pages_are_cached_after_a_scope_is_dropped(make_opaque_pool, start_engine):
    pool = make_opaque_pool(pages=32)
    engine = start_engine(pool)
    pool.drop_scope(SCOPE)
    keys = make_keys(3)
    pages = engine.store_pages(keys)
    assert engine.lease.acquire_pages(SCOPE, keys) == pages


def test_spare_pages_do_not_block_a_shrink(make_opaque_pool, start_engine):
    pool = make_opaque_pool(pages=64, max_pages=64)
    engine = start_engine(pool)
    engine.release_pages(sorted(engine.take_pages(64), reverse=True))
    assert pool.resize(pages=16)
    assert max(engine.wait_for_pages(16)) == 16


def test_lease_works_on_a_model_pool(make_pool, start_engine):
    engine = start_engine(make_pool())
    keys = make_keys(3)
    pages = engine.store_pages(keys)
    assert engine.lease.acquire_pages(SCOPE, keys) == pages


def test_dropped_lease_returns_its_pages(make_opaque_pool):
    pool = make_opaque_pool(pages=32)
    worker = pool.attach()
    pool.lease([worker.id], spare_pages=4).take_pages(3)
    wait_until(lambda: get_page_counts(pool) == (0, 0, 0))


def test_lease_without_its_worker_has_no_pages(make_opaque_pool, start_engine):
    pool = make_opaque_pool(pages=32)
    engine = start_engine(pool)
    pages = engine.take_pages(2)
    engine.worker.detach()
    engine.wait_for_state("worker_lost")
    engine.release_pages(pages)
    assert engine.lease.ensure_spare_pages(1) == 0
    wait_until(lambda: get_page_counts(pool) == (0, 0, 0))


def test_misuse_is_rejected(make_opaque_pool, start_engine):
    pool = make_opaque_pool(pages=32)
    with expect_error("workers has 0 ids; expected 1"):
        pool.lease([])
    with expect_error("spare_pages is -1"):
        pool.lease([1], spare_pages=-1)
    with expect_error("timeout must be positive and finite, not inf"):
        pool.lease([1], timeout=float("inf"))
    for _ in range(2):
        with expect_error("worker 1"):
            pool.lease([1])
    engine = start_engine(pool)
    lease, (page,) = engine.lease, engine.take_pages(1)
    with expect_error("already created a lease"):
        engine.pool.lease([engine.worker.id])
    with expect_error("cannot take 9 pages"):
        lease.take_pages(9)
    with expect_error("cannot release page 0"):
        lease.release_pages([page, 0])
    with expect_error(f"the key of page {page} has 0 bytes"):
        lease.publish_pages(SCOPE, [(b"", None, page)])
    with expect_error("has 2 tokens; expected none"):
        lease.publish_pages(SCOPE, [(b"key", None, page, [5, 6])])
    with expect_error("page_count is 33; expected 0 to 32"):
        lease.set_minimum(33)
    lease.publish_pages(SCOPE, [(b"key", None, page)])
    with expect_error("257"):
        lease.acquire_pages(SCOPE, [bytes(257)])
    assert lease.acquire_pages(SCOPE, [b"key"]) == [page]
    lease.close()
    lease.release_pages([page])
    assert lease.state == "closed"
    with expect_error("has been closed"):
        lease.ensure_spare_pages(1)
