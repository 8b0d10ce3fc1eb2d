"""The attention and mask functions that transformers calls during a step of the pool."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from kvkeep._core import Error, Pool
from kvkeep._errors import make_error
from kvkeep.transformers.masks import MaskChecker, MaskFunction, Window
from kvkeep.transformers.misses import BypassError

# The name under which this module's functions are registered with transformers.
PAGED_IMPLEMENTATION = "kvkeep"
# Models pass these tensors to every attention function, but they do not affect its result.
_IGNORED_ARGUMENTS = (
    "position_ids",
    "cache_position",
    "token_type_ids",
    "mm_token_type_ids",
    "labels",
)


class KeyValueWriter(Protocol):
    """The part of `kvkeep.Worker` that a layer uses."""

    def append(self, layer: int, k: torch.Tensor, v: torch.Tensor | None = None) -> None: ...


class Attention(Protocol):
    """The part of `PagedAttention` that a layer uses."""

    dtype: torch.dtype

    def __call__(
        self,
        layer: int,
        q: torch.Tensor,
        *,
        scale: float,
        softcap: float | None,
        sinks: torch.Tensor | None,
    ) -> torch.Tensor: ...


@dataclass
class LayerContext:
    """The state that the layers of one forward pass share."""

    pool: Pool
    writer: KeyValueWriter
    attention: Attention
    is_mla: bool
    windows: list[Window]
    mask_checker: MaskChecker
    implementation: str | None  # The attention implementation that paged attention replaces.
    past_columns: int
    # `pack_indices` maps each token of the step to its index in the flattened [rows, columns]
    # input, and `unpack_indices` maps each input element to its token. None means the identity.
    pack_indices: torch.Tensor | None = None
    unpack_indices: torch.Tensor | None = None
    # The (layer, keys, values) of the last `PoolCache.update`. This tuple supplies the layer index,
    # because a module that runs in a loop writes several layers.
    pending_update: tuple[int, torch.Tensor, torch.Tensor] | None = None
    written_layers: list[int] = field(default_factory=list)

    def pack_tokens(self, states: torch.Tensor) -> torch.Tensor:
        """Converts [rows, heads, columns, dim] to [tokens, heads, dim]."""
        # Decoding is host-bound, so each tensor operation is skipped when it would be a no-op.
        flat = states.squeeze(2) if states.shape[2] == 1 else states.transpose(1, 2).flatten(0, 1)
        if self.pack_indices is not None:
            flat = flat.index_select(0, self.pack_indices)
        if flat.dtype is not self.attention.dtype or flat.stride(2) != 1:
            flat = flat.to(self.attention.dtype).contiguous()
        return flat

    def unpack_tokens(self, output: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
        """Converts [tokens, heads, dim] to the [rows, columns, heads, dim] of `query`'s batch."""
        row_count, head_count, column_count, _ = query.shape
        if output.shape[0] == 0:
            return output.new_zeros(row_count, column_count, head_count, output.shape[2])
        if self.unpack_indices is not None:
            output = output.index_select(0, self.unpack_indices)
        return output.view(row_count, column_count, head_count, -1)

    def record_layer(self, layer: int) -> None:
        """Raises unless `layer` is the next layer of the pool."""
        is_next = layer == len(self.written_layers) and layer < len(self.windows)
        self.written_layers.append(layer)
        if not is_next:
            raise self._make_layer_order_error()

    def check_all_layers_ran(self) -> None:
        if len(self.written_layers) != len(self.windows):
            raise self._make_layer_order_error()

    def _make_layer_order_error(self) -> Error:
        return make_error(
            f"the model ran attention in layers {self.written_layers}, but pool {self.pool.name} "
            f"requires each of its {len(self.windows)} layers to be written once, in order",
            "UNIMPLEMENTED",
        )


current_layer_context: ContextVar[LayerContext | None] = ContextVar("layer_context", default=None)


def _get_layer_context() -> LayerContext:
    context = current_layer_context.get()
    if context is None:
        raise make_error(
            "another thread is running an attached model that shares this model's config object; "
            "use a copy of the config for this model, or call the attached model itself",
            "FAILED_PRECONDITION",
        )
    return context


