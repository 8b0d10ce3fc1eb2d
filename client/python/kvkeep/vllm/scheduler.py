"""The part of the connector that runs in vLLM's scheduler, and selects blocks to load and save.

The step that completes a prompt saves it. The step after a request finishes saves its generated
tokens, before anything overwrites their blocks. vLLM therefore never retains a block for the
connector, and a step that only decodes sends no RPC. Saved pages are published after their step's
output has arrived, unless a load has failed or the weights have changed.
"""

import functools
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request, RequestStatus

import kvkeep
from kvkeep._adapters.keyed_prompt import KeyedPrompt
from kvkeep._adapters.pool_settings import PoolSettings
from kvkeep._adapters.transfer_plan import NULL_BLOCK
from kvkeep._adapters.transfer_planner import LoadRequest, SaveRequest, TransferPlanner
from kvkeep.vllm.metadata import HandshakeMetadata, StepMetadata, WorkerMetadata
from kvkeep.vllm.scheduler_session import SchedulerSession
from kvkeep.vllm.scopes import ScopeBuilder
from kvkeep.vllm.settings import get_connector_options, make_pool_settings
from kvkeep.vllm.weight_guard import WeightGuard

# A request with any other status may have ended before vLLM was notified of its failed load.
_SAVEABLE_STATUSES = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)


@dataclass
class _RequestState:
    request: Request
    scope: str
    prompt: KeyedPrompt | None = None  # The last result of `_make_prompt`.
    local_block_count: int = 0  # The number of blocks in vLLM's own cache at the last lookup.
    pool_block_count: int = 0  # The number of leading blocks found in the pool or saved to it.
    prefetch: kvkeep.PagePrefetch | None = None


