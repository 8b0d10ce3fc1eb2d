"""Tests the replacement of a killed server that cannot exit, as in uninterruptible I/O."""

import contextlib
import ctypes
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import kvkeep
from support.arrays import DEVICES, create_backend
from support.daemon.long_launch import LongLaunch
from support.daemon.process import Daemon
from support.prefixes import (
    PAGE_BYTES,
    SHAPE,
    count_hit_pages,
    create_pool_with_prefix,
    evict_all_pages,
    get_tier_status,
    make_prompt,
    store_prefix,
)
from support.waiting import wait_until

PTRACE_DETACH, PTRACE_SEIZE, PTRACE_O_TRACEEXIT, WAIT_FOR_THREADS = 17, 0x4206, 0x40, 0x40000000


@contextlib.contextmanager
def block_thread_exit(pid):
    """Suspends one thread of `pid` when it exits, so the process keeps descriptors and locks."""
    ptrace = ctypes.CDLL(None).ptrace
    thread = next(
        int(task.name)
        for task in Path(f"/proc/{pid}/task").iterdir()
        if int(task.name) != pid and (task / "comm").read_text() == "kvkeepd-server\n"
    )
    if ptrace(PTRACE_SEIZE, thread, None, ctypes.c_void_p(PTRACE_O_TRACEEXIT)) != 0:
        pytest.skip("needs ptrace")
    try:
        yield
    finally:
        os.kill(pid, signal.SIGKILL)
        while os.WIFSTOPPED(os.waitpid(thread, WAIT_FOR_THREADS)[1]):
            if ptrace(PTRACE_DETACH, thread, None, None) == 0:
                break


def count_server_starts(daemon):
    return daemon.read_log().count("serving in")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("role", ["all", "keeper"])
def test_successor_serves_and_attaches_disk_tier_after_exit(tmp_path, role, device):
    with Daemon(device, arguments=["--role", role]) as daemon:
        if role == "keeper":
            daemon.start_server()
        options = {"pages": 16, "disk_dir": tmp_path, "disk_size": 64 * PAGE_BYTES}
        pool = daemon.connect().create_pool("p", shape=SHAPE, dtype="fp16", **options)
        store_prefix(pool, make_prompt(1, 8))
        evict_all_pages(pool)
        store_prefix(pool, make_prompt(2, 3))
        old_pid = daemon.pid
        with block_thread_exit(old_pid):
            os.kill(old_pid, signal.SIGKILL)
            wait_until(lambda: count_server_starts(daemon) == 2, 60)
            daemon.wait_for_log("its process has not exited")
            pool = daemon.connect().pool("p")
            assert count_hit_pages(pool, make_prompt(2, 3)) == 3
            assert count_hit_pages(pool, make_prompt(1, 8)) == 0
            assert get_tier_status(pool, "disk").problem
        wait_until(lambda: not get_tier_status(pool, "disk").problem)
        assert count_hit_pages(pool, make_prompt(1, 8)) == 8
        wait_until(lambda: not Path(f"/proc/{old_pid}").exists())


@pytest.mark.parametrize("device", DEVICES)
def test_successor_waits_for_exit_only_if_server_was_killed_during_gpu_work(device):
    arrays = create_backend(device)
    with Daemon(device) as daemon, daemon.connect() as client, ThreadPoolExecutor(1) as executor:
        pool = create_pool_with_prefix(daemon)
        launch = LongLaunch(client, arrays)
        query = arrays.make_zero_array(launch.query_shape)
        old_pid = daemon.pid
        with block_thread_exit(old_pid):
            launch_future = executor.submit(launch.run_step, query)
            wait_until(launch.has_started)
            os.kill(old_pid, signal.SIGKILL)
            if device == "cpu":
                wait_until(lambda: count_server_starts(daemon) == 2)
            else:
                daemon.wait_for_log("terminated with 1 GPU operations in flight")
                time.sleep(3)  # The supervisor checks the terminated server once a second.
                assert "continuing without it" not in daemon.read_log()
                assert count_server_starts(daemon) == 1
        wait_until(lambda: count_server_starts(daemon) == 2, 60)
        assert isinstance(launch_future.exception(60), kvkeep.Error)
        assert launch.pool.match(launch.tokens, "s") == 0
        assert count_hit_pages(pool, make_prompt(1, 3)) == 3
