"""A replacement for vLLM's `BlockPool` whose blocks are pages of a lease."""

from collections import deque
from collections.abc import Iterable
from typing import Any
from weakref import WeakSet

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.request import Request

from kvkeep import PageLease
from kvkeep.vllm.log import logger
from kvkeep.vllm.zero_copy.page_keys import BlockRun, PageKeyBuilder


class LeasedBlockPool(BlockPool):
    """Takes blocks from a lease, and returns each one when its last reference is freed.

    A block's `ref_cnt` is positive exactly while the engine holds its page, and only such a block
    has a hash. vLLM's free queue is therefore always empty, and the daemon does all eviction.

    vLLM hashes a block when it schedules the block's tokens. The block then gets one more
    reference, until `publish_blocks` is called for that step. A block with the hash of a partial
    block is still written, so it is queued only when no request uses it.

    Steps are numbered by the lease's fences.
    """

    def __init__(self, lease: PageLease, key_builder: PageKeyBuilder, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.free_block_queue.popleft_n(self.free_block_queue.num_free_blocks)
        self._lease, self._key_builder = lease, key_builder
        self._step = 0
        self._used_count = 0
        self._reserved_count = 0  # The number of pages that `take_pages` is guaranteed to return.
        # The blocks that await a step, in step order. A run without a request is only freed.
        self._queued_runs: deque[tuple[int, BlockRun]] = deque()
        self._partial_owners: dict[int, tuple[Request, int]] = {}
        self._invalid_requests: WeakSet[Request] = WeakSet()
        self.is_preempting = False

    @property
    def has_queued_blocks(self) -> bool:
        return bool(self._queued_runs)

    def begin_step(self) -> None:
        """Starts the step whose fence `end_step` returns."""
        self._step += 1
        self.reserve_blocks(0)

    def end_step(self) -> int:
        """Returns the fence that each rank must signal after the step's work."""
        self._reserved_count = 0
        return self._lease.advance_fence()

    def reserve_blocks(self, block_count: int) -> bool:
        """Tries to make `get_num_free_blocks` at least `block_count`, until the step ends."""
        spare_count = self._lease.ensure_spare_pages(block_count)
        self._reserved_count = min(spare_count, self._lease.ensure_spare_pages(spare_count))
        return self._reserved_count >= block_count

    def acquire_blocks(
        self, request: Request, hashes: list[bytes], token_counts: list[int]
    ) -> tuple[list[KVCacheBlock], int]:
        """Makes the daemon's pages for `hashes` visible to vLLM's lookups.

        Returns the new blocks, each with one reference for `free_acquired_blocks`, and the number
        of hashes that are still missing.
        """
        if len(self.cached_block_hash_to_block):
            find_block = self.cached_block_hash_to_block.get_one_block
            indices = [index for index, x in enumerate(hashes) if find_block(x) is None]
            hashes, token_counts = [hashes[i] for i in indices], [token_counts[i] for i in indices]
        if not hashes:
            return [], 0
        keys = self._key_builder.make_keys(request, hashes, token_counts)
        pages = self._lease.acquire_pages(self._key_builder.compute_scope(request), keys)
        insert_block = self.cached_block_hash_to_block.insert
        all_blocks, blocks = self.blocks, []
        for page, block_hash, token_count in zip(pages, hashes, token_counts, strict=True):
            if not page:
                continue
            block = all_blocks[page]
            if block.ref_cnt:  # vLLM has removed the hash of a page that it still uses.
                self._lease.release_pages([page])
                continue
            block.ref_cnt = 1
            block.block_hash = block_hash
            block.block_hash_num_tokens = token_count
            insert_block(block_hash, block)
            blocks.append(block)
        self._used_count += len(blocks)
        return blocks, len(hashes) - len(blocks)

    def free_acquired_blocks(self, blocks: list[KVCacheBlock]) -> None:
        """Frees a result of `acquire_blocks`, in the step that acquired it."""
        # No step has accessed a block without another reference, so its release needs no fence.
        if pages := self._drop_references(reversed(blocks)):
            self._lease.release_pages(pages, fence=0)

    def publish_blocks(self, step: int) -> None:
        """Publishes and frees the queued blocks of the steps up to `step`."""
        runs = []
        while self._queued_runs and self._queued_runs[0][0] <= step:
            runs.append(self._queued_runs.popleft()[1])
        publications = self._key_builder.make_publications(run for run in runs if run[0])
        for scope, entries in publications.items():
            if entries:
                self._lease.publish_pages(scope, entries, fence=step)
        self.free_blocks([block for run in reversed(runs) for block in reversed(run[1])])

    def invalidate_blocks(self, requests: Iterable[Request]) -> None:
        """Prevents any hit on the held blocks, and on the later blocks of `requests`."""
        self._invalid_requests.update(requests)
        self._partial_owners.clear()
        while self._queued_runs:
            self.free_blocks(self._queued_runs.pop()[1][1])
        for block in self.blocks:
            if block.ref_cnt:
                self._remove_cached_block_hashes(block)

    def unschedule_request(self, request: Request) -> None:
        """Removes the hashes that the current step gave to blocks that it will not compute."""
        for step, (owner, blocks, _) in reversed(self._queued_runs):
            if step != self._step:
                break
            if owner is request:
                self._remove_unmaterialized_hashes(blocks)
        if self._partial_owners:
            owned_ids = (id for id, (owner, _) in self._partial_owners.items() if owner is request)
            self._remove_unmaterialized_hashes(self.blocks[id] for id in owned_ids)

    def free_blocks_after_step(self, blocks: list[KVCacheBlock]) -> None:
        """Frees blocks that the current step accesses although no block table has them."""
        self._queued_runs.append((self._step, (None, blocks, 0)))

    def _remove_unmaterialized_hashes(self, blocks: Iterable[KVCacheBlock]) -> None:
        for block in filter(self.is_block_unmaterialized, blocks):
            self._remove_cached_block_hashes(block)

    def _queue_blocks(self, request: Request, blocks: list[KVCacheBlock], block_size: int) -> None:
        for block in blocks:
            block.ref_cnt += 1
        self._queued_runs.append((self._step, (request, blocks, block_size)))

    def _drop_references(self, blocks: Iterable[KVCacheBlock]) -> list[int]:
        """Drops one reference to each of `blocks`, and returns the pages to release."""
        pages = []
        partial_owners, secondary_hashes = self._partial_owners, self.cached_block_hashes_by_block
        remove_block = self.cached_block_hash_to_block.pop
        for block in blocks:
            if block.is_null:
                continue
            block.ref_cnt -= 1
            if block.ref_cnt:
                continue
            page = block.block_id
            if page in partial_owners:
                request, block_size = partial_owners.pop(page)
                self._queue_blocks(request, [block], block_size)
                continue
            if page in secondary_hashes:
                self._remove_cached_block_hashes(block)
            elif block.block_hash is not None:
                # This branch precedes the first token of a hit, so it avoids the general method.
                remove_block(block.block_hash, page)
                block.block_hash = block.block_hash_num_tokens = None
            pages.append(page)
        self._used_count -= len(pages)
        return pages

    # vLLM calls the following methods.

    def get_num_free_blocks(self) -> int:
        return self._reserved_count

    def get_usage(self) -> float:
        return self._used_count / max(int(self.num_gpu_blocks) - 1, 1)

    def get_new_blocks(self, num_blocks: int) -> list[KVCacheBlock]:
        blocks = [self.blocks[page] for page in self._lease.take_pages(num_blocks)]
        for block in blocks:
            block.ref_cnt = 1
        self._reserved_count -= num_blocks
        self._used_count += num_blocks
        return blocks

    def cache_full_blocks(
        self,
        request: Request,
        blocks: list[KVCacheBlock],
        num_cached_blocks: int,
        num_full_blocks: int,
        block_size: int,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if request in self._invalid_requests:
            return
        super().cache_full_blocks(
            request, blocks, num_cached_blocks, num_full_blocks, block_size, *args, **kwargs
        )
        # vLLM skips null blocks, and sliding or recurrent blocks that no hit can use.
        full_blocks = [
            block
            for index, block in enumerate(blocks[num_cached_blocks:num_full_blocks], 1)
            if block.block_hash_num_tokens == (num_cached_blocks + index) * block_size
        ]
        if not full_blocks:
            return
        if self._partial_owners:
            for block in full_blocks:
                self._partial_owners.pop(block.block_id, None)
        self._queue_blocks(request, full_blocks, block_size)

    def cache_partial_block(
        self,
        request: Request,
        block: KVCacheBlock,
        num_tokens: int,
        kv_cache_group_id: int,
        block_size: int,
    ) -> Any:
        if request in self._invalid_requests:
            return None
        # A page has one key, so a secondary hash of a full or acquired block stays local.
        if block.block_hash is None and not block.is_null:
            self._partial_owners[block.block_id] = request, block_size
        return super().cache_partial_block(
            request, block, num_tokens, kv_cache_group_id, block_size
        )

    def move_block_hashes(self, src_block: KVCacheBlock, dst_block: KVCacheBlock) -> None:
        super().move_block_hashes(src_block, dst_block)
        if owner := self._partial_owners.pop(src_block.block_id, None):
            self._partial_owners[dst_block.block_id] = owner

    def free_blocks(
        self, ordered_blocks: Iterable[KVCacheBlock], evict_first: bool = False
    ) -> None:
        if pages := self._drop_references(ordered_blocks):
            self._lease.release_pages(pages, preempt=self.is_preempting, evict_first=evict_first)

    def reset_prefix_cache(self) -> bool:
        """Leaves the shared scopes. The pages in them stay valid for other engines."""
        self._key_builder.disable_sharing("the prefix cache was reset")
        self.invalidate_blocks(())
        if self._used_count:
            logger.warning("kvkeep: requests still use %d blocks after a reset", self._used_count)
        return not self._used_count
