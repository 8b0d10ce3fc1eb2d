"""Runs example engines in child processes, which a benchmark can time and kill."""

import functools
import multiprocessing
import os
import signal
import time
from types import SimpleNamespace

import kvkeep
from llama_engine.scheduler import Engine, Request

POOL_NAME = "llama"


class PrivatePool:
    """Replaces the pool in a baseline's scheduler. A step's plan is sent as its step id."""

    def __init__(self, pool, caches_last_prompt):
        self.name, self.max_tokens, self.page_tokens = pool.name, pool.max_tokens, pool.page_tokens
        self.caches_last_prompt, self.last_prompt = caches_last_prompt, None
        self.free_rows = list(range(1024))[::-1]

    def batch(self):
        return self

    def admit(self, tokens, scope, max_tokens):
        hit = self.caches_last_prompt and tokens == self.last_prompt
        cached = (len(tokens) - 1) // self.page_tokens * self.page_tokens if hit else 0
        self.last_prompt = list(tokens)
        return SimpleNamespace(row=self.free_rows.pop(), cached_tokens=cached, length=cached)

    def step(self, items, workers):
        for sequence, count in items:
            sequence.length += count
        plan = [x.row for x, _ in items], [x.length for x, _ in items], [n for _, n in items]
        return SimpleNamespace(id=plan)

    def release(self, sequence):
        self.free_rows.append(sequence.row)

    def commit(self, step, ids):
        """Does nothing, because the baseline has no prefix index."""

    def send(self):
        """Does nothing, because the baseline has no daemon."""


def _run_worker(kind, prompt_tokens, *arguments):
    import random_llama

    if kind == "kvkeep":
        return random_llama.run_kvkeep_worker(*arguments)
    from private_worker import PrivateWorker, ReloadingWorker

    reloading = functools.partial(ReloadingWorker, prompt_tokens=prompt_tokens)
    return random_llama.run_private_worker(
        reloading if kind == "reload" else PrivateWorker, *arguments
    )


def _serve_calls(pipe, kind, model_directory, max_sequences, prompt_tokens):
    pool = kvkeep.connect().pool(POOL_NAME)
    if kind != "kvkeep":
        pool = PrivatePool(pool, caches_last_prompt=kind == "reload")
    worker = functools.partial(_run_worker, kind, prompt_tokens)
    engine = Engine(pool, model_directory, max_sequences, max(prompt_tokens, 8192), worker)
    pipe.send(engine.process.pid)
    while True:
        function, arguments = pipe.recv()
        pipe.send(function(engine, *arguments))


class EngineProcess:
    """An engine that starts asynchronously. `kind` is "kvkeep", "private" or "reload"."""

    def __init__(self, kind, model_directory, max_sequences, prompt_tokens):
        context = multiprocessing.get_context("spawn")
        self.pipe, child_pipe = context.Pipe()
        arguments = child_pipe, kind, model_directory, max_sequences, prompt_tokens
        self.process, self.worker_pid = context.Process(target=_serve_calls, args=arguments), None
        self.process.start()
        child_pipe.close()

    def wait_until_ready(self):
        self.worker_pid = self.worker_pid or self.pipe.recv()
        return self

    def __call__(self, function, *arguments):
        self.wait_until_ready().pipe.send((function, arguments))
        return self.pipe.recv()

    def close(self):
        """Kills the scheduler and the worker with SIGKILL."""
        if self.process.is_alive():
            if self.worker_pid:
                os.kill(self.worker_pid, signal.SIGKILL)
            self.process.kill()
        self.process.join()


def measure_first_token(engine, prompt):
    """Returns (seconds to the first token, that token, cached prompt tokens)."""
    begin = time.perf_counter()
    request = engine.submit(Request(prompt, 1))
    for _ in engine.run():
        end = time.perf_counter()
    return end - begin, request.output[0], request.cached_tokens


def measure_decode(engine, prompts, new_tokens):
    """Returns the tokens per second of the steps in which all prompts decode, and the outputs."""
    requests = [engine.submit(Request(prompt, new_tokens)) for prompt in prompts]
    times = [time.perf_counter() for advanced in engine.run() if len(advanced) == len(prompts)]
    times = times[8:]
    return len(prompts) * (len(times) - 1) / (times[-1] - times[0]), [x.output for x in requests]


def start_request(engine, prompt):
    """Decodes three tokens, leaves the request running, and returns its cached token count."""
    request, steps = engine.submit(Request(prompt, 100)), engine.run()
    while len(request.output) < 3:
        next(steps)
    return request.cached_tokens
