"""A transformers cache whose rows are sequences of a pool."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers.cache_utils import Cache, DynamicCache
from transformers.generation.utils import ALL_CACHE_NAMES

from kvkeep._core import Error, Sequence
from kvkeep._errors import make_error
from kvkeep.transformers.connection import PoolConnection
from kvkeep.transformers.layers import current_layer_context
from kvkeep.transformers.rows import Rows
from kvkeep.transformers.sequence_owner import SequenceOwner

# The keyword for a cache: "past_key_values" in early releases of transformers 5, and later "cache".
CACHE_NAME: str = ALL_CACHE_NAMES[0]

# The cache of the running `generate` call. Its operations are sent together with its next step.
generating_cache: ContextVar[object] = ContextVar("generating_cache", default=None)


class PoolCache(Cache):  # type: ignore[misc]
    """A transformers `Cache` that stores keys and values in a pool. `Adapter.cache` creates one.

    The cache references its pages until `reset` or its garbage collection. `copy.deepcopy`
    forks every row and copies no page.

    If the pool cannot serve a forward pass, the cache becomes local until `reset`: it then has the
    `layers` of a `DynamicCache`, and behaves as one.
    """

    layers: list[Any]
    is_compileable = False
    is_croppable = True
    max_cache_len = -1  # PEFT's prefix tuning reads this attribute to create its own cache.

    def __init__(self, connection: PoolConnection) -> None:
        super().__init__(layers=[])
        self.connection = connection
        self.rows, self.owner = Rows(), SequenceOwner(connection.pool, connection.backoff)
        # Whether a running `generate` call created this cache because its caller passed none.
        self.is_implicit = False
        self._recording_options: dict[str, Any] | None = None

    @property
    def is_local(self) -> bool:
        """Whether the keys and values are in the model's own memory instead of the pool."""
        return bool(self.layers)

    @property
    def cached_tokens(self) -> list[int]:
        """For each row, the number of prompt tokens that were found in the pool."""
        return self.rows.cached_tokens

    @property
    def sequences(self) -> list[Sequence]:
        """The sequence of each row. The list is empty while the cache is local."""
        return self.rows.sequences

    @property
    def batch_size(self) -> int:
        """The number of rows, or -1 if the cache is empty."""
        return len(self.rows.cached_tokens) or -1

    @property
    def is_initialized(self) -> bool:
        """Whether a forward pass has filled the cache."""
        return bool(super().is_initialized) if self.is_local else self.rows.column_count > 0

    @property
    def is_sliding(self) -> list[bool]:
        """For each layer, whether it has a sliding or chunked window."""
        return list(self.connection.is_sliding)

    def __len__(self) -> int:
        return self.connection.pool.num_layers

    def __bool__(self) -> bool:
        # Phi-3 discards a truthy cache when LongRoPE switches tables. A cache in the pool must not
        # be discarded, because `ForwardPass` recomputes its keys and values.
        return self.is_local

    def __repr__(self) -> str:
        return f"PoolCache(rows={len(self.cached_tokens)}, columns={self.get_seq_length()})"

    def __deepcopy__(self, memo: dict[int, object]) -> "PoolCache":
        self.flush_operations()
        other = PoolCache(self.connection)
        other.layers = copy.deepcopy(self.layers, memo)
        other.owner = SequenceOwner(self.owner.pool, self.connection.backoff)
        other._replace_rows(self.rows, lambda: other.owner.fork_sequences(self.rows.sequences))
        return other

    def __del__(self) -> None:
        self.reset()

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns `keys` and `values` unchanged. The attention function writes them to the pool."""
        if self.is_local:
            keys, values = super().update(keys, values, layer_idx, *args, **kwargs)
            return keys, values
        context = current_layer_context.get()
        if context is None:
            raise make_error(
                f"PoolCache.update of layer {layer_idx} was called by a submodule or another "
                "model; a PoolCache works only in a call of the attached model",
                "FAILED_PRECONDITION",
            )
        context.pending_update = layer_idx, keys, values
        return keys, values

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """Returns the number of cached columns, including padding."""
        if self.is_local:
            return int(super().get_seq_length(layer_idx))
        context = current_layer_context.get()
        return self.rows.column_count if context is None else context.past_columns

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        """Returns the key length and the key offset of the mask for `query_length` new columns."""
        if self.is_local:
            length, offset = super().get_mask_sizes(query_length, layer_idx)
            return length, offset
        return self.get_seq_length() + query_length, 0

    def get_max_length(self, layer_idx: int | None = None) -> int:
        """Returns -1, which means unbounded."""
        return -1

    def reset(self) -> None:
        """Empties the cache and releases its pages. Full pages stay cached for later prompts."""
        self.rows, self.layers = Rows(), []
        self.flush_operations()

    def crop(self, tokens_to_remove: int) -> None:
        """Removes the last `-tokens_to_remove` columns if `tokens_to_remove` is negative, or keeps
        the first `tokens_to_remove` columns if it is positive."""
        if self.is_local:
            excess_columns = max(self.get_seq_length() - tokens_to_remove, 0)
            super().crop(-excess_columns if tokens_to_remove > 0 else tokens_to_remove)
        elif tokens_to_remove != 0:
            self._truncate_rows(self.rows.mask[:, :tokens_to_remove])

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        """Selects the rows at `beam_idx`, as `batch_select_indices` does."""
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        """Replaces each row with `repeats` forks of it."""
        self.batch_select_indices(torch.arange(len(self.cached_tokens)).repeat_interleave(repeats))

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        """Selects the rows at `indices`. A row that is selected twice is forked."""
        rows = self.rows
        if not rows.cached_tokens:
            return
        selection = torch.arange(len(rows.cached_tokens))[torch.as_tensor(indices).cpu()].tolist()
        if self.is_local:
            super().reorder_cache(torch.tensor(selection, dtype=torch.int64))
            self.rows = Rows(cached_tokens=[rows.cached_tokens[row] for row in selection])
            return
        sequences = [rows.sequences[row] for row in selection] if rows.sequences else []
        self._replace_rows(
            rows.select_rows(selection, sequences), lambda: self.owner.fork_duplicates(sequences)
        )

    def activate_past_recording(self, **options: Any) -> None:
        """Stores `options` for local layers. Assisted decoding calls this method before `crop`."""
        self._recording_options = options
        super().activate_past_recording(**options)

    # The remaining methods are for the other modules of this package.

    def convert_to_local_cache(self, source: DynamicCache, row_count: int) -> None:
        """Internal: moves the layers of `source` into this cache and releases the pages."""
        cached_tokens = self.rows.cached_tokens or [0] * row_count
        self.rows, self.layers = Rows(cached_tokens=cached_tokens), source.layers
        if self._recording_options is not None:
            super().activate_past_recording(**self._recording_options)
        self.flush_operations()

    def flush_operations(self) -> None:
        """Internal: releases the sequences that are not in `rows`, and sends the batch."""
        self.owner.release_all_except(self.rows.sequences)
        self.owner.flush_batch()

    @contextlib.contextmanager
    def modify_rows(self) -> Iterator[None]:
        """Internal: guards a block that ends by assigning `rows`, and releases unused sequences."""
        try:
            yield
            self.owner.release_all_except(self.rows.sequences)
        except BaseException as error:
            self.connection.backoff.record_error(error)
            self.flush_operations()
            raise
        if generating_cache.get() is not self:
            self.flush_operations()

    def truncate_to_mask(self, attention_mask: torch.Tensor) -> None:
        """Internal: removes the trailing tokens that `attention_mask` marks as padding.

        `generate` appends pad tokens to a finished row, and the next turn's mask excludes them.
        """
        old_mask = self.rows.mask
        mask = attention_mask[:, : old_mask.shape[1]].cpu().bool().numpy().copy()
        if mask.shape != old_mask.shape or (mask == old_mask).all():
            return
        if (mask == (old_mask & (old_mask.cumsum(1) <= mask.sum(1, keepdims=True)))).all():
            self._truncate_rows(mask)

    def _truncate_rows(self, mask: NDArray[np.bool_]) -> None:
        rows, column_count = self.rows, mask.shape[1]
        ids, positions = rows.ids[:, :column_count], rows.positions[:, :column_count]
        # With windows, truncation can fail for only some rows. Forks make the operation atomic.
        self._replace_rows(
            replace(rows, ids=ids, mask=mask, positions=positions),
            lambda: self.owner.fork_sequences(rows.sequences, mask.sum(1).tolist()),
        )

    def _replace_rows(self, rows: Rows, create_sequences: Callable[[], list[Sequence]]) -> None:
        """Assigns `rows`. If `create_sequences` fails, the rows keep only their token ids."""
        if not rows.sequences:
            self.rows = rows
            return
        try:
            with self.modify_rows():
                self.rows = replace(rows, sequences=create_sequences())
        except Error as error:
            if rows.scope is None:
                raise
            self.rows = replace(rows, sequences=[], fork_error=error.with_traceback(None))
            self.flush_operations()
