"""Tests the persistence of disk tier files, and corrupt files, foreign files and full disks."""

import os
import resource
import signal
import stat
import subprocess

import pytest

import kvkeep
from support.daemon.process import Daemon, replace_server
from support.prefixes import (
    PAGE_BYTES,
    admit_and_write_prompt,
    count_hit_pages,
    evict_all_pages,
    get_tier_status,
    make_prompt,
    store_prefix,
)
from support.waiting import wait_until

HEADER_BYTES = ENTRY_BYTES = 64


def create_pool(daemon, directory, tier_pages=64, **options):
    shape = {"layers": 2, "kv_heads": 2, "head_dim": 16}
    options = {"dtype": "fp16", "pages": 16, "disk_size": tier_pages * PAGE_BYTES, **options}
    return daemon.connect().create_pool("p", shape=shape, disk_dir=directory, **options)


def restart_daemon(daemon):
    assert daemon.stop() == 0
    daemon.start()


def flip_bit(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1]))


def test_private_files_survive_shutdown_until_pool_is_deleted(isolated_daemon, tmp_path):
    directory = tmp_path / "new"
    pool = create_pool(isolated_daemon, directory)
    store_prefix(pool, make_prompt(1, 8), "dropped")
    pool.drop_scope("dropped")
    admit_and_write_prompt(pool, make_prompt(2, 8)).release()  # The shutdown writes the backlog.
    restart_daemon(isolated_daemon)
    modes = {
        path.name: stat.S_IMODE(path.stat().st_mode) for path in (directory, *directory.iterdir())
    }
    assert modes == {"new": 0o700, "kvkeep-p.index": 0o600, "kvkeep-p.pages": 0o600}

    pool = create_pool(isolated_daemon, directory, tier_pages=100, pages=20)
    assert (
        count_hit_pages(pool, make_prompt(1, 8), "dropped"),
        count_hit_pages(pool, make_prompt(2, 8)),
    ) == (0, 8)
    isolated_daemon.connect().delete_pool("p")
    assert list(directory.iterdir()) == []


def test_shutdown_writes_held_pages_that_tier_evicted(isolated_daemon, tmp_path):
    pool = create_pool(isolated_daemon, tmp_path, tier_pages=18, eviction="lru")
    held = admit_and_write_prompt(pool, make_prompt(0, 4))
    for number in range(1, 8):
        admit_and_write_prompt(pool, make_prompt(number, 5)).release()
        wait_until(lambda: get_tier_status(pool, "disk").backlog == 0)
    assert held.length > 0
    restart_daemon(isolated_daemon)
    assert (
        count_hit_pages(create_pool(isolated_daemon, tmp_path, tier_pages=18), make_prompt(0, 4))
        == 4
    )


def test_smaller_tier_keeps_pages_that_fit(isolated_daemon, tmp_path):
    store_prefix(create_pool(isolated_daemon, tmp_path), make_prompt(1, 8))
    restart_daemon(isolated_daemon)
    assert (
        count_hit_pages(create_pool(isolated_daemon, tmp_path, tier_pages=5), make_prompt(1, 8))
        == 5
    )
    assert (tmp_path / "kvkeep-p.pages").stat().st_size == 5 * PAGE_BYTES


@pytest.mark.parametrize(
    ("corrupt_files", "pages"),
    [
        (lambda index_file, pages: flip_bit(pages, 6 * PAGE_BYTES - 1), 5),
        (lambda index_file, pages: os.truncate(pages, 3 * PAGE_BYTES + 100), 3),
        (lambda index_file, pages: pages.unlink(), 0),
        *[
            (
                lambda index_file, pages, offset=offset: flip_bit(
                    index_file, HEADER_BYTES + 4 * ENTRY_BYTES + offset
                ),
                4,
            )
            for offset in (0, 32, 40, 48)
        ],
        (lambda index_file, pages: os.truncate(index_file, HEADER_BYTES + 2 * ENTRY_BYTES + 9), 2),
        (lambda index_file, pages: flip_bit(index_file, 3), 0),
    ],
)
def test_corruption_is_miss_and_is_repaired_by_rewrite(
    isolated_daemon, tmp_path, corrupt_files, pages
):
    store_prefix(create_pool(isolated_daemon, tmp_path), make_prompt(1, 8))
    assert isolated_daemon.stop() == 0
    corrupt_files(tmp_path / "kvkeep-p.index", tmp_path / "kvkeep-p.pages")
    isolated_daemon.start()
    pool = create_pool(isolated_daemon, tmp_path)
    assert count_hit_pages(pool, make_prompt(1, 8)) == pages
    store_prefix(pool, make_prompt(1, 8))
    evict_all_pages(pool)
    assert count_hit_pages(pool, make_prompt(1, 8)) == 8


