"""Tests resource limits and ownership checks, mostly through raw gRPC calls."""

import contextlib
import itertools
import queue
import resource
import socket

import numpy as np
import pytest

import kvkeep
from support.daemon.credentials import SHAPE, TOKENS
from support.daemon.process import Daemon, scrape_metrics
from support.waiting import wait_until

grpc = pytest.importorskip("grpc")
pytest.importorskip("grpc_reflection")

from support.daemon.reflection_client import ReflectionClient, make_admit_order  # noqa: E402


@pytest.fixture
def daemon(tcp_daemon):
    return tcp_daemon


@pytest.fixture
def call_rpc(daemon):
    """Returns a function that calls an RPC over TCP with the token of a named credential."""
    with grpc.insecure_channel(daemon.address, [("grpc.enable_http_proxy", 0)]) as channel:
        rpc = ReflectionClient(channel)

        def send_request(credential_name, path, request, kind="unary_unary"):
            metadata = [("authorization", f"Bearer {TOKENS[credential_name]}")]
            if isinstance(request, bytes):
                return channel.unary_unary(f"/kvkeep.v1.{path}")(request, metadata=metadata)
            return rpc.create_stub(path, kind)(request, metadata=metadata, timeout=60)

        yield send_request


def test_client_ownership_survives_restart(daemon, call_rpc):
    client = call_rpc("engine", "Scheduler/OpenClient", {}).client
    daemon.local_client.restart()
    with pytest.raises(grpc.RpcError, match="there is no client"):
        call_rpc("ops", "Scheduler/CloseClient", {"client": client})
    with pytest.raises(grpc.RpcError, match="not over TCP"):
        call_rpc("engine", "Compute/Launch", {"client": client})
    call_rpc("engine", "Scheduler/CloseClient", {"client": client})


def test_message_with_too_many_fields_is_rejected_before_parsing(call_rpc):
    orders = b"\x22\x00" * (1 << 21)
    with pytest.raises(grpc.RpcError, match="limit of 1048576 fields"):
        call_rpc("engine", "SchedulerService/ScheduleOnce", b"\x0a\x80\x80\x80\x02" + orders)
    with pytest.raises(grpc.RpcError, match="larger than max"):
        call_rpc("engine", "SchedulerService/ScheduleOnce", bytes((64 << 20) + 1))


def test_client_limit_applies_per_credential(call_rpc):
    for _ in range(256):
        call_rpc("engine", "Scheduler/OpenClient", {})
    with pytest.raises(grpc.RpcError, match="limit of 256 clients"):
        call_rpc("engine", "Scheduler/OpenClient", {})
    assert call_rpc("ops", "Scheduler/OpenClient", {}).client


def test_stalled_write_is_cancelled_at_lease_expiry(daemon, call_rpc):
    client = call_rpc("engine", "Scheduler/OpenClient", {"lease_seconds": 2}).client
    ids = {"client": client, "pool": daemon.pool_a.info.id}
    call_rpc(
        "engine",
        "Scheduler/ScheduleOnce",
        {"request": {**ids, "orders": [make_admit_order(1, [1])]}},
    )
    parts = queue.Queue()
    parts.put({"header": {**ids, "sequence": 1, "tokens": 100}})
    with pytest.raises(grpc.RpcError) as raised:
        call_rpc("engine", "Scheduler/WriteSequence", iter(parts.get, None), "stream_unary")
    parts.put(None)
    assert raised.value.code() == grpc.StatusCode.CANCELLED
    wait_until(lambda: daemon.pool_a.stats().free == 64)


def test_connection_limit_closes_oldest_unauthenticated_connection(daemon):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    host, port = daemon.address.split(":")
    sockets = [socket.create_connection((host, int(port)), 20) for _ in range(1025)]
    while sockets[0].recv(4096):
        pass
    daemon.wait_for_log("closing unauthenticated connections")
    assert daemon.local_client.pools() == ["a", "b"]
    for connection in sockets:
        connection.close()


def test_stalled_read_releases_pages_at_lease_expiry(daemon, call_rpc):
    shape = {"layers": 1, "kv_heads": 8, "head_dim": 128}
    pool = daemon.local_client.create_pool(
        "c", shape=shape, pages=1025, dtype="fp16", max_tokens=20000
    )
    rows = np.zeros((1, 16384, 8, 128), np.float16)
    written = pool.admit(range(16385), scope="s")
    written.write(rows, rows)
    written.release()
    client = call_rpc("engine", "Scheduler/OpenClient", {"lease_seconds": 2}).client
    ids = {"client": client, "pool": pool.info.id}
    orders = [make_admit_order(1, range(16385))]
    call_rpc("engine", "Scheduler/ScheduleOnce", {"request": {**ids, "orders": orders}})
    chunks = call_rpc("engine", "Scheduler/ReadSequence", {**ids, "sequence": 1}, "unary_stream")
    assert next(chunks).tokens == 16384
    assert pool.stats().held == 1024
    wait_until(lambda: pool.stats().held == 0)
    with pytest.raises(grpc.RpcError):
        list(chunks)


