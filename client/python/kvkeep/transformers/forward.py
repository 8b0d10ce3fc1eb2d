"""Runs one forward pass as a step of the pool, or falls back to a local cache."""

import copy
import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvkeep._core import Error, Sequence, Step
from kvkeep._errors import make_error
from kvkeep.transformers.attachment import Attachment
from kvkeep.transformers.attention_functions import find_custom_attention
from kvkeep.transformers.cache import PoolCache
from kvkeep.transformers.fingerprint import ModelFingerprint
from kvkeep.transformers.inputs import Inputs, count_row_tokens, parse_inputs
from kvkeep.transformers.local_cache import compute_local_cache, run_on_local_cache
from kvkeep.transformers.misses import MODEL_CHANGED, UNSHARED_SCOPE, BypassError, get_miss_reason
from kvkeep.transformers.rows import Rows, compute_canonical_positions
from kvkeep.transformers.sequence_owner import SequenceOwner

# Errors with these codes are raised if the caller passed the cache, because it can correct them.
_CALLER_ERROR_CODES = ("INVALID_ARGUMENT", "UNIMPLEMENTED")


@dataclass
class GenerationState:
    """The state that the forward passes of one `generate` call share."""

    cache: object
    prompt_columns: int
    # Whether callbacks, other threads or signal handlers can change the model during the call.
    has_concurrent_writers: bool
    # The fingerprint that the last pass other than a decode step computed.
    fingerprint: ModelFingerprint | None = None
    # Whether a decode step has published a page.
    has_published_output: bool = False
    # A fork of the cache before the first decode step that does not publish its pages, or an empty
    # cache if no row was shareable. It is None until that step.
    checkpoint: PoolCache | None = None


