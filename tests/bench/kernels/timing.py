"""Times chains of launches as CUDA graphs, and prints the results."""

import functools
import math

import numpy as np
import torch

DEVICE = "cuda"
# The bytes that a chain accesses before it reuses a buffer: four times an H100's L2 cache.
REUSE_DISTANCE_BYTES = 200 << 20
REPLAYS = 11


class IncorrectResultError(Exception):
    """A benchmarked kernel produced a wrong output."""


def choose_chain_length(moved_bytes):
    """Returns a launch count that amortizes the start of a replay and still bounds the run time."""
    return min(1024, max(8, math.ceil(4e9 / moved_bytes)))


def capture_graph(launch, count):
    """Captures launch(0) to launch(count - 1) on the current stream as a CUDA graph."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        for i in range(count):
            launch(i)
    finally:
        graph.capture_end()
    return graph


@functools.cache
def _get_l2_flush_buffer():
    return torch.zeros(REUSE_DISTANCE_BYTES // 4, device=DEVICE)


def replay_graphs(graphs, count, replays=REPLAYS):
    """Returns the microseconds per launch in each replay of each graph, interleaving the graphs.

    A chain of small launches would fit in L2, so a large read flushes L2 before each replay. That
    read also keeps the GPU busy while the host launches the graph.
    """
    events = {name: [] for name in graphs}
    for _ in range(1 + replays):
        for name, graph in graphs.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            _get_l2_flush_buffer().sum()
            start.record()
            graph.replay()
            end.record()
            events[name].append((start, end))
    torch.cuda.synchronize()
    return {
        name: np.array([1000 * start.elapsed_time(end) / count for start, end in pairs[1:]])
        for name, pairs in events.items()
    }


def summarize_samples(samples):
    low, median, high = np.percentile(samples, [25, 50, 75])
    return {"us": round(float(median), 3), "spread_us": round(float(high - low), 3)}


def measure_launches(launches, count):
    """Returns the median and interquartile range of the time per launch, for each of `launches`."""
    graphs = {name: capture_graph(launch, count) for name, launch in launches.items()}
    return {
        name: summarize_samples(samples) for name, samples in replay_graphs(graphs, count).items()
    }


def _print_row(label, cells):
    print(f"  {label:<26}" + "".join(f"{cell:>9}" for cell in cells), flush=True)


def print_table(title, columns):
    """Prints `columns`, which is {heading: {implementation label: summary}}."""
    cells = [cell for column in columns.values() for cell in column.values()]
    spread = np.median([cell["spread_us"] / max(abs(cell["us"]), 1e-3) for cell in cells])
    print(f"\n{title} (µs; typical spread {spread:.1%})")
    _print_row("", columns)
    times = [{name: cell["us"] for name, cell in column.items()} for column in columns.values()]
    for name in dict.fromkeys(name for column in times for name in column):
        _print_row(name, (f"{column[name]:.2f}" if name in column else "-" for column in times))
    if "bare copy" in times[0]:
        _print_row(
            "plan / bare copy", (f"{t['kvkeep, plan'] / t['bare copy']:.2f}x" for t in times)
        )
