"""Tests that calls to an unresponsive server time out or can be interrupted without data loss."""

import contextlib
import os
import signal
import subprocess
import threading

import numpy as np
import pytest

import kvkeep
from support.daemon.credentials import TOKENS
from support.daemon.process import stop_server
from support.paths import BIN
from support.prefixes import admit_and_write_prompt, assert_rows_match, make_prompt, make_rows
from support.waiting import wait_until

TIMEOUT_SECONDS = 2


class SignalError(Exception):
    pass


@contextlib.contextmanager
def expect_interrupt(before_raising=lambda: None):
    """Expects the block to be interrupted by an exception from a SIGALRM handler."""

    def handle_signal(*_):
        before_raising()
        raise SignalError

    previous_handler = signal.signal(signal.SIGALRM, handle_signal)
    signal.setitimer(signal.ITIMER_REAL, 0.3)
    try:
        with pytest.raises(SignalError):
            yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)


def copy_first_block(client, cache):
    sources, destinations = np.array([0], np.int32), np.array([1], np.int32)
    kvkeep.ops.copy_blocks([cache], sources, destinations, daemon=client)


@pytest.mark.parametrize("timeout", [0, -1, float("nan")])
def test_timeout_must_be_positive(tcp_daemon, timeout):
    with pytest.raises(kvkeep.Error, match="timeout must be positive"):
        kvkeep.connect(tcp_daemon.runtime_dir, timeout=timeout)


@pytest.mark.parametrize("transport", ["unix", "tcp"])
def test_every_call_times_out_and_client_recovers(tcp_daemon, transport):
    remote = {"address": tcp_daemon.address, "token": TOKENS["ops"], "lease": 60}
    options = remote if transport == "tcp" else {"runtime_dir": tcp_daemon.runtime_dir}
    client, unopened = (kvkeep.connect(**options, timeout=TIMEOUT_SECONDS) for _ in range(2))
    pool = client.pool("a")
    sequence = admit_and_write_prompt(pool, make_prompt(1, 1))
    worker = tcp_daemon.pool_a.attach()
    step = pool.step([pool.admit([], "s")], [worker.id])
    calls = [
        client.status,
        pool.stats,
        lambda: unopened.pool("a"),
        lambda: sequence.read(0, timeout=0),
        lambda: step.wait(0),
        lambda: pool.match([1], "s"),
        lambda: pool.match([2], "s"),  # The two `match` calls contend for one lock.
    ]
    if transport == "unix":
        calls += [pool.attach, lambda: client.buffer((1,), "fp32")]
    codes = []

    def record_error_code(call):
        with pytest.raises(kvkeep.Error) as raised:
            call()
        codes.append(raised.value.code)

    with stop_server(tcp_daemon):
        threads = [threading.Thread(target=record_error_code, args=(call,)) for call in calls]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert codes == ["DEADLINE_EXCEEDED"] * len(calls)
    assert_rows_match(pool, sequence, make_prompt(1, 1))
    assert [attached.id for attached in pool.workers()] == [worker.id]


@pytest.mark.parametrize("resume_signal", [signal.SIGCONT, signal.SIGKILL], ids=["cont", "kill"])
def test_interrupted_batch_is_applied_once_and_its_step_is_aborted(tcp_daemon, resume_signal):
    pool, worker = tcp_daemon.pool_a, tcp_daemon.pool_a.attach()
    sequence = admit_and_write_prompt(pool, make_prompt(1, 1))
    batch = pool.batch()
    batch.pop(sequence, 2)
    child = batch.fork(sequence)
    with stop_server(tcp_daemon) as pid:
        with expect_interrupt():
            batch.step([(sequence, 40)])
        assert len(batch) == 2
        os.kill(pid, resume_signal)
    batch.pop(child, 1)
    step = batch.step([sequence])
    assert (len(batch), step.lengths, child.length) == (0, [16], 14)
    assert worker.next_step().id == step.id


def test_interrupted_batch_reports_error_and_keeps_later_operations(tcp_daemon):
    sequence = admit_and_write_prompt(tcp_daemon.pool_a, make_prompt(1, 1))
    batch = tcp_daemon.pool_a.batch()
    for count in (1, 100, 2):
        batch.pop(sequence, count)
    with stop_server(tcp_daemon), expect_interrupt():
        batch.send()
    with pytest.raises(kvkeep.Error, match="100"):
        batch.send()
    assert (len(batch), sequence.length) == (1, 16)
    batch.send()
    assert sequence.length == 14


