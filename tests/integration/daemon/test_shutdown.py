"""Tests that every graceful shutdown writes the whole disk backlog, or exits with an error."""

import os
import resource
import signal

import pytest

from support.daemon.process import Daemon
from support.prefixes import PAGE_BYTES, SHAPE, admit_and_write_prompt, count_hit_pages, make_prompt
from support.procfs import get_process_state, stop_process
from support.waiting import wait_until

PAGE_COUNT = 2000
TOKENS = make_prompt(1, PAGE_COUNT)


def create_pool(daemon, name="p"):
    capacity = PAGE_COUNT + 8
    disk = {"disk_dir": str(daemon.directory / "disk"), "disk_size": capacity * PAGE_BYTES}
    options = {"dtype": "fp16", "pages": capacity, "max_tokens": len(TOKENS), **disk}
    return daemon.connect().create_pool(name, shape=SHAPE, **options)


def fail_disk_writes(server_pid):
    """Makes the disk writes of `server_pid` fail, so that the next server inherits the backlog."""
    resource.prlimit(server_pid, resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))


def count_pages_on_disk(daemon, name="p"):
    """Starts a new daemon, and returns the number of pages that it loads from the disk tier."""
    daemon.start()
    if "keeper" in daemon.command:
        daemon.start_server()
    return count_hit_pages(create_pool(daemon, name), TOKENS)


def signal_keeper(keeper_pid, server_pid):
    os.kill(keeper_pid, signal.SIGTERM)


def signal_server_then_keeper(keeper_pid, server_pid):
    stop_process(keeper_pid)
    os.kill(server_pid, signal.SIGTERM)
    os.kill(keeper_pid, signal.SIGTERM)
    os.kill(keeper_pid, signal.SIGCONT)


def interrupt_keeper_and_server(keeper_pid, server_pid):
    os.kill(server_pid, signal.SIGINT)
    os.kill(keeper_pid, signal.SIGINT)


def signal_keeper_of_stopped_server(keeper_pid, server_pid):
    stop_process(server_pid)
    os.kill(keeper_pid, signal.SIGTERM)


def signal_keeper_during_restart(keeper_pid, server_pid):
    os.kill(server_pid, signal.SIGUSR1)
    os.kill(keeper_pid, signal.SIGTERM)


@pytest.mark.parametrize(
    "send_signals",
    [
        signal_keeper,
        signal_server_then_keeper,
        interrupt_keeper_and_server,
        signal_keeper_of_stopped_server,
        signal_keeper_during_restart,
    ],
)
def test_backlog_is_written_for_any_signal_order(send_signals):
    with Daemon() as daemon:
        server_pid = daemon.pid
        sequence = admit_and_write_prompt(create_pool(daemon), TOKENS)
        send_signals(daemon.process.pid, server_pid)
        assert daemon.process.wait(60) == 0, daemon.read_log()
        del sequence
        assert count_pages_on_disk(daemon) == PAGE_COUNT


def test_shutdown_without_server_starts_one_to_flush_every_pool():
    with Daemon() as daemon:
        pools, server_pid = [create_pool(daemon, name) for name in "pq"], daemon.pid
        fail_disk_writes(server_pid)
        for pool in pools:
            admit_and_write_prompt(pool, TOKENS).release()
        stop_process(daemon.process.pid)
        os.kill(server_pid, signal.SIGKILL)
        daemon.process.terminate()
        assert daemon.stop(signal.SIGCONT) == 0, daemon.read_log()
        assert count_pages_on_disk(daemon) == PAGE_COUNT
        assert count_hit_pages(create_pool(daemon, "q"), TOKENS) == PAGE_COUNT


@pytest.mark.parametrize("first_role", ["keeper", "server"])
def test_backlog_is_written_whichever_role_stops_first(first_role):
    with Daemon(arguments=["--role", "keeper"]) as daemon:
        supervisor = daemon.start_server()
        admit_and_write_prompt(create_pool(daemon), TOKENS).release()
        if first_role == "server":
            supervisor.terminate()
            assert supervisor.wait(60) == 0
        # SIGKILL prevents the keeper from masking a server that did not flush.
        assert daemon.stop(signal.SIGKILL if first_role == "server" else signal.SIGTERM) <= 0
        supervisor.wait(60)
        assert count_pages_on_disk(daemon) == PAGE_COUNT


@pytest.mark.parametrize("survivor", ["keeper", "supervisor"])
def test_either_role_writes_backlog_of_killed_server(survivor):
    with Daemon(arguments=["--role", "keeper"]) as daemon:
        supervisor = daemon.start_server()
        pool, server_pid = create_pool(daemon), daemon.pid
        fail_disk_writes(server_pid)
        admit_and_write_prompt(pool, TOKENS).release()
        stop_process(supervisor.pid)
        os.kill(server_pid, signal.SIGKILL)
        wait_until(lambda: get_process_state(server_pid) == "Z")
        if survivor == "keeper":
            supervisor.kill()
            assert daemon.stop() == 0, daemon.read_log()
        else:
            supervisor.terminate()
            supervisor.send_signal(signal.SIGCONT)
            assert supervisor.wait(60) == 0, daemon.read_log()
            daemon.stop(signal.SIGKILL)
        assert count_pages_on_disk(daemon) == PAGE_COUNT


def test_failed_flush_gives_nonzero_exit_code():
    with Daemon() as daemon:
        pool = create_pool(daemon)
        # RLIMIT_FSIZE also applies to the log file, so the limit must exceed the log's size.
        resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))
        admit_and_write_prompt(pool, TOKENS).release()
        assert daemon.stop() == 1
        daemon.wait_for_log("pool p: cannot write the disk backlog")
