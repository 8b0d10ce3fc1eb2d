"""Tests the allocation, publication, acquisition and release of pages under an engine's keys."""

import numpy as np
import pytest

from support.doc_examples import read_code_blocks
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
    view_pages,
)
from support.waiting import wait_until


def test_another_client_reads_published_pages(daemon, client):
    pool = client.create_pool("raw", page_bytes=65536, size="1GiB")
    worker = pool.attach()
    memory = worker.get_page_buffer()
    assert (memory.dtype, memory.shape) == ("uint8", (pool.stats().capacity + 1, 65536))
    assert (pool.opaque, pool.page_bytes, memory.device) == (True, 65536, daemon.device)
    pages = pool.allocate_pages(2)
    fill_pages(worker, pages, [11, 22])
    pool.publish_pages("scope", [(b"key1", None, pages[0]), (b"key2", b"key1", pages[1])])
    assert (get_page_counts(pool), pool.stats().leased_pages) == ((2, 0, 0), 2)
    pool.release_pages(pages)
    assert get_page_counts(pool) == (0, 0, 2)

    with open_in_new_client(daemon, pool) as other_pool:
        assert other_pool.acquire_pages("other scope", [b"key1", b"key2"]) == [0, 0]
        assert other_pool.acquire_pages("scope", [b"key2", b"key3", b"key1"]) == [
            pages[1],
            0,
            pages[0],
        ]
        assert read_pages(other_pool.attach(), pages) == [11, 22]
        assert get_page_counts(pool) == (2, 0, 0)
    assert get_page_counts(pool) == (0, 0, 2)
    client.delete_pool("raw", force=True)


@pytest.mark.parametrize("daemon", ["cpu"], indirect=True)
def test_guide_example_runs(daemon):
    with daemon.spawn_client(read_code_blocks("docs/guides/page-api.md", "python")[0]) as process:
        assert process.wait(60) == 0


def test_allocation_evicts_in_release_order_and_never_takes_leased_pages(make_opaque_pool):
    pool = make_opaque_pool(pages=6)
    keys = make_keys(6)
    pages = store_pages(pool, keys)
    assert sorted(pool.allocate_pages(2)) == sorted(pages[4:])
    assert pool.acquire_pages(SCOPE, keys[:1]) == pages[:1]
    assert sorted(pool.allocate_pages(100)) == sorted(pages[1:4])
    assert pool.allocate_pages(1) == []
    assert pool.acquire_pages(SCOPE, keys) == [pages[0], 0, 0, 0, 0, 0]


@pytest.mark.parametrize(("hint", "evicted_index"), [("evict_first", 1), ("preempt", 1), (None, 0)])
def test_release_hints_change_eviction_order(make_opaque_pool, hint, evicted_index):
    pool = make_opaque_pool(pages=2)
    pages = pool.allocate_pages(2)
    pool.publish_pages(SCOPE, [(b"a", None, pages[0]), (b"b", None, pages[1])])
    pool.release_pages(pages[:1], preempt=hint == "preempt")
    pool.release_pages(pages[1:], evict_first=hint == "evict_first")
    assert pool.allocate_pages(1) == [pages[evicted_index]]


def test_duplicate_key_keeps_first_page(make_opaque_pool):
    pool = make_opaque_pool()
    first_page, second_page = pool.allocate_pages(2)
    pool.publish_pages(SCOPE, [(b"key", None, first_page)])
    pool.publish_pages(SCOPE, [(b"key", None, second_page)])
    assert get_page_counts(pool) == (2, 0, 0)
    pool.release_pages([first_page, second_page])
    assert get_page_counts(pool) == (0, 0, 1)
    assert pool.acquire_pages(SCOPE, [b"key", b"key"]) == [first_page, first_page]
    pool.release_pages([first_page])
    assert get_page_counts(pool) == (1, 0, 0)


def test_fence_delays_publication_and_release(make_opaque_pool):
    pool = make_opaque_pool(pages=2)
    worker = pool.attach()
    pages = pool.allocate_pages(2)
    pool.publish_pages(SCOPE, [(b"key", None, pages[0])], fence=2)
    pool.release_pages(pages, fence=2**40)
    worker.signal_fence(1)
    assert (pool.match(keys=[b"key"], scope=SCOPE), get_page_counts(pool)) == (0, (0, 2, 0))
    worker.signal_fence(2)
    wait_until(lambda: pool.match(keys=[b"key"], scope=SCOPE) == 1)
    assert pool.allocate_pages(2) == []
    worker.signal_fence(2**40 + 1)
    wait_until(lambda: get_page_counts(pool) == (0, 0, 1))


def test_guaranteed_minimum_stays_cached_until_it_is_leased(daemon, make_opaque_pool):
    pool = make_opaque_pool(pages=8)
    store_pages(pool, make_keys(8))
    pool.reserve_pages(3)
    with open_in_new_client(daemon, pool) as other_pool:
        assert len(other_pool.allocate_pages(8)) == 5
        assert get_page_counts(pool) == (5, 0, 3)
        pages = pool.allocate_pages(8)
        assert len(pages) == 3
        pool.release_pages(pages)
        assert other_pool.allocate_pages(8) == []
        pool.reserve_pages(0)
        assert len(other_pool.allocate_pages(8)) == 3


