"""Runs scheduler_cost's workloads from the Python client, with tokens in lists as in vLLM."""

import time

from workload import LONG_PROMPT_TOKENS, PAGE_COUNT, PAGE_TOKENS, time_workloads

SCOPE = "benchmark"


class KvkeepEngine:
    def __init__(self, client):
        self.pool = client.create_pool(
            "python",
            shape={"layers": 1, "kv_heads": 1, "head_dim": 8},
            dtype="fp16",
            pages=PAGE_COUNT,
            page_tokens=PAGE_TOKENS,
            max_tokens=LONG_PROMPT_TOKENS,
        )
        self.worker = self.pool.attach(zero_rows=False, external_writes=True)
        self.batch = self.pool.batch()
        self.uncommitted_step = None
        self.worker_seconds = 0

    def run_step(self, step):
        start = time.perf_counter()
        with self.worker.run(step):
            pass
        self.worker_seconds += time.perf_counter() - start
        return step

    def prefill_prompt(self, tokens):
        sequence = self.batch.admit(tokens, SCOPE)
        self.batch.commit(
            self.run_step(self.batch.step([(sequence, len(tokens))], clip_to_prompt=True))
        )
        self.batch.send()
        return sequence, sequence.cached_tokens

    def run_decode_step(self, sequences, ids):
        if self.uncommitted_step:
            self.batch.commit(*self.uncommitted_step)
        self.uncommitted_step = self.run_step(self.batch.step(sequences)), ids

    def match_prefix(self, tokens):
        return self.pool.match(tokens, SCOPE)

    def release_sequence(self, sequence):
        if self.uncommitted_step:
            self.uncommitted_step[0].abort()
            self.uncommitted_step = None
        sequence.release()

    def count_cached_pages(self):
        return self.pool.stats().cached


def time_python_client(daemon):
    with daemon.connect() as client:
        return time_workloads(KvkeepEngine(client))