class ForwardPass:
    """One call of the model with a `PoolCache`. If the call raises, the cache is unchanged.

    A pass reads all weights before it runs, and again before it publishes a page. Only the decode
    steps of a `generation` reuse an earlier fingerprint; see `generation.py`.
    """

    def __init__(
        self,
        attachment: Attachment,
        cache: PoolCache,
        forward: Callable[..., Any],
        arguments: dict[str, Any],
        generation: GenerationState | None = None,
    ) -> None:
        self._attachment, self._cache, self._generation = attachment, cache, generation
        self._runner, self._connection = attachment.runner, attachment.connection
        self._forward, self._arguments = forward, dict(arguments)
        # The rows that a fallback must recompute, and the arguments of the call that follows.
        self._fallback_rows, self._fallback_arguments = cache.rows, arguments
        # The lengths of the prompts that the pool's statistics do not include yet.
        self._uncounted_lengths: list[int] = []
        self._prompt_columns = generation.prompt_columns if generation else 0
        self._reuses_fingerprint = self._is_replay = False

    def compute_output(self) -> Any:
        """Returns the model's output."""
        if not self._cache.is_local:
            try:
                return self._run_in_pool()
            except Error as error:
                is_caller_error = (
                    error.code in _CALLER_ERROR_CODES and type(error) is not BypassError
                )
                if is_caller_error and not self._cache.is_implicit:
                    raise
                self._fall_back_to_local_cache(error)
        return run_on_local_cache(self._cache, self._forward, self._fallback_arguments)

    def replay_tokens(self) -> None:
        """Runs the pass in the pool or raises. The output is unused, so rows may end in padding."""
        self._is_replay, self._prompt_columns = True, sys.maxsize
        self._run_in_pool()

    def _run_in_pool(self) -> Any:
        connection, cache, past = self._connection, self._cache, self._cache.rows
        is_prompt = past.column_count == 0
        if is_prompt:
            cache.reset()
            self._uncounted_lengths = count_row_tokens(self._arguments)
            connection.reopen_pool()
            cache.owner = SequenceOwner(connection.pool, connection.backoff)
        config = self._runner.model.config
        inputs = parse_inputs(self._arguments, config, past, self._prompt_columns)
        short_table_length = self._runner.rope.get_short_table_length(inputs.rope_length)
        if not is_prompt and short_table_length != past.short_table_length:
            inputs, is_prompt = self._prepend_past(inputs), True
        if past.fork_error:
            raise BypassError(f"a fork or crop of the cache failed with {past.fork_error.code}")
        if self._generation:
            self._update_generation(self._generation, is_prompt)
        connection.backoff.check_inactive()
        if not connection.is_connected_to(cache.owner.pool):
            raise make_error(
                f"pool {connection.pool.name} was deleted or its daemon has exited", "UNAVAILABLE"
            )
        self._runner.check_attention_function(self._fingerprint)
        with cache.modify_rows():
            return self._run_prompt(inputs) if is_prompt else self._run_continuation(inputs)

    def _update_generation(self, generation: GenerationState, is_prompt: bool) -> None:
        """Decides whether this pass reuses the fingerprint, and forks the checkpoint if needed."""
        past = self._cache.rows
        if is_prompt or generation.fingerprint is None:
            generation.checkpoint = None
        elif not generation.has_concurrent_writers:
            self._reuses_fingerprint = True
        elif past.column_count >= generation.prompt_columns:
            self._reuses_fingerprint = True
            if generation.checkpoint is None and past.is_shareable.any():
                generation.checkpoint = copy.deepcopy(self._cache)
            elif generation.checkpoint is None:
                generation.checkpoint = self._attachment.create_cache()

    @functools.cached_property
    def _fingerprint(self) -> ModelFingerprint:
        if (generation := self._generation) is None:
            return self._runner.compute_fingerprint()
        if generation.fingerprint is None or not self._reuses_fingerprint:
            monitor = generation.has_concurrent_writers
            generation.fingerprint = self._runner.compute_fingerprint(monitor)
        return generation.fingerprint

    def _has_model_changed(self, scope: str | None, completes_page: bool) -> bool:
        """Returns whether the pass that just ran may have used a model other than `scope`."""
        if scope is None or self._fingerprint.get_current_scope() != scope:
            return True
        if self._reuses_fingerprint:
            return False
        needs_digest = completes_page or self._runner.has_concurrent_writers()
        return needs_digest and self._runner.compute_fingerprint().scope != scope

    def _can_recompute(self, rows: Rows) -> bool:
        return rows.scope is not None and rows.scope == self._runner.compute_fingerprint().scope

    def _fall_back_to_local_cache(self, error: Error) -> None:
        past, arguments = self._fallback_rows, self._fallback_arguments
        cause = self._cache.rows.fork_error or error
        self._connection.backoff.record_error(error)
        if past.column_count and (
            not self._can_recompute(past)
            or find_custom_attention(past.implementation, self._fingerprint.module_names)
        ):
            raise make_error(
                f"{cause}; the cache's {past.column_count} columns cannot be recomputed, because "
                "the model has changed since it was filled. Reset the cache",
                cause.code,
            ) from cause
        self._connection.record_miss(get_miss_reason(cause), self._uncounted_lengths, str(cause))
        has_position_ids = arguments.get("position_ids") is not None
        local_cache = compute_local_cache(self._runner, self._forward, past, has_position_ids)
        self._cache.convert_to_local_cache(local_cache, len(count_row_tokens(arguments)))

    def _find_opaque_reason(self, inputs: Inputs) -> str | None:
        """Returns why the ids and positions in `inputs` do not determine the keys, or None."""
        if not self._runner.rope.is_deterministic(inputs.rope_length):
            return "dynamic NTK's table depends on earlier calls from its switch length on"
        if self._attachment.needs_position_ids and self._arguments.get("position_ids") is None:
            return "the model has its own default for position_ids"
        return inputs.opaque_reason

    def _run_prompt(self, inputs: Inputs) -> Any:
        """Admits each distinct row, computes the uncached tokens, and forks the duplicate rows."""
        scope, is_shareable = self._fingerprint.scope, inputs.is_canonical.copy()
        if scope is None:
            raise BypassError(self._fingerprint.unshared_reason or MODEL_CHANGED)
        self._attachment.verify_model(self._fingerprint)
        if reason := self._find_opaque_reason(inputs):
            raise BypassError(reason)
        short_table_length = self._runner.rope.get_short_table_length(inputs.rope_length)
        first_rows: dict[object, int] = {}
        source_rows = [
            first_rows.setdefault(
                (ids.tobytes(), mask.tobytes()) if is_shareable[row] else row, row
            )
            for row, (ids, mask) in enumerate(zip(inputs.ids, inputs.mask, strict=True))
        ]
        # A hit never includes the last token of a lookup, so every output column is computed.
        first_output_column = inputs.ids.shape[1] - inputs.output_columns
        lookup_lengths = (inputs.mask[:, :first_output_column].sum(1) + 1) * is_shareable
        owner, distinct_rows = self._cache.owner, list(first_rows.values())
        admitted = owner.admit_prompts(
            [inputs.ids[row, inputs.mask[row]][: lookup_lengths[row]] for row in distinct_rows],
            [scope if is_shareable[row] else UNSHARED_SCOPE for row in distinct_rows],
            min(short_table_length or owner.pool.max_tokens, owner.pool.max_tokens),
        )
        self._uncounted_lengths = []
        if not self._is_replay:
            self._record_unmatched_tokens(inputs, lookup_lengths)
        sequences = dict(zip(distinct_rows, admitted, strict=True))
        cached_tokens = [sequences[row].cached_tokens for row in source_rows]
        is_uncached = inputs.mask & (inputs.mask.cumsum(1) > np.array(cached_tokens)[:, None])
        if is_shareable.all():
            first_uncached_column = int(is_uncached.any(0).argmax())
            # The column with the largest position must run, because it selects the RoPE table.
            skipped = min(first_uncached_column, first_output_column, inputs.max_position_column)
            self._drop_leading_columns(skipped)
            is_uncached = is_uncached[:, skipped:]
        output = self._run_step(
            sequences, source_rows, inputs, is_uncached, is_shareable, scope, is_prompt=True
        )
        self._connection.record_success()
        self._cache.rows = Rows(
            sequences=owner.fork_duplicates([sequences[row] for row in source_rows]),
            ids=inputs.ids,
            mask=inputs.mask,
            positions=inputs.positions,
            is_canonical=inputs.is_canonical,
            is_shareable=is_shareable,
            scope=scope,
            short_table_length=short_table_length,
            cached_tokens=cached_tokens,
            implementation=self._runner.get_implementation(),
        )
        return output

    def _record_unmatched_tokens(self, inputs: Inputs, lookup_lengths: NDArray[np.int64]) -> None:
        """Records a miss for the prompt tokens beyond `lookup_lengths`."""
        column_count = inputs.ids.shape[1]
        lengths = inputs.mask.sum(1) - lookup_lengths
        if not inputs.is_canonical.all():
            reason = "a row's positions do not count its unmasked tokens from 0"
        elif inputs.output_columns == column_count > self._connection.pool.page_tokens:
            reason = "the call returns results for every column of the prompt"
        elif self._prompt_columns > column_count:
            reason = "with prefill_chunk_size, only the first chunk is looked up"
            lengths += self._prompt_columns - column_count
        else:
            return
        self._connection.record_miss(reason, lengths.tolist())

    def _run_continuation(self, inputs: Inputs) -> Any:
        """Appends `inputs` to the sequences of the cache."""
        past = self._cache.rows
        opaque_reason = self._find_opaque_reason(inputs)
        if opaque_reason and self._can_recompute(past):
            raise BypassError(opaque_reason)
        # `lengths` differs from `token_counts` after a KeyboardInterrupt between the scheduling of
        # a step and the end of its pass.
        lengths, token_counts = [x.reserved for x in past.sequences], past.mask.sum(1).tolist()
        if lengths != token_counts:
            raise BypassError(
                f"the cache has sequence lengths {lengths}, but mask sums {token_counts}"
            )
        is_shareable = past.is_shareable & inputs.is_canonical & (opaque_reason is None)
        if self._generation and self._generation.checkpoint is not None:
            is_shareable[:] = False  # A replay from the checkpoint publishes these tokens.
        sequences = dict(enumerate(past.sequences))
        output = self._run_step(
            sequences, list(sequences), inputs, inputs.mask, is_shareable, past.scope
        )
        self._cache.rows = replace(
            past,
            ids=np.hstack([past.ids, inputs.ids]),
            mask=inputs.full_mask,
            positions=np.hstack([past.positions, inputs.positions]),
            is_canonical=past.is_canonical & inputs.is_canonical,
            is_shareable=is_shareable,
            scope=past.scope if past.scope == self._fingerprint.scope else None,
        )
        return output

    def _prepend_past(self, inputs: Inputs) -> Inputs:
        """Makes this pass a prompt of all columns, because LongRoPE has switched tables."""
        past, device = self._cache.rows, self._runner.model.device
        if not (past.is_canonical & inputs.is_canonical).all() or inputs.needs_extra_outputs:
            raise BypassError(
                "when LongRoPE switches tables, the pool is refilled only for input_ids with "
                "default positions, and only if the call returns nothing but logits"
            )
        ids, mask = np.hstack([past.ids, inputs.ids]), inputs.full_mask
        positions = compute_canonical_positions(mask)
        self._arguments |= {
            "input_ids": torch.tensor(ids, device=device),
            "position_ids": torch.tensor(positions, device=device),
            "logits_to_keep": inputs.output_columns,
        }
        self._fallback_rows, self._fallback_arguments = Rows(), dict(self._arguments)
        column = past.column_count + inputs.max_position_column
        return replace(inputs, ids=ids, mask=mask, positions=positions, max_position_column=column)

    def _drop_leading_columns(self, count: int) -> None:
        """Removes `count` cached columns from all arguments except `attention_mask`."""
        arguments = self._arguments
        if arguments.get("position_ids") is None:
            ids = arguments["input_ids"]
            arguments["position_ids"] = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
        for name in ("input_ids", "position_ids", "token_type_ids", "mm_token_type_ids"):
            if arguments.get(name) is not None:
                arguments[name] = arguments[name][..., count:]

    def _run_step(
        self,
        sequences: dict[int, Sequence],
        source_rows: list[int],
        inputs: Inputs,
        is_uncached: NDArray[np.bool_],
        is_shareable: NDArray[np.bool_],
        scope: str | None,
        is_prompt: bool = False,
    ) -> Any:
        """Runs the model inside one step of the pool, and returns its output.

        Args:
            sequences: The sequence of each distinct row, by row index.
            source_rows: For each row, the distinct row whose results it receives.
            inputs: The input of the pass.
            is_uncached: [rows, trailing columns of `inputs`]: the tokens to compute.
            is_shareable: The mask of rows to publish, cleared if the model no longer has `scope`.
            scope: The scope of `sequences`.
            is_prompt: Whether `sequences` were admitted for this pass.
        """
        connection, batch = self._connection, self._cache.owner.batch
        worker, attention = connection.worker, connection.attention
        column_count = is_uncached.shape[1]
        is_scheduled = is_uncached & (np.array(source_rows) == np.arange(len(source_rows)))[:, None]
        context = connection.make_layer_context(
            worker, attention, self._runner.get_implementation(), inputs.full_mask, column_count
        )
        if not is_scheduled.all():
            token_indices = (is_scheduled.cumsum().reshape(is_scheduled.shape) - 1).clip(0)
            context.pack_indices, context.unpack_indices = (
                torch.from_numpy(indices).to(attention.device)
                for indices in (np.flatnonzero(is_scheduled), token_indices[source_rows].ravel())
            )
        token_counts = is_scheduled.sum(1)
        rows = [row for row in sequences if token_counts[row]]
        if not rows:  # This prefill chunk contains only padding.
            with worker.dry_run():
                attention.plan()
                return self._runner.run_layers(context, self._forward, self._arguments)

        last_page_tokens = inputs.full_mask.sum(1) % connection.pool.page_tokens
        completes_page = bool((is_shareable & (last_page_tokens < token_counts)).any())
        step = batch.step([(sequences[row], int(token_counts[row])) for row in rows], [worker.id])
        with worker.run(step):
            try:
                attention.plan()
                output = self._runner.run_layers(context, self._forward, self._arguments)
                has_changed = self._has_model_changed(scope, completes_page)
                # The pool received the prompt's ids at admission, so a commit would publish pages.
                if has_changed and is_prompt:
                    raise BypassError(MODEL_CHANGED)
            except BaseException:
                # An abort restores the sequences, whereas a failed step would mark them as failed.
                self._abort_step(step)
                raise
        if has_changed and is_shareable.any():
            is_shareable[:] = False
            connection.record_miss(MODEL_CHANGED, [])
        elif completes_page and self._reuses_fingerprint and self._generation:
            self._generation.has_published_output = True
        ids = inputs.ids[:, -column_count:]
        batch.commit(
            step, {sequences[row]: ids[row, is_uncached[row]] for row in rows if is_shareable[row]}
        )
        return output

    def _abort_step(self, step: Step) -> None:
        """Aborts `step`. Suppresses `Error`, which would replace the original exception."""
        try:
            step.abort()
        except Error as error:
            self._connection.backoff.record_error(error)