def test_dropped_scope_excludes_pages_allocated_before_the_drop(make_opaque_pool):
    pool = make_opaque_pool()
    keys = make_keys(3)
    store_pages(pool, keys[:2])
    store_pages(pool, keys[:2], scope="other")
    stale_pages = pool.allocate_pages(1)
    assert pool.drop_scope(SCOPE) == 2
    pool.publish_pages(SCOPE, make_entries(keys[2:], stale_pages))
    pool.release_pages(stale_pages)
    assert pool.acquire_pages(SCOPE, keys) == [0, 0, 0]
    assert pool.match(keys=keys, scope="other") == 2
    assert store_pages(pool, keys) == pool.acquire_pages(SCOPE, keys)


def test_key_lists_match_pin_and_prioritize_sparsely(make_opaque_pool):
    pool = make_opaque_pool(pages=6, page_tokens=16)
    keys = make_keys(6)
    pages = store_pages(pool, keys)
    assert pool.match(keys=[b"absent", keys[5], keys[0]], scope=SCOPE) == 32
    assert pool.prefetch(keys=[b"absent", keys[5]], scope=SCOPE) == 16
    assert pool.pin(keys=[b"absent", keys[5]], scope=SCOPE, seconds=600) == 16
    assert pool.prioritize(keys=[keys[0]], scope=SCOPE, priority=-1) == 16
    assert pool.allocate_pages(1) == pages[:1]
    assert sorted(pool.allocate_pages(6)) == sorted(pages[1:5])
    pool.pin(keys=[b"absent", keys[5]], scope=SCOPE, seconds=0)
    assert pool.allocate_pages(6) == pages[5:]


def test_batch_applies_page_orders_in_sequence(make_opaque_pool):
    pool = make_opaque_pool(pages=3)
    worker = pool.attach()
    keys, pages = make_keys(2), pool.allocate_pages(3)
    batch = pool.batch()
    batch.bind_workers([worker.id])
    batch.reserve_pages(1)
    batch.publish_pages(SCOPE, make_entries(keys, pages[:2]))
    batch.release_pages(pages)
    batch.prefetch(keys=keys, scope=SCOPE)
    acquired = batch.acquire_pages(SCOPE, keys)
    allocated = batch.allocate_pages(3)
    with expect_error("has not been applied"):
        acquired.take()
    assert len(batch) == 7
    batch.send()
    assert (acquired.take(), allocated.take(), len(batch)) == (pages[:2], pages[2:], 0)
    del acquired, allocated
    assert get_page_counts(pool) == (3, 0, 0)


def test_result_that_is_never_taken_releases_its_pages(make_opaque_pool):
    pool = make_opaque_pool()
    store_pages(pool, [b"key"])
    batch = pool.batch()
    batch.acquire_pages(SCOPE, [b"absent", b"key"])
    allocated = batch.allocate_pages(3)
    batch.send()
    assert get_page_counts(pool) == (3, 0, 1)
    del allocated
    assert get_page_counts(pool) == (0, 0, 1)


def test_arguments_may_be_any_sequence_or_array(make_opaque_pool):
    pool = make_opaque_pool()
    digests = np.arange(3 * 32, dtype=np.uint8).reshape(3, 32)
    keys = [row.tobytes() for row in digests]
    pages = pool.allocate_pages(np.int64(3))
    entries = zip(
        digests, [None, *digests[:-1]], np.array(pages), np.ones((3, 1), int), strict=True
    )
    pool.publish_pages(SCOPE, entries, fence=np.uint64(0))
    for converted_keys in (
        tuple(keys),
        iter(keys),
        np.asfortranarray(digests),
        map(bytearray, keys),
        map(memoryview, keys),
    ):
        assert pool.acquire_pages(SCOPE, converted_keys) == pages
    for converted_pages in (tuple(pages), iter(pages), set(pages)):
        pool.release_pages(converted_pages)
    for dtype in (np.int32, np.int64, np.uint16):
        pool.release_pages(np.array(pages, dtype))
    assert get_page_counts(pool) == (0, 0, 3)
    pool.bind_workers(np.array([(worker := pool.attach()).id], np.uint64))
    worker.signal_fence(np.int32(1))


def test_empty_lists_have_no_effect(make_opaque_pool):
    pool = make_opaque_pool()
    pool.publish_pages(SCOPE, [])
    pool.release_pages([])
    assert (pool.allocate_pages(0), pool.acquire_pages(SCOPE, [])) == ([], [])
    assert (pool.match(keys=[], scope=SCOPE), get_page_counts(pool)) == (0, (0, 0, 0))


def test_leases_and_sequences_share_a_model_pool(make_pool, arrays):
    pool = make_pool(pages=4)
    worker = pool.attach()
    pages = store_pages(pool, make_keys(2), worker=worker)
    sequence = pool.admit([], scope=SCOPE)
    step = pool.step([(sequence, 32)])
    rows = arrays.make_array(np.full((32, 2, 16), 5), "fp16")
    with worker.run(step):
        for layer in range(pool.num_layers):
            worker.append(layer, rows, rows)
    step.commit()
    assert pool.acquire_pages(SCOPE, make_keys(2)) == pages
    assert (read_pages(worker, pages), pool.allocate_pages(1)) == ([1, 2], [])
    assert view_pages(worker).shape == (5, pool.page_bytes)
    assert worker.get_page_buffer().data_ptr == worker.pages(0)[0].data_ptr
