"""Measures tier transfers and resizing at the shape of Llama-3.1-8B, against baselines.

Every transfer is timed from Python, through gRPC. A load is one `admit`, and a write lasts from
`commit` to the end of `sync`. The baselines are one pinned cudaMemcpy of the same size, and fio.
"""

import argparse
import itertools
import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from support.arrays import HAS_GPU, torch
from support.daemon.process import Daemon
from support.waiting import wait_until

GIB = 1 << 30
SCOPE = "bench"
PAGE_TOKENS = 16
NUMBERS = itertools.count()


def measure_seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def measure_median(count, measure):
    return statistics.median(measure() for _ in range(count))


class Bench:
    """A pool whose steps write no rows, because page contents do not affect the copy time."""

    def __init__(self, client, size, layers=32, **options):
        self.client = client
        shape = {"layers": layers, "kv_heads": 8, "head_dim": 128}
        self.pool = client.create_pool(
            f"bench-{next(NUMBERS)}", shape=shape, size=size, max_tokens=1 << 20, **options
        )
        self.worker = self.pool.attach(
            zero_rows=False, external_writes=True, max_sequences=256, max_table_pages=70_000
        )
        self.page_bytes = self.pool.info.page_bytes
        self.pages = self.pool.stats().capacity - 1

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.worker.detach()
        self.client.delete_pool(self.pool.name, force=True)

    def get_tier_status(self):
        return self.pool.describe().tiers[0]

    def wait_for_pinning(self):
        wait_until(
            lambda: (
                self.get_tier_status().pinned_bytes
                == self.get_tier_status().capacity * self.page_bytes
            ),
            300,
        )

    def run_prefill_step(self, tokens, count):
        seq = self.pool.admit(tokens, SCOPE)
        step = self.pool.step([(seq, count)])
        with self.worker.run(step):
            pass
        step.wait()
        return seq, step

    def write_prefix(self, pages, wait=True):
        """Caches a new prefix, and returns (tokens, seconds to write it to the tiers)."""
        tokens = np.full(pages * PAGE_TOKENS + 1, next(NUMBERS))
        seq, step = self.run_prefill_step(tokens, len(tokens))
        seconds = measure_seconds(lambda: (step.commit(), wait and self.pool.sync()))
        seq.release()
        return tokens, seconds

    def load_prefix(self, tokens):
        seq, step = self.run_prefill_step(
            [], (self.pages + 1) * PAGE_TOKENS
        )  # This step evicts every cached page.
        step.commit()
        seq.release()
        start = time.perf_counter()
        seq = self.pool.admit(tokens, SCOPE)
        seconds = time.perf_counter() - start
        assert seq.cached_tokens == len(tokens) - 1
        seq.release()
        return seconds


def time_memcpy(size):
    """Returns the seconds of a pinned copy of `size` bytes, as (host to GPU, GPU to host)."""
    host = torch.empty(size, dtype=torch.uint8, pin_memory=True)
    gpu = torch.empty(size, dtype=torch.uint8, device="cuda")

    def time_copy(destination, source):
        return measure_seconds(
            lambda: (destination.copy_(source, non_blocking=True), torch.cuda.synchronize())
        )

    return measure_median(5, lambda: time_copy(gpu, host)), measure_median(
        5, lambda: time_copy(host, gpu)
    )


def measure_host_tier(client, print_result):
    cases = [("page_major", 32, (8, 625, 2000)), ("page_major", 2, (10_000,))]
    for layout, layers, counts in [*cases, ("layer_major", 32, (625,))]:
        with Bench(client, 4 * GIB, layers, host_size=6 * GIB, layout=layout) as bench:
            bench.wait_for_pinning()
            for pages in counts:
                size = pages * bench.page_bytes
                writes = [bench.write_prefix(pages) for _ in range(7)]
                load = measure_median(5, lambda tokens=writes[-1][0]: bench.load_prefix(tokens))
                write = statistics.median(seconds for _, seconds in writes)
                case = f"host, {layout}, {pages} pages of {bench.page_bytes >> 10} KiB"
                for direction, tier_seconds, memcpy_seconds in zip(
                    ("load", "write"), (load, write), time_memcpy(size), strict=True
                ):
                    print_result(
                        f"{case}: {direction}",
                        ms=tier_seconds * 1e3,
                        gb_per_s=size / tier_seconds / 1e9,
                        bare_gb_per_s=size / memcpy_seconds / 1e9,
                        share=memcpy_seconds / tier_seconds,
                    )