def _compute_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """Writes the layer's keys and values to the pool, and computes attention over its pages."""
    context = _get_layer_context()
    if context.pending_update is None:
        raise make_error(
            f"{type(module).__name__} runs attention without calling PoolCache.update",
            "UNIMPLEMENTED",
        )
    _check_arguments(module, kwargs)
    layer, cache_states = context.pending_update[0], context.pending_update[1:]
    context.pending_update = None
    context.record_layer(layer)
    context.mask_checker.check_mask(attention_mask, context.windows[layer])
    if context.implementation == "sdpa":
        softcap = None  # transformers' SDPA function ignores `softcap` if it accepts it.
    elif "flash" in (context.implementation or ""):
        _check_window_argument(context, layer, kwargs.get("sliding_window"))
    q = context.pack_tokens(query)
    scale = query.shape[3] ** -0.5 if scaling is None else scaling
    if context.is_mla:
        attend = functools.partial(
            context.attention, layer, scale=scale, softcap=softcap, sinks=s_aux
        )
        context.writer.append(layer, context.pack_tokens(torch.cat(cache_states, 3))[:, 0])
        output = _compute_absorbed_mla(module, q, attend)
    else:
        context.writer.append(layer, context.pack_tokens(key), context.pack_tokens(value))
        output = context.attention(layer, q, scale=scale, softcap=softcap, sinks=s_aux)
    return context.unpack_tokens(output, query), None


def _check_window_argument(context: LayerContext, layer: int, window_tokens: int | None) -> None:
    """Compares the pool's window with the argument that FlashAttention uses instead of a mask."""
    pool_window, column_count = context.windows[layer], context.mask_checker.mask.shape[1]
    if pool_window == (window_tokens or 0, False):
        return
    if any(0 < size < column_count for size in (pool_window.tokens, window_tokens or 0)):
        raise BypassError(
            f"FlashAttention's window of {window_tokens} tokens differs from the pool's window of "
            f"{pool_window.tokens}"
        )


def _check_arguments(module: Any, arguments: dict[str, Any]) -> None:
    """Raises if an argument of the attention function requests an unsupported feature."""
    unsupported = [
        name
        for name, value in arguments.items()
        if value is not None and name not in _IGNORED_ARGUMENTS and isinstance(value, torch.Tensor)
    ]
    if arguments.get("dropout"):
        unsupported.append("dropout (call model.eval())")
    if False in (arguments.get("is_causal"), getattr(module, "is_causal", True)):
        unsupported.append("bidirectional attention")
    if unsupported:
        raise make_error(
            f"{type(module).__name__} uses {', '.join(unsupported)}, which paged attention does "
            "not support",
            "UNIMPLEMENTED",
        )


def _compute_absorbed_mla(
    module: Any, q: torch.Tensor, attend: Callable[[torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    """Computes MLA on the latents, with `kv_b_proj` absorbed into the queries and the output."""
    projection, nope_dim = module.kv_b_proj, module.qk_nope_head_dim
    if projection._forward_hooks or projection._forward_pre_hooks:
        raise make_error(
            "kv_b_proj is absorbed into the queries, so it supports neither hooks nor per-row "
            "LoRA adapters",
            "UNIMPLEMENTED",
        )
    if type(projection) is torch.nn.Linear:
        weight = projection.weight
    else:  # A LoRA or quantized layer's effective weight is its output for an identity matrix.
        weight = projection(torch.eye(module.kv_lora_rank, dtype=q.dtype, device=q.device)).T
    weight = torch.unflatten(weight, 0, (q.shape[1], -1))
    latent_q = torch.einsum("thd,hdr->thr", q[..., :nope_dim], weight[:, :nope_dim]).to(q.dtype)
    output = attend(torch.cat([latent_q, q[..., nope_dim:]], 2))
    return torch.einsum("thr,hdr->thd", output, weight[:, nope_dim:])


def _create_mask(*, mask_function: MaskFunction, dtype: torch.dtype, **kwargs: Any) -> torch.Tensor:
    return _get_layer_context().mask_checker.make_placeholder(mask_function, dtype)


AttentionInterface.register(PAGED_IMPLEMENTATION, _compute_attention)
AttentionMaskInterface.register(PAGED_IMPLEMENTATION, _create_mask)
