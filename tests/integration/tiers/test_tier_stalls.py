"""Tests that a blocked disk affects only its own tier's hits, and that every wait times out."""

import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kvkeep
from support.daemon.process import replace_server, scrape_metrics
from support.daemon.stalled_disk import StalledDisk
from support.prefixes import (
    PAGE_BYTES,
    PAGE_TOKENS,
    SHAPE,
    admit_and_write_prompt,
    assert_rows_match,
    count_hit_pages,
    evict_all_pages,
    get_tier_status,
    make_prompt,
    store_prefix,
)
from support.waiting import wait_until

ENGINE_SOURCE = """
import kvkeep
from support.prefixes import admit_and_write_prompt, make_prompt
pool = kvkeep.connect().pool("p")
sequence = admit_and_write_prompt(pool, make_prompt(9, 3))
pool.admit(make_prompt(1, 8), "s")
"""


@pytest.fixture
def disk(tmp_path):
    return StalledDisk(tmp_path)


@pytest.fixture
def stallable_daemon(disk):
    with disk.start_daemon(metrics="127.0.0.1:0") as running:
        try:
            yield running
        finally:
            disk.end_stall()


@pytest.fixture
def thread_pool(disk):
    with ThreadPoolExecutor() as executor:
        try:
            yield executor
        finally:
            disk.end_stall()


def create_pool(daemon, name, disk_dir):
    options = {"pages": 16, "dtype": "fp16", "disk_dir": disk_dir, "disk_size": 64 * PAGE_BYTES}
    return daemon.connect().create_pool(name, shape=SHAPE, **options)


@pytest.fixture
def pool(stallable_daemon, disk):
    """A pool in which make_prompt(1, 8) is stored only in the disk tier."""
    created = create_pool(stallable_daemon, "p", disk.directory)
    store_prefix(created, make_prompt(1, 8))
    evict_all_pages(created)
    return created


def test_blocked_read_is_miss_and_never_writes_to_pool(disk, pool):
    with disk.stall_operations("read"):
        assert count_hit_pages(pool, make_prompt(1, 8)) == 0
        assert "timed out after 5s" in get_tier_status(pool, "disk").problem
        assert pool.stats().held == 0
        later_sequence = admit_and_write_prompt(pool, make_prompt(2, 7))
    assert wait_until(lambda: count_hit_pages(pool, make_prompt(1, 8))) == 8, (
        "the timeout must not discard stored pages"
    )
    assert_rows_match(pool, later_sequence, make_prompt(2, 7))


def test_killed_engine_holds_no_page_while_its_read_is_blocked(stallable_daemon, disk, pool):
    with disk.stall_operations("read"), stallable_daemon.spawn_client(ENGINE_SOURCE) as engine:
        wait_until(disk.has_blocked)
        engine.kill()
        wait_until(lambda: pool.stats().held == 0)
        assert get_tier_status(pool, "disk").problem == "", (
            "the read must be cancelled before its timeout"
        )


@pytest.mark.parametrize("operation", ["prefetch", "admit", "pin"])
def test_step_preempts_pages_of_blocked_load(stallable_daemon, disk, pool, thread_pool, operation):
    load = getattr(stallable_daemon.connect().pool("p"), operation)
    keywords = {"seconds": 60} if operation == "pin" else {}
    worker, sequence = pool.attach(external_writes=True), pool.admit([], "decode")
    with disk.stall_operations("read"):
        loading = thread_pool.submit(load, make_prompt(1, 8), "s", **keywords)
        wait_until(disk.has_blocked)
        assert pool.stats().held == 8
        step = pool.step([(sequence, 16 * PAGE_TOKENS)])
        loading.result()
    with worker.run(step):
        pass
    step.commit()
    sequence.release()
    assert count_hit_pages(pool, make_prompt(1, 8)) == 8


def test_drop_discards_queued_and_running_loads(disk, pool):
    for number in range(2, 10):
        store_prefix(pool, make_prompt(number, 1))
    store_prefix(pool, make_prompt(10, 1), "kept")
    evict_all_pages(pool)
    with disk.stall_operations("read"):
        for number in range(1, 10):
            pool.prefetch(make_prompt(number, 8), "s")
        wait_until(disk.has_blocked)
        assert pool.drop_scope("s") == 16
    pool.prefetch(make_prompt(10, 1), "kept")
    wait_until(lambda: pool.match(make_prompt(10, 1), "kept", resident_only=True))
    wait_until(lambda: pool.stats().held == 0)
    assert pool.stats().cached == 1


