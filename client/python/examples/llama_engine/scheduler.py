"""Continuous batching with chunked prefill and preemption, with one RPC for each step.

Two steps are in flight, so the GPU never waits for this process or the daemon. A step is therefore
scheduled before its input tokens are sampled, and the pool receives their ids with its commit.
"""

import multiprocessing
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import kvkeep


@dataclass(eq=False)
class Request:
    """A prompt and its generation limits. The engine fills in `output` and `cached_tokens`."""

    prompt: list[int]
    max_new_tokens: int
    stop_tokens: frozenset[int] = frozenset()
    output: list[int] = field(default_factory=list)
    cached_tokens: int | None = None  # The prompt tokens found in the pool; set at admission.

    @property
    def done(self) -> bool:
        has_stop_token = bool(self.output) and self.output[-1] in self.stop_tokens
        return has_stop_token or len(self.output) == self.max_new_tokens


@dataclass(eq=False)
class RunningRequest:
    request: Request
    sequence: kvkeep.Sequence
    tokens: list[int]  # The prompt, followed by the sampled tokens.
    reserved: int  # The number of tokens that were cached or have been scheduled.
    batch_index: int = 0  # The request's index in its most recent step.


class InFlightStep(NamedTuple):
    step: kvkeep.Step
    ranges: list[tuple[RunningRequest, int, int]]  # (request, begin, end) token ranges.


def run_worker(pipe: Connection, model_directory: Path, pool_name: str, max_sequences: int) -> None:
    from . import worker  # Only the worker process imports PyTorch.

    try:
        worker.main(pipe, model_directory, pool_name, max_sequences)
    except (kvkeep.Error, OSError, ValueError) as error:
        raise SystemExit(f"worker: {error}") from None


class Engine:
    """A greedy decoder. Call `submit` at any time, and iterate over `run`.

    The pool contains the RoPE table, so it must be created from the config in `model_directory`.
    """

    def __init__(
        self,
        pool: kvkeep.Pool,
        model_directory: Path,
        max_sequences: int = 256,
        step_tokens: int = 8192,
        worker: Callable[[Connection, Path, str, int], None] = run_worker,
    ) -> None:
        self.pool, self.batch = pool, pool.batch()
        self.max_sequences, self.step_tokens = min(max_sequences, step_tokens), step_tokens
        self.sequence_limit = self.max_sequences  # A preemption reduces this limit.
        self.waiting: deque[Request] = deque()
        self.running: list[RunningRequest] = []
        self.in_flight: deque[InFlightStep] = deque()

        context = multiprocessing.get_context("spawn")  # A forked process cannot use kvkeep.
        self.pipe, child_pipe = context.Pipe()
        arguments = child_pipe, model_directory, pool.name, self.max_sequences
        self.process = context.Process(target=worker, args=arguments, daemon=True)
        self.process.start()
        child_pipe.close()
        self.worker_id, self.scope, self.vocabulary_size = self._receive_message()

    def submit(self, request: Request) -> Request:
        prompt, new_tokens = request.prompt, request.max_new_tokens
        if not prompt or new_tokens < 1 or len(prompt) + new_tokens > self.pool.max_tokens:
            raise ValueError(
                f"the request has {len(prompt)} prompt tokens and {new_tokens} new tokens; "
                f"both must be positive, and their sum at most {self.pool.max_tokens}"
            )
        if min(prompt) < 0 or max(prompt) >= self.vocabulary_size:
            raise ValueError(f"the prompt has a token id outside [0, {self.vocabulary_size})")
        self.waiting.append(request)
        return request

    def run(self) -> Iterator[list[Request]]:
        """Yields the requests that received a token in each step, until all are finished."""
        while self.waiting or self.running:
            if len(self.in_flight) < 2 and self._schedule_step():
                continue
            yield self._finish_step()
        self.batch.send()  # No further step would send the last commits and releases.

    def close(self) -> None:
        """Stops the worker. The computed pages stay cached for later engines."""
        self.process.kill()
        self.process.join()
        self.pipe.close()
        for entry in self.running:
            self.batch.release(entry.sequence)
        self.running.clear()
        self.batch.send()

    def _admit_requests(self) -> None:
        """Admits waiting requests until their prompts exhaust the step's token budget."""
        budget = self.step_tokens - sum(max(len(x.tokens) - x.reserved, 1) for x in self.running)
        while self.waiting and budget > 0 and len(self.running) < self.sequence_limit:
            request = self.waiting.popleft()
            tokens = request.prompt + request.output
            max_tokens = len(request.prompt) + request.max_new_tokens  # Selects the LongRoPE table.
            sequence = self.batch.admit(tokens, self.scope, max_tokens=max_tokens)
            self.batch.send()
            if request.cached_tokens is None:
                request.cached_tokens = sequence.cached_tokens
            self.running.append(RunningRequest(request, sequence, tokens, sequence.cached_tokens))
            budget -= len(tokens) - sequence.cached_tokens

    def _schedule_step(self) -> bool:
        """Schedules a step. Returns False if a step in flight must finish first."""
        self._admit_requests()
        ranges, budget = [], self.step_tokens
        for entry in self.running:  # The oldest request is first, so prefills do not delay decodes.
            final_length = len(entry.request.prompt) + entry.request.max_new_tokens - 1
            count = min(
                max(len(entry.tokens) - entry.reserved, 1), final_length - entry.reserved, budget
            )
            if count > 0 and not entry.request.done:
                ranges.append((entry, entry.reserved, entry.reserved + count))
                budget -= count
        if not ranges:
            return False
        counts = [end - begin for _, begin, end in ranges]
        items = [(entry.sequence, end - begin) for entry, begin, end in ranges]
        try:  # `batch.step` also sends the commits and releases queued since the previous step.
            step = self.batch.step(items, workers=[self.worker_id])
        except kvkeep.OutOfPages:
            if self.in_flight:
                return False
            if len(self.running) == 1:
                raise
            self._preempt_newest()
            return True
        ids: list[int] = []
        for batch_index, (entry, begin, end) in enumerate(ranges):
            # The id ~i refers to sample i of the previous step, which has not been received yet.
            ids += entry.tokens[begin:end] or [~entry.batch_index]
            entry.reserved, entry.batch_index = end, batch_index
        self.pipe.send((step.id, ids, counts))
        self.in_flight.append(InFlightStep(step, ranges))
        return True

    def _preempt_newest(self) -> None:
        """Requeues the newest request. Its pages stay cached until they are evicted."""
        newest = self.running.pop()
        self.batch.release(newest.sequence, preempt=True)
        self.waiting.appendleft(newest.request)
        self.sequence_limit = len(self.running)

    def _finish_step(self) -> list[Request]:
        step, ranges = self.in_flight.popleft()
        ids: list[int] = []
        advanced_requests = []
        for (entry, begin, end), token in zip(ranges, self._receive_message(), strict=True):
            ids += entry.tokens[begin:end]
            if end == len(entry.tokens) and not entry.request.done:
                entry.tokens.append(token)
                entry.request.output.append(token)
                advanced_requests.append(entry.request)
        self.batch.commit(step, ids)  # `ids` has the step's input tokens, not its samples.
        for entry, _, end in ranges:
            if entry.request.done and end == entry.reserved:  # No later step contains the request.
                self.batch.release(entry.sequence)
                self.running.remove(entry)
                self.sequence_limit = self.max_sequences
        return advanced_requests

    def _receive_message(self) -> Any:
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionResetError):
            self.process.join()
            raise RuntimeError(f"the worker exited with status {self.process.exitcode}") from None
