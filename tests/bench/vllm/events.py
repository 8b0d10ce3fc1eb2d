"""Times a scheduler's calls on a pool with events and on one without, alternating between them.

    PYTHONPATH=tests python tests/bench/vllm/events.py

Both pools are full, so each allocation evicts a page. The publisher thread needs a dedicated core.
"""

import itertools
import statistics
import time
from collections import defaultdict

import numpy as np

from support.daemon.process import Daemon

PAGES, PROMPT_TOKENS, SEQUENCES, ROUNDS = 50_000, 10_000, 256, 200


class Engine:
    def __init__(self, client, name, **options):
        shape = {"layers": 1, "kv_heads": 1, "head_dim": 8}
        self.pool = client.create_pool(name, shape=shape, pages=PAGES, max_tokens=16384, **options)
        self.worker = self.pool.attach(zero_rows=False, external_writes=True)
        self.batch = self.pool.batch()
        self.token_offsets = itertools.count()
        for _ in range(PAGES * 16 // PROMPT_TOKENS + 1):
            self.serve_new_prompt()
        assert self.pool.stats().evicted_pages > 0
        # The lengths differ, so that every decode step completes the same number of pages.
        self.running = [self.prefill_prompt(self.make_tokens(16 + i)) for i in range(SEQUENCES)]

    def make_tokens(self, count):
        return np.arange(count, dtype=np.int32) + next(self.token_offsets)

    def run_step(self, items, ids=None):
        step = self.batch.step(items, clip_to_prompt=ids is None)
        with self.worker.run(step):
            pass
        self.batch.commit(step, ids)

    def prefill_prompt(self, tokens):
        sequence = self.batch.admit(tokens, "model")
        self.run_step([(sequence, len(tokens))])
        return sequence

    def serve_prompt(self, tokens):
        sequence = self.prefill_prompt(tokens)
        self.batch.release(sequence)
        self.batch.send()
        return sequence.cached_tokens

    def serve_new_prompt(self):
        self.last_prompt = self.make_tokens(PROMPT_TOKENS + 1)
        assert self.serve_prompt(self.last_prompt) == 0

    def serve_cached_prompt(self):
        assert self.serve_prompt(self.last_prompt) == PROMPT_TOKENS

    def run_decode_step(self):
        self.run_step(self.running, np.ones(SEQUENCES, np.int32))


def main():
    with Daemon(detect_deadlocks=False) as daemon, daemon.connect() as client:
        events = {"engine": "engine", "model": "model", "scope": "model"}
        events |= {
            key: f"ipc://{daemon.directory}/{key}" for key in ("endpoint", "replay_endpoint")
        }
        engines = {"off": Engine(client, "off"), "on": Engine(client, "on", events=events)}
        times = defaultdict(lambda: defaultdict(list))
        for workload in (
            Engine.run_decode_step,
            Engine.serve_new_prompt,
            Engine.serve_cached_prompt,
        ):
            for _, (name, engine) in itertools.product(range(ROUNDS), engines.items()):
                begin = time.perf_counter()
                workload(engine)
                times[workload.__name__][name].append((time.perf_counter() - begin) * 1e6)
    print(f"µs, median of {ROUNDS} (10th to 90th percentile)")
    for workload, samples in times.items():
        for name, values in samples.items():
            low, *_, high = statistics.quantiles(values, n=10)
            print(
                f"{workload}, events {name}: {statistics.median(values):.0f} ({low:.0f}-{high:.0f})"
            )


if __name__ == "__main__":
    main()
