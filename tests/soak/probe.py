"""Verifies that syncs and drops acknowledged before a fault are still in effect after it."""

import itertools

import numpy as np

from soak.clients import LAYERS, PRIVATE_PROMPT, compute_rows


class AcknowledgementProbe:
    """`pool` needs a disk tier and capacity for one prefix, so that each store causes eviction."""

    def __init__(self, pool):
        self.pool = pool
        self.scopes = (f"probe-{number}" for number in itertools.count())
        self.synced_scope = self.dropped_scope = None

    def store_prefix(self):
        scope = next(self.scopes)
        with self.pool.admit(PRIVATE_PROMPT, scope) as sequence:
            sequence.write(*compute_rows(PRIVATE_PROMPT))
        self.pool.sync()
        return scope

    def issue_operations(self):
        self.synced_scope, self.dropped_scope = self.store_prefix(), self.store_prefix()
        assert self.pool.drop_scope(self.dropped_scope) > 0

    def verify_operations(self):
        assert self.pool.match(PRIVATE_PROMPT, self.dropped_scope) == 0, (
            f"dropped scope {self.dropped_scope} was hit"
        )
        with self.pool.admit(PRIVATE_PROMPT, self.synced_scope) as sequence:
            assert sequence.cached_tokens == len(PRIVATE_PROMPT) - 1, (
                f"synced scope {self.synced_scope} was lost"
            )
            for layer in range(LAYERS):
                actual = [np.asarray(part) for part in sequence.read(layer)]
                assert np.array_equal(actual, compute_rows(PRIVATE_PROMPT[:-1])[:, layer])
        self.pool.drop_scope(self.synced_scope)  # The drop keeps the disk tier from filling up.
