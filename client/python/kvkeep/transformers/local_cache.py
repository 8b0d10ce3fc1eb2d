"""Forward passes on transformers' own cache layers, for calls that the pool cannot serve."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache

from kvkeep.transformers.cache import CACHE_NAME, PoolCache
from kvkeep.transformers.inputs import make_chunk_arguments
from kvkeep.transformers.rope import preserve_rope_state
from kvkeep.transformers.rows import Rows
from kvkeep.transformers.runner import ModelRunner

_CHUNK_COLUMNS = 4096


@torch.no_grad()
def compute_local_cache(
    runner: ModelRunner, forward: Callable[..., Any], rows: Rows, has_position_ids: bool
) -> DynamicCache:
    """Recomputes the keys and values of `rows`.

    The pages are not copied, because a pool that failed may have reassigned them.
    `has_position_ids` is whether the caller passes `position_ids` to the next forward pass.
    """
    model, column_count = runner.model, rows.column_count
    cache = DynamicCache(config=model.config.get_text_config(decoder=True))
    needs_positions = has_position_ids or bool((rows.positions != np.arange(column_count)).any())
    # LongRoPE selects its table by the last position of each pass, so all columns run in one pass.
    chunk_columns = max(column_count, 1) if runner.rope.kind == "longrope" else _CHUNK_COLUMNS
    for begin in range(0, column_count, chunk_columns):
        arguments = make_chunk_arguments(model, rows, begin, begin + chunk_columns)
        if not needs_positions:
            del arguments["position_ids"]
        with runner.use_attention(rows.implementation), preserve_rope_state(model):
            forward(**arguments, **{CACHE_NAME: cache})
    return cache


@torch.no_grad()
def run_on_local_cache(
    cache: PoolCache, forward: Callable[..., Any], arguments: dict[str, Any]
) -> Any:
    """Calls `forward(**arguments)`. On an exception, restores a cache that the caller passed."""
    # A snapshot would keep the old tensors allocated during the pass.
    if cache.is_implicit:
        return forward(**arguments)
    was_empty, snapshot = cache.get_seq_length() == 0, list(map(copy.copy, cache.layers))
    try:
        return forward(**arguments)
    except BaseException:
        cache.layers = snapshot
        if was_empty:
            cache.reset()
        raise
