"""Checks that the pool's windows select the same keys as the model's own masks."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from transformers.masking_utils import causal_mask_function

from kvkeep._errors import make_error
from kvkeep.transformers.misses import BypassError

# Maps (row, head, query column, key column) to whether the query attends to the key.
MaskFunction = Callable[..., torch.Tensor]


class Window(NamedTuple):
    """The attention window of one layer."""

    tokens: int  # The window size, or 0 for full attention.
    chunked: bool

    def get_first_visible_index(self, index: NDArray[np.int64]) -> NDArray[np.int64]:
        """Returns the index of the first token that each token at `index` attends to."""
        if not self.tokens:
            return np.zeros_like(index)
        if self.chunked:
            return index - index % self.tokens
        return np.maximum(index - self.tokens + 1, 0)


@dataclass
class MaskChecker:
    """Checks the masks of one forward pass. Layers receive an empty placeholder for each mask."""

    mask: NDArray[np.bool_]  # [rows, columns], including the cached columns; False for padding.
    past_columns: int
    device: torch.device
    # Maps the id of each placeholder to the placeholder and its mask function.
    _functions: dict[int, tuple[torch.Tensor, MaskFunction]] = field(default_factory=dict)
    _checked_keys: set[tuple[int, Window]] = field(default_factory=set)

    def make_placeholder(self, function: MaskFunction, dtype: torch.dtype) -> torch.Tensor:
        placeholder = torch.empty((0, 0, 0, 0), dtype=dtype, device=self.device)
        self._functions[id(placeholder)] = placeholder, function
        return placeholder

    def check_mask(self, mask: object, window: Window) -> None:
        """Raises unless a layer that receives `mask` attends to exactly the keys in `window`."""
        key = id(mask), window
        if key in self._checked_keys:
            return
        if mask is not None and id(mask) not in self._functions:
            raise make_error(
                "the model computes its own attention_mask, which paged attention cannot apply",
                "UNIMPLEMENTED",
            )
        function = causal_mask_function if mask is None else self._functions[id(mask)][1]
        if window.tokens or function is not causal_mask_function:
            self._compare_with_window(function, window)
        self._checked_keys.add(key)

    def _compare_with_window(self, function: MaskFunction, window: Window) -> None:
        """Evaluates `function` for each new token, on both sides of both edges of its window."""
        mask, column_count = self.mask, self.mask.shape[1]
        rows, queries = np.nonzero(mask[:, self.past_columns :])
        if not len(rows):
            return
        queries += self.past_columns
        padding_counts = column_count - mask.sum(1)
        # A window counts unmasked tokens, whereas a mask function counts columns.
        if (mask.argmax(1) == padding_counts).all():
            first_visible = window.get_first_visible_index(queries - padding_counts[rows])
            inside = first_visible + padding_counts[rows]
            outside = inside - (first_visible > 0)
        else:
            columns = np.argsort(~mask, axis=1, kind="stable")
            first_visible = window.get_first_visible_index(mask.cumsum(1)[rows, queries] - 1)
            inside, outside = (
                columns[rows, first_visible],
                columns[rows, first_visible - (first_visible > 0)],
            )
        next_columns = np.minimum(queries + 1, column_count - 1)
        keys = np.stack([next_columns, queries, (inside + queries) // 2, inside, outside])
        indices = np.stack(np.broadcast_arrays(rows, 0, queries, keys)).reshape(4, -1)
        result = function(*torch.from_numpy(indices).to(self.device))
        visible = result.cpu().numpy().reshape(keys.shape)
        if (visible[0] & (next_columns > queries)).any():
            raise make_error(
                "attention_mask is not causal, but paged attention requires a causal mask",
                "UNIMPLEMENTED",
            )
        if not visible[1:4].all() or (visible[4] & (first_visible > 0)).any():
            raise BypassError(
                f"the model's mask differs from the pool's window of {window.tokens} tokens"
                if window.tokens
                else "the model's mask excludes earlier positions in a full-attention layer"
            )
