"""The copies that an engine's scheduler sends to its ranks with one step."""

from collections.abc import Sequence
from dataclasses import dataclass, field

# In an engine's block tables, this id replaces a block that has left the sliding window.
NULL_BLOCK = 0


@dataclass
class Transfer:
    """One copy between the engine's `blocks[i]` and the pool's `pages[i]`, for each `i`."""

    blocks: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)


@dataclass
class TransferPlan:
    """The transfers of one step, in the order in which the ranks must run them.

    The forward pass follows `load`. Each rank signals `fence` after `late_save`. A rank whose
    worker is not in `worker_ids` must do neither, and must report the blocks of `load` as failed.
    """

    worker_ids: Sequence[int]
    fence: int
    early_save: Transfer
    load: Transfer
    late_save: Transfer
