"""Runs vLLM's real scheduler on a pool, with a simulated model that checks every byte it reads.

The model's KV value for a token is a hash of the prefix that ends with it. It runs on a thread that
stands for a GPU stream, so steps complete asynchronously. This module imports vLLM, and needs the
environment of `vllm_engines.prepare_environment`.
"""

import contextlib
import copy
import functools
import itertools
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch
from vllm import EngineArgs, SamplingParams
from vllm.config import VllmConfig
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVCacheConfig,
    KVCacheGroup,
    MambaSpec,
)
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from kvkeep._adapters.weight_verifier import WeightVerifier
from kvkeep.vllm.scopes import ScopeBuilder
from kvkeep.vllm.zero_copy.page_keys import PageKeyBuilder
from kvkeep.vllm.zero_copy.scheduler import LeaseResources, make_scheduler_class
from support.engines.vllm_engines import VOCABULARY_SIZE

BLOCK_TOKENS = 16
PAGE_BYTES = BLOCK_TOKENS * 8
WINDOW_TOKENS = 40
_TIMEOUT_SECONDS = 120


def hash_prefixes(tokens, weights=0):
    """Returns the KV value of each of `tokens`."""
    return list(itertools.accumulate(tokens, _extend_hash, initial=weights))[1:]


def _extend_hash(value, token):
    return (value * 1_000_003 + token + 1) % (2**61 - 1)


def compute_answer(prompt, count, weights=0):
    """Returns the `count` tokens that the model generates after `prompt`."""
    value, answer = hash_prefixes(prompt, weights)[-1], []
    for _ in range(count):
        answer.append(value % VOCABULARY_SIZE)
        value = _extend_hash(value, answer[-1])
    return answer


@functools.cache
def _create_config(model, async_scheduling, policy, draft_count):
    speculation = {"method": "ngram", "num_speculative_tokens": draft_count, "prompt_lookup_max": 3}
    arguments = EngineArgs(
        model,
        skip_tokenizer_init=True,
        block_size=BLOCK_TOKENS,
        max_model_len=1024,
        max_num_batched_tokens=128,
        max_num_seqs=16,
        enforce_eager=True,
        async_scheduling=async_scheduling,
        scheduling_policy=policy,
        speculative_config=speculation if draft_count else None,
    )
    # vLLM's CPU model runner has no speculation, but the simulation does not use that runner.
    with mock.patch.object(VllmConfig, "_validate_model_runner"):
        return arguments.create_engine_config()


def create_config(model, async_scheduling=True, policy="fcfs", draft_count=0):
    """Returns a new `VllmConfig` for a simulated engine."""
    return copy.deepcopy(_create_config(str(model), async_scheduling, policy, draft_count))


def _make_group(kind):
    spec = AttentionSpec(block_size=BLOCK_TOKENS, num_kv_heads=1, head_size=1, dtype=torch.float)
    if kind == "full":
        manager = managers.FullAttentionManager.config()
    elif kind == "sliding":
        manager = managers.SlidingWindowManager.config(sliding_window=WINDOW_TOKENS)
    else:
        spec = MambaSpec(block_size=BLOCK_TOKENS, shapes=((BLOCK_TOKENS,),), dtypes=(torch.int64,))
        manager = managers.MambaManager.config(enable_prefix_caching=True)
    return KVCacheGroup({kind: spec}, manager, BLOCK_TOKENS)


@dataclass
class _RequestState:
    tokens: list
    block_tables: list


