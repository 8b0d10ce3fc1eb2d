"""Measures server recovery time, from SIGKILL to the response for the next decode step.

The pool has the shape of Llama-3.1-8B and is full. Before each kill, sequences decode, finish and
are replaced, so the journal has a different length each time, and every page receives new random
bytes. After the recovery, all page checksums must be unchanged and a step must store the correct
rows. On a GPU, that step replays a graph that was captured before the first kill.
"""

import argparse
import json
import os
import re
import signal
import statistics
import sys
import time
from datetime import datetime
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from support import reference
from support.arrays import HAS_GPU, create_backend, torch
from support.daemon.process import Daemon

LAYERS, HEADS, HEAD_DIM, THETA = 32, 8, 128, 500000.0
SHAPE = {
    "layers": LAYERS,
    "kv_heads": HEADS,
    "head_dim": HEAD_DIM,
    "rotary_dim": HEAD_DIM,
    "theta": THETA,
}
# Maps each startup phase to a substring of the log line that ends it.
PHASES = {"exit": "starting another", "device": "using ", "pool": "recovered", "rpc": "serving in"}


class Pages:
    """All pages of a pool except the padding page, viewed as 64-bit words."""

    def __init__(self, worker, rng):
        self.rng = rng
        self.library = np if worker.device == "cpu" else torch
        parts = [part for layer in range(LAYERS) for part in worker.pages(layer)]
        self.parts = [self.library.from_dlpack(part)[1:].view(self.library.int64) for part in parts]
        # The weights are odd, so a change to any single word changes the checksum.
        weights = rng.integers(1 << 62, size=self.parts[0].shape[1:]) | 1
        self.weights = weights if self.library is np else torch.from_numpy(weights).cuda()

    def randomize_contents(self):
        for part in self.parts:
            if self.library is np:
                part[...] = self.rng.integers(1 << 63, size=part.shape)
            else:
                part.random_()

    def compute_checksums(self):
        """Returns checksums with shape [layers * 2, pages]."""
        sums = self.library.stack([(part * self.weights).sum((1, 2, 3)) for part in self.parts])
        return sums if self.library is np else sums.cpu().numpy()


