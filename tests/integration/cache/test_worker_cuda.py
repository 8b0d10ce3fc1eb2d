"""Tests CUDA graphs, stream ordering, and memory sharing through CUDA IPC."""

import numpy as np
import pytest

import kvkeep
from support import reference
from support.arrays import needs_gpu, torch
from support.model_configs import DEEPSEEK, LLAMA
from support.waiting import wait_until

pytestmark = [needs_gpu, pytest.mark.parametrize("daemon", ["cuda:0"], indirect=True)]


def launch_slow_kernel():
    torch.cuda._sleep(200_000_000)


def make_constant_rows(token_count, value):
    return torch.full((token_count, 2, 16), value, dtype=torch.float16, device="cuda")


@pytest.mark.parametrize("config", [LLAMA, DEEPSEEK], ids=["llama", "deepseek"])
def test_graph_replays_for_any_smaller_step(make_pool, arrays, rng, config):
    pool = make_pool(config, dtype="bf16", num_layers=1)
    worker = pool.attach()
    mla = pool.info.mla
    shapes = [(8, 128, 64), (8, 1, 576)] if mla else [(8, 32, 128), (8, 8, 128), (8, 8, 128)]
    inputs = [arrays.make_nan_array(shape, "bf16") for shape in shapes]
    append = worker.mla_rope_append if mla else worker.rope_append
    rotate = reference.apply_rope_to_tail if mla else reference.apply_rope
    frequencies = reference.compute_inv_freq(*((64, 10000) if mla else (128, 500000)))
    with worker.dry_run():
        append(0, *inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        append(0, *inputs)

    seq = pool.admit([], scope="s")
    keys = []
    for count in (8, 3, 1, 8):
        angles = reference.compute_angles(seq.length + np.arange(count), frequencies)
        values = [reference.generate_random_values(rng, shape, "bf16") for shape in shapes]
        for tensor, value in zip(inputs, values, strict=True):
            tensor.copy_(torch.from_numpy(value))
        step = pool.step([(seq, count)])
        with worker.run(step):
            graph.replay()
        step.commit()
        q = arrays.to_numpy(inputs[0])[:count]
        reference.assert_close(q, rotate(values[0][:count], angles), "bf16")
        keys.append(rotate(values[1][:count], angles))
        seq = seq.fork()

    inputs[1].fill_(float("nan"))
    graph.replay()  # A replay outside a step must store nothing.
    torch.cuda.synchronize()
    keys = np.concatenate(keys)
    stored_keys = seq.read(0) if mla else seq.read(0)[0]
    reference.assert_close(np.asarray(stored_keys, np.float64).reshape(keys.shape), keys, "bf16")


def test_steps_queued_behind_slow_kernel_write_own_slots(make_pool):
    pool = make_pool(num_layers=1)
    worker = pool.attach()
    sequences = [pool.admit([], scope="s") for _ in range(24)]
    rows = [make_constant_rows(5, value) for value in range(24)]
    launch_slow_kernel()
    batch = pool.batch()
    for seq, sequence_rows in zip(sequences, rows, strict=True):
        step = batch.step([(seq, 5)])
        with worker.run(step):
            worker.append(0, sequence_rows, sequence_rows)
        batch.commit(step)
    batch.send()
    for value, seq in enumerate(sequences):
        assert (np.asarray(seq.read(0)[0]) == value).all()


def test_pages_stay_quarantined_until_gpu_completes(make_pool):
    pool = make_pool(num_layers=1)
    worker = pool.attach(external_writes=True)
    seq = pool.admit([], scope="s")
    step = pool.step([(seq, 32)])
    with worker.run(step):
        launch_slow_kernel()
        completion_event = torch.cuda.Event()
        completion_event.record()
    seq.release()
    assert pool.stats().quarantined == 2 or completion_event.query()
    step.wait()
    assert completion_event.query()
    assert pool.stats().free == 64


@pytest.mark.parametrize("launch", ["worker", "daemon"])
@pytest.mark.parametrize("has_fixed_stream", [False, True])
def test_launches_are_ordered_after_producer_stream(make_pool, launch, has_fixed_stream):
    pool = make_pool(num_layers=1)
    side_stream = torch.cuda.Stream()
    worker = pool.attach(launch, stream=side_stream if has_fixed_stream else None)
    seq = pool.admit([], scope="s")
    rows = make_constant_rows(4, 0)
    torch.cuda.synchronize()
    step = pool.step([(seq, 4)])
    with worker.run(step), torch.cuda.stream(side_stream):
        launch_slow_kernel()
        rows.fill_(7)
        worker.append(0, rows, rows)
    step.commit()
    assert (np.asarray(seq.read(0)[1]) == 7).all()


def test_daemon_launch_rejects_host_tensors_and_graph_capture(make_pool):
    pool = make_pool(num_layers=1)
    worker = pool.attach("daemon")
    rows = make_constant_rows(1, 1)
    with worker.run(pool.step([pool.admit([], scope="s")])):
        with pytest.raises(kvkeep.Error, match=r"cpu.*cuda:0|cuda:0.*cpu"):
            worker.append(0, rows.cpu(), rows.cpu())
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            rows.add_(1)
            with pytest.raises(kvkeep.Error, match="graph"):
                worker.append(0, rows, rows)


def test_reallocated_memory_is_exported_again_and_freed(client, make_pool):
    pool = make_pool(num_layers=1)
    worker = pool.attach("daemon")
    torch.cuda.empty_cache()
    initial_free_bytes = client.status().devices[0].free_bytes
    for value in range(1, 5):
        rows = make_constant_rows(1 << 22, value)
        seq = pool.admit([], scope="s")
        step = pool.step([(seq, 4)])
        with worker.run(step):
            worker.append(0, rows[-4:], rows[-4:])
        step.commit()
        assert (np.asarray(seq.read(0)[0]) == value).all()
        del rows
        torch.cuda.empty_cache()
    wait_until(lambda: client.status().devices[0].free_bytes > initial_free_bytes - (128 << 20))


EXPANDABLE_SEGMENTS_SOURCE = """
import os, sys
os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
import kvkeep, torch

pool = kvkeep.connect().pool(sys.argv[1])
results = []
for launch in ("worker", "daemon"):
    worker = pool.attach(launch)
    torch.manual_seed(0)
    qkv = torch.randn(9, 8, 16, device="cuda").half()
    seq = pool.admit([], scope="s")
    step = pool.step([(seq, 9)])
    with worker.run(step):
        worker.rope_append(0, qkv[:, :4], qkv[:, 4:6], qkv[:, 6:])
    step.commit()
    results.append([qkv.tolist(), *(part.tolist() for part in seq.read(0))])
print(results[0] == results[1])
"""


def test_daemon_launches_on_memory_without_ipc_support(daemon, make_pool):
    with daemon.spawn_client(EXPANDABLE_SEGMENTS_SOURCE, make_pool(num_layers=1).name) as process:
        assert process.stdout.read() == "True\n"


def test_pool_deletion_frees_device_memory(client, make_pool):
    initial_free_bytes = client.status().devices[0].free_bytes
    pool = make_pool(LLAMA, size="3GiB")
    worker = pool.attach()
    keys = torch.from_dlpack(worker.pages(2)[0])
    keys[-1] = 1  # The last page is in the last memory chunk.
    assert keys.sum().item() == keys[-1].numel()
    assert client.status().devices[0].free_bytes < initial_free_bytes - (3 << 30)
    del keys, worker
    client.delete_pool(pool.name)
    wait_until(lambda: client.status().devices[0].free_bytes > initial_free_bytes - (256 << 20))


def test_unreferenced_buffer_stays_mapped_until_queued_kernels_complete(client):
    buffer = torch.from_dlpack(client.buffer((1 << 20,), "fp32"))
    launch_slow_kernel()
    finished = torch.cuda.Event()
    finished.record()
    del buffer  # No kernel reads the buffer, so a regression cannot fault the GPU.
    assert finished.query()
