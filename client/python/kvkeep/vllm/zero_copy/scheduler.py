"""Extends vLLM's scheduler with a lease: fences, publication, tier loads and the minimum."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vllm.utils.math_utils import cdiv
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.core.sched import scheduler as vllm_scheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.request_queue import SchedulingPolicy
from vllm.v1.request import Request

from kvkeep import Client, PageLease
from kvkeep._adapters.weight_verifier import WeightVerifier
from kvkeep.vllm.log import logger
from kvkeep.vllm.zero_copy.cache_manager import LeasedCacheManager
from kvkeep.vllm.zero_copy.compatibility import replace_attribute
from kvkeep.vllm.zero_copy.page_keys import PageKeyBuilder

# More concurrent loads would not be faster, and could evict each other's pages.
_MAX_CONCURRENT_LOADS = 4
# An idle engine waits for a load this long before it checks for other requests.
_IDLE_LOAD_WAIT_SECONDS = 0.1
# The minimum is rounded up to this number of tokens, so that it rarely changes.
_MINIMUM_STEP_TOKENS = 64


@dataclass(frozen=True)
class LeaseResources:
    """What the scheduler needs to use a pool. The scheduler closes `lease` and `client`."""

    client: Client
    lease: PageLease
    key_builder: PageKeyBuilder
    has_tiers: bool
    # Takes the callback for a change of the weights.
    create_weight_verifier: Callable[[Callable[[], None]], WeightVerifier]


@functools.cache
def make_scheduler_class(base_class: type) -> Any:
    """Returns a subclass of `base_class` whose first constructor argument is `LeaseResources`."""
    return type(f"Leased{base_class.__name__}", (LeasedScheduler, base_class), {})


class LeasedScheduler(vllm_scheduler.Scheduler):
    """Adds a fence to each step, and publishes the step's blocks when its output arrives.

    A release waits for the fence of the latest step, which replaces vLLM's `defer_block_free`.
    """

    kv_cache_manager: LeasedCacheManager

    def __init__(self, resources: LeaseResources, **kwargs: Any) -> None:
        self._resources, self._lease = resources, resources.lease
        create_manager = functools.partial(
            LeasedCacheManager, self._lease, resources.key_builder, self._publish_sent_steps
        )
        with replace_attribute(vllm_scheduler, "KVCacheManager", create_manager):
            super().__init__(**kwargs)
        self._block_pool = self.kv_cache_manager.block_pool
        self._weight_verifier = resources.create_weight_verifier(self._handle_weight_change)
        self._max_group_blocks = [
            group.max_allocated_blocks_per_request(self.vllm_config)
            for group in self.kv_cache_config.kv_cache_groups
        ]
        self._loads: dict[Request, Any] = {}
        self._minimum_tokens = 0
        self._is_scheduling = False
        self._lease_state = self._lease.state

    def _handle_weight_change(self) -> None:
        self._resources.key_builder.disable_sharing("the weights have changed")
        self._block_pool.invalidate_blocks(
            x for x in self.requests.values() if x.num_computed_tokens
        )

    def _publish_steps(self, step: int, force: bool = False) -> None:
        if self._block_pool.has_queued_blocks:
            self._block_pool.publish_blocks(self._weight_verifier.verify_steps(step, force))

    def _publish_sent_steps(self) -> None:
        # Freeing a block can queue it again, if it has the hash of a partial block.
        for _ in range(2):
            self._publish_steps(self._lease.fence, force=True)

    def _count_required_blocks(self, token_count: int) -> int:
        """Returns an upper bound of the blocks of one request with `token_count` tokens."""
        block_sizes = self.kv_cache_manager.coordinator.group_block_sizes
        # A recurrent group has states for drafts and checkpoints, whatever the request's length.
        extra_count = 3 + self.num_spec_tokens if self.has_mamba_layers else 0
        return sum(
            min(cdiv(token_count + self.num_lookahead_tokens, size) + extra_count, max_count)
            for size, max_count in zip(block_sizes, self._max_group_blocks, strict=True)
        )

    def _find_first_request(self) -> Request | None:
        """Returns the request that vLLM preempts last or, if none is running, admits first."""
        if self.running:
            is_by_priority = self.policy == SchedulingPolicy.PRIORITY
            return min(self.running) if is_by_priority else self.running[0]
        queue = self.kv_holding_waiting or self.waiting
        return queue.peek_request() if queue else None

    def _update_minimum(self) -> None:
        """Reserves the pages that the first request needs, so that no replica can starve it."""
        token_count = 0
        if request := self._find_first_request():
            # Asynchronous scheduling allocates blocks for tokens that are not sampled yet.
            token_count = request.num_tokens + 2 * (self.num_spec_tokens + 1)
            token_count += -token_count % _MINIMUM_STEP_TOKENS
        if token_count == self._minimum_tokens:
            return
        self._minimum_tokens = token_count
        # Each group can also hold the source of a copy, and a block that awaits publication.
        extra_count = 2 * len(self._max_group_blocks)
        block_count = self._count_required_blocks(token_count) + extra_count if token_count else 0
        self._lease.set_minimum(min(block_count, self.kv_cache_config.num_blocks - 1))

    def _log_lease_state(self) -> None:
        if (state := self._lease.state) != self._lease_state:
            logger.warning("kvkeep: the lease was %s, and is now %s", self._lease_state, state)
            self._lease_state = state

    def _poll_load(self, request: Request) -> bool:
        """Loads the prefix of `request` from the tiers. Returns whether the load has ended."""
        load = self._loads.pop(request, None)
        if load is None:
            if sum(not x.is_done() for x in self._loads.values()) >= _MAX_CONCURRENT_LOADS:
                return False
            if self.kv_cache_manager.acquire_blocks(request):
                return True
            load = self.kv_cache_manager.prefetch_blocks(request)
        # The data-parallel replicas of a mixture of experts wait for each other at every step.
        if not self.running and not self._loads and self.parallel_config.data_parallel_size == 1:
            load.wait(_IDLE_LOAD_WAIT_SECONDS)
        if load.is_done():
            return True
        self._loads[request] = load
        return False

    def _can_fit_without_daemon(self, request: Request) -> bool:
        page_count = self._lease.held_page_count + self._lease.spare_page_count
        return self._count_required_blocks(request.num_tokens) <= page_count

    # vLLM calls the following methods.

    def add_request(self, request: Request) -> None:
        self._resources.key_builder.add_request(request)
        super().add_request(request)

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        self._weight_verifier.begin_step()
        self._log_lease_state()
        self._update_minimum()
        if self._loads:
            self._loads = {x: load for x, load in self._loads.items() if not x.is_finished()}
        self._is_scheduling = True
        output = super().schedule(*args, **kwargs)
        self._is_scheduling = False
        if output.preempted_req_ids and output.new_block_ids_to_zero:
            # A request can be preempted in the step that allocated its blocks.
            blocks = self._block_pool.blocks
            ids = output.new_block_ids_to_zero
            output.new_block_ids_to_zero = [id for id in ids if blocks[id].ref_cnt]
        output.kvkeep_fence = self.kv_cache_manager.end_step()
        return output

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: Any
    ) -> Any:
        # Publishing first lets a request that finishes release all of its blocks, last block first.
        self._publish_steps(scheduler_output.kvkeep_fence)
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        if self.has_unfinished_requests():
            self._publish_steps(scheduler_output.kvkeep_fence)
        else:
            self._publish_sent_steps()
            self._update_minimum()
        self._lease.flush()
        return outputs

    def shutdown(self) -> None:
        super().shutdown()
        self._lease.close()
        self._resources.client.close()

    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        """Returns False to let later requests precede `request` in this step."""
        if not super()._handle_blocked_waiting_request(request):
            return False
        manager = self.kv_cache_manager
        if request.num_computed_tokens or not manager.admits_requests:
            return True
        if manager.is_deferred(request):
            return False
        if self._lease_state in ("unresponsive", "disconnected"):
            return self._can_fit_without_daemon(request)
        if self._resources.has_tiers and manager.prefix_cache_lookup_enabled(request):
            return self._poll_load(request)
        return True

    def _preempt_request(self, request: Request, *args: Any, **kwargs: Any) -> None:
        # With the priority policy, the current step may already have scheduled the request.
        if self._is_scheduling:
            self._block_pool.unschedule_request(request)
        with replace_attribute(self._block_pool, "is_preempting", True):
            super()._preempt_request(request, *args, **kwargs)

    def _free_cow_retained_blocks(self, blocks: list[KVCacheBlock], fence_seq: int) -> None:
        self._block_pool.free_blocks_after_step(blocks)
