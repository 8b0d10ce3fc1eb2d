"""Times the example engine and the transformers adapter on a GPU, at Llama-3.1-8B's shape.

first-token  Latency when cold, in a new engine after SIGKILL, and with a reload from host memory.
decode       Tokens per second, against the same engine with a private pool and FlashInfer kernels.
sharing      The pages that two engines reference for one system prompt.
generate     transformers with its own cache and with the pool.

The benchmark requires FlashInfer and 80 GB of GPU memory.
"""

import argparse
import contextlib
import json
import os
import random
import statistics
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
sys.path[:0] = [str(ROOT / "tests"), str(ROOT / "client" / "python" / "examples")]

from engines import POOL_NAME, EngineProcess, measure_decode, measure_first_token, start_request  # noqa: E402
from support.daemon.process import Daemon  # noqa: E402

LLAMA = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
SECTIONS = ["first-token", "decode", "sharing", "generate"]
# The pause before each request lets the GPU finish the previous request.
PAUSE_SECONDS = 0.1


def summarize_samples(values, unit=1):
    """Returns the [median, minimum, maximum] of `values`, multiplied by `unit`."""
    return [statistic(values) * unit for statistic in (statistics.median, min, max)]


def measure_host_copy_seconds(size):
    import torch

    host = torch.empty(size, dtype=torch.uint8, pin_memory=True)
    device, times = torch.empty_like(host, device="cuda"), []
    for _ in range(5):
        begin = time.perf_counter()
        device.copy_(host)
        times.append(time.perf_counter() - begin)
    del device
    torch.cuda.empty_cache()
    return times


class Benchmark:
    def __init__(self, options, pool, model_directory, stack):
        self.options, self.pool, self.model_directory, self.stack = (
            options,
            pool,
            model_directory,
            stack,
        )
        self.random, self.engine = random.Random(0), None

    def start_engine(self, kind):
        engine = EngineProcess(kind, self.model_directory, 256, self.options.prompt_tokens)
        return self.stack.enter_context(contextlib.closing(engine))

    def get_kvkeep_engine(self):
        self.engine = self.engine or self.start_engine("kvkeep")
        return self.engine

    def kill_kvkeep_engine(self):
        if self.engine:
            self.engine.close()
        self.engine = None

    def make_prompt(self, length):
        return [self.random.randrange(LLAMA["vocab_size"]) for _ in range(length)]

    def measure_time_to_first_token(self):
        length, size = self.options.prompt_tokens, self.pool.page_tokens
        hit = (length - 1) // size * size
        prompts = [self.make_prompt(length) for _ in range(6)]

        def time_request(engine, prompt, cached):
            time.sleep(PAUSE_SECONDS)
            seconds, token, actual_cached = engine(measure_first_token, prompt)
            assert actual_cached == cached, (actual_cached, cached)
            return seconds, token

        reload = self.start_engine("reload")
        self.get_kvkeep_engine().wait_until_ready()
        reload.wait_until_ready()
        # The first request of each series is a warm-up.
        runs = {
            "cold": [time_request(self.get_kvkeep_engine(), prompt, 0) for prompt in prompts][1:],
            "cold, private pool": [time_request(reload, prompt, 0) for prompt in prompts][1:],
            "reloaded": [time_request(reload, prompts[-1], hit) for _ in range(10)][1:],
            "same engine": [
                time_request(self.get_kvkeep_engine(), prompts[-1], hit) for _ in range(10)
            ][1:],
            "new engine": [],
        }
        reload.close()
        starts = []
        for _ in range(self.options.restarts):
            self.kill_kvkeep_engine()
            begin = time.perf_counter()
            self.get_kvkeep_engine().wait_until_ready()
            starts.append(time.perf_counter() - begin)
            runs["new engine"].append(time_request(self.get_kvkeep_engine(), prompts[-1], hit))
        tokens = {name: run[-1][1] for name, run in runs.items()}
        assert len(set(tokens.values())) == 1, tokens

        times = {name: [seconds for seconds, _ in run] for name, run in runs.items()}
        hit_bytes = hit // size * self.pool.info.page_bytes
        times["bare copy"] = measure_host_copy_seconds(hit_bytes)
        results = {f"{name}, ms": summarize_samples(run, 1e3) for name, run in times.items()}
        medians = {name: statistics.median(run) for name, run in times.items()}
        for name in ("cold", "reloaded", "bare copy"):
            results[f"{name} over new engine"] = medians[name] / medians["new engine"]
        results["bare copy, GB/s"] = hit_bytes / medians["bare copy"] / 1e9
        return results | {"an engine's start, s": summarize_samples(starts)}

    def run_decode(self):
        engines, results = (
            {"kvkeep": self.get_kvkeep_engine(), "private": self.start_engine("private")},
            {},
        )
        for engine in engines.values():
            engine.wait_until_ready()
        for batch in self.options.batches:
            rates, prefix_matches = {name: [] for name in engines}, []
            for round_index in range(self.options.rounds):
                prompts, outputs = [self.make_prompt(256) for _ in range(batch)], []
                for name in sorted(engines, reverse=round_index % 2):
                    rate, output = engines[name](measure_decode, prompts, 96)
                    rates[name].append(rate)
                    outputs.append(output)
                prefix_matches += [a[:2] == b[:2] for a, b in zip(*outputs, strict=True)]
            # The engines round a few keys differently, and random weights produce near-ties.
            assert statistics.mean(prefix_matches) >= 0.5, prefix_matches
            for name, run in rates.items():
                results[f"batch {batch}, {name}, tokens/s"] = summarize_samples(run)
            ratios = [a / b for a, b in zip(*rates.values(), strict=True)]
            results[f"batch {batch}, kvkeep over private"] = summarize_samples(ratios)
        engines["private"].close()
        return results

    def measure_prefix_sharing(self):
        system_prompt, second = (
            self.make_prompt(self.options.prompt_tokens),
            self.start_engine("kvkeep"),
        )
        results = {}
        for name, engine in (("one engine", self.get_kvkeep_engine()), ("two engines", second)):
            cached = engine(start_request, system_prompt + self.make_prompt(8))
            results[f"{name}: pages held, tokens hit"] = [self.pool.stats().held, cached]
        assert cached == len(system_prompt) // self.pool.page_tokens * self.pool.page_tokens
        second.close()
        self.kill_kvkeep_engine()
        return results

    def run_generate(self):
        from generate import compare_caches

        self.kill_kvkeep_engine()
        return compare_caches(self.model_directory, self.pool, self.options.prompt_tokens, 2)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--prompt-tokens", type=int, default=10_000)
    parser.add_argument("--restarts", type=int, default=3)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 64, 256])
    parser.add_argument("--rounds", type=int, default=4, help="of each batch")
    parser.add_argument("--layout", default="page-major")
    parser.add_argument("--json", type=Path)
    options, results = parser.parse_args(), {}
    with Daemon("cuda:0", detect_deadlocks=False) as daemon, contextlib.ExitStack() as stack:
        os.environ.update(daemon.env)
        (daemon.directory / "config.json").write_text(json.dumps(LLAMA))
        pool = daemon.connect().create_pool(POOL_NAME, LLAMA, size="12GiB", layout=options.layout)
        bench = Benchmark(options, pool, daemon.directory, stack)
        for section in options.sections:
            results[section] = getattr(bench, "run_" + section.replace("-", "_"))()
            print(f"{section} (three figures are the median, the minimum and the maximum)")
            for name, value in results[section].items():
                figures = value if isinstance(value, list) else [value]
                print(f"  {name:56}", *(f"{x:10.5g}" for x in figures), flush=True)
            if options.json:
                options.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
