"""The process that runs the model and maps the pool.

It receives each step's plan from the daemon, and its tokens from the scheduler.
"""

import json
import queue
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

import kvkeep
from kvkeep.attention import PagedAttention
from kvkeep.scope import weights_digest

from .llama import Llama, read_weights

# Graphs are also captured for these prefill lengths, which cover the tokens after a prefix hit.
_SHORT_PREFILLS = (16, 64)


class CapturedGraph(NamedTuple):
    attention: PagedAttention
    graph: torch.cuda.CUDAGraph
    inputs: Tensor


class StepRunner:
    """Runs the model for each step, through the smallest CUDA graph that fits the step."""

    def __init__(
        self, model: Llama, worker: kvkeep.Worker, attention: PagedAttention, max_sequences: int
    ) -> None:
        self.model, self.worker, self.attention = model, worker, attention
        # The token that the previous step sampled for each of its sequences.
        self.sampled = torch.zeros(max_sequences, dtype=torch.int64, device=attention.device)
        self.graphs: list[CapturedGraph] = []
        if attention.can_capture:
            batch_sizes = {
                min(1 << n, max_sequences) for n in range(max_sequences.bit_length() + 1)
            }
            sizes = [(n, n) for n in sorted(batch_sizes)] + [(1, n) for n in _SHORT_PREFILLS]
            memory_pool = torch.cuda.graph_pool_handle()
            # The largest graph is captured first, so that the smaller graphs reuse its memory.
            self.graphs = [self._capture_graph(*size, memory_pool) for size in reversed(sizes)][
                ::-1
            ]

    def run_step(self, ids: list[int], counts: list[int]) -> Tensor:
        """Queues the running step and an asynchronous copy of its sampled tokens to the host."""
        graph = next((graph for graph in self.graphs if graph.attention.fits_step()), None)
        inputs = torch.zeros(
            (2, graph.inputs.shape[1] if graph else len(ids)),
            dtype=torch.int64,
            pin_memory=self.sampled.is_cuda,
        )
        inputs.numpy()[0, : len(ids)] = ids
        inputs.numpy()[1, : len(counts)] = counts
        if graph:
            graph.inputs.copy_(inputs, non_blocking=True)
            graph.attention.plan()
            graph.graph.replay()
        else:
            self.attention.plan()
            device_inputs = inputs.to(self.sampled.device, non_blocking=True)
            self._run_forward(device_inputs, len(counts), self.attention)
        return self.sampled[: len(counts)].to("cpu", non_blocking=True, copy=True)

    def _run_forward(self, inputs: Tensor, sequences: int, attention: PagedAttention) -> None:
        ids, counts = inputs[0], inputs[1, :sequences]
        # The id ~i refers to sample i of the previous step, which the scheduler has not received.
        ids = torch.where(ids < 0, self.sampled[(~ids).clamp(min=0)], ids)
        logits = self.model.forward(ids, counts.cumsum(0) - 1, self.worker, attention)
        torch.argmax(logits, 1, out=self.sampled[:sequences])

    def _capture_graph(
        self, sequences: int, tokens: int, memory_pool: tuple[int, int]
    ) -> CapturedGraph:
        attention, graph = self.attention.for_graph(sequences, tokens), torch.cuda.CUDAGraph()
        inputs = self.sampled.new_zeros(2, tokens)
        with self.worker.dry_run():  # In a dry run, appends write nothing.
            self._run_forward(inputs, sequences, attention)
        with torch.cuda.graph(graph, memory_pool):  # type: ignore[arg-type]
            self._run_forward(inputs, sequences, attention)
        with self.worker.dry_run():  # A warmup replay, because a graph's first launch is slow.
            graph.replay()
        return CapturedGraph(attention, graph, inputs)


def serve_steps(pipe: Connection, runner: StepRunner, scope: str) -> None:
    """Queues each step on arrival. A second thread returns the tokens of finished steps."""
    worker, device = runner.worker, runner.attention.device
    queued_steps: queue.SimpleQueue[tuple[torch.Event | None, Tensor]] = queue.SimpleQueue()

    def send_results() -> None:
        while True:
            done_event, tokens = queued_steps.get()
            if done_event is not None:
                done_event.synchronize()
            pipe.send(tokens.tolist())

    threading.Thread(target=send_results, daemon=True).start()
    pipe.send((worker.id, scope, len(runner.model.embedding)))
    while True:
        try:
            step, ids, counts = pipe.recv()
        except (EOFError, ConnectionResetError):  # The scheduler has exited.
            return
        with worker.run(step):
            tokens = runner.run_step(ids, counts)
            done_event = (
                torch.cuda.current_stream().record_event() if device.type == "cuda" else None
            )
        queued_steps.put((done_event, tokens))


def main(
    pipe: Connection,
    model_directory: Path,
    pool_name: str,
    max_sequences: int,
    load_weights: Callable[[Path, torch.device], dict[str, Tensor]] = read_weights,
) -> None:
    pool = kvkeep.connect().pool(pool_name)
    worker = pool.attach(csr=True, max_sequences=max_sequences)
    attention = PagedAttention(pool, worker)
    if attention.device.type == "cuda":
        torch.cuda.set_device(attention.device)
    config = json.loads((model_directory / "config.json").read_text("utf-8-sig"))
    model = Llama(config, load_weights(model_directory, attention.device), attention.dtype)
    torch.cuda.empty_cache()  # Frees the unfused weights.
    # The pool outlives this process, so the scope must identify the contents of the weights.
    scope = "llama_engine@" + weights_digest(model.list_tensors(), config)
    serve_steps(pipe, StepRunner(model, worker, attention, max_sequences), scope)
