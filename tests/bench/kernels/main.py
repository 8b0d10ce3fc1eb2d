"""Benchmarks kvkeep's kernels against other libraries and a bare copy, in one run on one GPU.

Each result is the median over replays of a CUDA graph that contains a chain of launches. Inputs are
not in the L2 cache, pages are shuffled, and the output is checked. The spread is the interquartile
range. A library with several implementations is reported by its fastest one.
requirements-peers.txt lists the libraries.
"""

import argparse
import importlib
import json
import sys
import time
from importlib import metadata
from pathlib import Path

# Maps each section to a module in this directory and its function that yields result tables.
SECTIONS = {
    "table": ("append", "benchmark_main_shapes"),
    "shapes": ("append", "benchmark_model_shapes"),
    "gemm": ("append", "benchmark_after_gemm"),
    "copy": ("block_copy", "benchmark_copies"),
    "fork": ("block_copy", "benchmark_forks"),
    "host": ("host_time", "benchmark_launches"),
}


class BenchmarkContext:
    """The options, baseline kernels and recorded failures that all sections share."""

    def __init__(self, options):
        from baselines import Baselines

        self.binaries, self.torch_compile = options.binaries, options.torch_compile
        self.baselines = Baselines(self.binaries / "libkvkeep_bench_baselines.so")
        self.failures = {}

    def record_failure(self, library, shape, error):
        message = str(error).strip().partition("\n")[0][:200]
        shapes = self.failures.setdefault(f"{library}: {type(error).__name__}: {message}", [])
        if shape not in shapes:
            shapes.append(shape)


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--json", type=Path, help="also write the results here, for plot.py")
    parser.add_argument(
        "--binaries",
        type=Path,
        default=Path(__file__).resolve().parents[3] / "build/tests/bin",
        help="the directory of launch_cost and libkvkeep_bench_baselines.so",
    )
    parser.add_argument("--torch-compile", action=argparse.BooleanOptionalAction, default=True)
    return parser.parse_args()


def get_package_versions():
    versions = {}
    for package in "torch", "flashinfer-python", "sglang":
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return versions


def main():
    options = parse_options()
    try:
        import torch
    except ModuleNotFoundError:
        return print("Skipping the kernel benchmark: it needs a GPU, and PyTorch is not installed.")
    if not torch.cuda.is_available():
        return print("Skipping the kernel benchmark: PyTorch finds no GPU.")
    from timing import print_table

    context = BenchmarkContext(options)
    results = {
        "gpu": torch.cuda.get_device_name(),
        "versions": get_package_versions(),
        "sections": {},
    }
    results["could_not_run"] = context.failures
    print(results["gpu"], *(f"{name} {v}" for name, v in results["versions"].items()), sep=", ")
    torch.manual_seed(1)
    torch.cuda.set_stream(torch.cuda.Stream())  # The default stream cannot be captured.
    for section in options.sections:
        start_time = time.monotonic()
        module, function = SECTIONS[section]
        tables = results["sections"][section] = {}
        for title, columns in getattr(importlib.import_module(module), function)(context):
            print_table(title, columns)
            tables[title] = columns
            if options.json:
                options.json.write_text(json.dumps(results, indent=1) + "\n")
            torch.cuda.empty_cache()
        print(f"Section {section} took {time.monotonic() - start_time:.0f} s.", file=sys.stderr)
    for reason, shapes in context.failures.items():
        print(f"\nCould not run {reason}\n  for {'; '.join(shapes)}")


if __name__ == "__main__":
    main()
