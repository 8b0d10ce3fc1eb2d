"""A vLLM engine in its own process group, which streams tokens to the process that started it."""

import contextlib
import itertools
import multiprocessing
import os
import signal
import time
import traceback
from dataclasses import dataclass, field
from typing import NamedTuple

from support.procfs import get_process_state
from support.waiting import wait_until

FORK_SERVER = multiprocessing.get_context("forkserver")
START_TIMEOUT_SECONDS = 600
STEP_TIMEOUT_SECONDS = 120


class Request(NamedTuple):
    prompt: list
    output_token_count: int


@dataclass
class Response:
    """The output of a request so far. Times are `time.monotonic()` in vLLM's front end."""

    submit_time: float = 0
    cached_token_count: int = 0
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    token_times: list = field(default_factory=list)

    @property
    def first_token_seconds(self):
        return self.token_times[0] - self.submit_time


class CacheShape(NamedTuple):
    block_count: int
    block_tokens: int


class ReplicaExitedError(Exception):
    """The replica's process exited without reporting an exception."""


def _get_logprobs(completion):
    if not completion.logprobs:
        return []
    pairs = zip(completion.token_ids, completion.logprobs, strict=True)
    return [candidates[token].logprob for token, candidates in pairs]


def _run_requests(engine, requests, concurrency, with_logprobs):
    """Yields a list of updates for each engine step, with at most `concurrency` requests active."""
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    pending, submit_times = enumerate(requests), {}
    while True:
        for index, request in itertools.islice(pending, concurrency - len(submit_times)):
            parameters = SamplingParams(
                temperature=0,
                max_tokens=request.output_token_count,
                ignore_eos=True,
                detokenize=False,
                logprobs=0 if with_logprobs else None,
                output_kind=RequestOutputKind.DELTA,
            )
            submit_times[index] = time.monotonic()
            engine.add_request(str(index), {"prompt_token_ids": request.prompt}, parameters)
        if not submit_times:
            return
        outputs, now, updates = engine.step(), time.monotonic(), []
        for output in outputs:
            index, (completion,) = int(output.request_id), output.outputs
            assert completion.finish_reason in (None, "length"), completion
            submit_time = submit_times.pop(index) if output.finished else submit_times[index]
            tokens, logprobs = list(completion.token_ids), _get_logprobs(completion)
            updates.append((index, submit_time, now, output.num_cached_tokens, tokens, logprobs))
        if updates:
            yield updates


def _serve_requests(pipe, arguments, environment, log_path):
    os.setsid()
    os.environ.update(environment)
    with log_path.open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    try:
        import vllm

        llm = vllm.LLM(**arguments)
        cache_config = llm.llm_engine.vllm_config.cache_config
        pipe.send(CacheShape(cache_config.num_gpu_blocks, cache_config.block_size))
        while True:
            for updates in _run_requests(llm.llm_engine, *pipe.recv()):
                pipe.send(updates)
            pipe.send(None)
    except Exception as error:
        traceback.print_exc()
        with contextlib.suppress(BrokenPipeError):
            pipe.send(RuntimeError(f"{error!r}; see {log_path}"))
        os.killpg(0, signal.SIGKILL)


class Replica:
    """Starts `vllm.LLM(**arguments)` without waiting for it. As a context manager, it kills it.

    Any thread may call `kill`. The other methods belong to one thread, and raise
    `ReplicaExitedError` once they have received all that a killed replica sent.
    """

    def __init__(self, arguments, environment, log_path):
        self._log_path, self._cache_shape = log_path, None
        self._pipe, child_pipe = FORK_SERVER.Pipe()
        self._process = FORK_SERVER.Process(
            target=_serve_requests, args=(child_pipe, arguments, environment, log_path)
        )
        self._process.start()
        child_pipe.close()

    def _receive_message(self, timeout_seconds):
        try:
            has_message = self._pipe.poll(timeout_seconds)
            message = has_message and self._pipe.recv()
        except (EOFError, OSError) as error:
            raise ReplicaExitedError(f"the replica exited; see {self._log_path}") from error
        if not has_message:
            raise TimeoutError(f"no message in {timeout_seconds} s; see {self._log_path}")
        if isinstance(message, Exception):
            raise message
        return message

    def wait_until_ready(self):
        """Returns the engine's CacheShape."""
        self._cache_shape = self._cache_shape or self._receive_message(START_TIMEOUT_SECONDS)
        return self._cache_shape

    def stream_responses(self, requests, responses, concurrency=None, with_logprobs=False):
        """Serves `requests` in order, and yields each time that it has updated `responses`."""
        self.wait_until_ready()
        with contextlib.suppress(ConnectionError):  # The next receive reports the exit.
            self._pipe.send((requests, concurrency or len(requests), with_logprobs))
        while updates := self._receive_message(STEP_TIMEOUT_SECONDS):
            for index, submit_time, token_time, cached_token_count, tokens, logprobs in updates:
                response = responses[index]
                response.submit_time, response.cached_token_count = submit_time, cached_token_count
                response.tokens += tokens
                response.logprobs += logprobs
                response.token_times += [token_time] * len(tokens)
            yield

    def generate_responses(self, requests, **options):
        responses = [Response() for _ in requests]
        for _ in self.stream_responses(requests, responses, **options):
            pass
        return responses

    def generate_response(self, prompt, output_token_count=1, **options):
        return self.generate_responses([Request(prompt, output_token_count)], **options)[0]

    def kill(self):
        """Sends SIGKILL to all of the replica's processes, and waits until they have exited."""
        import psutil

        leader_pid = self._process.pid
        if not self._process.is_alive():
            return
        pids = [leader_pid]
        with contextlib.suppress(psutil.NoSuchProcess):
            pids += [child.pid for child in psutil.Process(leader_pid).children(recursive=True)]
        with contextlib.suppress(ProcessLookupError):  # The process may not have called setsid.
            os.killpg(leader_pid, signal.SIGKILL)
        self._process.kill()
        wait_until(lambda: all(get_process_state(pid) in "ZX" for pid in pids), 60)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()
