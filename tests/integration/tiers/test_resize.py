"""Tests that elastic pools grow and shrink under live workers, and that memory is freed."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest

import kvkeep
from support.arrays import needs_gpu, torch
from support.daemon.process import replace_server
from support.prefixes import (
    PAGE_BYTES,
    PAGE_TOKENS,
    admit_and_write_prompt,
    assert_rows_match,
    count_hit_pages,
    make_prompt,
    make_rows,
    store_prefix,
)
from support.waiting import wait_until

# With the default page size, a whole test pool would fit in one GPU memory chunk.
LARGE_SHAPE = {"layers": 2, "kv_heads": 32, "head_dim": 256, "rotary_dim": 16}
LARGE_PAGE_BYTES = PAGE_BYTES * 256

IDLE_WORKER_SOURCE = """
import sys, kvkeep
worker = kvkeep.connect().pool(sys.argv[1]).attach()
print("attached")
input()
"""


@pytest.fixture
def make_elastic_pool(make_pool):
    return lambda pages: make_pool(shape=LARGE_SHAPE, pages=pages, max_pages=100)


def prefill_sequence(pool, worker, arrays, tokens):
    seq = pool.admit(tokens, "s")
    step = pool.step([(seq, len(tokens) - seq.cached_tokens)])
    keys, values = make_rows(pool, tokens[seq.cached_tokens :])
    with worker.run(step):
        for layer in range(pool.num_layers):
            worker.append(layer, *(arrays.make_array(x[layer], "fp16") for x in (keys, values)))
    step.commit()
    return seq


def count_mapped_bytes(pid):
    """Returns the total size of the process's writable mappings of kvkeep shared memory."""
    lines = [line.split() for line in Path(f"/proc/{pid}/maps").read_text().splitlines()]
    spans = [line[0].split("-") for line in lines if "memfd:kvkeep" in line[-2] and "w" in line[1]]
    return sum(int(end, 16) - int(begin, 16) for begin, end in spans)


@pytest.mark.parametrize("launch", ["worker", "daemon"])
def test_worker_uses_new_pages_at_unchanged_addresses(make_elastic_pool, arrays, launch):
    pool = make_elastic_pool(8)
    worker = pool.attach(launch)
    address = worker.pages(1)[0].data_ptr
    first = prefill_sequence(pool, worker, arrays, make_prompt(1, 5))
    with pytest.raises(kvkeep.OutOfPages):
        prefill_sequence(pool, worker, arrays, make_prompt(2, 20))

    for number in (2, 3):  # The second iteration maps new chunks at the same addresses.
        assert pool.resize(pages=30)
        assert pool.stats().capacity == 30
        second = prefill_sequence(pool, worker, arrays, make_prompt(number, 20))
        assert_rows_match(pool, second, make_prompt(number, 20))
        second.release()
        assert pool.resize(9 * LARGE_PAGE_BYTES)
        assert pool.stats().capacity == 8
    assert_rows_match(pool, first, make_prompt(1, 5))
    assert worker.pages(1)[0].data_ptr == address
    # Reading a page that has no backing chunk must not fault.
    assert arrays.to_numpy(worker.pages(1)[0][90]).shape == (PAGE_TOKENS, 32, 256)


def test_shrink_frees_memory_in_daemon_and_idle_worker(daemon, client, make_elastic_pool):
    pool = make_elastic_pool(100)
    with daemon.spawn_client(IDLE_WORKER_SOURCE, pool.name) as engine:
        assert engine.stdout.readline() == "attached\n"

        def get_used_bytes():
            if daemon.device == "cpu":
                return np.array([count_mapped_bytes(engine.pid), count_mapped_bytes(daemon.pid)])
            return np.array([-client.status().devices[0].free_bytes])

        before, reported_bytes = get_used_bytes(), pool.describe().memory_bytes
        assert pool.resize(pages=10)
        assert reported_bytes - pool.describe().memory_bytes >= 86 * LARGE_PAGE_BYTES
        assert all(before - get_used_bytes() >= 86 * LARGE_PAGE_BYTES)
        engine.communicate("\n")


def test_shrink_keeps_recent_and_pinned_prefixes_at_any_page_index(make_pool):
    pool = make_pool(pages=60, max_pages=60, eviction="lru")
    for number in range(5):
        store_prefix(pool, make_prompt(number, 10))
    assert pool.pin(make_prompt(2, 10), "s", seconds=600) == 10 * PAGE_TOKENS
    assert pool.resize(pages=35)
    stats = pool.stats()
    assert (stats.capacity, stats.held, stats.cached) == (35, 10, 25)
    assert [count_hit_pages(pool, make_prompt(number, 10)) for number in range(5)] == [
        0,
        5,
        10,
        10,
        10,
    ]