class Engine:
    """Keeps `count` requests decoding in about two thirds of the pool; the rest is cached."""

    def __init__(self, pool, count, rng):
        self.pool, self.rng, self.batch = pool, rng, pool.batch()
        self.worker = pool.attach(external_writes=True)
        self.arrays = create_backend(self.worker.device)
        self.max_length = pool.stats().capacity * pool.page_tokens * 7 // (8 * count)
        while pool.stats().evicted_pages == 0:
            self.prefill_sequence().release()
        self.sequences = [self.prefill_sequence() for _ in range(count)]
        self.remaining_tokens = rng.integers(1, self.max_length // 4, count)
        self.inputs = [self.arrays.make_nan_array((count, HEADS, HEAD_DIM), "fp16") for _ in "qkv"]
        self.forward = self.run_layers
        if self.worker.device != "cpu":
            with self.worker.dry_run():
                self.run_layers()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                self.run_layers()
            self.forward = graph.replay

    def run_layers(self):
        for layer in range(LAYERS):
            self.worker.rope_append(layer, *self.inputs)

    def prefill_sequence(self):
        length = self.rng.integers(self.max_length // 2, self.max_length * 3 // 4)
        seq = self.pool.admit(self.rng.integers(128_000, size=length), scope="bench")
        step = self.pool.step([(seq, length)])
        with self.worker.run(step):
            pass  # Pages.randomize_contents fills the pages later.
        step.commit()
        return seq

    def queue_commit(self, step):
        self.batch.commit(step, self.rng.integers(128_000, size=len(self.sequences)))
        self.remaining_tokens -= 1

    def run_decode_steps(self, steps):
        """Runs decode steps, and leaves the last commit queued for the next message."""
        for _ in range(steps):
            for i in np.flatnonzero(self.remaining_tokens <= 0):
                self.batch.release(self.sequences[i])
                self.batch.send()
                self.sequences[i] = self.prefill_sequence()
                self.remaining_tokens[i] = self.rng.integers(1, self.max_length // 4)
            step = self.batch.step(self.sequences)
            with self.worker.run(step):
                pass
            self.queue_commit(step)
        step.wait()

    def run_and_check_step(self, step):
        keys, values = (
            reference.generate_random_values(self.rng, self.inputs[0].shape, "fp16") for _ in "kv"
        )
        self.inputs[1][...] = self.arrays.make_array(keys, "fp16")
        self.inputs[2][...] = self.arrays.make_array(values, "fp16")
        with self.worker.run(step):
            self.forward()
        self.queue_commit(step)
        self.batch.send()
        angles = reference.compute_angles(
            np.array(step.lengths) - 1, reference.compute_inv_freq(HEAD_DIM, THETA)
        )
        rows = [seq.read(i % LAYERS, seq.length - 1) for i, seq in enumerate(self.sequences)]
        stored_rows = np.array([[np.asarray(part)[0] for part in row] for row in rows], np.float64)
        reference.assert_close(stored_rows[:, 0], reference.apply_rope(keys, angles), "fp16")
        assert (stored_rows[:, 1] == values).all(), "the step stored wrong values"


def parse_phase_times(log, start):
    """Returns the milliseconds of each startup phase, from the timestamps in `log`."""
    phase_ms = {}
    for name, log_text in PHASES.items():
        if line := re.search(rf"^\[(.*?)\].*{log_text}", log, re.MULTILINE):
            end = datetime.fromisoformat(line[1]).timestamp()
            phase_ms[name], start = max(round((end - start) * 1e3), 0), end
    return phase_ms


def measure_recovery(daemon, client, engine, pages, trigger):
    stats = engine.pool.stats()
    pages.randomize_contents()
    before = pages.compute_checksums()
    assert np.unique(before).size == before.size, "the pages are not all distinct"
    server_pid, log_offset, start = daemon.pid, len(daemon.read_log()), time.time()
    if trigger == "SIGKILL":
        os.kill(server_pid, signal.SIGKILL)
    else:
        client.restart()
    step = engine.batch.step(engine.sequences)
    seconds = time.time() - start
    assert daemon.pid != server_pid, f"server {server_pid} was not replaced"
    changed = (pages.compute_checksums() != before).any(0).sum()
    assert changed == 0, f"{changed} pages have changed"
    engine.run_and_check_step(step)
    phase_ms = parse_phase_times(daemon.read_log()[log_offset:], start)
    phases = ", ".join(f"{name} {ms}" for name, ms in phase_ms.items())
    print(
        f"{trigger:8} {seconds * 1e3:5.0f} ms  ({phases})  "
        f"{stats.held} pages held, {stats.cached} cached, {stats.free} free, {stats.steps} steps"
    )
    return {"how": trigger, "seconds": seconds, "phase_ms": phase_ms, **vars(stats)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0" if HAS_GPU else "cpu")
    parser.add_argument("--size", help="pool size (default: 60GiB on a GPU, else 256MiB)")
    parser.add_argument(
        "--sequences", type=int, help="sequence count (default: 256 on a GPU, else 8)"
    )
    parser.add_argument("--kills", type=int, default=6)
    parser.add_argument("--steps", type=int, default=300, help="decode steps before each kill")
    parser.add_argument("--json", type=Path, help="output file for the results")
    options = parser.parse_args()
    size, count = ("256MiB", 8) if options.device == "cpu" else ("60GiB", 256)
    size, count = options.size or size, options.sequences or count

    rng = np.random.default_rng(0)
    with Daemon(options.device, detect_deadlocks=False) as daemon, daemon.connect() as client:
        pool = client.create_pool("bench", shape=SHAPE, pairing="half", dtype="fp16", size=size)
        engine = Engine(pool, count, rng)
        pages = Pages(engine.worker, rng)
        print(f"{size} on {options.device}, {count} live sequences")
        results = []
        for trigger in ["SIGKILL"] * options.kills + ["restart"]:
            engine.run_decode_steps(options.steps)
            results.append(measure_recovery(daemon, client, engine, pages, trigger))
    kills = [result["seconds"] * 1e3 for result in results[:-1]]
    print(f"after SIGKILL: median {statistics.median(kills):.0f} ms, worst {max(kills):.0f} ms")
    print("no page changed, and every step after a recovery stored the correct rows")
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