class ConnectorScheduler:
    """Tracks requests from their prefix lookup to their last save, and plans each engine step."""

    def __init__(self, config: VllmConfig, cache_config: KVCacheConfig) -> None:
        self._config, self._cache_config = config, cache_config
        weights_name = get_connector_options(config).get("weights")
        self._scopes = ScopeBuilder(config, cache_config.num_blocks, weights_name)
        self._weight_guard = WeightGuard(
            config, lambda: self.invalidate_scope("the weights have changed")
        )
        self._session: SchedulerSession | None = None  # The first handshake creates the session.
        self._block_tokens: int = cache_config.kv_cache_groups[0].block_size
        self._is_consumer = config.kv_transfer_config.is_kv_consumer
        self._is_producer = config.kv_transfer_config.is_kv_producer
        self._step_number = 0  # The step that vLLM is scheduling, or 0 between steps.
        self._unfinished_ids: set[str] = set()
        # `_states`, `_prefilling` and `_pending_loads` are keyed by request id.
        self._states: dict[str, _RequestState] = {}
        self._prefilling: set[str] = set()
        self._pending_loads: dict[str, LoadRequest] = {}
        self._pending_saves: list[SaveRequest] = []  # The blocks of finished requests.

    def close(self) -> None:
        if self._session:
            self._session.close()

    def handle_handshakes(self, handshakes: list[HandshakeMetadata]) -> None:
        """Records the layout of each rank. The first call connects the ranks and the scheduler."""
        self._scopes.layout_digests = [handshake.layout_digest for handshake in handshakes]
        is_requested = self._config.cache_config.enable_prefix_caching
        for rank, handshake in enumerate(handshakes):
            if handshake.uncacheable_reason:
                self._scopes.disable_pool(handshake.uncacheable_reason)
            elif is_requested and not handshake.has_prefix_caching:
                self._scopes.disable_pool(f"rank {rank} has disabled vLLM's prefix caching")
        # A handshake also follows a wake-up from sleep, which discards the contents of all blocks.
        self._pending_saves = []
        if self._session is None:
            devices = tuple(handshake.device for handshake in handshakes)
            settings = make_pool_settings(self._config, self._cache_config, devices)
            replies = self._weight_guard.executor.collective_rpc(_start_rank, args=(settings,))
            worker_ids = functools.reduce(WorkerMetadata.aggregate, replies).worker_ids
            self._session = SchedulerSession(settings, worker_ids)

    def handle_step_output(self, metadata: WorkerMetadata, has_failed_loads: bool) -> None:
        """Publishes the saves that are now known to be valid."""
        assert self._session
        self._session.set_worker_ids(metadata.worker_ids)
        if has_failed_loads:
            # All steps that were scheduled since the load have computed on uninitialized blocks.
            self._discard_saves()
        with self._session.lock_planner() as planner:
            if planner and planner.has_unpublished_saves:
                is_idle = not self._unfinished_ids
                force = is_idle or planner.is_pool_full
                step = self._weight_guard.verify_steps(metadata.step_number, force)
                planner.publish_saves(step, wait=is_idle)

    def invalidate_scope(self, cause: str) -> None:
        """Switches to a private scope, because the weights may have changed to unknown values."""
        self._scopes.disable_sharing(cause)
        self._pending_saves = []
        self._discard_saves()

    def handle_new_request(self, request: Request) -> None:
        self._unfinished_ids.add(request.request_id)
        self._scopes.add_request(request)

    def count_loadable_tokens(self, request: Request, computed_tokens: int) -> int | None:
        """Returns the cached tokens beyond `computed_tokens`, or None during a tier's prefetch."""
        self._begin_step()
        scope = self._scopes.compute_scope(request)
        if scope is None:
            self._remove_state(request)
            return 0
        state = self._states.get(request.request_id)
        if state is None or state.scope != scope:
            state = self._states[request.request_id] = _RequestState(request, scope)
        first_block = state.local_block_count = computed_tokens // self._block_tokens
        # vLLM must compute at least the last token.
        block_limit = (request.num_tokens - 1) // self._block_tokens
        with self._lock_planner() as planner:
            if not (planner and self._is_consumer and first_block < block_limit):
                return 0
            prompt = self._make_prompt(state, planner)
            state.prefetch = state.prefetch or planner.start_prefetch(prompt, first_block)
            if not state.prefetch.is_done():
                return None
            pages = planner.look_up_pages(prompt)
        state.pool_block_count = _count_leading_hits(pages)
        return _count_leading_hits(pages[first_block:block_limit]) * self._block_tokens

    def handle_allocation(self, request: Request, blocks: list[int], tokens_to_load: int) -> None:
        """Records the load into the newly allocated `blocks` of `request`."""
        if state := self._states.get(request.request_id):
            self._prefilling.add(request.request_id)
            state.prefetch = None  # The lookup after a preemption may prefetch again.
            if tokens_to_load:
                assert state.prompt
                begin = state.local_block_count
                end = begin + -(-tokens_to_load // self._block_tokens)
                load = LoadRequest(state.prompt, blocks[begin:end], first_block=begin)
                self._pending_loads[request.request_id] = load

    def handle_finished_request(self, request: Request, blocks: list[int]) -> None:
        self._unfinished_ids.discard(request.request_id)
        state = self._remove_state(request)
        if state and request.status in _SAVEABLE_STATUSES:
            written_tokens = request.num_computed_tokens - request.num_in_flight_tokens
            self._pending_saves += self._make_saves(state, blocks, written_tokens)

    def build_step_metadata(self, output: SchedulerOutput) -> StepMetadata:
        assert self._session
        self._begin_step()
        step, self._step_number = self._step_number, 0
        late_saves = self._list_completed_prompts(output)
        loads = [x for key, x in self._pending_loads.items() if key in output.num_scheduled_tokens]
        early_saves = self._pending_saves
        self._pending_saves, self._pending_loads = [], {}
        plan, failed_loads = None, loads
        with self._lock_planner() as planner:
            if planner:
                # The planner of a load's lookup may have been replaced since.
                failed_loads = [x for x in loads if not planner.has_looked_up(x.prompt)]
                loads = [x for x in loads if planner.has_looked_up(x.prompt)]
                plan = planner.plan_transfers(step, early_saves, loads, late_saves)
        failed_blocks = [x for load in failed_loads for x in load.blocks if x != NULL_BLOCK]
        return StepMetadata(step, plan, failed_blocks, self._session.retired_worker_ids)

    def _begin_step(self) -> None:
        """Starts the step, once, at vLLM's first call of the connector in that step."""
        self._step_number = self._step_number or self._weight_guard.begin_step()

    def _list_completed_prompts(self, output: SchedulerOutput) -> list[SaveRequest]:
        scheduled_tokens, saves = output.num_scheduled_tokens, []
        for request_id in self._prefilling & scheduled_tokens.keys():
            state = self._states[request_id]
            written_tokens = state.request.num_computed_tokens + scheduled_tokens[request_id]
            if written_tokens >= state.request.num_tokens:
                self._prefilling.remove(request_id)
                (blocks,) = output.kv_connector_block_state.get_block_ids(request_id)
                saves += self._make_saves(state, blocks, written_tokens)
        return saves

    def _make_saves(
        self, state: _RequestState, blocks: list[int], written_tokens: int
    ) -> list[SaveRequest]:
        """Returns a save of the request's full blocks, or [] if there is nothing new to save."""
        block_count = written_tokens // self._block_tokens
        if not self._is_producer or block_count <= state.pool_block_count:
            return []

        def has_valid_scope() -> bool:
            # The weights or a LoRA adapter may have changed since the lookup.
            return self._scopes.compute_scope(state.request) == state.scope

        with self._lock_planner() as planner:
            if not (planner and has_valid_scope()):
                return []
            prompt = self._make_prompt(state, planner)
        state.pool_block_count = min(block_count, len(prompt.keys))
        return [SaveRequest(prompt, blocks[: state.pool_block_count], has_valid_scope)]

    def _make_prompt(self, state: _RequestState, planner: TransferPlanner) -> KeyedPrompt:
        request, prompt = state.request, state.prompt
        media, token_limit = self._scopes.list_media_spans(request, planner.publishes_events)
        token_count = min(request.num_tokens, token_limit)
        if not (prompt and len(prompt.tokens) == token_count and prompt.media == media):
            # The public accessor would create a Python object for each token.
            tokens = np.array(request._all_token_ids, np.int32)[:token_count]
            prompt = state.prompt = KeyedPrompt(state.scope, tokens, self._block_tokens, media)
        return prompt

    def _discard_saves(self) -> None:
        for state in self._states.values():
            state.pool_block_count = 0
        with self._lock_planner() as planner:
            if planner:
                planner.discard_saves()

    def _lock_planner(self) -> AbstractContextManager[TransferPlanner | None]:
        return self._session.lock_planner() if self._session else nullcontext()

    def _remove_state(self, request: Request) -> _RequestState | None:
        self._prefilling.discard(request.request_id)
        return self._states.pop(request.request_id, None)


def _count_leading_hits(pages: list[int]) -> int:
    return pages.index(0) if 0 in pages else len(pages)


def _start_rank(worker: object, settings: PoolSettings) -> Any:
    """Starts the session of the connector in this process. The executor calls it in each rank."""
    return get_kv_transfer_group().start_session(settings)
