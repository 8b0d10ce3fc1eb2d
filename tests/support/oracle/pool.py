"""A float64 reference model of a pool, which applies each operation to the real pool too.

As in a real model, a token's K and V depend on all preceding tokens, so a wrong prefix hit produces
wrong rows. Each step's attention is computed from the pages and the plan, and compared with dense
attention over the reference rows.
"""

import functools
import itertools
import zlib
from collections import Counter

import numpy as np
import pytest

import kvkeep
from support import reference
from support.oracle.paged_attention import (
    compute_attention,
    compute_paged_attention,
    make_table_rotation,
    read_and_check_plan,
)
from support.oracle.state import InFlightStep, ReferenceSequence

_ATTENTION_TOLERANCES = {"fp32": 1e-5, "fp16": 2e-3, "bf16": 2e-2, "fp8": 5e-2}
# Multiples of 1/8 in (-2, 2), which every dtype represents exactly.
_RANDOM_VALUES = np.random.default_rng(1).integers(-15, 16, 1 << 18) / 8


@functools.cache
def _get_random_windows(length):
    """Returns a view of all contiguous slices of _RANDOM_VALUES that have `length` elements."""
    return np.lib.stride_tricks.sliding_window_view(_RANDOM_VALUES, length)


class Oracle:
    """Mirrors `pool`, which it first fills with NaN.

    `frequencies` lists each layer's RoPE frequencies, with None for a layer without RoPE.
    """

    def __init__(self, pool, arrays, launch="worker", frequencies=None, **attach_options):
        self.pool, self.arrays, self.info = pool, arrays, pool.info
        default_frequencies = [reference.compute_inv_freq(self.info.rotary_dim)] * pool.num_layers
        self.frequencies = frequencies or default_frequencies
        self.dtype = "bf16" if pool.dtype == "fp8" else pool.dtype
        self.sequences, self.batch = [], None
        self.unused_ids, self.drop_counts = itertools.count(1 << 20), Counter()
        self.fill_pages_with_nan()
        self.workers = self.attach_workers(launch, **attach_options)

    def attach_workers(self, launch="worker", **options):
        options = {"csr": True, "max_sequences": 24, "max_step_tokens": 512, **options}
        return [self.pool.attach(launch, shard=i, **options) for i in range(self.pool.shards)]

    def fill_pages_with_nan(self):
        info = self.info
        capacity_tokens = (info.pages - 1) // info.groups * info.page_tokens
        for begin in range(0, capacity_tokens, info.max_tokens):
            tokens = min(capacity_tokens - begin, info.max_tokens)
            shape = (len(info.layers), tokens, info.kv_heads, info.head_dim)
            rows = self.arrays.make_nan_array(shape, "fp32")
            seq = self.pool.admit([], "poison", max_tokens=info.max_tokens)
            seq.write(*[rows] * (1 if info.mla else 2))
        self.pool.clear()

    def send_operation(self, name, subject, *arguments):
        """Calls the method `name` of `subject`, or queues the call if `self.batch` is set."""
        if self.batch is None:
            return getattr(subject, name)(*arguments)
        return getattr(self.batch, name)(subject, *arguments)

    def make_token_ids(self, count):
        return list(itertools.islice(self.unused_ids, count))

    def admit_sequence(self, tokens=(), scope="s", frequencies=None, **options):
        matched = self.pool.match(tokens, scope, **options)
        handle = self.pool.admit(tokens, scope, **options)
        assert handle.cached_tokens == matched <= max(0, len(tokens) - 1)
        mode = options.get("rope_mode", self.info.rope_mode)
        window = [options.get(key, 0) for key in ("window", "sink_tokens", "relative_positions")]
        axes = np.broadcast_to(options.get("positions", range(len(tokens))), (3, len(tokens)))
        digest = root_digest = zlib.crc32(
            repr((scope, self.drop_counts[scope], mode, *window)).encode()
        )
        prompt = []
        for i, (token, position) in enumerate(zip(tokens, axes.T.tolist(), strict=True)):
            media = [
                key for start, count, key in options.get("media", ()) if start <= i < start + count
            ]
            digest = hash((digest, token, *position, *map(zlib.crc32, media)))
            prompt.append((digest, token, position))
        frequencies = frequencies or self.frequencies
        seq = ReferenceSequence(
            handle, root_digest, prompt, mode, prompt[:matched], matched, frequencies, *window
        )
        self.sequences.append(seq)
        return seq

    def prefill_sequence(self, tokens, **options):
        seq = self.admit_sequence(
            self.make_token_ids(tokens) if isinstance(tokens, int) else tokens, **options
        )
        self.run_forward_pass({seq: len(seq.prompt) - seq.length})
        return seq

    def append_rows(self, seq, count, parents=None):
        """Appends `count` reference rows, and returns a snapshot of `seq` as attention reads it."""
        dropped_tokens = seq.count_dropped_tokens(len(seq.rows))
        for i in range(count):
            preceding_rows = seq.rows
            if parents is not None:
                preceding_rows = seq.rows[: seq.tree_start] + [
                    seq.rows[seq.tree_start + n] for n in seq.get_tree_path(parents[i])
                ]
            if parents is None and len(preceding_rows) < len(seq.prompt):
                digest, token, position = seq.prompt[len(preceding_rows)]
            else:
                token = next(self.unused_ids)
                prompt_rows = preceding_rows[: len(seq.prompt)]
                next_position = max((max(row[2]) + 1 for row in prompt_rows), default=0)
                position = [next_position + len(preceding_rows) - len(prompt_rows)] * 3
                digest = hash(
                    (preceding_rows[-1][0] if preceding_rows else seq.root_digest, token, *position)
                )
            # After the window slides, rows depend on step boundaries, so their digests are unique.
            seq.rows.append(
                (next(self.unused_ids) * 7919 if dropped_tokens else digest, token, position)
            )
            if parents is not None:
                seq.parents.append(parents[i])
        return seq.copy(dropped_tokens=dropped_tokens)

    def schedule_step(self, counts, workers=None, trees=None, **options):
        """Schedules a step. `counts` is {sequence: token count}, or the sequences to decode."""
        counts = counts if isinstance(counts, dict) else dict.fromkeys(counts, 1)
        workers, trees = workers or self.workers, trees or {}
        handle = (self.pool if self.batch is None else self.batch).step(
            [(seq.handle, count) for seq, count in counts.items()],
            [worker.id for worker in workers],
            trees={seq.handle: parents for seq, parents in trees.items()},
            **options,
        )
        step = InFlightStep(handle, workers, {}, {}, list(counts))
        for seq, count in counts.items():
            if options.get("clip_to_prompt") and count > 1 and seq not in trees:
                count = min(count, len(seq.prompt) - len(seq.rows))
            seq.pending[step] = len(seq.rows)
            seq.steps = [*(other_step for other_step in seq.steps if not other_step.has_run), step]
            step.counts[seq], step.views[seq] = count, self.append_rows(seq, count, trees.get(seq))
        assert handle.sequence_ids == [seq.handle.id for seq in counts]
        assert handle.counts == list(step.counts.values())
        assert handle.lengths == [len(seq.rows) for seq in counts]
        return step

    def make_raw_rows(self, rows, layer, part):
        """Returns [tokens, heads, head_dim] before RoPE. `part` is 0 for K, 1 for V, 2 for Q."""
        heads, dim = self.info.q_heads if part == 2 else self.info.kv_heads, self.info.head_dim
        views = _get_random_windows(heads * dim)
        starts = [hash((row[0], layer, part)) % len(views) for row in rows]
        return views[starts].reshape(len(rows), heads, dim)

    def apply_rope(self, seq, layer, x, positions):
        frequencies = seq.frequencies[layer]
        if frequencies is None:
            return x
        axes = self.info.mrope_axes or [0] * len(frequencies)
        angles = np.reshape(positions, (-1, 3))[:, axes] * frequencies
        rotate = reference.apply_rope_to_tail if self.info.mla else reference.apply_rope
        return rotate(x, angles, self.info.pairing == "interleaved")

    def compute_stored_rows(self, seq, layer, rows, part):
        x = self.make_raw_rows(rows, layer, part)
        if seq.mode != "normal" or part == 1:
            return x
        return self.apply_rope(seq, layer, x, [row[2] for row in rows])

    def get_scale(self, layer, part):
        return (self.info.layers[layer].k_scale, self.info.layers[layer].v_scale)[part]

    def compute_positions(self, view):
        """Returns the positions of all rows of `view`, with shape [tokens, 3]."""
        positions = np.array([row[2] for row in view.rows])
        positions[view.sink :] -= view.dropped_tokens * view.relative
        return positions

    def build_attention_inputs(self, view, layer, q):
        length, spec = len(view.rows), self.info.layers[layer]
        token = np.arange(length)
        mask = token <= token[:, None]
        for node in range(len(view.parents)):
            path = view.tree_start + np.array(view.get_tree_path(node))
            mask[view.tree_start + node, view.tree_start :] = np.isin(
                np.arange(view.tree_start, length), path
            )
            token[view.tree_start + node] = view.tree_start + len(path) - 1
        mask[:, view.sink : view.sink + view.dropped_tokens] = False
        if window_tokens := spec.window_tokens:
            query = token[:, None]
            mask &= (
                token // window_tokens == query // window_tokens
                if spec.chunked
                else query - token < window_tokens
            )
        keys, values = (
            reference.round_values_to_dtype(
                self.compute_stored_rows(view, layer, view.rows, part) * scale, self.info.dtype
            )
            / scale
            for part in (0, 0 if self.info.mla else 1)
            for scale in [self.get_scale(layer, part)]
        )
        if view.mode == "inline":
            positions = self.compute_positions(view)
            keys = self.apply_rope(view, layer, keys, positions)
            q = self.apply_rope(view, layer, q, positions[-len(q) :])
        return q, keys, values, mask[-len(q) :]

    def run_layer(self, step, worker, shard, layer, plan):
        info, views = self.info, step.views.values()
        new_rows = [view.rows[-n:] for view, n in zip(views, step.counts.values(), strict=True)]
        first_head = shard * info.kv_heads // len(step.workers)
        kv_heads = slice(first_head, first_head + info.shard_kv_heads)
        q_heads = slice(*(np.array([shard, shard + 1]) * info.q_heads // len(step.workers)))
        k, v, q = (
            self.arrays.make_array(
                self.make_raw_rows([*itertools.chain(*new_rows)], layer, part)[:, heads], self.dtype
            )
            for part, heads in enumerate([kv_heads, kv_heads, q_heads])
        )
        if info.mla:
            worker.mla_rope_append(layer, q, k[:, 0])
        else:
            worker.rope_append(layer, q, k, v)
        q = self.arrays.to_numpy(q)
        expected = [
            self.compute_stored_rows(view, layer, rows, 2)
            for view, rows in zip(views, new_rows, strict=True)
        ]
        reference.assert_close(q, np.concatenate(expected)[:, q_heads], self.dtype)

        pages = worker.pages(layer)
        if info.mla:
            pages = [self.arrays.to_numpy(pages)[:, :, None] / self.get_scale(layer, 0)] * 2
        else:
            pages = [
                self.arrays.to_numpy(x) / self.get_scale(layer, i) for i, x in enumerate(pages)
            ]
        for i, (seq, view) in enumerate(step.views.items()):
            if step not in seq.pending:
                continue
            queries = q[plan.query_starts[i] : plan.query_starts[i + 1]]
            rotation = None
            if view.mode == "inline" and (table := worker.cos_sin(layer)) is not None:
                rotation = make_table_rotation(self.arrays.to_numpy(table), info)
            zeroed = not all(step_worker.info.skip_zeroing for step_worker in step.workers)
            paged = compute_paged_attention(
                queries, *pages, plan, i, info.layers[layer], rotation, zeroed
            )
            queries, keys, values, mask = self.build_attention_inputs(view, layer, queries)
            error = np.abs(
                paged - compute_attention(queries, keys[:, kv_heads], values[:, kv_heads], mask)
            ).max()
            assert error < _ATTENTION_TOLERANCES[info.dtype], (
                f"sequence {i}, layer {layer}: attention error {error}"
            )

    def run_step(self, step, fail=False):
        views = step.views
        positions = np.concatenate(
            [self.compute_positions(views[s])[-n:] for s, n in step.counts.items()]
        )
        for shard, worker in enumerate(step.workers):
            if fail and shard == len(step.workers) - 1:
                with pytest.raises(ZeroDivisionError), worker.run(step.handle):
                    raise ZeroDivisionError
                continue
            with worker.run(step.handle):
                plans = step.plans
                plans.clear()
                for layer, spec in enumerate(self.info.layers):
                    if spec.group not in plans:
                        plan = read_and_check_plan(
                            worker, layer, self.arrays, self.info, step.cancel_reason
                        )
                        assert plan.lengths.tolist() == [len(v.rows) for v in views.values()]
                        assert np.diff(plan.query_starts).tolist() == list(step.counts.values())
                        assert (plan.positions == positions.T).all()
                        plans[spec.group] = plan
                    self.run_layer(step, worker, shard, layer, plans[spec.group])
        step.handle.wait()
        step.has_run = True
        if fail and not step.cancel_reason:
            self.cancel_step(step, "failed")
        self.retire_step(step)

    def retire_step(self, step):
        for seq in step.dependent_sequences if step.has_run and step.is_committed else ():
            seq.pending.pop(step, None)

    def cancel_step(self, step, reason):
        cancelled_steps = [step]
        for other_step in cancelled_steps:
            for seq in (seq for seq in other_step.dependent_sequences if other_step in seq.pending):
                cancelled_steps += [
                    later
                    for later in seq.pending
                    if later.handle.id > other_step.handle.id and later not in cancelled_steps
                ]
        for other_step in sorted(cancelled_steps, key=lambda other_step: other_step.handle.id):
            other_step.cancel_reason = reason
            for seq in (seq for seq in other_step.dependent_sequences if other_step in seq.pending):
                begin = seq.pending[other_step]
                seq.dropped_tokens = min(
                    seq.dropped_tokens,
                    other_step.views[seq].dropped_tokens if seq in other_step.views else 0,
                )
                seq.rewind(min(begin, seq.tree_start) if reason == "failed" else begin)
                seq.dropped_tokens = seq.count_dropped_tokens(seq.length)
                seq.failed |= reason == "failed"

    def abort_step(self, step):
        self.send_operation("abort", step.handle)
        if not step.cancel_reason:
            self.cancel_step(step, "aborted")

    def commit_step(self, step, with_token_ids=True):
        live_counts = {seq: n for seq, n in step.counts.items() if step in seq.pending}
        ids = {
            seq.handle: [row[1] for row in step.views[seq].rows[-n:]]
            for seq, n in live_counts.items()
        }
        self.send_operation("commit", step.handle, ids if with_token_ids else None)
        for seq, count in live_counts.items():
            seq.length += count
            seq.dropped_tokens = seq.count_dropped_tokens(seq.length)
        step.is_committed = True
        self.retire_step(step)

    def run_forward_pass(self, counts, **options):
        step = self.schedule_step(counts, **options)
        self.run_step(step)
        self.commit_step(step)
        self.check_sequences(step.counts)
        return step

    def write_rows(self, seq, count):
        rows = self.append_rows(seq, count).rows[-count:]
        parts = [
            self.arrays.make_array(
                [
                    self.compute_stored_rows(seq, layer, rows, part)
                    for layer in range(len(self.info.layers))
                ],
                "fp32",
            )
            for part in range(1 if self.info.mla else 2)
        ]
        try:
            seq.handle.write(*parts, ids=[row[1] for row in rows])
        except kvkeep.Error:
            del seq.rows[-count:]
            raise
        seq.length += count
        seq.dropped_tokens = seq.count_dropped_tokens(seq.length)

    def fork_sequence(self, seq, length=None):
        handle = self.send_operation("fork", seq.handle, length)
        length = seq.length if length is None else length
        seq.fork_length = max(seq.fork_length, length)
        child = seq.copy(
            handle=handle, prompt=seq.prompt[:length], fork_length=length, failed=False
        )
        child.window = child.sink = child.dropped_tokens = child.relative = 0
        child.rewind(length)
        for step in child.pending:
            step.dependent_sequences.append(child)
        self.sequences.append(child)
        return child

    def truncate_sequence(self, seq, length, pop=False):
        self.send_operation(
            *(("pop", seq.handle, seq.length - length) if pop else ("truncate", seq.handle, length))
        )
        if not pop or length < seq.length or seq.failed:
            seq.rewind(length)
            seq.prompt, seq.failed = seq.prompt[:length], False

    def accept_path(self, seq, leaf):
        self.send_operation("accept", seq.handle, leaf)
        base, path = (
            seq.tree_start,
            [seq.rows[seq.tree_start + node] for node in seq.get_tree_path(leaf)],
        )
        seq.pending = {step: min(start, base) for step, start in seq.pending.items()}
        seq.rows[base:], seq.parents, seq.prompt = path, [], seq.prompt[:base]
        seq.rewind(len(seq.rows))

    def set_window(self, seq, tokens, sink=0, relative=False):
        self.send_operation("set_window", seq.handle, tokens, sink, relative)
        shared = seq.fork_length - seq.fork_length % self.info.page_tokens
        seq.window, seq.sink, seq.relative = tokens, max(sink, shared), relative
        seq.dropped_tokens = seq.count_dropped_tokens(seq.length)

    def release_sequence(self, seq, preempt=False):
        self.send_operation("release", seq.handle, preempt)
        seq.rewind(seq.length)
        self.sequences.remove(seq)

    def drop_scope(self, scope):
        self.drop_counts[scope] += 1
        return self.pool.drop_scope(scope)

    def check_lengths(self, seq):
        """Checks `seq`'s lengths twice, because reading `failed` refreshes the cached lengths."""
        for _ in range(2):
            assert (seq.handle.length, seq.handle.reserved) == (seq.length, len(seq.rows))
            assert seq.handle.failed == seq.failed

    def check_sequences(self, sequences=None):
        """Compares the lengths, and the rows of completed steps, with the reference."""
        for seq in self.sequences if sequences is None else sequences:
            self.check_lengths(seq)
            if any(
                not other_step.has_run and start < seq.length
                for other_step, start in seq.pending.items()
            ):
                continue
            for layer, spec in enumerate(self.info.layers):
                stored_parts = seq.handle.read(layer)
                stored_parts = (
                    [np.asarray(stored_parts)[:, None]]
                    if self.info.mla
                    else map(np.asarray, stored_parts)
                )
                for part, actual in enumerate(stored_parts):
                    rows = [seq.rows[i] for i in seq.list_retained_indices(seq.length)]
                    if window_tokens := spec.window_tokens:
                        required_rows = (
                            len(rows) % window_tokens
                            if spec.chunked
                            else min(len(rows), window_tokens - 1)
                        )
                        rows = rows[len(rows) - max(required_rows, len(actual)) :]
                    scale = self.get_scale(layer, part)
                    expected = self.compute_stored_rows(seq, layer, rows, part) * scale
                    reference.assert_close(actual.astype(float) * scale, expected, self.info.dtype)
        stats = self.pool.stats()
        assert stats.free + stats.held + stats.cached + stats.quarantined == stats.capacity
        assert stats.sequences == len(self.sequences)
        assert stats.sequence_tokens == sum(seq.length for seq in self.sequences)

    def release_all_sequences(self):
        """Releases sequences oldest first, verifying the remaining sequences. Checks for leaks."""
        while self.sequences:
            self.check_sequences()
            self.release_sequence(self.sequences[0])
        stats = self.pool.stats()
        assert (stats.held, stats.quarantined, stats.sequences) == (0, 0, 0)
