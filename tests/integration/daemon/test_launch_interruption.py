"""Tests that calls return promptly when the server stops responding during their kernels."""

import contextlib
import ctypes
import os
import signal
import socket
import threading
import time
import weakref

import numpy as np
import pytest

import kvkeep
from support.arrays import create_backend, needs_gpu
from support.daemon.long_launch import TOKEN_COUNT, LongLaunch, create_pool
from support.daemon.process import Daemon
from support.procfs import stop_process
from support.waiting import wait_until

TIMEOUT_SECONDS = 3
SYS_PIDFD_GETFD = 438


class SignalError(Exception):
    pass


def raise_signal_error(*_):
    raise SignalError


@contextlib.contextmanager
def stop_server_during_launch(daemon, has_started, *, interrupt):
    """Stops the server once `has_started()` is true, and resumes it after the block."""
    pid = daemon.pid

    def stop_server():
        wait_until(has_started)
        stop_process(pid)
        if interrupt:
            os.kill(os.getpid(), signal.SIGUSR1)

    previous_handler = signal.signal(signal.SIGUSR1, raise_signal_error)
    thread = threading.Thread(target=stop_server)
    thread.start()
    try:
        yield
    finally:
        thread.join()
        os.kill(pid, signal.SIGCONT)
        signal.signal(signal.SIGUSR1, previous_handler)


def assert_step_failed(launch):
    launch.step.wait()
    with pytest.raises(kvkeep.Error) as raised:
        launch.step.commit()
    assert raised.value.code == "ABORTED"
    assert launch.pool.match(launch.tokens, "s") == 0


@pytest.mark.parametrize("interrupt", [True, False], ids=["signal", "timeout"])
def test_abandoned_launch_does_not_write_staged_tensors_or_index_pages(isolated_daemon, interrupt):
    client = kvkeep.connect(isolated_daemon.runtime_dir, timeout=TIMEOUT_SECONDS)
    launch = LongLaunch(client, create_backend("cpu"))
    query = np.ones(launch.query_shape, np.float32)

    with (
        stop_server_during_launch(isolated_daemon, launch.has_started, interrupt=interrupt),
        pytest.raises(SignalError if interrupt else kvkeep.Error) as raised,
    ):
        launch.run_step(query)
    assert interrupt or raised.value.code == "DEADLINE_EXCEEDED"
    assert_step_failed(launch)
    assert (query == 1).all()

    launch.sequence.truncate(0)
    launch.step = launch.pool.step([(launch.sequence, TOKEN_COUNT)])
    launch.run_step(query, append_count=1, value=2)
    launch.step.commit()
    assert (launch.sequence.read(0)[1].numpy() == 2).all()


@pytest.mark.parametrize(
    ("device", "memory"),
    [
        ("cpu", "buffer"),
        pytest.param("cuda:0", "buffer", marks=needs_gpu),
        pytest.param("cuda:0", "ipc", marks=needs_gpu),
    ],
)
def test_abandoned_launch_retains_tensors_that_it_writes_in_place(device, memory):
    arrays = create_backend(device)
    with Daemon(device) as daemon, daemon.connect() as client:
        launch = LongLaunch(client, arrays)
        if memory == "buffer":
            query = arrays.view_tensor(client.buffer(launch.query_shape, "fp32"))
        else:
            query = arrays.make_zero_array(launch.query_shape)
        query_reference = weakref.ref(query)

        with stop_server_during_launch(daemon, launch.has_started, interrupt=True):
            # pytest.raises would keep the traceback, whose frames refer to `query`.
            with contextlib.suppress(SignalError):
                launch.run_step(query)
                pytest.fail("the launch finished before the signal")
            del query
            assert query_reference() is not None

        cache = arrays.make_array([[1.0] * 16, [0.0] * 16], "fp32")
        with pytest.raises(kvkeep.Error, match="may have overwritten") as raised:
            kvkeep.ops.copy_blocks([cache], [0], [1], daemon=client)
        assert raised.value.code == "ABORTED"
        assert query_reference() is None
        assert not cache[1].any()
        kvkeep.ops.copy_blocks([cache], [0], [1], daemon=client)
        assert cache[1].all()
        assert_step_failed(launch)


@contextlib.contextmanager
def duplicate_server_sockets(pid):
    """Duplicates a server's gRPC sockets, to simulate a terminated server that cannot exit."""
    libc = ctypes.CDLL(None)
    with contextlib.ExitStack() as stack:
        pid_fd = os.pidfd_open(pid)
        stack.callback(os.close, pid_fd)
        for name in os.listdir(f"/proc/{pid}/fd"):
            if not os.readlink(f"/proc/{pid}/fd/{name}").startswith("socket:"):
                continue
            descriptor = libc.syscall(SYS_PIDFD_GETFD, pid_fd, int(name), 0)
            if descriptor < 0:
                pytest.skip("pidfd_getfd is not permitted")
            duplicate = stack.enter_context(socket.socket(fileno=descriptor))
            if not str(duplicate.getsockname()).endswith("grpc.sock"):
                duplicate.close()
        yield


def test_client_reconnects_after_timeout_if_terminated_server_keeps_its_socket(isolated_daemon):
    client = kvkeep.connect(isolated_daemon.runtime_dir, timeout=TIMEOUT_SECONDS)
    pool = create_pool(client)
    pid = client.status().server_pid
    time.sleep(2)  # The client compares start times, which have a resolution of one second.
    with duplicate_server_sockets(pid):
        os.kill(pid, signal.SIGKILL)
        with pytest.raises(kvkeep.Error) as raised:
            pool.admit([1, 2, 3], "s")
        assert raised.value.code == "DEADLINE_EXCEEDED"
        assert pool.admit([1, 2, 3], "s").length == 0
        assert client.status().server_pid != pid
