"""Tracks the sequences of a cache, so that no exception can leak a page."""

import contextlib
import functools
import itertools
from collections.abc import Iterable
from typing import Any

from kvkeep._core import Error, Pool, Sequence
from kvkeep.transformers.backoff import Backoff


class SequenceOwner:
    """Owns the unreleased sequences of one cache, and its batch of unsent operations.

    `list.extend` consumes a `map` of native calls without running any bytecode, so a
    `KeyboardInterrupt` cannot occur between the creation of a sequence and its registration.
    """

    def __init__(self, pool: Pool, backoff: Backoff) -> None:
        self.pool, self.batch, self._backoff = pool, pool.batch(), backoff
        self._sequences: list[Sequence] = []

    def admit_prompts(
        self, prompts: list[Any], scopes: list[str], max_tokens: int
    ) -> list[Sequence]:
        admit = functools.partial(self.batch.admit, rope_mode="none", max_tokens=max_tokens)
        return self._create_sequences(map(admit, prompts, scopes))

    def fork_sequences(
        self, parents: list[Sequence], lengths: list[int] | None = None
    ) -> list[Sequence]:
        forks = map(self.batch.fork, parents, lengths or itertools.repeat(None))
        return self._create_sequences(forks)

    def fork_duplicates(self, sequences: list[Sequence]) -> list[Sequence]:
        """Returns `sequences` with each repeated element replaced by a fork."""
        first_indices: dict[Sequence, int] = {}
        duplicates = [i for i, x in enumerate(sequences) if first_indices.setdefault(x, i) != i]
        forks = dict(
            zip(duplicates, self.fork_sequences([sequences[i] for i in duplicates]), strict=True)
        )
        return [forks.get(i, x) for i, x in enumerate(sequences)]

    def release_all_except(self, retained: list[Sequence]) -> None:
        """Adds a release of every sequence that is not in `retained` to the batch."""
        for sequence in set(self._sequences).difference(retained):
            with contextlib.suppress(Error):  # The daemon rejected the creation of this sequence.
                self.batch.release(sequence)
        self._sequences = list(retained)

    def flush_batch(self) -> None:
        """Sends as much of the batch as the daemon accepts. Raises no `Error`."""
        # Errors need no handling: the loss of the client, pool or daemon releases the sequences.
        while (operation_count := len(self.batch)) and not self._backoff.is_active:
            try:
                self.batch.send()
            except Error as error:
                self._backoff.record_error(error)
            # `send` removes a rejected operation, and keeps the whole batch after any other error.
            if len(self.batch) >= operation_count:
                return

    def _create_sequences(self, sequences: Iterable[Sequence]) -> list[Sequence]:
        old_count = len(self._sequences)
        self._sequences.extend(sequences)
        if len(self._sequences) > old_count:
            self._backoff.check_inactive()
            self.batch.send()
        return self._sequences[old_count:]
