"""Measures the host time of a launch from Python, and of the same launch from C++."""

import json
import subprocess
import time

import torch

import implementations
import timing
from append import GQA, MLA_16
from kvkeep import ops
from timing import IncorrectResultError
from workloads import Workload

# The constants match launch_cost.cc. `LAUNCHES` launches never fill the GPU's launch queue.
TOKENS, BURSTS, LAUNCHES = 64, 51, 200


def _make_launch(shape):
    """Returns a function that launches one append with explicit keywords, as user code does."""
    workload = Workload(shape, TOKENS, layers=1)
    workload.check_implementation(implementations.append_by_plan)
    x = workload.layers[0]

    def launch_gqa():
        ops.rope_append(
            x.q,
            x.k,
            x.v,
            key_cache=x.keys,
            value_cache=x.values,
            cos_sin=x.cos_sin,
            positions=x.positions,
            slots=x.slots,
            settled=True,
            error_flag=workload.error_flag,
        )

    def launch_mla():
        ops.mla_rope_append(
            x.q,
            x.k,
            fused_q=x.q_out,
            cache=x.keys,
            cos_sin=x.cos_sin,
            pairing="interleaved",
            positions=x.positions,
            slots=x.slots,
            settled=True,
            error_flag=workload.error_flag,
        )

    return launch_mla if shape.mla else launch_gqa


def _check_is_asynchronous(launch):
    # CUDA rejects an allocation or a synchronization during capture.
    timing.capture_graph(lambda _: launch(), 1)
    torch.cuda._sleep(100_000_000)
    for _ in range(LAUNCHES):
        launch()
    if torch.cuda.current_stream().query():
        raise IncorrectResultError(
            f"the stream is idle after {LAUNCHES} launches, so they synchronized"
        )


def _measure_python_launches(launch):
    samples = []
    for _ in range(BURSTS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(LAUNCHES):
            launch()
        samples.append(1e6 * (time.perf_counter() - start) / LAUNCHES)
    return samples


def benchmark_launches(context):
    native = json.loads(subprocess.check_output([context.binaries / "launch_cost"]))
    columns = {}
    for name, shape in ("GQA", GQA), ("MLA", MLA_16):
        launch = _make_launch(shape)
        _check_is_asynchronous(launch)
        columns[name] = {
            "Python": timing.summarize_samples(_measure_python_launches(launch)),
            "C++": timing.summarize_samples(native[name]),
        }
    yield "Host time of a launch, which neither allocates nor waits", columns
