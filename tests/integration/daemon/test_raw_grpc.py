"""Tests the scheduler protocol with a raw gRPC client that uses server reflection."""

import queue

import numpy as np
import pytest

from support.waiting import wait_until

grpc = pytest.importorskip("grpc")
health = pytest.importorskip("grpc_health.v1.health_pb2")
reflection = pytest.importorskip("grpc_reflection.v1alpha.proto_reflection_descriptor_database")

from support.daemon.reflection_client import ReflectionClient, make_admit_order  # noqa: E402


@pytest.fixture
def rpc(daemon):
    with grpc.insecure_channel(f"unix:{daemon.runtime_dir}/grpc.sock") as channel:
        yield ReflectionClient(channel)


def test_health_check_reports_serving(rpc):
    check = rpc.channel.unary_unary("/grpc.health.v1.Health/Check")
    assert health.HealthCheckResponse.FromString(check(b"")).status == 1


def test_reflection_describes_every_listed_service(rpc):
    names = reflection.ProtoReflectionDescriptorDatabase(rpc.channel).get_services()
    assert "grpc.health.v1.Health" in names
    assert all(rpc.types.FindServiceByName(name).methods for name in names)


def test_scheduler_stream_drives_worker_of_other_client(rpc, make_pool, arrays):
    local_pool = make_pool()
    worker = local_pool.attach(external_writes=True)
    pool = rpc("Admin/GetPool", name=local_pool.name).pool
    ids = {"client": rpc("Scheduler/OpenClient").client, "pool": pool.info.id}
    requests = queue.Queue()
    responses = rpc.create_stub("Scheduler/Schedule", "stream_stream")(iter(requests.get, None))

    def send_orders(*orders):
        requests.put({**ids, "orders": orders})
        return next(responses)

    def generate_step_orders(sequences, counts, value):
        order = {"sequences": sequences, "counts": counts, "workers": [pool.workers[0].id]}
        step_id = yield {"step": order}
        rows = arrays.make_array(np.full((sum(counts), 2, 16), value), "fp16")
        with worker.run(worker.next_step()) as running:
            assert (running.id, running.sequence_ids) == (step_id, sequences)
            worker.append(0, rows, rows)
        yield {"commit": {"step": step_id}}

    orders = [make_admit_order(1, range(20))]
    for arguments, trailing_orders in [
        (([1], [20], 1), [{"fork": {"parent": 1, "child": 2}}]),
        (
            ([2], [3], 2),
            [{"truncate": {"sequence": 2, "length": 22}}, {"release": {"sequence": 1}}],
        ),
    ]:
        step_orders = generate_step_orders(*arguments)
        response = send_orders(*orders, next(step_orders))
        assert not response.HasField("refusal")
        orders = [step_orders.send(response.results[-1].step.step), *trailing_orders]

    response = send_orders(*orders, {"release": {"sequence": 77}}, {"release": {"sequence": 2}})
    assert len(response.results) == 3
    assert response.refusal.code == grpc.StatusCode.NOT_FOUND.value[0]
    assert "77" in response.refusal.message

    (chunk,) = rpc.create_stub("Scheduler/ReadSequence", "unary_stream")({**ids, "sequence": 2})
    keys = np.frombuffer(chunk.rows.keys, np.float16).reshape(22, 32)
    assert keys[:, 0].tolist() == [1] * 20 + [2] * 2
    requests.put(None)
    rpc("Scheduler/CloseClient", client=ids["client"])
    assert local_pool.stats().sequences == 0


def test_retried_request_is_applied_once(rpc, make_pool):
    pool = make_pool()
    ids = {"client": rpc("Scheduler/OpenClient").client, "pool": pool.info.id}
    first = rpc.send_schedule_request(**ids, number=1, orders=[make_admit_order(1, [5])])
    assert rpc.send_schedule_request(**ids, number=1, orders=[make_admit_order(1, [5])]) == first
    assert not first.HasField("refusal")
    for number in range(2, 20):
        rpc.send_schedule_request(**ids, number=number, orders=[make_admit_order(number, [5])])
    assert (
        "response is not cached"
        in rpc.send_schedule_request(
            **ids, number=1, orders=[make_admit_order(99, [5])]
        ).refusal.message
    )
    assert pool.stats().sequences == 19


def test_client_is_closed_at_lease_expiry(rpc, make_pool):
    pool = make_pool()
    ids = {"client": rpc("Scheduler/OpenClient", lease_seconds=2).client, "pool": pool.info.id}
    assert len(rpc.send_schedule_request(**ids, orders=[make_admit_order(1, [5])]).results) == 1
    wait_until(lambda: pool.stats().sequences == 0)
    assert (
        "lease"
        in rpc.send_schedule_request(**ids, orders=[make_admit_order(1, [5])]).refusal.message
    )


def test_opaque_pool_rejects_calls_on_sequences(rpc, make_opaque_pool):
    pool = make_opaque_pool()
    client_id = rpc("Scheduler/OpenClient").client
    ids = {"client": client_id, "pool": pool.info.id, "sequence": 1}
    read = rpc.create_stub("Scheduler/ReadSequence", "unary_stream")
    write = rpc.create_stub("Scheduler/WriteSequence", "stream_unary")
    for call in (
        lambda: list(read(ids)),
        lambda: write(iter([{"header": {**ids, "tokens": 1}}])),
        lambda: rpc("Compute/Launch", client=client_id, step={"pool": pool.info.id}),
    ):
        with pytest.raises(grpc.RpcError, match="requires sequences, but pool"):
            call()


def test_client_cannot_release_sequence_of_other_client(rpc, make_pool):
    pool = make_pool()
    seq = pool.admit([1], scope="s")
    ids = {"client": rpc("Scheduler/OpenClient").client, "pool": pool.info.id}
    assert rpc.send_schedule_request(**ids, orders=[{"release": {"sequence": seq.id}}]).HasField(
        "refusal"
    )
    assert pool.stats().sequences == 1


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"offset": 8}, "16 bytes from offset 8, but its memory has 16"),
        ({"offset": -4}, "offset -4"),
        ({"offset": 2, "shape": [2]}, "offset 2 is not a multiple"),
        ({"shape": [1 << 40, 1 << 40]}, "too large"),
        ({"strides": [-1]}, "negative"),
        ({"strides": [1, 1]}, "one stride for each"),
        ({"dtype": "int4"}, '"int4"'),
        ({"host_data": None, "buffer": 12345}, "no buffer 12345"),
        ({"host_data": None, "ipc": {"handle": b"short"}}, "64 bytes; got 5"),
    ],
    ids=str,
)
def test_tensor_outside_its_memory_is_rejected(rpc, overrides, message):
    tensor = {"host_data": bytes(16), "dtype": "int32", "shape": [4]} | overrides
    operation = {"kernel": 3, "arguments": [{"name": "sources", "tensors": [tensor]}]}
    with pytest.raises(grpc.RpcError) as raised:
        rpc("Compute/Launch", client=rpc("Scheduler/OpenClient").client, operations=[operation])
    assert raised.value.details().startswith("sources: ")
    assert message in raised.value.details()