@pytest.mark.parametrize(
    "pool_options", [{"dtype": "bf16"}, {"layout": "page_major_hnd"}, {"shards": 2}], ids=str
)
def test_incompatible_pool_loads_nothing(isolated_daemon, tmp_path, pool_options):
    store_prefix(create_pool(isolated_daemon, tmp_path), make_prompt(1, 8))
    restart_daemon(isolated_daemon)
    pool = create_pool(isolated_daemon, tmp_path, **pool_options)
    assert (get_tier_status(pool, "disk").stored, pool.match(make_prompt(1, 8), "s")) == (0, 0)


def test_foreign_files_are_rejected_and_unmodified(isolated_daemon, tmp_path):
    index, foreign_file = tmp_path / "kvkeep-p.index", tmp_path / "foreign"
    index.write_text("kvkeep disk tier, format 2\n")
    with pytest.raises(kvkeep.Error, match="format 2, but this kvkeepd reads formats up to 1"):
        create_pool(isolated_daemon, tmp_path)
    index.rename(foreign_file)
    index.symlink_to(foreign_file)
    with pytest.raises(kvkeep.Error, match="symbolic links"):
        create_pool(isolated_daemon, tmp_path)
    assert foreign_file.read_text() == "kvkeep disk tier, format 2\n"

    index.unlink()
    pool = create_pool(isolated_daemon, tmp_path)
    store_prefix(pool, make_prompt(1, 8))
    with Daemon() as second, pytest.raises(kvkeep.Error, match="locked by another daemon"):
        create_pool(second, tmp_path)
    evict_all_pages(pool)
    assert count_hit_pages(pool, make_prompt(1, 8)) == 8


@pytest.mark.parametrize("restarted_process", ["server", "daemon"])
def test_drop_during_missing_directory_applies_when_it_returns(
    isolated_daemon, tmp_path, restarted_process
):
    directory, moved = tmp_path / "tier", tmp_path / "moved"
    pool = create_pool(isolated_daemon, directory)
    store_prefix(pool, make_prompt(1, 8))
    directory.rename(moved)
    directory.touch()
    replace_server(isolated_daemon)
    assert "cannot create the directory disk_dir" in get_tier_status(pool, "disk").problem
    assert pool.drop_scope("s") == 8

    directory.unlink()
    moved.rename(directory)
    if restarted_process == "server":
        replace_server(isolated_daemon)
    else:
        restart_daemon(isolated_daemon)
        pool = create_pool(isolated_daemon, directory)
    assert (get_tier_status(pool, "disk").problem, count_hit_pages(pool, make_prompt(1, 8))) == (
        "",
        0,
    )


@pytest.mark.parametrize("operation", ["drop", "delete"])
def test_unusable_files_are_removed_by_drop_or_deletion(isolated_daemon, tmp_path, operation):
    directory = tmp_path / "tier"
    pool = create_pool(isolated_daemon, directory)
    store_prefix(pool, make_prompt(1, 8))
    os.link(directory / "kvkeep-p.pages", tmp_path / "second name")
    replace_server(isolated_daemon)
    assert "1 hard link" in get_tier_status(pool, "disk").problem
    if operation == "drop":
        pool.drop_scope("s")
    else:
        assert (
            "an unknown amount in its disk tier; pass --yes"
            in isolated_daemon.run_cli("pool", "delete", "p").stderr
        )
        isolated_daemon.connect().delete_pool("p")
    assert list(directory.iterdir()) == []