def test_stream_limit_applies_per_credential(daemon, call_rpc):
    pending_requests = queue.Queue()

    def open_stream(credential_name):
        requests = itertools.chain([{}], iter(pending_requests.get, None))
        return call_rpc(credential_name, "Scheduler/Schedule", requests, "stream_stream")

    streams = []
    try:
        for _ in range(512):
            streams.append(open_stream("engine"))
            next(streams[-1])
        with pytest.raises(grpc.RpcError, match="512 concurrent calls and streams"):
            next(open_stream("engine"))
        assert next(open_stream("ops")).HasField("refusal")
    finally:
        for _ in range(514):
            pending_requests.put(None)


def test_pool_limit_is_enforced(daemon):
    with pytest.raises(kvkeep.Error, match="limit of 256 pools"):
        for number in range(255):
            daemon.local_client.create_pool(
                f"p{number}", shape=SHAPE, pages=1, max_tokens=16, dtype="fp16"
            )
    assert len(daemon.local_client.pools()) == 256


def test_client_cannot_wait_for_step_of_other_client(daemon, call_rpc):
    worker = daemon.pool_a.attach()
    step = daemon.pool_a.step([daemon.pool_a.admit([], scope="s")])
    client = call_rpc("engine", "Scheduler/OpenClient", {}).client
    request = {
        "client": client,
        "pool": daemon.pool_a.info.id,
        "step": step.id,
        "timeout_seconds": 0,
    }
    call_rpc("engine", "Scheduler/WaitStep", request)
    with pytest.raises(kvkeep.Error, match="has not finished"):
        step.wait(timeout=0)
    worker.detach()


def test_token_and_sequence_limits_are_enforced(daemon):
    pool = daemon.pool_a
    with pytest.raises(kvkeep.Error, match=r"1000.*999"):
        pool.admit(range(1000), scope="s")
    root = pool.admit([], scope="s")
    batch = pool.batch()
    forks = [batch.fork(root) for _ in range(1 << 16)]
    with pytest.raises(kvkeep.Error, match="65536"):
        batch.send()
    assert pool.stats().sequences == len(forks)


@pytest.mark.skipif(resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 5000, reason="needs 5000 files")
def test_buffer_limit_is_enforced(daemon):
    buffers = [daemon.local_client.buffer((1,), "fp32") for _ in range(4096)]
    with pytest.raises(kvkeep.Error, match="4096 buffers"):
        daemon.local_client.buffer((1,), "fp32")
    buffers.pop()
    assert daemon.local_client.buffer((2,), "fp32").shape == (2,)


def test_idle_connections_do_not_block_metrics_scrape():
    with Daemon(metrics="127.0.0.1:0") as daemon, contextlib.ExitStack() as stack:
        host, port = daemon.connect().status().metrics_address.split(":")
        idle_connections = [
            stack.enter_context(socket.create_connection((host, port), 20)) for _ in range(4)
        ]
        for connection in idle_connections:
            connection.recv(1)  # `recv` blocks until the daemon closes the connection.
        assert scrape_metrics(daemon)["kvkeep_crashes_total"] == 0


def test_unauthenticated_stream_limit_cancels_oldest_stream(daemon):
    def start_watch(channel):
        watch = channel.unary_stream("/grpc.health.v1.Health/Watch")(b"", timeout=60)
        assert next(watch) == b"\x08\x01"  # The serialized health status SERVING.
        return watch

    with grpc.insecure_channel(daemon.address, [("grpc.enable_http_proxy", 0)]) as channel:
        watches = [start_watch(channel) for _ in range(9)]
        with pytest.raises(grpc.RpcError, match="CANCELLED"):
            next(watches[0])
        assert all(watch.is_active() for watch in watches[1:])
        assert ReflectionClient(channel).find_method("Admin/GetPool").name == "GetPool"


def test_oversized_reflection_request_is_rejected_before_parsing(daemon):
    path = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
    unknown_fields = b"\x78\x00" * 4096
    with (
        grpc.insecure_channel(daemon.address, [("grpc.enable_http_proxy", 0)]) as channel,
        pytest.raises(grpc.RpcError, match="8192 bytes, and the limit is 4096"),
    ):
        channel.unary_unary(path)(unknown_fields, timeout=60)


def test_message_with_too_many_operations_is_rejected_entirely(daemon, call_rpc):
    ids = {
        "client": call_rpc("engine", "Scheduler/OpenClient", {}).client,
        "pool": daemon.pool_a.info.id,
    }
    orders = [make_admit_order(1, [1]), *[{}] * (1 << 17)]
    response = call_rpc("engine", "Scheduler/ScheduleOnce", {"request": {**ids, "orders": orders}})
    error = response.response.refusal
    assert ("131072 orders" in error.message, error.whole_message) == (True, True)
    assert daemon.pool_a.stats().sequences == 0
