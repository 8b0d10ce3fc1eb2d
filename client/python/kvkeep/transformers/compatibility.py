"""Checks of a model and a pool that do not run the model."""

from typing import Any

from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from kvkeep._core import Pool
from kvkeep._errors import make_error
from kvkeep.transformers.masks import Window
from kvkeep.transformers.rope import RopeScaling


def check_model(model: Any) -> None:
    """Raises unless paged attention can replace the attention of `model`."""
    name = type(model).__name__
    if not isinstance(model, PreTrainedModel) or model.config.is_encoder_decoder:
        raise make_error(f"{name} is not a decoder-only transformers model")
    if not model._can_set_attn_implementation():
        raise make_error(f"{name} does not use transformers' AttentionInterface", "UNIMPLEMENTED")
    if getattr(model.config, "alibi", False):
        raise make_error(
            f"{name} uses ALiBi, which paged attention does not support", "UNIMPLEMENTED"
        )


def get_model_windows(config: Any) -> list[Window]:
    """Returns the window that the model's own cache keeps for each layer."""
    layers = DynamicCache(config=config).layers
    for index, layer in enumerate(layers):
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
            raise make_error(
                f"layer {index} of {config.model_type} has a {type(layer).__name__} as its cache, "
                "but a pool stores only keys and values",
                "UNIMPLEMENTED",
            )
    layer_types = getattr(config, "layer_types", None) or [""] * len(layers)
    return [
        Window(getattr(layer, "sliding_window", 0), layer_type == "chunked_attention")
        for layer, layer_type in zip(layers, layer_types, strict=False)
    ]


def check_pool(config: Any, rope: RopeScaling, pool: Pool) -> list[Window]:
    """Raises unless `pool` matches the model's `config`. Returns the window of each layer."""
    expected = [
        tuple(window) if 0 < window.tokens < pool.max_tokens else (0, False)
        for window in get_model_windows(config)
    ]
    actual = [(x.window_tokens, x.chunked and x.window_tokens > 0) for x in pool.info.layers]
    if actual != expected:
        raise make_error(
            f"pool {pool.name} was created for a different model: its {len(actual)} layers have "
            f"(window, chunked) = {actual}, but this model's {len(expected)} have {expected}",
            "FAILED_PRECONDITION",
        )
    if rope.kind == "longrope" and pool.max_tokens > rope.switch_length != pool.info.table_rows[0]:
        raise make_error(
            f"pool {pool.name} was created for a different model: its RoPE tables end at "
            f"{pool.info.table_rows}, and this model's short table at {rope.switch_length}",
            "FAILED_PRECONDITION",
        )
    return [Window(*pair) for pair in actual]