def test_removed_files_fail_sync_and_replacement_files_are_unmodified(isolated_daemon, tmp_path):
    pool = create_pool(isolated_daemon, tmp_path)
    store_prefix(pool, make_prompt(1, 4))
    for path in tmp_path.iterdir():
        path.unlink()
    with pytest.raises(kvkeep.Error, match="file has been removed"):
        pool.sync()
    with Daemon() as second:
        other_pool = create_pool(second, tmp_path)
        pool.drop_scope("s")
        isolated_daemon.connect().delete_pool("p")
        store_prefix(other_pool, make_prompt(2, 3))
        restart_daemon(second)
        assert count_hit_pages(create_pool(second, tmp_path), make_prompt(2, 3)) == 3


def test_write_failures_affect_only_disk_tier(isolated_daemon, tmp_path):
    pool = create_pool(isolated_daemon, tmp_path, host_size="1MiB")
    store_prefix(pool, make_prompt(1, 4))
    server_pid = isolated_daemon.pid
    resource.prlimit(server_pid, resource.RLIMIT_FSIZE, (6 * PAGE_BYTES, resource.RLIM_INFINITY))
    admit_and_write_prompt(pool, make_prompt(2, 8)).release()
    wait_until(
        lambda: (
            get_tier_status(pool, "disk").failed > 0 and get_tier_status(pool, "disk").backlog == 0
        )
    )
    with pytest.raises(kvkeep.Error, match=r"disk tier of pool p in <disk_dir>.*File too large"):
        pool.sync()
    evict_all_pages(pool)
    assert (
        count_hit_pages(pool, make_prompt(2, 8)),
        get_tier_status(pool, "disk").stored,
        isolated_daemon.pid,
    ) == (8, 6, server_pid)

    resource.prlimit(server_pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    pool.sync()
    assert (get_tier_status(pool, "disk").stored, get_tier_status(pool, "disk").problem) == (12, "")


def test_files_that_cannot_record_drop_are_removed_and_sync_fails(isolated_daemon, tmp_path):
    pool = create_pool(isolated_daemon, tmp_path)
    store_prefix(pool, make_prompt(1, 4))
    for limit in (HEADER_BYTES, resource.RLIM_INFINITY):
        resource.prlimit(
            isolated_daemon.pid, resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY)
        )
        pool.drop_scope("s")
    assert list(tmp_path.iterdir()) == []
    with pytest.raises(kvkeep.Error, match="could not record a drop"):
        pool.sync()
    replace_server(isolated_daemon)
    store_prefix(pool, make_prompt(2, 3))
    assert (get_tier_status(pool, "disk").problem, get_tier_status(pool, "disk").stored) == ("", 3)


@pytest.mark.parametrize("free_pages", [40, 0])
def test_full_disk_only_reduces_tier_capacity(isolated_daemon, tmp_path, free_pages):
    mount = ["mount", "-t", "tmpfs", "-o", f"size={100 * PAGE_BYTES}", "none", tmp_path]
    if subprocess.run(mount, capture_output=True).returncode != 0:
        pytest.skip("needs the right to mount a small file system")
    try:
        (tmp_path / "filler").write_bytes(bytes((100 - free_pages) * PAGE_BYTES))
        pool = create_pool(isolated_daemon, tmp_path)
        status = get_tier_status(pool, "disk")
        assert free_pages * 0.9 <= status.capacity <= free_pages
        assert ("had free space for only" if free_pages else "the disk is full") in status.problem
        admit_and_write_prompt(pool, make_prompt(1, 8)).release()
        assert count_hit_pages(pool, make_prompt(1, 8)) == 8
        assert pool.drop_scope("s") == 8
    finally:
        isolated_daemon.stop(signal.SIGTERM)
        subprocess.run(["umount", tmp_path], check=True)
