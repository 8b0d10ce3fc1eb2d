"""Benchmarks the calls other than a step, from Python and through raw gRPC, against a lower bound.

A call's lower bound ("floor") is the sum of an empty request, a transfer of its payload over a Unix
socket, and SHA-256 of its prompt.
"""

import hashlib
import socket
import statistics
import threading
import time

import grpc
import numpy as np

from support.daemon.reflection_client import ReflectionClient

SCOPE = "benchmark"
SHAPE = {"layers": 1, "kv_heads": 1, "head_dim": 128}
# Maps each size to (sequence length, which is also the pool's max_tokens; page count).
SIZES = {"small": (256, 256), "large": (128 << 10, 200_000), "10x": (1280 << 10, 2_000_000)}
ROUNDS = 5


def measure_median_us(call, before=lambda: None, after=lambda result: None):
    samples = []
    for _ in range(ROUNDS):
        setup_result = before()
        start = time.perf_counter()
        result = call(setup_result)
        samples.append((time.perf_counter() - start) * 1e6)
        after(result)
    return statistics.median(samples)


def time_socket_transfer(payload):
    """Times a socket transfer of `payload` into newly allocated memory, as any receiver needs."""
    send_socket, receive_socket = socket.socketpair()

    def transfer_payload(_):
        sender = threading.Thread(target=send_socket.sendall, args=(payload,))
        sender.start()
        receive_socket.recv_into(np.empty_like(payload), payload.nbytes, socket.MSG_WAITALL)
        sender.join()

    with send_socket, receive_socket:
        return measure_median_us(transfer_payload) if payload.nbytes > 1 << 16 else 0


def time_raw_grpc(daemon, pool, ids):
    with grpc.insecure_channel(f"unix:{daemon.runtime_dir}/grpc.sock") as channel:
        rpc = ReflectionClient(channel)
        names = {"client": rpc("Scheduler/OpenClient").client, "pool": pool.info.id}
        path = "Scheduler/ScheduleOnce"
        send = channel.unary_unary(rpc.get_full_path(path))

        def time_request(*orders):
            """Times one request, excluding its serialization in Python."""
            request = rpc.serialize_request(path, request={**names, "orders": orders})
            return measure_median_us(lambda _: send(request))

        prompt = {"scope": SCOPE, "tokens": ids.tolist()}
        return {
            "empty message": time_request(),
            "match": time_request({"match": {"prompt": prompt}}),
        }


def time_pool_calls(daemon, client, tokens, pages):
    """Returns {method: {call name: microseconds}} for Python, raw gRPC and the lower bound."""

    def create_test_pool(_=None):
        return client.create_pool(
            "calls", shape=SHAPE, dtype="fp16", pages=pages, max_tokens=tokens
        )

    def delete_test_pool(_):
        client.delete_pool("calls", force=True)

    times = {"create_pool": measure_median_us(create_test_pool, after=delete_test_pool)}
    times["delete_pool"] = measure_median_us(delete_test_pool, before=create_test_pool)
    pool = create_test_pool()
    times["empty message"] = measure_median_us(lambda batch: batch.send(), pool.batch)
    times["attach"] = measure_median_us(
        lambda _: pool.attach(), after=lambda worker: worker.detach()
    )
    ids = np.arange(tokens, dtype=np.int32)
    rows = np.resize(np.arange(1021, dtype=np.float16), (2, 1, tokens, 1, SHAPE["head_dim"]))

    def write_rows(sequence):
        sequence.write(*rows)
        return sequence

    def clear_pool_and_admit_prompt():
        pool.clear()
        return pool.admit(ids, SCOPE)

    def release_sequence(sequence):
        sequence.release()

    times["write"] = measure_median_us(write_rows, clear_pool_and_admit_prompt)
    parent = write_rows(clear_pool_and_admit_prompt())
    times["read"] = measure_median_us(lambda _: parent.read(0))
    assert np.array_equal(parent.read(0)[1], rows[1, 0])
    assert pool.match(ids, SCOPE) == tokens - pool.page_tokens
    with_prompt = {
        "match": measure_median_us(lambda _: pool.match(ids, SCOPE)),
        "admit": measure_median_us(lambda _: pool.admit(ids, SCOPE), after=release_sequence),
        "pin": measure_median_us(lambda _: pool.pin(ids, SCOPE, 60)),
        "prioritize": measure_median_us(lambda _: pool.prioritize(ids, SCOPE, 1)),
    }
    times |= with_prompt
    times["fork"] = measure_median_us(lambda _: parent.fork(), after=release_sequence)
    times["truncate"] = measure_median_us(lambda child: child.truncate(1), parent.fork)
    times["release"] = measure_median_us(release_sequence, parent.fork)
    times["stats"] = measure_median_us(lambda _: pool.stats())
    times["drop_scope"] = measure_median_us(lambda _: pool.drop_scope("another"))
    grpc_times = time_raw_grpc(daemon, pool, ids)
    delete_test_pool(None)

    empty = times["empty message"]
    prompt = empty + time_socket_transfer(ids) + measure_median_us(lambda _: hashlib.sha256(ids))
    floors = dict.fromkeys(("fork", "truncate", "release", "stats", "drop_scope"), empty)
    floors |= dict.fromkeys(with_prompt, prompt)
    floors |= dict.fromkeys(("write", "read"), empty + time_socket_transfer(rows))
    return {"Python": times, "gRPC": grpc_times, "floor": floors}


def time_other_calls(daemon):
    """Returns {size name: result of time_pool_calls}."""
    with daemon.connect() as client:
        times = {name: time_pool_calls(daemon, client, *size) for name, size in SIZES.items()}
    times["small"]["Python"]["connect"] = measure_median_us(lambda _: daemon.connect().status())
    return times