def test_shrink_waits_for_sequences_and_survives_server_replacement(daemon, make_pool):
    pool = make_pool(pages=60, max_pages=60)
    low, high = (
        admit_and_write_prompt(pool, make_prompt(1, 19)),
        admit_and_write_prompt(pool, make_prompt(2, 9)),
    )
    low.release()
    assert not pool.resize(pages=20, timeout=0.05)
    for trigger in (signal.SIGKILL, signal.SIGHUP):
        replace_server(daemon, trigger)
        status = pool.describe()
        assert (status.resize.pending_pages, status.stats.capacity) == (10, 30)
        assert_rows_match(pool, high, make_prompt(2, 9))
    later_sequence = pool.admit(make_prompt(2, 9), "s")
    assert later_sequence.cached_tokens == 9 * PAGE_TOKENS
    high.release()
    wait_until(lambda: not pool.describe().resize.pending)
    assert pool.stats().capacity == 20
    assert_rows_match(pool, later_sequence, make_prompt(2, 9))


def test_stopped_worker_blocks_resize_until_it_resumes_or_dies(daemon, make_elastic_pool):
    pool = make_elastic_pool(10)
    with daemon.spawn_client(IDLE_WORKER_SOURCE, pool.name) as engine:
        assert engine.stdout.readline() == "attached\n"

        def suspend_engine():
            engine.send_signal(signal.SIGSTOP)
            os.waitid(os.P_PID, engine.pid, os.WSTOPPED)

        try:
            suspend_engine()
            assert not pool.resize(pages=50, timeout=0.1)
            replace_server(daemon)
            assert (pool.describe().resize.pending_workers, pool.stats().capacity) == (1, 10)
            engine.send_signal(signal.SIGCONT)
            wait_until(lambda: pool.stats().capacity == 50)
            suspend_engine()
            assert not pool.resize(pages=5, timeout=0.1)
            assert (pool.describe().resize.pending_workers, pool.stats().capacity) == (1, 5)
        finally:
            engine.kill()
    wait_until(lambda: not pool.describe().resize.pending)


def test_worker_unmaps_chunks_only_between_steps(make_elastic_pool):
    pool = make_elastic_pool(50)
    worker = pool.attach()
    with worker.dry_run():
        assert not pool.resize(pages=5, timeout=0.1)
    wait_until(lambda: not pool.describe().resize.pending)


@needs_gpu
def test_graph_captured_during_resize_replays_correctly(daemon, make_elastic_pool, arrays):
    if daemon.device == "cpu":
        pytest.skip("needs the cuda device")
    pool = make_elastic_pool(4)
    worker = pool.attach()
    tokens = make_prompt(1, 20)
    keys, values = (arrays.make_array(part, "fp16") for part in make_rows(pool, tokens))
    with worker.dry_run():
        worker.append(0, keys[0], values[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        worker.append(0, keys[0], values[0])
        assert pool.resize(pages=40)
        worker.append(1, keys[1], values[1])
    seq = pool.admit(tokens, "s")
    step = pool.step([(seq, len(tokens))])
    with worker.run(step):
        graph.replay()
    step.commit()
    assert_rows_match(pool, seq, tokens)


def test_invalid_resize_is_rejected(make_pool):
    with pytest.raises(kvkeep.Error, match="created without a max_size"):
        make_pool().resize(pages=8)
    with pytest.raises(kvkeep.Error, match="only a page-major pool"):
        make_pool(max_pages=100, layout="layer_major")
    with pytest.raises(kvkeep.Error, match="64 pages; expected at most max_pages=10"):
        make_pool(max_pages=10)
    pool = make_pool(size="64KiB", max_size="1MiB")
    for size in ("2MiB", "1KiB"):
        with pytest.raises(kvkeep.Error, match=r"from 1 to 255 pages \(8 KiB to 1 MiB\)"):
            pool.resize(size)
    with pytest.raises(kvkeep.Error, match="exactly one of `size` and `pages`"):
        pool.resize()
    assert (pool.stats().capacity, pool.describe().resize.pending) == (15, False)


def test_growth_beyond_free_memory_changes_nothing(daemon, client, make_pool):
    pool = make_pool(shape=LARGE_SHAPE, pages=4, max_size="100%")
    before = pool.describe()
    if daemon.device == "cpu":  # Shared memory counts as used only after it is written.
        filler = np.asarray(client.buffer((before.memory_bytes // 3,), "fp32"))
        filler[::1024] = 1
    with pytest.raises(kvkeep.Error, match=r"cannot allocate .* free of"):
        pool.resize("100%")
    assert pool.describe() == before
