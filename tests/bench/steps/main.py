"""Benchmarks scheduler calls against vLLM's KVCacheManager, and whole steps if there is a GPU.

The scheduler section uses full pools of 200,000 pages of 16 tokens, and decodes from 1024 tokens. A
decode step is one request, which includes the previous step's commit. An admission consists of
hashing, lookup, reservation and indexing, which takes a client two requests. The implementations
run interleaved, and each figure is the median of all samples. Every benchmark verifies its results.
"""

import argparse
import json
import os
import platform
import shutil
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

BENCH_DIRECTORY = Path(__file__).resolve().parent
sys.path.insert(0, str(BENCH_DIRECTORY.parents[1]))

from python_cost import time_python_client  # noqa: E402

from support.daemon.process import Daemon  # noqa: E402
from support.paths import BIN  # noqa: E402

# Maps each workload to its name in cache_bench.
WORKLOADS = {
    "decode 256": "decode_256",
    "decode 1024": "decode_1024",
    "admit 128k, new": "admit_128k_cold",
    "admit 128k, cached": "admit_128k_cached",
    "decode 256, after 5 ms asleep": None,
}
# The allowed slowdown of a step at 10x pool size or context, which covers noise and cache misses.
MAX_SLOWDOWN_AT_10X = 1.25


def run_and_parse_json(*command):
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def compute_medians(samples):
    return {name: statistics.median(values) for name, values in samples.items()}


def format_number(value, unit=""):
    if value is None:
        return "-"
    return f"{value:,.{0 if value >= 100 else 2 if value < 2 else 1}f}{unit}"


def compute_speedup(baseline, measured):
    return baseline / measured if baseline and measured else None


def print_table(*rows):
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for first, *rest in rows:
        cells = (cell.rjust(width) for cell, width in zip(rest, widths[1:], strict=True))
        print(first.ljust(widths[0]), *cells, sep="  ")
    print()


def measure_in_process_steps(binary):
    result = run_and_parse_json(binary, "--json")
    times = result["microseconds"]
    samples = {name: [times[key]["p50"]] for name, key in WORKLOADS.items() if key}
    for name in ("admit 128k, new", "admit 128k, cached"):
        samples[name][0] += sum(
            times[f"{WORKLOADS[name]}.{x}"]["p50"] for x in ("commit", "finish")
        )
    samples["10x pool"] = [times["decode_256_pool_10x"]["p50"]]
    samples["10x context"] = [times["decode_256_context_10x"]["p50"]]
    samples["bytes a page"] = [max(result["bytes_per_page"].values())]
    return samples


def time_schedulers(options):
    samples = {
        implementation: defaultdict(list)
        for implementation in ("vLLM", "C++", "in process", "Python")
    }

    def add_samples(implementation, new_samples):
        for name, values in new_samples.items():
            samples[implementation][name] += values

    for _ in range(options.rounds):
        try:
            add_samples(
                "vLLM", run_and_parse_json(options.vllm_python, BENCH_DIRECTORY / "vllm_cost.py")
            )
        except (OSError, subprocess.CalledProcessError) as error:
            print(f"vllm_cost.py FAILED, so the vLLM columns are empty: {error}")
        add_samples("C++", run_and_parse_json(options.binaries / "scheduler_cost", "--json"))
        add_samples("in process", measure_in_process_steps(options.binaries / "cache_bench"))
        with Daemon(detect_deadlocks=False) as daemon:
            add_samples("Python", time_python_client(daemon))
    return samples


def list_targets(vllm, cpp, in_process, contended):
    """Yields (name, measured value, unit, comparison operator, bound) for each target."""
    for name in list(WORKLOADS)[:4]:
        speedup = compute_speedup(vllm.get(name), cpp[name])
        yield f"{name}: C++ speedup over vLLM", speedup, "x", ">=", 10
    for name in list(WORKLOADS)[:2]:
        speedup = compute_speedup(vllm.get(name), in_process[name])
        yield f"{name}: no RPC speedup over vLLM", speedup, "x", ">=", 50
    p99 = statistics.quantiles(contended, n=100)[-1]
    yield "decode 256: p99 while another client admits 128k", p99, " us", "<=", 1000
    for name in ("10x pool", "10x context"):
        slowdown = cpp[f"decode 256, {name}"] / cpp["decode 256"]
        yield f"decode 256: C++ at {name}", slowdown, "x", "<=", MAX_SLOWDOWN_AT_10X
        slowdown = in_process[name] / in_process["decode 256"]
        yield f"decode 256: no RPC at {name}", slowdown, "x", "<=", MAX_SLOWDOWN_AT_10X
    yield "bytes per page: heap, cached or held", in_process["bytes a page"], "", "<=", 256
    yield "bytes per page: the daemon's RSS, cached", cpp["bytes a page"], "", "<=", 256


