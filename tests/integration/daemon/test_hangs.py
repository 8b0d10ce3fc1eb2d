"""Tests the replacement of stopped and hung servers, and operation with a stopped keeper."""

import ctypes
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import kvkeep
from support.daemon.process import Daemon, replace_server
from support.prefixes import count_hit_pages, create_pool_with_prefix, make_prompt
from support.procfs import get_process_state, stop_process
from support.waiting import wait_until

HANG_TIMEOUT_SECONDS = 15
PTRACE_SEIZE, PTRACE_INTERRUPT, WAIT_FOR_THREADS = 0x4206, 0x4207, 0x40000000


def check_stopped_server_is_replaced(daemon):
    pool, server_pid = create_pool_with_prefix(daemon), daemon.pid
    stop_process(server_pid)
    doctor = daemon.run_cli("doctor")
    assert doctor.returncode == 1
    assert f"the server (pid {server_pid}) is stopped" in doctor.stdout
    assert count_hit_pages(pool, make_prompt(1, 3)) == 3
    assert daemon.pid != server_pid
    daemon.wait_for_log(f"server {server_pid} is stopped or hung")


def check_replacement_with_combined_roles():
    with Daemon() as daemon:
        check_stopped_server_is_replaced(daemon)


def check_replacement_with_separate_roles():
    with Daemon(arguments=["--role", "keeper"]) as daemon:
        daemon.start_server()
        check_stopped_server_is_replaced(daemon)


def check_standby_replaces_stopped_server_and_supervisor():
    with Daemon(arguments=["--role", "keeper"]) as daemon:
        supervisor = daemon.start_server()
        pool = create_pool_with_prefix(daemon)
        for pid in (supervisor.pid, daemon.pid):
            stop_process(pid)
        daemon.start_server()
        assert count_hit_pages(pool, make_prompt(1, 3)) == 3


def check_server_with_hung_polling_thread_is_replaced():
    with Daemon() as daemon:
        pool, server_pid = create_pool_with_prefix(daemon), daemon.pid
        ptrace = ctypes.CDLL(None).ptrace
        threads = [
            int(task.name)
            for task in Path(f"/proc/{server_pid}/task").iterdir()
            if int(task.name) != server_pid
            and (task / "comm").read_text() not in ("watchdog\n", "log\n")
        ]
        threads = [thread for thread in threads if ptrace(PTRACE_SEIZE, thread, None, None) == 0]
        if not threads:
            pytest.skip("needs ptrace")
        try:
            for thread in threads:
                ptrace(PTRACE_INTERRUPT, thread, None, None)
            assert f"the server (pid {server_pid}) is hung" in daemon.run_cli("doctor").stdout
            daemon.wait_for_log(f"server {server_pid} is hung")
        finally:
            os.kill(server_pid, signal.SIGKILL)
            for thread in threads:
                while os.WIFSTOPPED(os.waitpid(thread, WAIT_FOR_THREADS)[1]):
                    pass
        assert count_hit_pages(pool, make_prompt(1, 3)) == 3


def check_suspended_daemon_keeps_its_server():
    with Daemon() as daemon:
        pool, server_pid = create_pool_with_prefix(daemon), daemon.pid
        stop_process(daemon.process.pid)
        stop_process(server_pid)
        time.sleep(HANG_TIMEOUT_SECONDS + 2)
        daemon.process.send_signal(signal.SIGCONT)
        wait_until(lambda: get_process_state(daemon.process.pid) == "S")
        os.kill(server_pid, signal.SIGCONT)
        assert count_hit_pages(pool, make_prompt(1, 3)) == 3
        assert daemon.run_cli("doctor").returncode == 0
        assert daemon.pid == server_pid


def check_stopped_keeper_blocks_no_step_and_applies_removals_later():
    with Daemon() as daemon:
        pool = create_pool_with_prefix(daemon)
        worker, client = pool.attach(external_writes=True), daemon.connect()
        buffer = client.buffer((1,), "fp32")
        descriptor_count = len(os.listdir(f"/proc/{daemon.process.pid}/fd"))
        stop_process(daemon.process.pid)
        assert (
            f"the keeper (pid {daemon.process.pid}) is stopped" in daemon.run_cli("doctor").stdout
        )
        with pytest.raises(kvkeep.Error, match=rf"keeper \(pid {daemon.process.pid}\)"):
            create_pool_with_prefix(daemon, "rejected")
        assert "has not responded" in daemon.run_cli("restart").stderr
        del buffer
        client.close()
        sequence = pool.admit(make_prompt(2, 1), scope="s")
        with worker.run(step := pool.step([(sequence, 17)])):
            pass
        step.commit()

        daemon.process.send_signal(signal.SIGCONT)
        wait_until(lambda: len(os.listdir(f"/proc/{daemon.process.pid}/fd")) < descriptor_count)
        create_pool_with_prefix(daemon, "accepted")
        replace_server(daemon)
        assert daemon.connect().pools() == ["p", "accepted"]
        assert pool.match(make_prompt(2, 1), scope="s") == 16


SCENARIOS = [
    check_replacement_with_combined_roles,
    check_replacement_with_separate_roles,
    check_standby_replaces_stopped_server_and_supervisor,
    check_server_with_hung_polling_thread_is_replaced,
    check_suspended_daemon_keeps_its_server,
    check_stopped_keeper_blocks_no_step_and_applies_removals_later,
]


@pytest.fixture(scope="module")
def scenario_results():
    """Starts all scenarios concurrently, because each waits for a timeout."""
    with ThreadPoolExecutor(len(SCENARIOS)) as executor:
        yield {scenario: executor.submit(scenario) for scenario in SCENARIOS}


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_hang_scenario(scenario_results, scenario):
    scenario_results[scenario].result()