@pytest.mark.parametrize(("count", "token_count"), [(1100, 129), (40, 1 << 20)])
def test_queued_prefetches_are_limited_in_count_and_bytes(
    stallable_daemon, disk, count, token_count
):
    options = {"disk_dir": disk.directory, "disk_size": "1MiB", "max_tokens": 1 << 20}
    pool = stallable_daemon.connect().create_pool(
        "p", shape=SHAPE, dtype="fp16", pages=16, **options
    )
    store_prefix(pool, make_prompt(0, 8))
    evict_all_pages(pool)
    batch = pool.batch()
    for _ in range(count):
        batch.prefetch(np.arange(token_count), "s")
    with (
        disk.stall_operations("read"),
        pytest.raises(kvkeep.Error, match="cannot queue the prefetch"),
    ):
        batch.send()
    wait_until(lambda: count_hit_pages(pool, make_prompt(0, 8)) == 8)


def test_blocked_write_fails_sync_and_drop_and_blocks_no_other_call(
    stallable_daemon, disk, pool, thread_pool, tmp_path
):
    with disk.stall_operations("write"):
        admit_and_write_prompt(pool, make_prompt(2, 4), "kept").release()
        wait_until(disk.has_blocked)
        syncing = thread_pool.submit(stallable_daemon.connect().pool("p").sync)
        dropping = thread_pool.submit(stallable_daemon.connect().pool("p").drop_scope, "s")
        store_prefix(
            create_pool(stallable_daemon, "other", tmp_path / "healthy"), make_prompt(3, 2)
        )
        stallable_daemon.connect().delete_pool("other")
        assert scrape_metrics(stallable_daemon)
        assert count_hit_pages(pool, make_prompt(2, 4), "kept") == 4
        assert not syncing.done()
        for call in (syncing, dropping):
            with pytest.raises(kvkeep.Error, match="timed out after 20s") as failure:
                call.result()
            assert str(disk.directory) not in str(failure.value)
        assert pool.match(make_prompt(1, 8), "s") == 0
    wait_until(lambda: thread_pool.submit(pool.sync).exception() is None)
    assert get_tier_status(pool, "disk").stored == 4


def test_pool_deletion_cancels_waits_for_disk(stallable_daemon, disk, pool, thread_pool):
    with disk.stall_operations("sync"):
        syncing = thread_pool.submit(pool.sync)
        wait_until(disk.has_blocked)
        stallable_daemon.connect().delete_pool("p")
        with pytest.raises(kvkeep.Error, match="has been deleted"):
            syncing.result()
    assert list(disk.directory.iterdir()) == []


def test_blocked_creation_and_deletion_time_out_without_blocking_others(
    stallable_daemon, disk, pool, thread_pool, tmp_path
):
    with disk.stall_operations("remove", "stat"):
        deleting = thread_pool.submit(stallable_daemon.connect().delete_pool, "p")
        wait_until(disk.has_blocked)
        creating = thread_pool.submit(create_pool, stallable_daemon, "blocked", disk.directory)
        create_pool(stallable_daemon, "other", tmp_path / "healthy")
        assert not deleting.done()
        with pytest.raises(kvkeep.Error, match="timed out"):
            creating.result()
        with pytest.raises(kvkeep.Error, match=r"its files remain.*timed out"):
            deleting.result()
    assert stallable_daemon.connect().pools() == ["other"]


def test_recovery_skips_blocked_disk_and_attaches_it_later(stallable_daemon, disk, pool):
    with disk.stall_operations("open"):
        replace_server(stallable_daemon, signal.SIGKILL)
        assert get_tier_status(pool, "disk").problem != ""
        admit_and_write_prompt(pool, make_prompt(2, 3)).release()
    wait_until(lambda: get_tier_status(pool, "disk").stored == 11)
    assert count_hit_pages(pool, make_prompt(1, 8)) == 8