class SimulatedModel:
    """Executes `SchedulerOutput`s on a pool's memory. Raises if it reads a wrong value."""

    def __init__(self, worker, group_kinds):
        self.signal_fence, self._group_kinds = worker.signal_fence, group_kinds
        self._pages = np.from_dlpack(worker.get_page_buffer()).view(np.int64)
        self._requests = {}
        self.weights = 0

    def execute_step(self, step):
        positions = {}
        for data in step.scheduled_new_reqs:
            tables = [list(table) for table in data.block_ids]
            self._requests[data.req_id] = _RequestState(list(data.prefill_token_ids), tables)
            positions[data.req_id] = data.num_computed_tokens
        cached = step.scheduled_cached_reqs
        for id, new_ids in zip(cached.req_ids, cached.new_block_ids, strict=True):
            for table, ids in zip(self._requests[id].block_tables, new_ids or (), strict=False):
                table += ids
        positions.update(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        self._pages[step.new_block_ids_to_zero or []] = 0
        for source, destination in step.kv_cache_block_copies or ():
            self._pages[destination] = self._pages[source]
        ids = list(step.num_scheduled_tokens)
        sampled_tokens = [
            self._run_request(
                self._requests[id],
                positions[id],
                positions[id] + step.num_scheduled_tokens[id],
                step.scheduled_spec_decode_tokens.get(id, []),
            )
            for id in ids
        ]
        self.signal_fence(step.kvkeep_fence)
        return ModelRunnerOutput(req_ids=ids, sampled_token_ids=sampled_tokens)

    def _run_request(self, state, begin, end, drafts):
        values = np.array(hash_prefixes((state.tokens + drafts)[:end], self.weights))
        for kind, table in zip(self._group_kinds, state.block_tables, strict=True):
            self._access_group(kind, np.array(table), values, begin)
        sampled_tokens = []
        for position in range(len(state.tokens) - 1, end):
            sampled_tokens.append(int(values[position] % VOCABULARY_SIZE))
            if sampled_tokens != drafts[: len(sampled_tokens)]:
                break
        state.tokens += sampled_tokens
        return sampled_tokens

    def _access_group(self, kind, table, values, begin):
        """Checks the values before `begin` that a layer of `kind` reads, and writes the others."""
        indices = np.arange(len(values))
        pages, rows = table[indices // BLOCK_TOKENS], indices % BLOCK_TOKENS
        reads, writes = slice(0, begin), slice(begin, None)
        if kind == "sliding":
            reads = slice(max(begin - WINDOW_TOKENS + 1, 0), begin)
        elif kind == "recurrent":
            reads, writes, rows = slice(max(begin - 1, 0), begin), slice(-1, None), rows * 0
        np.testing.assert_array_equal(self._pages[pages[reads], rows[reads]], values[reads])
        self._pages[pages[writes], rows[writes]] = values[writes]


class SimulatedEngine:
    """One replica on the pool `pool_name`. `cached_tokens` and `answers` are keyed by request id.

    Args:
        groups: The kind of each KV cache group: "full", "sliding" or "recurrent".
        hash_tokens: The distance of vLLM's hashes. Less than a block enables partial hits.
        draft_count: The number of speculative tokens, of which the last is always rejected.
        lookahead_tokens: The tokens after a block that its hash covers, as with EAGLE.
        plan: A `vllm_sparse_cache.CachePlan`, whose cache and model replace those of `groups`.
    """

    def __init__(
        self,
        model,
        daemon,
        pool_name,
        groups=("full",),
        async_scheduling=True,
        policy="fcfs",
        hash_tokens=BLOCK_TOKENS,
        draft_count=0,
        lookahead_tokens=0,
        retention_interval=0,
        spare_pages=2,
        timeout=_TIMEOUT_SECONDS,
        plan=None,
    ):
        config = create_config(model, async_scheduling, policy, draft_count)
        self._client = daemon.connect()
        pool = self._client.pool(pool_name)
        worker, status = pool.attach(), pool.describe()
        config.cache_config.num_gpu_blocks = pool.info.pages
        config.num_hash_lookahead_tokens = lookahead_tokens
        config.cache_config.block_size = pool.info.page_tokens
        if plan:
            cache, self.model = plan.scheduler_cache, plan.create_model(worker)
        else:
            cache = KVCacheConfig(pool.info.pages, [], [_make_group(kind) for kind in groups])
            cache.prefix_cache_retention_interval = retention_interval
            cache.needs_kv_cache_zeroing = "recurrent" in groups
            self.model = SimulatedModel(worker, groups)
        self.lease = pool.lease(workers=[worker.id], spare_pages=spare_pages, timeout=timeout)
        scopes = ScopeBuilder(config, pool.info.pages, "simulated", list(groups))
        event_group_id = 0 if status.events else None
        key_builder = PageKeyBuilder(scopes, hash_tokens, lookahead_tokens, event_group_id)
        resources = LeaseResources(
            self._client, self.lease, key_builder, bool(status.tiers), self._create_verifier
        )
        self.scheduler = make_scheduler_class(config.scheduler_config.get_scheduler_cls())(
            resources,
            vllm_config=config,
            kv_cache_config=cache,
            structured_output_manager=StructuredOutputManager(config),
            block_size=pool.info.page_tokens,
            hash_block_size=hash_tokens,
        )
        kv_cache_utils.init_none_hash(sha256)
        self._hasher = kv_cache_utils.get_request_block_hasher(
            hash_tokens, sha256, lookahead_tokens
        )
        self._max_steps_in_flight = 2 if async_scheduling else 1
        self._draft_count = draft_count
        self._stream = ThreadPoolExecutor(1)
        self._steps_in_flight = deque()
        self.answers, self.cached_tokens, self.preemption_count = {}, {}, 0

    def _create_verifier(self, on_change):
        checked_weights = [0]

        def detect_change():
            checked_weights.append(self.model.weights)
            return checked_weights[-1] != checked_weights[-2]

        self.weight_verifier = WeightVerifier(detect_change, on_change)
        return self.weight_verifier

    def add_request(self, prompt, count=1, **keywords):
        """Returns the id of a new request that generates `count` tokens."""
        id = str(len(self.answers))
        parameters = SamplingParams(max_tokens=count, ignore_eos=True)
        self.answers[id] = []
        self.weight_verifier.record_request()
        self.scheduler.add_request(
            Request(id, list(prompt), parameters, None, block_hasher=self._hasher, **keywords)
        )
        return id

    def abort_requests(self, ids):
        """Aborts the requests with `ids`, or all requests if `ids` is None."""
        self.scheduler.finish_requests(ids, RequestStatus.FINISHED_ABORTED)

    @contextlib.contextmanager
    def delay_fences(self):
        """Signals the fences of the steps that run in the context only when it exits."""
        with mock.patch.object(self.model, "signal_fence"):
            yield
        self.model.signal_fence(self.lease.fence)

    @contextlib.contextmanager
    def pause_stream(self):
        """Delays the steps that are scheduled in the context until it exits."""
        resumed = threading.Event()
        self._stream.submit(resumed.wait, _TIMEOUT_SECONDS)
        try:
            yield
        finally:
            resumed.set()

    def schedule_step(self):
        """Schedules a step, queues it on the stream, and returns its `SchedulerOutput`."""
        step = self.scheduler.schedule()
        self.preemption_count += len(step.preempted_req_ids)
        for data in step.scheduled_new_reqs:
            self.cached_tokens.setdefault(data.req_id, data.num_computed_tokens)
        self._steps_in_flight.append((step, self._stream.submit(self.model.execute_step, step)))
        return step

    def complete_step(self):
        """Waits for the oldest step in flight, and passes its output to the scheduler."""
        step, future = self._steps_in_flight.popleft()
        outputs = self.scheduler.update_from_output(step, future.result(_TIMEOUT_SECONDS))
        for output in (x for client in outputs.values() for x in client.outputs):
            self.answers[output.request_id] += output.new_token_ids
        if self._draft_count:
            self._propose_drafts()

    def _propose_drafts(self):
        requests = [x for x in self.scheduler.running if not x.is_prefill_chunk]
        drafts = [compute_answer(list(x.all_token_ids), self._draft_count) for x in requests]
        drafts = [[*tokens[:-1], tokens[-1] ^ 1] for tokens in drafts]
        self.scheduler.update_draft_token_ids(
            DraftTokenIds([x.request_id for x in requests], drafts)
        )

    @property
    def is_busy(self):
        return bool(self._steps_in_flight) or self.scheduler.has_requests()

    def run_step(self):
        """Runs one iteration of vLLM's engine loop."""
        if self.scheduler.has_requests():
            if not self.schedule_step().total_num_scheduled_tokens:
                time.sleep(0.001)
            if len(self._steps_in_flight) < self._max_steps_in_flight:
                return
        if self._steps_in_flight:
            self.complete_step()

    def run_until(self, condition):
        run_engines([self], condition)

    def generate(self, prompt, count=1, **keywords):
        """Runs a request, checks its answer, and returns its number of cached tokens."""
        id = self.add_request(prompt, count, **keywords)
        run_engines([self])
        assert self.answers[id] == compute_answer(prompt, count, self.model.weights)
        self.wait_for_daemon()
        return self.cached_tokens[id]

    def wait_for_daemon(self):
        """Returns once the daemon has applied the queued orders, which precede any lookup."""
        self.lease.acquire_pages("unused", [b"unused"])

    def close(self):
        self._stream.shutdown()
        self.scheduler.shutdown()


def run_engines(engines, condition=None):
    """Runs `engines` in turn until `condition()` is true, or by default until all are idle."""
    condition = condition or (lambda: not any(engine.is_busy for engine in engines))
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"the engines timed out after {_TIMEOUT_SECONDS} s"
        for engine in engines:
            engine.run_step()
