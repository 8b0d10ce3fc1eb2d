"""Compares random operations on a daemon, with three worker groups, against the oracle.

Set KVKEEP_RANDOM_SEEDS to the number of seeds for a longer run.
"""

import os
import random
from collections import Counter

import pytest

import kvkeep
from support.errors import expect_error
from support.oracle.small_models import GQA, MLA, create_oracle

POOLS = {
    "plain": (GQA, {"page_tokens": 4, "pages": 96}),
    "inline-shards": (GQA, {"page_tokens": 8, "pages": 48, "rope_mode": "inline", "shards": 2}),
    "mla": (MLA, {"page_tokens": 16, "pages": 24, "layout": "layer-major"}),
    "gemma3": ("gemma3", {"page_tokens": 4, "pages": 200}),
    "llama4": ("llama4", {"page_tokens": 16, "pages": 96, "layout": "page-major-hnd"}),
}
MAX_SEQUENCE_TOKENS = 400


class RandomScheduler:
    """Issues random operations. Each action returns a true value if it performed an operation."""

    def __init__(self, oracle, seed):
        self.oracle, self.random = oracle, random.Random(seed)
        self.worker_groups = [
            oracle.workers,
            oracle.attach_workers("daemon"),
            oracle.attach_workers(zero_rows=False),
        ]
        self.steps, self.pinned_tokens = [], []
        self.histories = [oracle.make_token_ids(40)]
        info = oracle.info
        self.has_windowed_layers = any(layer.window_tokens for layer in info.layers)
        self.uses_inline_rope = info.rope_mode == "inline"
        self.supports_trees = not self.uses_inline_rope and not info.mla

    def choose_item(self, items, condition=lambda item: True):
        items = [item for item in items if condition(item)]
        return self.random.choice(items) if items else None

    def sample_bernoulli(self, probability):
        return self.random.random() < probability

    def choose_idle_sequence(self, condition=lambda seq: True):
        return self.choose_item(
            self.oracle.sequences,
            lambda sequence: sequence.length == len(sequence.rows) and condition(sequence),
        )

    def generate_window(self):
        tokens = self.random.randint(1, 50)
        return (
            tokens,
            self.random.randrange(tokens),
            self.uses_inline_rope and self.sample_bernoulli(0.5),
        )

    def admit_sequence(self):
        if len(self.oracle.sequences) >= 10:
            return False
        history = self.choose_item(self.histories[-6:])
        tokens = history[: self.random.randint(0, len(history) + 20)] + self.oracle.make_token_ids(
            2
        )
        options = {}
        if not self.has_windowed_layers and self.sample_bernoulli(0.15):
            options = {"window": 24, "sink_tokens": 5, "relative_positions": self.uses_inline_rope}
        seq = self.oracle.admit_sequence(tokens, self.choose_item("aaab"), **options)
        self.histories.append(tokens)
        return "hit" if seq.length else True

    def fork_sequence(self):
        seq = self.choose_item(self.oracle.sequences, lambda seq: not seq.parents)
        if not seq or len(self.oracle.sequences) >= 12:
            return False
        max_length = min(seq.length, seq.sink) if seq.window else seq.length
        # A windowed pool may reject a fork, which would fail the whole batch.
        if self.has_windowed_layers and self.oracle.batch is not None:
            return False
        return bool(
            self.oracle.fork_sequence(
                seq, self.choose_item([max_length, self.random.randint(0, max_length)])
            )
        )

    def truncate_sequence(self):
        if seq := self.choose_idle_sequence(lambda seq: seq.failed) or self.choose_idle_sequence():
            length = self.choose_item(
                [max(0, seq.tree_start - self.random.randrange(6)), seq.tree_start // 2]
            )
            self.oracle.truncate_sequence(seq, length, pop=self.sample_bernoulli(0.5))
        return bool(seq)

    def release_sequence(self):
        if seq := self.choose_item(self.oracle.sequences):
            self.histories.append([row[1] for row in seq.rows[:150]])
            self.oracle.release_sequence(seq, preempt=self.sample_bernoulli(0.3))
        return bool(seq)

    def accept_path(self):
        if seq := self.choose_idle_sequence(lambda seq: seq.parents):
            self.oracle.accept_path(seq, self.random.randint(-1, len(seq.parents) - 1))
        return bool(seq)

    def set_window(self):
        tokens, sink, relative = self.generate_window()
        seq = self.choose_idle_sequence(
            lambda seq: not (seq.window or seq.parents) and seq.fork_length < tokens
        )
        if seq and not self.has_windowed_layers:
            self.oracle.set_window(seq, tokens, sink, relative)
            return True

    def can_grow(self, seq, workers=None):
        keeps_workers = all(step.has_run or step.workers is workers for step in seq.steps)
        return keeps_workers and not seq.failed and len(seq.rows) < MAX_SEQUENCE_TOKENS

    def write_rows(self):
        if seq := self.choose_idle_sequence(lambda seq: self.can_grow(seq) and not seq.parents):
            self.oracle.write_rows(seq, self.random.randint(1, 20))
        return bool(seq)

    def schedule_step(self):
        if self.sample_bernoulli(0.5):
            self.oracle.batch = self.oracle.pool.batch()
            for action in self.random.sample(
                [self.commit_step] * 3 + [self.accept_path, self.fork_sequence], 3
            ):
                action()
        workers = self.choose_item(self.worker_groups + self.worker_groups[:1])
        ready = [seq for seq in self.oracle.sequences if self.can_grow(seq, workers)]
        counts, trees, lookahead = {}, {}, {}
        for seq in self.random.sample(ready, min(len(ready), self.random.randint(1, 6))):
            counts[seq] = self.choose_item([1, 1, 1, 3, self.random.randint(1, 40)])
            lookahead[seq.handle] = self.choose_item([0, 0, 0, 0, 1, 9])
            if seq.parents or (
                self.supports_trees and not seq.window and self.sample_bernoulli(0.15)
            ):
                nodes = range(len(seq.parents), len(seq.parents) + min(counts[seq], 5))
                trees[seq] = [self.random.randint(-1, node - 1) for node in nodes]
                counts[seq] = len(nodes)
        try:
            if counts and len(self.steps) < 6:
                self.steps.append(
                    self.oracle.schedule_step(counts, workers, trees, lookahead=lookahead)
                )
                return True
            if self.oracle.batch is not None:
                self.oracle.batch.send()
        finally:
            assert not self.oracle.batch
            self.oracle.batch = None

    def run_step(self):
        workers = self.choose_item(self.worker_groups)
        step = next(
            (
                candidate
                for candidate in self.steps
                if candidate.workers is workers and not candidate.has_run
            ),
            None,
        )
        if not step:
            return False
        is_orphaned = not step.is_committed and not any(
            step in sequence.pending for sequence in step.counts
        )
        if is_orphaned and not step.cancel_reason:
            step.cancel_reason = "orphaned"
        if step.cancel_reason and self.sample_bernoulli(0.5):
            step.has_run = True
            return "skip"
        fail = self.sample_bernoulli(0.06)
        self.oracle.run_step(step, fail)
        return "fail" if fail else True

    def commit_step(self):
        def is_next_to_commit(step):
            live = [seq for seq in step.counts if step in seq.pending]
            return all(seq.pending[step] == seq.length for seq in live)

        step = self.choose_item(
            self.steps,
            lambda candidate: not candidate.is_committed and is_next_to_commit(candidate),
        )
        if step and step.cancel_reason in ("failed", "aborted"):
            with expect_error(step.cancel_reason):
                step.handle.commit()
            step.is_committed = True
        elif step:
            if not step.cancel_reason and not any(step in seq.pending for seq in step.counts):
                step.cancel_reason = "orphaned"
            self.oracle.commit_step(step, with_token_ids=self.sample_bernoulli(0.9))
        return bool(step)

    def abort_step(self):
        def is_abortable(step):
            return not step.is_committed and any(step in seq.pending for seq in step.counts)

        if step := self.choose_item(self.steps, is_abortable):
            self.oracle.abort_step(step)
        return bool(step)

    def update_cache_hints(self):
        tokens, pool = self.choose_item(self.histories[-6:]), self.oracle.pool
        pool.pin(self.pinned_tokens, "a", 0)
        pool.pin(tokens, "a", 600)
        self.pinned_tokens = tokens
        pool.prioritize(tokens, "a", self.random.randint(-2, 2))
        if self.sample_bernoulli(0.1):
            self.oracle.drop_scope(self.choose_item("ab"))
        return True

    def check_sequences(self):
        self.oracle.check_sequences(
            self.random.sample(self.oracle.sequences, len(self.oracle.sequences) // 3)
        )
        return True

    def remove_finished_steps(self):
        self.steps = [step for step in self.steps if not (step.has_run and step.is_committed)]

    def run_actions(self, action_count):
        weights = {
            self.schedule_step: 10,
            self.run_step: 24,
            self.commit_step: 10,
            self.admit_sequence: 4,
            self.fork_sequence: 3,
            self.truncate_sequence: 3,
            self.release_sequence: 3,
            self.accept_path: 4,
            self.check_sequences: 3,
            self.write_rows: 2,
            self.set_window: 1,
            self.abort_step: 1,
            self.update_cache_hints: 1,
        }
        outcome_counts = Counter()
        for action in self.random.choices(list(weights), list(weights.values()), k=action_count):
            try:
                outcome = action()
            except kvkeep.OutOfPages:
                outcome = self.release_sequence() and "full"
            except kvkeep.Error as error:
                is_rewind = action in (self.fork_sequence, self.truncate_sequence)
                if not is_rewind or "dropped from the sliding window" not in str(error):
                    raise
                outcome = "outside window"
            label = outcome if isinstance(outcome, str) else action.__name__
            outcome_counts[label] += bool(outcome)
            self.remove_finished_steps()
            for seq in self.oracle.sequences:
                assert (seq.handle.length, seq.handle.reserved) == (seq.length, len(seq.rows))
        while self.steps:
            self.run_step()
            self.commit_step()
            self.remove_finished_steps()
        return outcome_counts


@pytest.mark.parametrize("seed", range(int(os.environ.get("KVKEEP_RANDOM_SEEDS", "1"))))
@pytest.mark.parametrize("name", POOLS)
def test_random_operations_match_oracle(make_pool, arrays, name, seed):
    shape, options = POOLS[name]
    oracle = create_oracle(make_pool, arrays, shape, **options)
    outcome_counts = RandomScheduler(oracle, f"{name} {seed}").run_actions(1500)
    required = ("run_step", "fork_sequence", "truncate_sequence", "write_rows", "abort_step")
    assert all(outcome_counts[action] for action in required)
    oracle.pool.drop_scope("a")  # The drop releases the scope's pins.
    oracle.release_all_sequences()
