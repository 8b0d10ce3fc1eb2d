"""The decode and admission workloads of scheduler_cost, for any cache that Python drives."""

import random
import time
from collections import defaultdict

PAGE_COUNT, PAGE_TOKENS = 200_000, 16
CONTEXT_TOKENS, LONG_PROMPT_TOKENS = 1024, 128 << 10
FILLER_PAGES = 250
VOCABULARY = range(128_256)


def generate_tokens(count):
    return random.choices(VOCABULARY, k=count)


def time_workloads(engine):
    """Returns {name: samples in microseconds}, with `engine.worker_seconds` as separate samples."""
    samples = defaultdict(list)

    def time_call(name, call, *arguments):
        engine.worker_seconds = 0
        start = time.perf_counter()
        result = call(*arguments)
        samples[name].append((time.perf_counter() - start - engine.worker_seconds) * 1e6)
        if engine.worker_seconds:
            samples[f"{name}: worker"].append(engine.worker_seconds * 1e6)
        return result

    filler = generate_tokens(FILLER_PAGES * PAGE_TOKENS)
    for first in range(PAGE_COUNT // FILLER_PAGES):
        engine.release_sequence(engine.prefill_prompt([first, *filler[1:]])[0])
    assert engine.count_cached_pages() == PAGE_COUNT

    for count in (256, 1024):
        prompts = [generate_tokens(CONTEXT_TOKENS + i % PAGE_TOKENS) for i in range(count)]
        sequences = [engine.prefill_prompt(prompt)[0] for prompt in prompts]
        names = [f"decode {count}"] * 256
        if count == 256:
            names += ["decode 256, after 5 ms asleep"] * 64
        for name in [*names, names[0]]:
            ids = generate_tokens(count)
            prompts[0].append(ids[0])
            if name.endswith("asleep"):
                time.sleep(0.005)
            time_call(name, engine.run_decode_step, sequences, ids)
        assert engine.match_prefix(prompts[0]) == len(prompts[0]) - 1
        for sequence in sequences:
            engine.release_sequence(sequence)

    for _ in range(12):
        prompt = generate_tokens(LONG_PROMPT_TOKENS)
        for name, expected in (("new", 0), ("cached", len(prompt) - PAGE_TOKENS)):
            sequence, cached = time_call(f"admit 128k, {name}", engine.prefill_prompt, prompt)
            assert cached == expected
            engine.release_sequence(sequence)
    return samples
