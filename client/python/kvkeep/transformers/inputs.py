"""Converts between the arguments of a forward pass and arrays on the host."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvkeep._errors import make_error
from kvkeep.transformers.rows import Rows

# The arguments with which the token ids and positions still determine the keys and values.
_KNOWN_ARGUMENTS = {
    *("input_ids", "attention_mask", "position_ids", "cache", "past_key_values", "use_cache"),
    *("return_dict", "logits_to_keep", "labels", "output_hidden_states", "output_router_logits"),
    *("shift_labels", "num_items_in_batch"),
    # `generate` passes the following arguments to the model, which ignores them.
    *("tokenizer", "assistant_tokenizer", "assistant_model", "streamer", "synced_gpus"),
}
# These arguments request an output for every column.
_ALL_COLUMN_ARGUMENTS = ("labels", "output_hidden_states", "output_router_logits")


@dataclass
class Inputs:
    """The input of one forward pass."""

    # `ids`, `mask` and `positions` are [rows, new columns]. `mask` is False for padding.
    ids: NDArray[np.int64]
    mask: NDArray[np.bool_]
    positions: NDArray[np.int64]
    # [rows, all columns]: the cache's mask, followed by `mask`.
    full_mask: NDArray[np.bool_]
    is_canonical: NDArray[np.bool_]  # [rows]; see `Rows.is_canonical`.
    # The reason why `ids` and `positions` do not determine the keys and values, or None.
    opaque_reason: str | None
    # The largest position plus 1, from which transformers selects the RoPE frequencies.
    rope_length: int
    max_position_column: int  # The last column that has the largest position.
    # The number of trailing columns whose outputs the caller receives.
    output_columns: int
    # Whether the caller requests outputs other than the last `output_columns` columns of logits.
    needs_extra_outputs: bool


def parse_inputs(arguments: dict[str, Any], config: Any, past: Rows, prompt_columns: int) -> Inputs:
    """Validates the `arguments` of a pass that continues `past`.

    A pass that ends before column `prompt_columns` is a prefill chunk, which produces no token.
    """
    text_config = getattr(config, "text_config", config)

    def is_requested(name: str) -> bool:
        if (value := arguments.get(name)) is None and name.startswith("output_"):
            value = getattr(config, name, None) or getattr(text_config, name, None)
        return _is_set(value)

    if arguments.get("is_causal") is False:
        raise make_error(
            "is_causal is False, but paged attention cannot be bidirectional", "UNIMPLEMENTED"
        )
    if is_requested("output_attentions"):
        raise make_error(
            "output_attentions is True, but paged attention does not return attention weights",
            "UNIMPLEMENTED",
        )
    ids = _parse_ids(arguments, past)
    row_count, column_count = ids.shape
    full_mask = _parse_mask(arguments.get("attention_mask"), past, row_count, column_count)
    mask = full_mask[:, past.column_count :]
    # `positions` is [axes, rows, columns]. M-RoPE has several axes.
    positions = _parse_positions(arguments.get("position_ids"), past, row_count, column_count)

    canonical_positions = full_mask.cumsum(1)[:, past.column_count :] - 1
    is_canonical = ((positions == canonical_positions) | ~mask).all((0, 2))
    if (
        getattr(text_config, "attn_temperature_tuning", False)
        and full_mask.shape[1] >= text_config.floor_scale
    ):
        # Llama 4 scales each query by its column index, which counts padding.
        is_canonical &= full_mask.all(1)
    opaque_reason = _find_opaque_argument(arguments, config, past.column_count)
    if len(positions) > 1 and ((positions != positions[0]) & mask).any():
        opaque_reason = "the axes of position_ids differ"
    if is_requested("labels") and not mask.all():
        opaque_reason = "the loss may include padding columns"
    if opaque_reason:
        is_canonical[:] = False

    logits_to_keep = arguments.get("logits_to_keep", 0)
    needs_extra_outputs = not isinstance(logits_to_keep, int) or any(
        map(is_requested, _ALL_COLUMN_ARGUMENTS)
    )
    output_columns = 0 if needs_extra_outputs else logits_to_keep
    produces_token = output_columns == 1 and full_mask.shape[1] >= prompt_columns
    if produces_token and (full_mask.any(1) & ~full_mask[:, -1]).any():
        raise make_error(
            "a row of attention_mask ends in padding, so its next token would be predicted from a "
            'pad token; use padding_side="left"',
            "UNIMPLEMENTED",
        )
    max_positions = positions.reshape(-1, column_count).max(0)
    return Inputs(
        ids=ids,
        mask=mask,
        positions=positions[0],
        full_mask=full_mask,
        is_canonical=is_canonical,
        opaque_reason=opaque_reason,
        rope_length=int(max_positions.max()) + 1,
        max_position_column=column_count - 1 - int(max_positions[::-1].argmax()),
        output_columns=min(output_columns or column_count, column_count),
        needs_extra_outputs=needs_extra_outputs,
    )


def make_chunk_arguments(model: Any, rows: Rows, begin: int, end: int) -> dict[str, Any]:
    """Returns the arguments, except for the cache, of a pass over `rows[:, begin:end]`."""
    arrays = {
        "input_ids": rows.ids[:, begin:end],
        "attention_mask": rows.mask[:, :end].astype(np.int64),
        "position_ids": rows.positions[:, begin:end],
    }
    arguments: dict[str, Any] = {
        name: torch.tensor(array, device=model.device) for name, array in arrays.items()
    }
    arguments["use_cache"] = True
    if model._supports_logits_to_keep():
        arguments["logits_to_keep"] = 1
    return arguments


def count_row_tokens(arguments: dict[str, Any]) -> list[int]:
    """Returns the number of unmasked tokens in each input row, or [] if there is no input."""
    names = ("inputs_embeds", "input_ids", "inputs")
    inputs = next((x for x in map(arguments.get, names) if isinstance(x, torch.Tensor)), None)
    if inputs is None or inputs.ndim < 2:
        return []
    mask = arguments.get("attention_mask")
    if isinstance(mask, torch.Tensor) and mask.shape == inputs.shape[:2]:
        return list(mask.count_nonzero(1).tolist())
    return [inputs.shape[1]] * len(inputs)


def check_input_extends_cache(
    past: Rows, ids: torch.Tensor | None, mask: torch.Tensor | None, is_assisted: bool
) -> None:
    """Raises unless `ids` starts with the tokens of `past` and adds more, as `generate` assumes."""
    has_only_new_ids = ids is not None and mask is not None and mask.shape[1] != ids.shape[1]
    past_columns = past.column_count
    if ids is None or has_only_new_ids or not past_columns or len(ids) != past.row_count:
        return
    has_known_id = past.mask & past.is_canonical[:, None]
    if (
        ids.shape[1] <= past_columns
        or (_copy_to_host(ids[:, :past_columns]) != past.ids)[has_known_id].any()
    ):
        raise make_error(
            f"the cache holds {past_columns} columns, but the {ids.shape[1]} columns of input_ids "
            "do not extend them; for a new prompt, reset the cache"
        )
    if is_assisted:
        raise make_error(
            f"assisted decoding requires an empty cache, but the cache already holds "
            f"{past_columns} columns; reset the cache, and the prefix will be loaded from the pool",
            "UNIMPLEMENTED",
        )


def _is_set(value: object) -> bool:
    """Returns False if `value` is None, False or an empty dict.

    `generate` passes `mm_encoder_outputs={}` for plain text.
    """
    return value is not None and value is not False and not (isinstance(value, dict) and not value)


def _copy_to_host(tensor: torch.Tensor) -> NDArray[np.int64]:
    return tensor.to("cpu", torch.int64, copy=True).numpy()


def _parse_ids(arguments: dict[str, Any], past: Rows) -> NDArray[np.int64]:
    """Returns the [rows, new columns] token ids, which are 0 with `inputs_embeds`."""
    embeddings, input_ids = arguments.get("inputs_embeds"), arguments.get("input_ids")
    ids: NDArray[np.int64]
    if embeddings is not None:
        ids = np.zeros(embeddings.shape[:2], np.int64)
    elif input_ids is not None and input_ids.ndim == 2:
        ids = _copy_to_host(input_ids)
    else:
        actual = None if input_ids is None else list(input_ids.shape)
        raise make_error(f"input_ids must have shape [rows, columns], but is {actual}")
    if ids.size == 0 or (past.row_count and len(ids) != past.row_count):
        raise make_error(
            f"the input has {len(ids)} rows of {ids.shape[1]} tokens, but the cache has "
            f"{past.row_count} rows of {past.column_count}; for a new prompt, reset the cache"
        )
    return ids


def _parse_mask(mask: object, past: Rows, row_count: int, column_count: int) -> NDArray[np.bool_]:
    """Returns the mask of the cached and the new columns."""
    past_columns = past.column_count
    shape = row_count, past_columns + column_count
    if mask is None:
        full_mask = np.ones(shape, np.bool_)
    elif isinstance(mask, torch.Tensor) and mask.shape == shape:
        full_mask = mask.cpu().bool().numpy().copy()
    else:
        actual = list(mask.shape) if isinstance(mask, torch.Tensor) else f"a {type(mask).__name__}"
        raise make_error(
            f"attention_mask is {actual}, but must be {list(shape)}: paged attention requires a "
            f"2-D mask of the {past_columns} cached and {column_count} new columns"
        )
    if past_columns and (full_mask[:, :past_columns] != past.mask).any():
        raise make_error(
            f"the first {past_columns} columns of attention_mask differ from the cached mask; "
            "for a new prompt, reset the cache"
        )
    return full_mask


def _parse_positions(
    position_ids: torch.Tensor | None, past: Rows, row_count: int, column_count: int
) -> NDArray[np.int64]:
    positions: NDArray[np.int64]
    if position_ids is None:
        positions = np.arange(column_count) + past.column_count
    else:
        positions = _copy_to_host(position_ids)
    if positions.shape[-1] != column_count:
        raise make_error(
            f"there are {positions.shape[-1]} position_ids for {column_count} tokens in each row"
        )
    if positions.shape[-2:] != (row_count, column_count):
        positions = np.broadcast_to(positions, (*positions.shape[:-2], row_count, column_count))
    return positions.reshape(-1, row_count, column_count)


def _find_opaque_argument(arguments: dict[str, Any], config: Any, past_columns: int) -> str | None:
    """Describes the first argument, other than ids and positions, that can affect the keys."""
    for name, value in arguments.items():
        if name in _KNOWN_ARGUMENTS or not _is_set(value):
            continue
        if name.endswith("token_type_ids") and hasattr(config, "vision_config"):
            has_effect = bool(value.any())
        elif name == "cache_position":  # `generate` passes this argument to remote code.
            has_effect = value.tolist() != list(range(past_columns, past_columns + len(value)))
        else:
            has_effect = not (name == "is_causal" and value is True)
        if has_effect:
            return f"the model was given {name}"
    return None
