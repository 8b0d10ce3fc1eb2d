"""Assigns leased pages to the loads and saves of each engine step, and publishes saved pages."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import kvkeep
from kvkeep._adapters.keyed_prompt import KeyedPrompt
from kvkeep._adapters.transfer_plan import NULL_BLOCK, Transfer, TransferPlan


@dataclass(frozen=True)
class SaveRequest:
    """The engine's `blocks` that hold the first blocks of `prompt`."""

    prompt: KeyedPrompt
    blocks: Sequence[int]
    # Returns whether the prompt's scope still identifies the weights, just before publication.
    has_valid_scope: Callable[[], bool] = lambda: True


@dataclass(frozen=True)
class LoadRequest:
    """The engine's `blocks` that receive the blocks of `prompt` from `first_block` on."""

    prompt: KeyedPrompt
    blocks: Sequence[int]
    first_block: int = 0


@dataclass
class _UnpublishedSave:
    step: int
    request: SaveRequest
    entries: list[Any]
    pages: list[int]  # The references to the prompt's old and new pages, in the prompt's order.
    fence: int = 0


class TransferPlanner:
    """The scheduler's session with a pool, which binds the ranks' `worker_ids` to a lease.

    A method waits for the daemon for at most `timeout_seconds`. Without a responsive daemon,
    lookups miss and nothing is saved.
    """

    def __init__(
        self, pool: kvkeep.Pool, worker_ids: Sequence[int], timeout_seconds: float
    ) -> None:
        self.publishes_events = bool(pool.describe().events)
        self._worker_ids, self._timeout_seconds = worker_ids, timeout_seconds
        self._lease = pool.lease(workers=worker_ids, spare_pages=0, timeout=timeout_seconds)
        self._lookups: dict[KeyedPrompt, list[int]] = {}
        self._saves: deque[_UnpublishedSave] = deque()
        self._saved_keys: set[tuple[str, bytes]] = set()  # The scopes and keys of `_saves`.
        self.is_pool_full = False  # Whether the last save was truncated.

    @property
    def has_unpublished_saves(self) -> bool:
        return bool(self._saves)

    def check_connection(self) -> None:
        state = self._lease.state
        if state == "unresponsive":
            raise TimeoutError(f"a call to the daemon timed out after {self._timeout_seconds} s")
        if state != "connected":
            raise ConnectionError(
                f"the lease's state is {state}: the daemon has exited, the pool was deleted, or a "
                "rank's worker has detached"
            )

    def close(self) -> None:
        self._lease.close()

    def start_prefetch(self, prompt: KeyedPrompt, first_block: int) -> kvkeep.PagePrefetch:
        """Starts to load the blocks of `prompt` from `first_block` on from the pool's tiers."""
        return self._lease.prefetch_pages(prompt.scope, prompt.keys[first_block:])

    def look_up_pages(self, prompt: KeyedPrompt) -> list[int]:
        """Returns the resident page, or 0, of each block. The next plan can load those pages."""
        if prompt not in self._lookups:
            self._lookups[prompt] = self._acquire_pages(prompt, len(prompt.keys))
        return self._lookups[prompt]

    def has_looked_up(self, prompt: KeyedPrompt) -> bool:
        """Returns whether the next plan can load the pages of `prompt`."""
        return prompt in self._lookups

    def plan_transfers(
        self,
        step: int,
        early_saves: Sequence[SaveRequest] = (),
        loads: Sequence[LoadRequest] = (),
        late_saves: Sequence[SaveRequest] = (),
    ) -> TransferPlan | None:
        """Returns the plan of `step`, which the ranks must run, or None if nothing is copied.

        Each load must follow a lookup of its prompt that hit its blocks, since the previous plan.
        """
        load = Transfer()
        for request in loads:
            pages = self._lookups[request.prompt][request.first_block :]
            for block, page in zip(request.blocks, pages, strict=False):
                if block != NULL_BLOCK:
                    load.blocks.append(block)
                    load.pages.append(page)
        # An allocation can wait for the fence of released pages, so it precedes the new fence.
        previous_save_count = len(self._saves)
        early_save, late_save = Transfer(), Transfer()
        for requests, transfer in ((early_saves, early_save), (late_saves, late_save)):
            for save_request in requests:
                self._add_save(step, save_request, transfer)
        plan = None
        if early_save.blocks or load.blocks or late_save.blocks:
            fence = self._lease.advance_fence()
            plan = TransferPlan(self._worker_ids, fence, early_save, load, late_save)
            for index in range(previous_save_count, len(self._saves)):
                self._saves[index].fence = fence
        while self._lookups:
            self._release_pages(self._lookups.popitem()[1])
        return plan

    def publish_saves(self, last_step: int, wait: bool = False) -> None:
        """Publishes the saves up to `last_step`. With `wait`, waits for the daemon's response."""
        if not self._saves or self._saves[0].step > last_step:
            return
        while self._saves and self._saves[0].step <= last_step:
            save = self._saves.popleft()
            scope = save.request.prompt.scope
            self._saved_keys.difference_update((scope, entry[0]) for entry in save.entries)
            if save.request.has_valid_scope():
                self._lease.publish_pages(scope, save.entries, fence=save.fence)
            self._release_pages(save.pages)
        self._lease.flush(wait=wait)

    def discard_saves(self) -> None:
        """Frees the pages of all saves that have not been published."""
        self._saved_keys.clear()
        while self._saves:
            self._release_pages(self._saves.popleft().pages)

    def _add_save(self, step: int, request: SaveRequest, transfer: Transfer) -> None:
        """Adds the blocks that the pool lacks to `transfer`, up to a null block or a full pool."""
        if self._lease.state != "connected":
            return
        prompt, blocks = request.prompt, request.blocks
        pages = self._acquire_pages(prompt, len(blocks))
        indices = []
        for index, page in enumerate(pages):
            if not page and (prompt.scope, prompt.keys[index]) not in self._saved_keys:
                if blocks[index] == NULL_BLOCK:
                    break
                indices.append(index)
        page_count = min(len(indices), self._lease.ensure_spare_pages(len(indices)))
        self.is_pool_full = page_count < len(indices)
        if not page_count:
            return self._release_pages(pages)
        entries = []
        for index, page in zip(indices, self._lease.take_pages(page_count), strict=False):
            pages[index] = page
            transfer.blocks.append(blocks[index])
            transfer.pages.append(page)
            entries.append(prompt.make_entry(index, page, self.publishes_events))
            self._saved_keys.add((prompt.scope, prompt.keys[index]))
        self._saves.append(_UnpublishedSave(step, request, entries, pages))

    def _acquire_pages(self, prompt: KeyedPrompt, block_count: int) -> list[int]:
        keywords = prompt.make_event_keywords(block_count) if self.publishes_events else {}
        return self._lease.acquire_pages(prompt.scope, prompt.keys[:block_count], **keywords)

    def _release_pages(self, pages: list[int]) -> None:
        # Pages are evicted in the order of their release, so the end of a prompt comes first.
        self._lease.release_pages([page for page in reversed(pages) if page])