def test_interrupted_admission_is_released_in_background(tcp_daemon):
    observer = tcp_daemon.connect().pool("a")
    with stop_server(tcp_daemon), expect_interrupt():
        tcp_daemon.pool_a.admit([1, 2, 3], "s")
    wait_until(lambda: observer.stats().queried_tokens == 3)
    wait_until(lambda: observer.stats().sequences == 0)


def test_interrupted_write_is_resolved_before_length_is_read(tcp_daemon):
    tokens = make_prompt(1, 2)
    sequence = tcp_daemon.pool_a.admit(tokens, "s")
    with stop_server(tcp_daemon), expect_interrupt():
        sequence.write(*make_rows(tcp_daemon.pool_a, tokens))
    sequence.write(*make_rows(tcp_daemon.pool_a, tokens[sequence.length :]))
    assert sequence.length == len(tokens)
    assert_rows_match(tcp_daemon.pool_a, sequence, tokens)


def test_interrupted_launch_never_runs(tcp_daemon):
    cache = tcp_daemon.local_client.buffer((2, 16), "fp32")
    values = cache.numpy()
    copy_first_block(tcp_daemon.local_client, cache)
    values[0] = 1
    with stop_server(tcp_daemon), expect_interrupt():
        copy_first_block(tcp_daemon.local_client, cache)
    # The restart waits for launches, and must preserve the ticket page.
    tcp_daemon.local_client.restart()
    assert values[1].tolist() == [0] * 16
    copy_first_block(tcp_daemon.local_client, cache)
    assert values[1].tolist() == [1] * 16


def test_interrupted_attach_and_detach_leave_no_worker(tcp_daemon):
    worker = tcp_daemon.pool_a.attach()
    with stop_server(tcp_daemon):
        with expect_interrupt():
            tcp_daemon.pool_a.attach()
        with expect_interrupt():
            worker.detach()
    wait_until(lambda: tcp_daemon.pool_a.workers() == [])
    assert tcp_daemon.pool_a.attach().id != worker.id


def test_other_threads_can_use_batch_during_send(tcp_daemon):
    batch = tcp_daemon.pool_a.batch()
    first = batch.admit([1], "s")
    later_sequences = []

    def admit_prompt_in_thread():
        thread = threading.Thread(target=lambda: later_sequences.append(batch.admit([2], "s")))
        thread.start()
        thread.join()

    with stop_server(tcp_daemon), expect_interrupt(admit_prompt_in_thread):
        batch.send()
    batch.send()
    assert (first.length, later_sequences[0].length, tcp_daemon.pool_a.stats().sequences) == (
        0,
        0,
        2,
    )


def test_sigint_exits_client_that_holds_resources_on_stopped_server(tcp_daemon):
    source = """import kvkeep, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
with kvkeep.connect() as client:
    pool = client.pool("a")
    worker, buffer = pool.attach(), client.buffer((1,), "fp32")
    with pool.admit([1], "s") as sequence:
        input("ready\\n")
        signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        sequence.fork()"""
    with tcp_daemon.spawn_client(source) as process:
        assert process.stdout.readline() == "ready\n"
        with stop_server(tcp_daemon) as pid:
            process.communicate("\n")
    assert (process.returncode, tcp_daemon.pid) == (-signal.SIGINT, pid)
    wait_until(
        lambda: tcp_daemon.pool_a.stats().sequences == 0 and tcp_daemon.pool_a.workers() == []
    )


def test_sigint_exits_top_on_stopped_server(tcp_daemon):
    command = [BIN / "kvkeep", "top", "--json", "--count", "0", "--interval", "10ms"]
    with subprocess.Popen(command, env=tcp_daemon.env, stdout=subprocess.PIPE) as top:
        assert top.stdout.readline()
        with stop_server(tcp_daemon) as pid:
            with expect_interrupt():  # `top` also blocks on the server while `status` waits.
                tcp_daemon.local_client.status()
            top.send_signal(signal.SIGINT)
            top.communicate()
    assert (top.returncode, tcp_daemon.pid) == (0, pid)
