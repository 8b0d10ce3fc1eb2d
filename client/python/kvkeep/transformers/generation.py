"""Publishes generated tokens only if the weights that computed them match their scope.

A digest of the weights costs as much as a decode step, so decode steps compute no digest:

- Without concurrent writers, only the model's own code runs between the steps. They publish their
  pages, and one final digest drops the scope if that code wrote a weight.
- A callback or another thread can write a weight and restore it between any two digests. The steps
  then publish nothing, and afterwards one prefill recomputes their tokens between two digests.
"""

import contextlib
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvkeep._core import Error
from kvkeep.transformers.attachment import Attachment
from kvkeep.transformers.cache import CACHE_NAME, PoolCache, generating_cache
from kvkeep.transformers.forward import ForwardPass, GenerationState
from kvkeep.transformers.inputs import make_chunk_arguments
from kvkeep.transformers.rope import preserve_rope_state
from kvkeep.transformers.rows import Rows, compute_canonical_positions

# The maximum token count of one replay pass, which bounds its activation memory.
_MAX_REPLAY_TOKENS = 16384

_current_state: ContextVar[GenerationState | None] = ContextVar("generation_state", default=None)


def get_generation_state(cache: PoolCache) -> GenerationState | None:
    """Returns the state of the running `generate` call if that call uses `cache`."""
    state = _current_state.get()
    return state if state is not None and state.cache is cache else None


class Generation:
    """One `generate` call on `cache`. Leaving the `with` block releases its checkpoint."""

    def __init__(
        self, attachment: Attachment, cache: object, prompt_columns: int, has_callbacks: bool
    ) -> None:
        self._attachment = attachment
        has_concurrent_writers = has_callbacks or attachment.runner.has_concurrent_writers()
        self._state = GenerationState(cache, prompt_columns, has_concurrent_writers)

    def __enter__(self) -> "Generation":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._state.checkpoint is not None:
            self._state.checkpoint.reset()

    @property
    def needs_replay(self) -> bool:
        """Whether a decode step left its pages unpublished."""
        return self._state.checkpoint is not None

    def run_decode_loop(self, decode_loop: Callable[[], Any]) -> Any:
        """Calls `decode_loop`, whose forward passes on the cache share this generation's state."""
        # A copied context needs no cleanup, so a KeyboardInterrupt cannot leave a stale state set.
        context = copy_context()
        context.run(_current_state.set, self._state)
        context.run(generating_cache.set, self._state.cache)
        try:
            return context.run(decode_loop)
        finally:
            if self._state.has_published_output and self._state.fingerprint:
                self._verify_scope(self._state.fingerprint.scope)

    def replay_output(self, ids: NDArray[np.int64], mask: NDArray[np.bool_]) -> None:
        """Extends the checkpoint to the [rows, columns] tokens `ids`, which publishes their pages.

        A failure only leaves the pages unpublished.
        """
        cache = self._state.checkpoint
        assert cache is not None, "replay_output requires needs_replay"
        runner, page_tokens = self._attachment.runner, cache.owner.pool.page_tokens
        past_columns = cache.rows.column_count
        has_new_page = mask.sum(1) // page_tokens > mask[:, :past_columns].sum(1) // page_tokens
        ids, mask = ids[has_new_page], mask[has_new_page]
        if not len(ids):
            return
        rows = Rows(ids=ids, mask=mask, positions=compute_canonical_positions(mask))
        # Only the first pass of a cache looks up a prefix, so an empty cache gets all columns.
        chunk_columns = max(_MAX_REPLAY_TOKENS // len(ids), 1) if past_columns else ids.shape[1]
        with (
            self._attachment.lock,
            preserve_rope_state(runner.model),
            contextlib.suppress(Error, torch.OutOfMemoryError),
        ):
            if past_columns and not _select_prefix_rows(cache, rows):
                return
            forward = runner.get_unwrapped_forward()
            for begin in range(past_columns, rows.column_count, chunk_columns):
                arguments = make_chunk_arguments(runner.model, rows, begin, begin + chunk_columns)
                arguments[CACHE_NAME] = cache
                ForwardPass(self._attachment, cache, forward, arguments).replay_tokens()

    def _verify_scope(self, scope: str | None) -> None:
        """Drops `scope` from the pool if the model no longer matches it."""
        connection, cache = self._attachment.connection, self._state.cache
        with self._attachment.lock:
            if scope is None or self._attachment.runner.compute_fingerprint().scope in (
                scope,
                None,
            ):
                return
            connection.record_miss(
                "the weights changed during generate, so their scope is dropped", []
            )
            if isinstance(cache, PoolCache):
                cache.rows.scope = None
                cache.flush_operations()
            with contextlib.suppress(Error):
                connection.pool.drop_scope(scope)


def _select_prefix_rows(cache: PoolCache, rows: Rows) -> bool:
    """Reorders `cache` so that each row is a prefix of the same row of `rows`, if possible."""
    column_count = cache.rows.column_count

    def compute_keys(source: Rows) -> list[tuple[bytes, bytes]]:
        pairs = zip(source.ids[:, :column_count], source.mask[:, :column_count], strict=True)
        return [(ids.tobytes(), mask.tobytes()) for ids, mask in pairs]

    indices_by_key = {key: index for index, key in enumerate(compute_keys(cache.rows))}
    indices = [indices_by_key.get(key) for key in compute_keys(rows)]
    if None in indices:
        return False
    cache.batch_select_indices(torch.tensor(indices))
    return True
