"""The oracle's records of sequences and steps."""

import copy
from dataclasses import dataclass, field

import kvkeep


@dataclass(eq=False)
class ReferenceSequence:
    """The expected state of a sequence.

    `rows` has a tuple (digest, token id, position on each axis) for each reserved token.
    """

    handle: kvkeep.Sequence
    root_digest: int
    prompt: list
    mode: str
    rows: list
    length: int
    frequencies: list
    window: int = 0
    sink: int = 0
    relative: bool = False
    dropped_tokens: int = 0
    fork_length: int = 0
    failed: bool = False
    parents: list = field(
        default_factory=list
    )  # The parent of each node of the open tree. The tree's rows are the last entries of `rows`.
    pending: dict = field(default_factory=dict)  # Maps each unfinished step to its first row index.
    steps: list = field(default_factory=list)

    @property
    def tree_start(self):
        return len(self.rows) - len(self.parents)

    def get_tree_path(self, node):
        return [*self.get_tree_path(self.parents[node]), node] if node >= 0 else []

    def count_dropped_tokens(self, length):
        return max(self.dropped_tokens, length - self.window) if self.window else 0

    def list_retained_indices(self, length):
        return [i for i in range(length) if not self.sink <= i < self.sink + self.dropped_tokens]

    def copy(self, **changes):
        duplicate = copy.copy(self)
        for name in ("rows", "parents", "pending", "steps"):
            setattr(duplicate, name, copy.copy(getattr(self, name)))
        vars(duplicate).update(changes)
        return duplicate

    def rewind(self, length):
        del self.parents[max(0, length - self.tree_start) :]
        del self.rows[length:]
        self.length, self.fork_length = min(self.length, length), min(self.fork_length, length)
        self.pending = {step: start for step, start in self.pending.items() if start < length}
        if length <= self.sink:
            self.dropped_tokens = 0


@dataclass(eq=False)
class InFlightStep:
    """A scheduled step, with each sequence's token count and a snapshot of its state."""

    handle: kvkeep.Step
    workers: list
    counts: dict
    views: dict
    dependent_sequences: list
    has_run: bool = False
    is_committed: bool = False
    cancel_reason: str = ""
    plans: dict = field(default_factory=dict)  # Maps each layer group to its plan, after the run.
