"""The wrapper of an attached model's `generate` method."""

from collections.abc import Callable
from typing import Any

import torch

from kvkeep._errors import make_error
from kvkeep.transformers.attachment import Attachment
from kvkeep.transformers.cache import CACHE_NAME, PoolCache
from kvkeep.transformers.generation import Generation
from kvkeep.transformers.inputs import check_input_extends_cache, count_row_tokens

# Each of these settings enables assisted decoding.
_ASSISTED_DECODING_SETTINGS = (
    "assistant_model",
    "assistant_early_exit",
    "prompt_lookup_num_tokens",
    "use_mtp",
)
# The `generate` arguments that run the caller's code between two forward passes.
_CALLBACK_ARGUMENTS = (
    *("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "streamer"),
    *("custom_generate", "assistant_model"),
)
# These values of `cache_implementation` select the default cache. Old checkpoints use "hybrid".
_DEFAULT_CACHE_IMPLEMENTATIONS = (None, "dynamic", "hybrid")


def generate(model: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls the `original` method with a `PoolCache`, unless the call requires another cache."""
    attachment: Attachment | None = model._kvkeep
    # With "paged", transformers delegates to `generate_batch`, which has its own wrapper.
    if attachment is None or kwargs.get("cache_implementation") == "paged":
        return original(*args, **kwargs)
    generation_config = args[1] if len(args) > 1 else kwargs.get("generation_config")

    def get_setting(name: str) -> Any:
        values = (getattr(x, name, None) for x in (generation_config, model.generation_config))
        return kwargs.get(name, next((value for value in values if value is not None), None))

    ids = args[0] if args else kwargs.get("input_ids", kwargs.get("inputs"))
    implicit_cache, cache, mask = None, _pop_cache(kwargs), kwargs.get("attention_mask")
    mask = mask if isinstance(mask, torch.Tensor) and mask.ndim == 2 else None
    is_draft = bool(get_setting("is_assistant"))
    if isinstance(cache, PoolCache) and not is_draft:
        is_assisted = any(map(get_setting, _ASSISTED_DECODING_SETTINGS))
        check_input_extends_cache(cache.rows, ids, mask, is_assisted)
        if mask is not None:
            cache.truncate_to_mask(mask)
    # Checkpoints often retain the `use_cache=False` that was set for training.
    if model.generation_config.use_cache is False:
        kwargs.setdefault("use_cache", True)
    if not isinstance(cache, PoolCache):
        reason = _find_bypass_reason(attachment, cache, get_setting)
        if reason is None:
            implicit_cache = cache = attachment.create_cache()
            implicit_cache.is_implicit = True
        elif not is_draft:
            prompt_lengths = count_row_tokens({**kwargs, "input_ids": ids})
            attachment.connection.record_miss(reason, prompt_lengths)
        elif cache is None:  # Later rounds of a draft model continue the first round's cache.
            attachment.connection.record_miss(reason, [])
    if cache is not None:
        kwargs[CACHE_NAME] = cache
    if isinstance(cache, PoolCache) and get_setting("cache_implementation") == "dynamic":
        kwargs["cache_implementation"] = None  # transformers rejects this option with a cache.

    prompt = ids if mask is None else mask
    prompt_columns = prompt.shape[-1] if isinstance(prompt, torch.Tensor) else 0
    has_callbacks = len(args) > 2 or any(kwargs.get(x) is not None for x in _CALLBACK_ARGUMENTS)
    output = None
    with Generation(attachment, cache, prompt_columns, has_callbacks) as generation:
        try:
            output = generation.run_decode_loop(lambda: original(*args, **kwargs))
            rows = cache.rows if isinstance(cache, PoolCache) else None
        finally:
            is_returned = getattr(output, CACHE_NAME, None) is implicit_cache
            if implicit_cache is not None and not is_returned:
                implicit_cache.reset()
            elif isinstance(cache, PoolCache):
                cache.is_implicit = cache.is_implicit and is_draft
                cache.flush_operations()
        # A draft model runs `generate` in each round, and most of its output is discarded.
        if generation.needs_replay and rows and rows.scope and not is_draft:
            generation.replay_output(rows.ids[rows.is_canonical], rows.mask[rows.is_canonical])
    return output


def _pop_cache(arguments: dict[str, Any]) -> Any:
    """Removes and returns the cache in `arguments`, under either of its keyword names."""
    cache, past_key_values = arguments.pop("cache", None), arguments.pop("past_key_values", None)
    if cache is not None and past_key_values is not None and cache is not past_key_values:
        raise make_error("the arguments cache and past_key_values must be the same object")
    return past_key_values if cache is None else cache


def _find_bypass_reason(
    attachment: Attachment, cache: object, get_setting: Callable[[str], Any]
) -> str | None:
    if cache is not None:
        return f"generate was given a {type(cache).__name__}"
    if get_setting("use_cache") is False:
        return "use_cache is False"
    implementation = get_setting("cache_implementation")
    if implementation not in _DEFAULT_CACHE_IMPLEMENTATIONS:
        return f"cache_implementation is {implementation!r}"
    if not attachment.runner.has_all_layers():
        return "with assistant_early_exit, the draft runs only the first layers"
    if get_setting("is_assistant") and any(attachment.connection.is_sliding):
        return "a draft model with sliding windows can be cropped into released pages"
    return None
