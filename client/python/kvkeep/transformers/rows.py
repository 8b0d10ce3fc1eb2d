"""The host-side record of what a cache contains."""

from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from kvkeep._core import Error, Sequence


@dataclass
class Rows:
    """The rows of a padded batch. The sequence of a row contains its tokens without padding."""

    sequences: list[Sequence] = field(default_factory=list)
    # `ids`, `mask` and `positions` are [rows, columns]. `mask` is False for padding.
    ids: NDArray[np.int64] = field(default_factory=lambda: np.zeros((0, 0), np.int64))
    mask: NDArray[np.bool_] = field(default_factory=lambda: np.zeros((0, 0), np.bool_))
    positions: NDArray[np.int64] = field(default_factory=lambda: np.zeros((0, 0), np.int64))
    # [rows]: whether the row's only inputs were token ids, at consecutive positions from 0.
    is_canonical: NDArray[np.bool_] = field(default_factory=lambda: np.zeros(0, np.bool_))
    # [rows]: whether the row is canonical and all its keys are known to match `scope`.
    is_shareable: NDArray[np.bool_] = field(default_factory=lambda: np.zeros(0, np.bool_))
    # A model with this scope recomputes the same keys and values from `ids` and `positions`.
    scope: str | None = None
    short_table_length: int | None = None  # See `RopeScaling.get_short_table_length`.
    cached_tokens: list[int] = field(default_factory=list)
    implementation: str | None = None  # The model's attention implementation at the first pass.
    # The error of a failed fork or crop, which empties `sequences`. The next pass recomputes rows.
    fork_error: Error | None = None

    @property
    def row_count(self) -> int:
        return len(self.ids)

    @property
    def column_count(self) -> int:
        return int(self.mask.shape[1])

    def select_rows(self, indices: list[int], sequences: list[Sequence]) -> "Rows":
        """Returns the rows at `indices`, backed by `sequences`."""
        return replace(
            self,
            sequences=sequences,
            ids=self.ids[indices],
            mask=self.mask[indices],
            positions=self.positions[indices],
            is_canonical=self.is_canonical[indices],
            is_shareable=self.is_shareable[indices],
            cached_tokens=[self.cached_tokens[index] for index in indices],
        )


def compute_canonical_positions(mask: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Returns positions that count the unmasked tokens of each row from 0."""
    positions: NDArray[np.int64] = (mask.cumsum(1) - 1).clip(0)
    return positions