class BusyEngine:
    """Replays a graph of about 5 ms per step, and copies tokens to and from the GPU.

    A decode step reads 15 GB of weights, like an 8B model. A prefill step is compute-bound.
    """

    def __init__(self, kind):
        layers, tokens = {"decode": (32, 64), "prefill": (4, 2048)}[kind]
        self.weights = torch.randn(layers, 57344, 4096, dtype=torch.bfloat16, device="cuda")
        self.inputs = torch.randn(tokens, 4096, dtype=torch.bfloat16, device="cuda")
        self.on_host = torch.zeros(64, 64, pin_memory=True)
        self.on_gpu = self.on_host.cuda()
        self.forward()
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.tokens = self.forward()

    def forward(self):
        return [self.inputs @ weight.T for weight in self.weights][-1].argmax(1)

    def measure_step_seconds(self, background_work, uploads=True, steps=150):
        start = time.perf_counter()
        for _ in range(steps):
            if uploads:
                self.on_gpu.copy_(self.on_host, non_blocking=True)
            self.graph.replay()
            background_work()
            self.tokens.cpu()
        return (time.perf_counter() - start) / steps


class BackgroundUploads:
    """Each call keeps two large host-to-GPU copies queued on a separate stream."""

    def __init__(self):
        self.host = torch.empty(GIB, dtype=torch.uint8, pin_memory=True)
        self.gpu = self.host.cuda()
        self.stream = torch.cuda.Stream()
        self.completion_events = [torch.cuda.Event(), torch.cuda.Event()]

    def __call__(self):
        with torch.cuda.stream(self.stream):
            for end in filter(torch.cuda.Event.query, self.completion_events):
                self.gpu.copy_(self.host, non_blocking=True)
                end.record()


def measure_engine_slowdown(daemon, client, print_result):
    with Bench(client, 8 * GIB, host_size=16 * GIB) as bench:
        print_result(
            "pinning a host tier of 16 GiB", seconds=measure_seconds(bench.wait_for_pinning)
        )
        prompts = itertools.cycle([bench.write_prefix(bench.pages)[0] for _ in range(2)])

        def maybe_start_load():
            if bench.pool.stats().held == 0:
                bench.pool.prefetch(next(prompts), SCOPE)

        def maybe_start_write():
            if bench.get_tier_status().backlog == 0:
                bench.write_prefix(bench.pages, wait=False)

        for kind in ("decode", "prefill"):
            engine = BusyEngine(kind)
            engine.measure_step_seconds(bench.get_tier_status)
            for counter, background_work in (
                ("loaded", maybe_start_load),
                ("saved", maybe_start_write),
            ):
                before = getattr(bench.get_tier_status(), counter)
                baseline_seconds = engine.measure_step_seconds(bench.get_tier_status)
                start = time.perf_counter()
                loaded_seconds = engine.measure_step_seconds(background_work)
                moved = (getattr(bench.get_tier_status(), counter) - before) * bench.page_bytes
                seconds = time.perf_counter() - start
                wait_until(lambda: bench.pool.stats().held == bench.get_tier_status().backlog == 0)
                baseline_seconds = (
                    baseline_seconds + engine.measure_step_seconds(bench.get_tier_status)
                ) / 2
                print_result(
                    f"a {kind} step while pages are {counter}",
                    alone_ms=baseline_seconds * 1e3,
                    slower_percent=100 * (loaded_seconds / baseline_seconds - 1),
                    gb_per_s=moved / seconds / 1e9,
                )
            # Token uploads are disabled, because they would queue behind the large copies.
            baseline_seconds = engine.measure_step_seconds(bench.get_tier_status, uploads=False)
            loaded_seconds = engine.measure_step_seconds(BackgroundUploads(), uploads=False)
            torch.cuda.synchronize()
            print_result(
                f"a {kind} step beside bare uploads",
                slower_percent=100 * (loaded_seconds / baseline_seconds - 1),
            )
            prompts = itertools.cycle([bench.write_prefix(bench.pages)[0] for _ in range(2)])
        tokens, _ = bench.write_prefix(625)
        os.kill(daemon.pid, signal.SIGKILL)
        print_result("recovery with that tier", ms=measure_seconds(bench.pool.stats) * 1e3)
        print_result("a load of 625 pages right after it", ms=bench.load_prefix(tokens) * 1e3)


