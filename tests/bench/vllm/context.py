"""The state that the sections of the vLLM benchmark share."""

import contextlib
import itertools
import json
import statistics
import threading
import time
import traceback

from support.commands import run_command
from support.serving.launcher import Launcher, wait_for_host_tier
from support.serving.models import MODELS, prepare_model
from support.serving.traces import make_tokens

GIB = 1 << 30
# The pause before a timed request lets the engine finish the previous request's cleanup.
PAUSE_SECONDS = 0.05


def summarize_samples(values):
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}


def format_value(value):
    if isinstance(value, dict):
        return ", ".join(f"{key}: {format_value(item)}" for key, item in value.items())
    return f"{value:.5g}" if isinstance(value, float) else str(value)


def evict_cached_pages(pool):
    """Evicts all cached pages from the GPU, after any host tier has stored them."""
    time.sleep(PAUSE_SECONDS)
    pool.sync()
    pool.release_pages(pool.allocate_pages(pool.stats().capacity))
    assert pool.stats().cached == 0, pool.stats()


class Context:
    def __init__(self, options):
        self.options = options
        self.launcher = Launcher(options.device, options.log_directory)
        self.model = MODELS[options.model]
        self.model_arguments = prepare_model(self.launcher, options.model)
        self.results, self.failures = {}, []
        self._lock = threading.Lock()
        self._seeds = itertools.count(1 << 32)  # A trace's blocks use the smaller seeds.
        self._start_time = time.monotonic()

    def make_prompt(self, token_count=None):
        """Returns a prompt that shares no prefix with earlier ones."""
        token_count = token_count or self.options.prompt_tokens
        return make_tokens(next(self._seeds), token_count, self.model.config["vocab_size"])

    def get_cache_bytes(self, prompt_count):
        """Returns the size of a KV cache for `prompt_count` prompts of the default length."""
        return prompt_count * self.options.prompt_tokens * self.model.token_bytes

    def start_plain_replica(self, name, cache_bytes, **arguments):
        arguments = self.model_arguments | arguments
        return self.launcher.start_plain_replica(name, cache_bytes, **arguments)

    def start_pool_replica(self, name, daemon, cache_bytes, **arguments):
        arguments = self.model_arguments | arguments
        return self.launcher.start_pool_replica(name, daemon, cache_bytes, **arguments)

    def wait_for_host_tier(self, pool):
        if self.options.device != "cpu":
            wait_for_host_tier(pool)

    def query_gpu(self, field):
        """Returns a field of nvidia-smi, or "0" when the benchmark runs on the CPU."""
        if self.options.device == "cpu":
            return "0"
        command = ["nvidia-smi", "--id=0", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
        return run_command(*command).strip()

    def record_result(self, name, value):
        with self._lock:
            self.results[name] = value
            seconds = time.monotonic() - self._start_time
            print(f"[{seconds:4.0f} s] {name}: {format_value(value)}", flush=True)
            if self.options.json:
                self.options.json.write_text(json.dumps(self.results, indent=1))

    @contextlib.contextmanager
    def record_failure(self, name):
        """Records an exception instead of raising it, so that the remaining measurements run."""
        try:
            yield
        except Exception as error:
            traceback.print_exc(limit=-3)
            self.failures.append(name)
            self.record_result(f"{name} FAILED", repr(error))
