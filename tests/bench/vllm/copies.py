"""Times the vLLM connector's loads and saves on a GPU, against a contiguous copy of the same size.

    PYTHONPATH=tests python tests/bench/vllm/copies.py

The benchmark requires PyTorch but not vLLM. Blocks are shuffled, and every load is verified.
"""

import itertools
import math
import time

import numpy as np
import torch

from support.daemon.process import Daemon
from support.engines.vllm_caches import Replica, make_random_cache, view_as_bytes

# The (layers, heads, tokens, elements) of a bf16 block.
LLAMA, DEEPSEEK, SMALL = (32, 8, 16, 256), (61, 1, 64, 576), (30, 3, 16, 128)
CASES = [
    *(("Llama-3.1-8B", LLAMA, "LBNHC", tokens) for tokens in (64, 1024, 10_000)),
    *(("Llama-3.1-8B", LLAMA, layout, 10_000) for layout in ("LBHNC", "BLNHC", "LHBNC")),
    ("DeepSeek-V3", DEEPSEEK, "LBNHC", 10_240),
    ("SmolLM2-135M", SMALL, "LBNHC", 4096),
]
ROUNDS = 15


def measure_gpu_ms(run_workload):
    """Returns the GPU time of `run_workload`, queued behind a delay and an L2 flush."""
    begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(10_000_000)
    torch.empty(128 << 20, dtype=torch.uint8, device="cuda").sum()
    begin.record()
    run_workload()
    end.record()
    end.synchronize()
    return begin.elapsed_time(end)


def measure_wall_ms(run_workload):
    torch.cuda.synchronize()
    begin = time.perf_counter()
    run_workload()
    torch.cuda.synchronize()
    return (time.perf_counter() - begin) * 1e3


def measure_case(daemon, block, layout, tokens):
    layers, heads, block_tokens, content = block
    count = tokens // block_tokens
    shape = (layers, 4 * count + 1, heads, block_tokens, content)
    cache = make_random_cache(layout, shape, torch.bfloat16, "cuda:0")
    replica = Replica(daemon, "bench", cache, pages=3 * count + 2)
    dense = cache.new_empty(2, count, layers, heads, block_tokens, content)
    host = torch.empty_like(dense[0], device="cpu", pin_memory=True)
    rng, seeds = np.random.default_rng(0), itertools.count(1)

    def run_round():
        order = (1 + rng.permutation(4 * count)).tolist()
        sources, targets = order[:count], order[count : 2 * count]
        index = torch.tensor(targets, device="cuda")

        def store_rows_by_layer():
            for layer, rows in zip(cache, dense[0].unbind(1), strict=True):
                layer[index] = rows

        def time_save_and_load(time_step):
            seed = next(seeds)
            store_rows_by_layer()
            yield time_step(lambda: {"late_saves": [replica.make_save(seed, sources)]})
            assert replica.count_cached_blocks(seed, count) == count
            yield time_step(lambda: {"loads": [replica.make_load(seed, targets)]})
            assert torch.equal(view_as_bytes(cache)[:, sources], view_as_bytes(cache)[:, targets])

        def measure_gpu_step(make_requests):
            plan = replica.plan_transfers(**make_requests())
            milliseconds = measure_gpu_ms(lambda: replica.run_plan(plan))
            replica.publish_saves()
            return milliseconds

        def measure_end_to_end_latency(make_requests):
            return measure_wall_ms(lambda: replica.run_step(**make_requests()))

        return [
            *time_save_and_load(measure_gpu_step),
            measure_gpu_ms(lambda: dense[1].copy_(dense[0])),
            measure_gpu_ms(store_rows_by_layer),
            measure_gpu_ms(lambda: dense[1].copy_(host, non_blocking=True)),
            *time_save_and_load(measure_end_to_end_latency),
        ]

    times = np.array([run_round() for _ in range(3 + ROUNDS)])[3:]
    replica.close()
    daemon.connect().delete_pool("bench", force=True)
    return count * math.prod(block) * 2, np.percentile(times, [50, 10, 90], axis=0).T


def main():
    print(f"{torch.cuda.get_device_name()}; ms, median of {ROUNDS} (10th to 90th percentile)")
    columns = "save | load | bare copy | PyTorch by layer | from the host | whole save | whole load"
    print(f"| model | layout | tokens | MB | {columns} |")
    with Daemon("cuda:0", detect_deadlocks=False) as daemon:
        for name, block, layout, tokens in CASES:
            size, times = measure_case(daemon, block, layout, tokens)
            cells = " | ".join(
                "{:.3f} ({:.3f}-{:.3f})".format(*percentiles) for percentiles in times
            )
            print(f"| {name} | {layout} | {tokens} | {size / 1e6:.0f} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
