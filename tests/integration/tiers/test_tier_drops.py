"""Tests that a scope drop is durable and erases the scope's bytes from every tier."""

import os
from pathlib import Path

import pytest

import kvkeep
from support.daemon.process import replace_server
from support.prefixes import (
    PAGE_BYTES,
    SHAPE,
    count_hit_pages,
    evict_all_pages,
    make_prompt,
    open_host_tier,
    store_prefix,
)


def create_pool(daemon, disk_dir=None, slot_count=64, **options):
    if disk_dir:
        options.update(disk_dir=disk_dir, disk_size=slot_count * PAGE_BYTES)
    return daemon.connect().create_pool("p", shape=SHAPE, dtype="fp16", pages=16, **options)


def store_two_scopes(pool):
    store_prefix(pool, make_prompt(1, 5), "dropped")
    store_prefix(pool, make_prompt(2, 3), "kept")


def count_hits(pool):
    return count_hit_pages(pool, make_prompt(1, 5), "dropped"), count_hit_pages(
        pool, make_prompt(2, 3), "kept"
    )


def count_nonzero_slots(data):
    return sum(any(data[start : start + PAGE_BYTES]) for start in range(0, len(data), PAGE_BYTES))


def count_nonzero_disk_slots(disk_dir):
    return count_nonzero_slots((disk_dir / "kvkeep-p.pages").read_bytes())


def test_drop_counts_and_zeroes_pages_stored_only_in_tiers(isolated_daemon, tmp_path):
    pool = create_pool(isolated_daemon, tmp_path, host_size=64 * PAGE_BYTES)
    store_two_scopes(pool)
    evict_all_pages(pool)
    with open_host_tier(isolated_daemon, slot_count=64) as host_slots:

        def count_slots():
            return count_nonzero_slots(host_slots), count_nonzero_disk_slots(tmp_path)

        assert count_slots() == (8, 8)
        assert [pool.drop_scope(scope) for scope in ("dropped", "dropped", "other")] == [5, 0, 0]
        assert count_slots() == (3, 3)
        assert count_hits(pool) == (0, 3)
        pool.clear()
        assert count_slots() == (0, 0)
    assert not any((tmp_path / "kvkeep-p.index").read_bytes()[64:])


@pytest.mark.parametrize("operation", ["drop_scope", "clear"])
@pytest.mark.parametrize("substitute", ["no disk_dir", "another disk_dir", "other files"])
def test_files_absent_during_drop_apply_it_when_reopened(
    isolated_daemon, tmp_path, substitute, operation
):
    disk_dir, moved = tmp_path / "tier", tmp_path / "moved"
    store_two_scopes(create_pool(isolated_daemon, disk_dir))
    assert isolated_daemon.stop() == 0
    disk_dir.rename(moved)
    isolated_daemon.start()
    substitutes = {"no disk_dir": None, "another disk_dir": tmp_path / "b", "other files": disk_dir}
    pool = create_pool(isolated_daemon, substitutes[substitute])
    if operation == "clear":
        pool.clear()
    else:
        pool.drop_scope("dropped")
    isolated_daemon.connect().delete_pool("p")
    moved.replace(disk_dir)

    pool = create_pool(isolated_daemon, disk_dir)
    kept_count = 0 if operation == "clear" else 3
    assert count_hits(pool) == (0, kept_count)
    pool.sync()
    assert count_nonzero_disk_slots(disk_dir) == kept_count

    store_prefix(pool, make_prompt(1, 5), "dropped")
    evict_all_pages(pool)
    replace_server(isolated_daemon)
    assert count_hits(pool) == (5, kept_count), "the drop was applied a second time"


def test_drop_fails_if_neither_files_nor_log_can_record_it(isolated_daemon, tmp_path):
    assert isolated_daemon.stop() == 0
    isolated_daemon.env["STATE_DIRECTORY"] = "/dev/null/state"
    isolated_daemon.start()
    disk_dir = tmp_path / "tier"
    pool = create_pool(isolated_daemon, disk_dir)
    store_two_scopes(pool)
    disk_dir.rename(tmp_path / "moved")
    disk_dir.touch()
    replace_server(isolated_daemon)
    with pytest.raises(kvkeep.Error, match="disk_dir does not exist") as failure:
        pool.drop_scope("dropped")
    assert str(tmp_path) not in str(failure.value)
    assert count_hits(pool) == (0, 3)

    disk_dir.unlink()
    (tmp_path / "moved").rename(disk_dir)
    assert pool.drop_scope("dropped") == 5
    assert count_nonzero_disk_slots(disk_dir) == 3


def test_deletion_with_unreachable_files_fails_and_invalidates_them(isolated_daemon, tmp_path):
    disk_dir = tmp_path / "tier"
    store_two_scopes(create_pool(isolated_daemon, disk_dir))
    disk_dir.rename(tmp_path / "moved")
    disk_dir.touch()
    replace_server(isolated_daemon)
    with pytest.raises(kvkeep.Error, match="its files remain"):
        isolated_daemon.connect().delete_pool("p")
    assert count_hits(create_pool(isolated_daemon, tmp_path / "moved")) == (0, 0)


def test_deletion_truncates_open_files_that_were_moved(isolated_daemon, tmp_path):
    store_two_scopes(create_pool(isolated_daemon, tmp_path / "tier"))
    (tmp_path / "tier").rename(tmp_path / "moved")
    isolated_daemon.connect().delete_pool("p")
    assert [os.path.getsize(path) for path in (tmp_path / "moved").iterdir()] == [0, 0]


def test_sync_and_drop_write_only_changed_entries(isolated_daemon, tmp_path):
    pool = create_pool(isolated_daemon, tmp_path, slot_count=16_384)  # The index file is 1 MiB.
    io_counters = Path(f"/proc/{isolated_daemon.pid}/io")

    def get_written_bytes():
        return int(io_counters.read_text().split("wchar:")[1].split()[0])

    before = get_written_bytes()
    store_two_scopes(pool)
    pool.drop_scope("dropped")
    pool.sync()
    assert get_written_bytes() - before < 64 << 10


def crash_server_with_moved_files(daemon, disk_dir):
    """Moves the tier's directory and crashes the server. Returns (pool, moved directory)."""
    pool = create_pool(daemon, disk_dir)
    store_two_scopes(pool)
    moved = disk_dir.rename(disk_dir.with_name("moved"))
    replace_server(daemon)
    return pool, moved


def test_deletion_applies_to_files_that_were_absent(isolated_daemon, tmp_path):
    _, moved = crash_server_with_moved_files(isolated_daemon, tmp_path / "tier")
    isolated_daemon.connect().delete_pool("p")
    moved.replace(tmp_path / "tier")
    assert count_hits(create_pool(isolated_daemon, tmp_path / "tier")) == (0, 0)


def test_drop_fails_if_files_are_absent_and_log_is_unavailable(isolated_daemon, tmp_path):
    assert isolated_daemon.stop() == 0
    isolated_daemon.env["STATE_DIRECTORY"] = "/dev/null/state"
    isolated_daemon.start()
    pool, _ = crash_server_with_moved_files(isolated_daemon, tmp_path / "tier")
    with pytest.raises(kvkeep.Error, match="are missing, and there is no drop log"):
        pool.drop_scope("dropped")
