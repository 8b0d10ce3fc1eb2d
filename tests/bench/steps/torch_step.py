"""Runs step_cost's decode step on PyTorch tensors, and prints the samples as JSON."""

import argparse
import contextlib
import json
import sys
import time
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[2]))
from support.daemon.process import Daemon

LAYERS, Q_HEADS, KV_HEADS, HEAD_DIM, THETA = 32, 32, 8, 128, 500000.0
CONTEXT_TOKENS = 1024
WARMUP_ROUNDS = 2


def verify_last_row(sequence, k, v):
    """Asserts that the last row equals `k` with RoPE applied, and `v`: [layers, heads, dim]."""
    position, pairs = sequence.length - 1, HEAD_DIM // 2
    angles = position * THETA ** (-torch.arange(pairs, dtype=torch.float64) / pairs)
    rotated_keys = torch.complex(*k.cpu().double().split(pairs, -1)) * torch.exp(1j * angles)
    for layer in range(LAYERS):
        keys, values = map(torch.from_dlpack, sequence.read(layer, position, dtype="fp32"))
        expected = torch.cat([rotated_keys[layer].real, rotated_keys[layer].imag], -1)
        assert (keys[0] - expected).abs().max() < 1 / 128, (
            f"layer {layer}: the keys differ from the input"
        )
        assert torch.equal(values[0], v[layer].cpu().float()), (
            f"layer {layer}: the values differ from the input"
        )


def admit_context(pool):
    """Returns a sequence of CONTEXT_TOKENS tokens, whose rows the benchmark never reads."""
    worker = pool.attach(external_writes=True)
    sequence = pool.admit(range(CONTEXT_TOKENS), scope="benchmark")
    step = pool.step([(sequence, CONTEXT_TOKENS)])
    with worker.run(step):
        pass
    step.commit()
    worker.detach()
    return sequence


def time_decode(pool, count, launch_mode, rounds):
    pool.clear()
    prompt = admit_context(pool)
    worker = pool.attach("daemon" if launch_mode.startswith("daemon") else "worker")
    on_gpu = worker.device != "cpu"
    q, k, v = (
        torch.rand(LAYERS, count, heads, HEAD_DIM, dtype=torch.bfloat16, device=worker.device)
        for heads in (Q_HEADS, KV_HEADS, KV_HEADS)
    )
    inputs = list(zip(range(LAYERS), q, k, v, strict=True))

    def launch_all_layers():
        with worker.batch() if launch_mode == "daemon, one RPC" else contextlib.nullcontext():
            for arguments in inputs:
                worker.rope_append(*arguments)

    def time_step(items, layers):
        step = pool.step(items)
        start = time.perf_counter()
        with worker.run(step):
            layers()
        if on_gpu:
            torch.cuda.synchronize()
        elapsed_seconds = time.perf_counter() - start
        step.commit()
        return elapsed_seconds * 1e6

    sequences = [prompt.fork(CONTEXT_TOKENS - i % 16) for i in range(count)]
    layers = launch_all_layers
    if launch_mode == "worker, CUDA graph":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            launch_all_layers()
        layers = graph.replay
    samples = [time_step(sequences, layers) for _ in range(WARMUP_ROUNDS + rounds)]
    verify_last_row(sequences[-1], k[:, -1], v[:, -1])
    worker.detach()
    return samples[WARMUP_ROUNDS:]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0", help="cuda:N, or cpu to verify the results")
    device = parser.parse_args().device
    launch_modes, rounds = ["worker, eager", "daemon, RPC a layer", "daemon, one RPC"], 1
    if device != "cpu":
        launch_modes, rounds = [*launch_modes, "worker, CUDA graph"], 32
    shape = {"layers": LAYERS, "kv_heads": KV_HEADS, "head_dim": HEAD_DIM, "q_heads": Q_HEADS}
    with Daemon(device, detect_deadlocks=False) as daemon, daemon.connect() as client:
        pool = client.create_pool(
            "llama",
            shape={**shape, "rotary_dim": HEAD_DIM, "theta": THETA},
            pairing="half",
            dtype="bf16",
            pages=2048,
            page_tokens=16,
            max_tokens=16384,
        )
        samples = {
            f"decode {count}, {launch_mode}": time_decode(pool, count, launch_mode, rounds)
            for count in (1, 64, 256)
            for launch_mode in launch_modes
        }
    json.dump(samples, sys.stdout)


if __name__ == "__main__":
    main()