def run_fio(directory, size, page_bytes):
    """Returns the seconds for fio to read `size` bytes, at the faster of two queue depths."""

    def time_read(depth):
        command = [
            "fio",
            "--name=baseline",
            f"--directory={directory}",
            f"--size={size}",
            "--rw=read",
        ]
        command += [f"--bs={page_bytes}", "--direct=1", "--ioengine=libaio", f"--iodepth={depth}"]
        output = subprocess.check_output([*command, "--output-format=json"])
        return size / json.loads(output)["jobs"][0]["read"]["bw_bytes"]

    return min(time_read(8), time_read(32))


def measure_disk_tier(client, print_result, parent):
    with tempfile.TemporaryDirectory(dir=parent) as directory:
        for layers in (32, 4):
            with Bench(client, 2 * GIB, layers, disk_dir=directory, disk_size=3 * GIB) as bench:
                size = bench.pages * bench.page_bytes
                tokens, write = bench.write_prefix(bench.pages)
                loads, fio_times = [], []
                for _ in range(5):
                    loads.append(bench.load_prefix(tokens))
                    if shutil.which("fio"):
                        fio_times.append(run_fio(directory, size, bench.page_bytes))
                load = statistics.median(loads)
                fio_seconds = statistics.median(fio_times or [np.nan])
                print_result(
                    f"disk, {bench.pages} pages of {bench.page_bytes >> 10} KiB",
                    write_gb_per_s=size / write / 1e9,
                    load_gb_per_s=size / load / 1e9,
                    fio_gb_per_s=size / fio_seconds / 1e9,
                    share=fio_seconds / load,
                )


def measure_step_times(client, print_result):
    """Times a decode step of 256 sequences. Pages are small, so bookkeeping dominates."""
    kinds = {"plain": {}, "host tier": {"host_size": GIB}, "elastic": {"max_size": 2 * GIB}}
    for name, options in kinds.items():
        with Bench(client, GIB, 1, **options) as bench:
            if HAS_GPU and "host_size" in options:
                bench.wait_for_pinning()
            batch = bench.pool.batch()
            sequences = [batch.admit([], SCOPE) for _ in range(256)]
            counts = {seq: 1 + i % PAGE_TOKENS for i, seq in enumerate(sequences)}
            times = []
            for _ in range(800):
                start = time.perf_counter()
                step = batch.step(counts)
                times.append(time.perf_counter() - start)
                with bench.worker.run(step):
                    pass
                batch.commit(
                    step,
                    np.full(sum(step.counts), next(NUMBERS))
                    + np.repeat(np.arange(256) << 20, step.counts),
                )
                counts = sequences
            print_result(f"a decode step, {name}", us=statistics.median(times) * 1e6)


def measure_resizes(client, print_result):
    large = 40 * GIB if HAS_GPU else 2 * GIB
    with Bench(client, large // 10, max_size=large) as bench:
        print_result(
            f"growing tenfold to {large // GIB} GiB",
            ms=measure_seconds(lambda: bench.pool.resize(large)) * 1e3,
        )
        for _ in range(10):
            bench.write_prefix(bench.pages)
        seconds = measure_seconds(lambda: bench.pool.resize(large // 2))
        print_result(
            "halving it when full", ms=seconds * 1e3, cached_pages=bench.pool.stats().cached
        )


def main():
    parts = ("host", "busy", "disk", "steps", "resize")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument(
        "--directory", help="parent directory of the disk tier (default: the temporary directory)"
    )
    options = parser.parse_args()

    def print_result(name, **figures):
        print(f"{name:58}", *(f"{key} {value:.4g} " for key, value in figures.items()), flush=True)

    daemon = Daemon("cuda:0" if HAS_GPU else "cpu", detect_deadlocks=False)
    with daemon, daemon.connect() as client:
        if "host" in options.only and HAS_GPU:
            measure_host_tier(client, print_result)
        if "disk" in options.only:
            measure_disk_tier(client, print_result, options.directory)
        if "steps" in options.only:
            measure_step_times(client, print_result)
        if "resize" in options.only:
            measure_resizes(client, print_result)
        if "busy" in options.only and HAS_GPU:
            measure_engine_slowdown(daemon, client, print_result)


if __name__ == "__main__":
    main()
