"""A replacement for vLLM's `KVCacheManager` that looks up and allocates blocks in the daemon."""

import functools
import time
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from vllm.v1.core import kv_cache_coordinator
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.kv_cache_utils import KVCacheBlock, make_block_hash_with_group_id
from vllm.v1.request import Request, RequestStatus

from kvkeep import PageLease
from kvkeep.vllm.log import logger
from kvkeep.vllm.zero_copy.block_pool import LeasedBlockPool
from kvkeep.vllm.zero_copy.compatibility import replace_attribute
from kvkeep.vllm.zero_copy.page_keys import PageKeyBuilder

# After a request did not fit, vLLM retries at every step. Each retry would cost several RPCs.
_ADMISSION_RETRY_SECONDS = 0.02
# A request that has not fit for this long, although no other is running, stops blocking the queue.
_MAX_BLOCKING_SECONDS = 2.0
# Such a request is then retried at this interval.
_DEFERRAL_SECONDS = 0.5
# vLLM's cache-aware admission ranks the waiting requests at every step.
_HIT_ESTIMATE_SECONDS = 1.0


class LeasedCacheManager(KVCacheManager):
    """Acquires pages before each of vLLM's lookups, and leases more when an allocation fails.

    Args:
        lease: The engine's lease.
        key_builder: The source of page keys.
        publish_earlier_steps: Frees the queued blocks of all steps that were sent to the ranks.
    """

    block_pool: LeasedBlockPool

    def __init__(
        self,
        lease: PageLease,
        key_builder: PageKeyBuilder,
        publish_earlier_steps: Callable[[], None],
        **kwargs: Any,
    ) -> None:
        create_block_pool = functools.partial(LeasedBlockPool, lease, key_builder)
        with replace_attribute(kv_cache_coordinator, "BlockPool", create_block_pool):
            super().__init__(**kwargs)
        self._lease, self._key_builder = lease, key_builder
        self._publish_earlier_steps = publish_earlier_steps
        self._acquired_blocks: list[KVCacheBlock] = []
        self._acquiring_request: Request | None = None  # The owner of `_acquired_blocks`.
        self._has_every_block = False
        # Maps a request that did not fit while none was running to its first failure's time.
        self._first_failure_times: WeakKeyDictionary[Request, float] = WeakKeyDictionary()
        self._deferral_end_times: WeakKeyDictionary[Request, float] = WeakKeyDictionary()
        self._next_admission_time = 0.0
        self.admits_requests = True
        self._hit_estimates: WeakKeyDictionary[Request, tuple[float, int]] = WeakKeyDictionary()

    def end_step(self) -> int:
        """Ends the step that `new_step_starts` began, and returns its fence."""
        self._free_acquired_blocks()
        return self.block_pool.end_step()

    def is_deferred(self, request: Request) -> bool:
        """Returns whether later requests should precede `request`, which does not fit."""
        return time.monotonic() < self._deferral_end_times.get(request, 0.0)

    def acquire_blocks(self, request: Request, max_tokens: int | None = None) -> bool:
        """Acquires the resident blocks of `request` for this step. Returns whether it has all."""
        if request is not self._acquiring_request:
            self._free_acquired_blocks()
            self._acquiring_request, self._has_every_block = request, False
        if not self._has_every_block:
            hashes, token_counts = self._list_hashes(request, max_tokens)
            blocks, missing_count = self.block_pool.acquire_blocks(request, hashes, token_counts)
            self._acquired_blocks += blocks
            self._has_every_block = not missing_count
        return self._has_every_block

    def prefetch_blocks(self, request: Request) -> Any:
        """Starts to load the prefix of `request` from the tiers, and returns the load's handle."""
        builder = self._key_builder
        hashes, token_counts = self._list_hashes(request)
        keys = builder.make_keys(request, hashes, token_counts)
        # The daemon takes tokens for all keys or for none, and only one group has events.
        has_one_group = self.num_kv_cache_groups == 1
        contents = (
            builder.describe_tokens(request, token_counts[-1]) if has_one_group and keys else {}
        )
        return self._lease.prefetch_pages(builder.compute_scope(request), keys, **contents)

    def _announce_hit(self, request: Request, hit_tokens: int, group_id: int) -> None:
        """Passes the tokens of a hit to the daemon, which has none after a restart, for KV events.

        `acquire_blocks` cannot pass them: their keys must be one group's, from its first block.
        """
        builder = self._key_builder
        block_tokens = self.coordinator.group_block_sizes[group_id]
        token_counts = list(range(block_tokens, hit_tokens + 1, block_tokens))
        if not token_counts:
            return
        hashes = [
            make_block_hash_with_group_id(
                request.block_hashes[count // self.block_pool.hash_block_size - 1], group_id
            )
            for count in token_counts
        ]
        pages = self._lease.acquire_pages(
            builder.compute_scope(request),
            builder.make_keys(request, hashes, token_counts),
            **builder.describe_tokens(request, token_counts[-1]),
        )
        self._lease.release_pages([page for page in reversed(pages) if page], fence=0)

    def _list_hashes(
        self, request: Request, max_tokens: int | None = None
    ) -> tuple[list[bytes], list[int]]:
        """Returns every hash that a lookup can use, with its number of tokens."""
        hash_tokens = self.block_pool.hash_block_size
        hash_count = min(
            len(request.block_hashes), request.get_max_cache_hit_length(max_tokens) // hash_tokens
        )
        hashes: list[bytes] = []
        token_counts: list[int] = []
        for group_id, group in enumerate(self.kv_cache_config.kv_cache_groups):
            if not group.prefix_cacheable:
                continue
            stride = self.coordinator.group_block_sizes[group_id] // hash_tokens
            if self.coordinator.enable_partial_hash_hits:
                stride = 1
            suffix = make_block_hash_with_group_id(b"", group_id)
            hashes += [x + suffix for x in request.block_hashes[stride - 1 : hash_count : stride]]
            step_tokens = stride * hash_tokens
            token_counts += range(step_tokens, hash_count * hash_tokens + 1, step_tokens)
        return hashes, token_counts

    def _free_acquired_blocks(self) -> None:
        self._acquiring_request = None
        if self._acquired_blocks:
            self.block_pool.free_acquired_blocks(self._acquired_blocks)
            self._acquired_blocks = []

    def _reserve_all_or_none(self, block_count: int) -> bool:
        """Leases `block_count` blocks, unless the attempt would fail and only evict pages."""
        lease = self._lease
        if block_count > lease.spare_page_count + lease.available_page_count:
            # The response to a request for one more page updates `available_page_count`.
            self.block_pool.reserve_blocks(lease.spare_page_count + 1)
            if block_count > lease.spare_page_count + lease.available_page_count:
                return False
        return self.block_pool.reserve_blocks(block_count)

    def _record_failure(self, request: Request, block_count: int, is_alone: bool) -> None:
        """Delays the next admission, and defers `request` if it has blocked the queue too long."""
        now = time.monotonic()
        self._next_admission_time = now + _ADMISSION_RETRY_SECONDS
        if request not in self._deferral_end_times:
            if not is_alone:
                return
            if now < self._first_failure_times.setdefault(request, now) + _MAX_BLOCKING_SECONDS:
                return
            logger.warning(
                "kvkeep: request %s needs %d more pages, but the pool can supply %d. It waits "
                "until the pool grows or has fewer pinned and leased pages, and later requests "
                "precede it",
                request.request_id,
                block_count,
                self._lease.spare_page_count + self._lease.available_page_count,
            )
        self._deferral_end_times[request] = now + _DEFERRAL_SECONDS

    def _lease_and_allocate_slots(
        self, request: Request, *args: Any, **kwargs: Any
    ) -> KVCacheBlocks | None:
        is_running = request.status == RequestStatus.RUNNING
        is_alone = not is_running and not kwargs.get("has_scheduled_reqs", True)
        must_progress = is_running or is_alone
        reserve_blocks = self.block_pool.reserve_blocks if is_running else self._reserve_all_or_none
        count_blocks = self.coordinator.get_num_blocks_to_allocate

        def count_and_reserve_blocks(**keywords: Any) -> int:
            block_count: int = count_blocks(**keywords)
            required_count = block_count + (0 if must_progress else self.watermark_blocks)
            # vLLM defers a request for one step with a count that exceeds the number of blocks.
            if block_count > self.block_pool.num_gpu_blocks or reserve_blocks(required_count):
                return block_count
            if must_progress and self.block_pool.has_queued_blocks:
                self._publish_earlier_steps()
                if reserve_blocks(required_count):
                    return block_count
            self._record_failure(request, required_count, is_alone)
            return block_count

        name = "get_num_blocks_to_allocate"
        with replace_attribute(self.coordinator, name, count_and_reserve_blocks):
            return super().allocate_slots(request, *args, **kwargs)

    # vLLM calls the following methods.

    def new_step_starts(self) -> None:
        self.block_pool.begin_step()
        self.admits_requests = time.monotonic() >= self._next_admission_time
        super().new_step_starts()

    def get_computed_blocks(self, request: Request, max_cache_hit_length: int | None = None) -> Any:
        if not (self.admits_requests and self.prefix_cache_lookup_enabled(request)):
            return self.empty_kv_cache_blocks, 0, 0
        self.acquire_blocks(request, max_cache_hit_length)
        result = super().get_computed_blocks(request, max_cache_hit_length)
        # A page outside the hit, for example before a sliding window, may be needed for the rest.
        hit_ids = {block.block_id for blocks in result[0].blocks for block in blocks}
        if unused_blocks := [x for x in self._acquired_blocks if x.block_id not in hit_ids]:
            self._acquired_blocks = [x for x in self._acquired_blocks if x.block_id in hit_ids]
            self.block_pool.free_acquired_blocks(unused_blocks)
            self._has_every_block = False
        if (event_group_id := self._key_builder.event_group_id) is not None:
            self._announce_hit(request, result[1], event_group_id)
        return result

    def get_num_cached_tokens(self, request: Request) -> int:
        expiry_time, token_count = self._hit_estimates.get(request, (0.0, 0))
        if time.monotonic() >= expiry_time and self.prefix_cache_lookup_enabled(request):
            self.acquire_blocks(request)
            token_count = super().get_num_cached_tokens(request)
            self._free_acquired_blocks()
            self._hit_estimates[request] = time.monotonic() + _HIT_ESTIMATE_SECONDS, token_count
        return token_count

    def allocate_slots(self, request: Request, *args: Any, **kwargs: Any) -> KVCacheBlocks | None:
        if not self.admits_requests and not request.num_computed_tokens:
            return None
        blocks = super().allocate_slots(request, *args, **kwargs)
        return blocks or self._lease_and_allocate_slots(request, *args, **kwargs)

    def free(self, request: Request) -> None:
        super().free(request)
        if request.is_finished():
            self._next_admission_time = 0.0
