"""Tests that opaque pages pass through the host and disk tiers, and survive a resize."""

import pytest

from support.daemon.process import replace_server
from support.lease_engine import LeaseEngine
from support.page_contents import make_chain_keys
from support.prefixes import get_tier_status
from support.waiting import wait_until

BLOCK_BYTES = 4096
# The last size exceeds one disk request, and is no multiple of a disk block.
PAGE_SIZES = [16, BLOCK_BYTES + 16, 65536, (9 << 20) + 48]


def make_tier_options(tier, directory, page_bytes, page_count):
    if tier == "host":
        return {"host_size": page_count * page_bytes}
    slot_bytes = -(-page_bytes // BLOCK_BYTES) * BLOCK_BYTES
    return {"disk_dir": directory, "disk_size": page_count * slot_bytes}


def create_disk_engine(daemon, directory, page_bytes=BLOCK_BYTES + 16, **options):
    tier_options = {"disk_dir": directory, "disk_size": "1MiB"}
    client = daemon.connect()
    pool = client.create_pool("p", page_bytes=page_bytes, pages=8, **tier_options, **options)
    return LeaseEngine(pool)


def restart_daemon(daemon):
    assert daemon.stop() == 0
    daemon.start()


@pytest.fixture
def make_engine(make_opaque_pool):
    return lambda **options: LeaseEngine(make_opaque_pool(**options))


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("page_bytes", PAGE_SIZES)
@pytest.mark.parametrize("tier", ["host", "disk"])
def test_evicted_pages_are_loaded_exactly(make_engine, tmp_path, tier, page_bytes, shards):
    keys = make_chain_keys(1, 2 if page_bytes > 1 << 20 else 70)
    tier_options = make_tier_options(tier, tmp_path, shards * page_bytes, len(keys))
    engine = make_engine(page_bytes=page_bytes, pages=len(keys), shards=shards, **tier_options)
    engine.store_keys(keys)
    engine.evict_all_pages()
    assert engine.find_hit_keys(keys, resident_only=True) == []
    assert engine.find_hit_keys(keys) == keys
    status = get_tier_status(engine.pool, tier)
    assert (status.saved, status.loaded, status.failed) == (len(keys), len(keys), 0)


def test_lookups_are_sparse_across_pool_and_tier(make_engine):
    engine = make_engine(page_bytes=80, page_tokens=4, pages=8, host_size="4KiB")
    pool, keys = engine.pool, make_chain_keys(1, 6)
    engine.store_keys(keys[1::2])
    engine.evict_all_pages()
    engine.store_keys([keys[2]])
    assert pool.match(keys=keys, scope="s") == 16
    assert pool.match(keys=keys, scope="s", resident_only=True) == 4
    assert pool.prefetch(keys=keys[:4], scope="s") == 12
    wait_until(lambda: pool.match(keys=keys, scope="s", resident_only=True) == 12)
    assert engine.find_hit_keys([*keys, keys[5]]) == [keys[i] for i in (1, 2, 3, 5, 5)]
    assert pool.stats().held == 0


def test_nearly_full_pool_loads_the_first_keys_that_fit(make_engine):
    engine = make_engine(page_bytes=80, pages=8, host_size="4KiB")
    keys = make_chain_keys(1, 8)
    engine.store_keys(keys)
    engine.evict_all_pages()
    engine.pool.allocate_pages(5)
    assert engine.find_hit_keys([b"absent", *keys]) == keys[:3]


def test_pin_loads_pages_and_prevents_their_eviction(make_engine):
    engine = make_engine(page_bytes=80, pages=8, host_size="4KiB")
    keys = make_chain_keys(1, 4)
    engine.store_keys(keys)
    engine.evict_all_pages()
    assert engine.pool.pin(keys=[keys[1], b"absent", keys[3]], scope="s", seconds=600) == 2
    engine.evict_all_pages()
    assert engine.find_hit_keys(keys, resident_only=True) == keys[1::2]


def test_drop_removes_scope_from_every_tier(make_engine, tmp_path):
    tier_options = {"host_size": "4KiB", "disk_dir": tmp_path, "disk_size": "1MiB"}
    engine, keys = make_engine(page_bytes=80, pages=8, **tier_options), make_chain_keys(1, 3)
    for scope in ("dropped", "kept"):
        engine.store_keys(keys, scope)
    assert engine.pool.drop_scope("dropped") == 3
    engine.evict_all_pages()
    assert (engine.find_hit_keys(keys, "dropped"), engine.find_hit_keys(keys, "kept")) == ([], keys)


def test_host_tier_survives_server_crash(isolated_daemon):
    pool = isolated_daemon.connect().create_pool("p", page_bytes=80, pages=8, host_size="4KiB")
    engine, keys = LeaseEngine(pool), make_chain_keys(1, 8)
    engine.store_keys(keys)
    engine.evict_all_pages()
    replace_server(isolated_daemon)
    assert engine.find_hit_keys(keys) == keys


def test_new_daemon_reopens_disk_files_and_misses_only_corrupt_page(isolated_daemon, tmp_path):
    keys = make_chain_keys(1, 5)
    create_disk_engine(isolated_daemon, tmp_path, shards=2).publish_keys(keys)
    restart_daemon(isolated_daemon)  # The shutdown writes the backlog.
    with (tmp_path / "kvkeep-p.pages").open("r+b") as file:
        file.seek(2 * (BLOCK_BYTES + 16) - 1)  # The last byte of slot 0's second shard.
        flipped_byte = file.read(1)[0] ^ 1
        file.seek(-1, 1)
        file.write(bytes([flipped_byte]))
    engine = create_disk_engine(isolated_daemon, tmp_path, shards=2)
    assert engine.find_hit_keys(keys) == keys[1:]


@pytest.mark.parametrize(
    "changes", [{"page_bytes": BLOCK_BYTES + 32}, {"page_tokens": 2}, {"shards": 2}], ids=str
)
def test_disk_files_of_another_geometry_give_no_hits(isolated_daemon, tmp_path, changes):
    keys = make_chain_keys(1, 5)
    create_disk_engine(isolated_daemon, tmp_path).store_keys(keys)
    restart_daemon(isolated_daemon)
    engine = create_disk_engine(isolated_daemon, tmp_path, **changes)
    assert (get_tier_status(engine.pool, "disk").stored, engine.find_hit_keys(keys)) == (0, [])


def test_shrink_waits_for_leased_pages_and_then_relocates_them(make_engine):
    engine = make_engine(page_bytes=(1 << 20) + 16, pages=4, max_pages=40)
    pool, keys = engine.pool, make_chain_keys(1, 3)
    assert pool.resize(pages=40)
    filler_pages = pool.allocate_pages(37)
    pages = engine.publish_keys(keys)
    pool.release_pages(filler_pages)
    assert min(pages) > 4
    assert not pool.resize(pages=4, timeout=0)
    wait_until(lambda: pool.describe().resize.pending_pages == 3)
    engine.assert_pages_match(keys, pages)
    pool.release_pages(pages)
    wait_until(lambda: not pool.describe().resize.pending)
    assert (pool.stats().capacity, engine.find_hit_keys(keys)) == (4, keys)
