"""Tests a worker's mapping of an opaque pool: page 0, scratch memory, resizing and stream order."""

import pytest

from support.arrays import needs_gpu, torch
from support.daemon.process import stop_server
from support.errors import expect_error
from support.opaque_pools import (
    SCOPE,
    fill_pages,
    get_page_counts,
    make_keys,
    read_pages,
    store_pages,
    view_pages,
)
from support.waiting import wait_until

LARGE_PAGE_BYTES = (3 << 20) + 16  # Not a multiple of either device's granularity.
on_gpu_only = pytest.mark.parametrize(
    "daemon", [pytest.param("cuda:0", marks=needs_gpu)], indirect=True
)


@pytest.mark.parametrize("page_bytes", [16, 4096, LARGE_PAGE_BYTES])
def test_only_page_zero_is_private(make_opaque_pool, page_bytes):
    pool = make_opaque_pool(page_bytes=page_bytes, pages=3)
    worker, other_worker = pool.attach(), pool.attach()
    assert sorted(pool.allocate_pages(3)) == [1, 2, 3]
    fill_pages(worker, range(4), [9, 1, 2, 3])
    assert read_pages(other_worker, range(4)) == [0, 1, 2, 3]


def test_shards_have_separate_memory(make_opaque_pool):
    pool = make_opaque_pool(shards=2)
    workers = [pool.attach(shard=shard) for shard in range(2)]
    pages = pool.allocate_pages(1)
    for shard, worker in enumerate(workers):
        fill_pages(worker, pages, [shard + 1])
    assert [read_pages(worker, pages) for worker in workers] == [[1], [2]]


@pytest.mark.parametrize(("page_bytes", "page_count"), [(16, 3), (LARGE_PAGE_BYTES, 23)])
def test_redirected_writes_reach_no_shared_page(make_opaque_pool, page_bytes, page_count):
    pool = make_opaque_pool(page_bytes=page_bytes, pages=page_count)
    worker, other_worker = pool.attach(), pool.attach()
    pages = store_pages(pool, make_keys(page_count), worker=worker)
    expected_values = list(range(1, page_count + 1))
    memory = view_pages(worker)
    with worker.redirect_to_scratch():
        assert int(memory.max()) == 0
        memory[:] = 255
        assert int(memory.min()) == 255
        assert read_pages(other_worker, pages) == expected_values
    assert read_pages(worker, [0, *pages]) == [0, *expected_values]
    memory[pages[0]] = 77
    assert read_pages(worker, pages[:1]) == read_pages(other_worker, pages[:1]) == [77]


def test_redirection_ends_after_an_exception_without_the_daemon(daemon, make_opaque_pool):
    pool = make_opaque_pool()
    worker = pool.attach()
    pages = store_pages(pool, make_keys(2), worker=worker)
    redirection = worker.redirect_to_scratch()
    redirection.__enter__()
    with expect_error("already redirected"), worker.redirect_to_scratch():
        pass
    with expect_error("fence 1 while the pages are redirected"):
        worker.signal_fence(1)
    with stop_server(daemon):
        redirection.__exit__(ValueError, ValueError(), None)
    assert read_pages(worker, pages) == [1, 2]
    worker.signal_fence(1)


def test_page_buffer_follows_resizes(make_opaque_pool):
    pool = make_opaque_pool(page_bytes=LARGE_PAGE_BYTES, pages=2, max_pages=12)
    memory = view_pages(pool.attach())  # The view alone must keep its worker attached.
    other_worker = pool.attach()
    assert pool.resize(pages=12)
    pages = sorted(pool.allocate_pages(12))
    for page in pages:
        memory[page] = page
    assert int(memory[12, -1]) == 12
    assert read_pages(other_worker, pages) == pages == list(range(1, 13))

    # A shrink waits for a leased page, and moves it only after its release.
    pool.publish_pages(SCOPE, [(b"key", None, 12)])
    pool.release_pages(pages[:-1])
    assert not pool.resize(pages=2, timeout=0)
    assert read_pages(other_worker, [12]) == [12]
    pool.release_pages([12])
    wait_until(lambda: not pool.describe().resize.pending)
    [moved_page] = pool.acquire_pages(SCOPE, [b"key"])
    assert moved_page in (1, 2)
    assert read_pages(other_worker, [moved_page]) == [12]


def test_resize_during_redirection_is_applied_afterwards(make_opaque_pool):
    pool = make_opaque_pool(page_bytes=LARGE_PAGE_BYTES, pages=6, max_pages=12)
    worker, other_worker = pool.attach(), pool.attach()
    with worker.redirect_to_scratch():
        assert pool.resize(pages=2)
        assert pool.resize(pages=12)
        pages = store_pages(pool, make_keys(12), worker=other_worker)
        view_pages(worker)[:] = 255
    assert read_pages(worker, pages) == list(range(1, 13))


@on_gpu_only
def test_fence_waits_for_its_stream_and_for_earlier_fences(make_opaque_pool):
    pool = make_opaque_pool()
    worker = pool.attach()
    memory = view_pages(worker)
    pages = pool.allocate_pages(1)
    fill_pages(worker, pages, [1])
    pool.publish_pages(SCOPE, [(b"key", None, pages[0])], fence=2)
    slow_stream, idle_stream = torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(slow_stream):
        torch.cuda._sleep(1_000_000_000)
        memory[pages[0]] = 5
        worker.signal_fence(1)
    worker.signal_fence(2, stream=idle_stream)
    wait_until(lambda: pool.match(keys=[b"key"], scope=SCOPE) == 1)
    assert read_pages(worker, pages) == [5]


@on_gpu_only
def test_detach_waits_for_every_stream(make_opaque_pool):
    pool = make_opaque_pool()
    worker = pool.attach()
    memory = view_pages(worker)
    pages = pool.allocate_pages(1)
    pool.release_pages(pages, fence=1)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(1_000_000_000)
        memory[pages[0]] = 5
    worker.detach()
    assert (stream.query(), get_page_counts(pool)) == (True, (0, 0, 0))


@on_gpu_only
def test_graph_captured_on_scratch_memory_replays_on_the_pool(make_opaque_pool):
    pool = make_opaque_pool()
    worker, other_worker = pool.attach(), pool.attach()
    memory = view_pages(worker)
    pages = pool.allocate_pages(1)
    fill_pages(worker, pages, [1])
    graph = torch.cuda.CUDAGraph()
    with worker.redirect_to_scratch():
        memory[pages[0]].add_(1)
        with torch.cuda.graph(graph):
            memory[pages[0]].add_(1)
        graph.replay()
    graph.replay()
    assert read_pages(other_worker, pages) == [2]
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        memory[pages[0]].add_(1)
        with expect_error("fence 1 on a stream that is capturing"):
            worker.signal_fence(1)


@on_gpu_only
def test_redirection_fits_beside_a_pool_that_fills_the_gpu(make_opaque_pool):
    torch.zeros(1, device="cuda").fill_(1).max().item()
    page_bytes = 8 << 20
    page_count = (torch.cuda.mem_get_info()[0] - (400 << 20)) // page_bytes
    worker = make_opaque_pool(page_bytes=page_bytes, pages=page_count).attach()
    pages = [1, page_count // 2, page_count]
    fill_pages(worker, pages, [1, 2, 3])
    free_bytes = torch.cuda.mem_get_info()[0]
    with worker.redirect_to_scratch():
        fill_pages(worker, pages, [255] * 3)
    assert read_pages(worker, pages) == [1, 2, 3]
    assert torch.cuda.mem_get_info()[0] >= free_bytes - (32 << 20)