def run_scheduler_section(options):
    samples = time_schedulers(options)
    vllm, cpp, in_process, python = map(compute_medians, samples.values())
    rows = [["microseconds", "vLLM", "C++", "", "no RPC", "", "Python", "", "worker", "in Python"]]
    for name in [*WORKLOADS, "empty message"]:
        row = [name, format_number(vllm.get(name))]
        for medians in (cpp, in_process, python):
            row += [
                format_number(medians.get(name)),
                format_number(compute_speedup(vllm.get(name), medians.get(name)), "x"),
            ]
        row += [format_number(medians.get(f"{name}: worker")) for medians in (cpp, python)]
        rows.append(row)
    print_table(*rows)

    rows = [["target", "measured", "bound", ""]]
    contended = samples["C++"]["decode 256, beside admissions"]
    for name, value, unit, operator, bound in list_targets(vllm, cpp, in_process, contended):
        verdict = "not measured"
        if value is not None:
            verdict = (
                "met" if (value >= bound if operator == ">=" else value <= bound) else "MISSED"
            )
        rows.append([name, format_number(value, unit), f"{operator} {bound}{unit}", verdict])
    print_table(*rows)
    return samples


def run_calls_section(_):
    from other_calls import SIZES, time_other_calls  # Only this section needs grpcio.

    with Daemon(detect_deadlocks=False) as daemon:
        times = time_other_calls(daemon)
    methods = ("Python", "gRPC", "floor")
    for size, (tokens, pages) in SIZES.items():
        print_table(
            [f"microseconds, {tokens:,} tokens, {pages:,} pages", *methods],
            *(
                [name, *(format_number(times[size][method].get(name)) for method in methods)]
                for name in times[size]["Python"]
            ),
        )
    return times


def run_gpu_section(options):
    if options.device != "cpu" and not shutil.which("nvidia-smi"):
        print("There is no GPU, so whole steps were not timed.")
        return None
    samples = {
        "C++": run_and_parse_json(
            options.binaries / "step_cost", "--json", "--device", options.device
        )
    }
    try:
        samples["PyTorch"] = run_and_parse_json(
            sys.executable, BENCH_DIRECTORY / "torch_step.py", "--device", options.device
        )
    except subprocess.CalledProcessError as error:
        print(f"torch_step.py FAILED, so the PyTorch column is empty: {error}")
    torch = compute_medians(samples.get("PyTorch", {}))
    rows = [["microseconds, Llama-3.1-8B's 32 layers", "C++", "fastest", "slowest", "PyTorch"]]
    for name, values in samples["C++"].items():
        figures = statistics.median(values), min(values), max(values), torch.get(name)
        rows.append([name, *map(format_number, figures)])
    print_table(*rows)
    return samples


def main():
    sections = {
        "scheduler": run_scheduler_section,
        "calls": run_calls_section,
        "gpu": run_gpu_section,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=sections, default=list(sections))
    parser.add_argument("--binaries", type=Path, default=BIN.parent / "tests" / "bin")
    parser.add_argument(
        "--vllm-python",
        type=Path,
        default=BIN.parent / "vllm-venv" / "bin" / "python",
        help="the interpreter of an environment with tests/requirements-vllm.txt",
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="cuda:0", help="the device of the gpu section")
    parser.add_argument("--json", type=Path, help="a file to write all samples to")
    options = parser.parse_args()

    machine = f"{os.cpu_count()} {platform.machine()} cores, load {os.getloadavg()[0]:.1f}"
    print(machine, end="\n\n")
    results = {"machine": machine} | {name: sections[name](options) for name in options.sections}
    if options.json:
        options.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
