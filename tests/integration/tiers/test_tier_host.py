"""Tests the host tier's checksums and its reservation of host memory."""

from pathlib import Path

import pytest

import kvkeep
from support.daemon.process import replace_server
from support.prefixes import (
    PAGE_BYTES,
    SHAPE,
    count_hit_pages,
    evict_all_pages,
    get_tier_status,
    make_prompt,
    open_host_tier,
    store_prefix,
)


def create_pool(daemon, name="p", pages=16, **options):
    return daemon.connect().create_pool(name, shape=SHAPE, dtype="fp16", pages=pages, **options)


@pytest.mark.parametrize("page_count", [8, 600], ids=["one thread", "several threads"])
@pytest.mark.parametrize("restart", [False, True])
def test_corrupt_page_is_miss_until_rewritten(isolated_daemon, page_count, restart):
    pool = create_pool(isolated_daemon, pages=page_count + 1, host_size=1000 * PAGE_BYTES)
    tokens = make_prompt(1, page_count)
    store_prefix(pool, tokens)
    evict_all_pages(pool)
    with open_host_tier(isolated_daemon, slot_count=1000) as slots:
        slots[(page_count - 2) * PAGE_BYTES - 1] ^= 1
    if restart:
        replace_server(isolated_daemon)
    assert count_hit_pages(pool, tokens) == page_count - 3
    assert get_tier_status(pool, "host").failed == 1
    assert "checksum" in get_tier_status(pool, "host").problem

    store_prefix(pool, tokens)
    evict_all_pages(pool)
    assert count_hit_pages(pool, tokens) == page_count


def test_disk_tier_replaces_corrupt_page_and_sync_repairs_it(isolated_daemon, tmp_path):
    pool = create_pool(
        isolated_daemon, host_size=64 * PAGE_BYTES, disk_dir=tmp_path, disk_size="1MiB"
    )
    store_prefix(pool, make_prompt(1, 8))
    evict_all_pages(pool)
    with open_host_tier(isolated_daemon, slot_count=64) as slots:
        slots[0] ^= 1
    assert count_hit_pages(pool, make_prompt(1, 8)) == 8
    pool.sync()
    assert (get_tier_status(pool, "disk").loaded, get_tier_status(pool, "host").stored) == (1, 8)


def test_reserved_memory_counts_against_later_tiers(isolated_daemon):
    available_kib = int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0])
    large_pages = {"layers": 32, "kv_heads": 8, "head_dim": 128}
    client = isolated_daemon.connect()

    def create_tier(name):
        client.create_pool(name, shape=large_pages, pages=2, host_size=available_kib * 1024 // 8)

    with pytest.raises(kvkeep.Error, match="reserved for other host tiers"):
        for number in range(16):
            create_tier(f"p{number}")
    client.delete_pool("p0")
    client.delete_pool("p1")
    create_tier("last")
