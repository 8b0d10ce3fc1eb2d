"""Compares a model's logits with its own cache and with the adapter's attention.

The adapter's layer code runs over dense tensors that have the pool's geometry. A probe therefore
needs no free page and no compiled kernel, and does not appear in the pool's statistics.
"""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache

from kvkeep._core import Error
from kvkeep._errors import make_error
from kvkeep.transformers.cache import CACHE_NAME, PoolCache
from kvkeep.transformers.connection import PoolConnection
from kvkeep.transformers.runner import ModelRunner

_TOKEN_COUNT = 12
# The column ranges of a prefill, of the pass that follows a hit, and of a decode step.
_POOL_PASSES = ((0, 3), (3, 11), (11, 12))
# The logits' relative error may reach max(_MIN_TOLERANCE, _NOISE_FACTOR * rounding noise).
_MIN_TOLERANCE = 2e-4
_NOISE_FACTOR = 4


class _DenseAttention:
    """Replaces a worker and `PagedAttention` for one sequence, computing in dtype `precision`."""

    def __init__(self, connection: PoolConnection, precision: torch.dtype) -> None:
        self._connection, self._precision = connection, precision
        self.dtype = connection.attention.dtype
        self._rows: dict[int, list[tuple[torch.Tensor, torch.Tensor]]] = defaultdict(list)

    def append(self, layer: int, k: torch.Tensor, v: torch.Tensor | None = None) -> None:
        pool = self._connection.pool
        for states in [k[:, None]] if v is None else [k, v]:
            if states.shape[1:] != (pool.kv_heads, pool.head_dim):
                raise make_error(
                    f"pool {pool.name} was created for a different model: it has {pool.kv_heads} "
                    f"key heads of {pool.head_dim} elements, but this model has {states.shape[1]} "
                    f"of {states.shape[2]} in layer {layer}",
                    "FAILED_PRECONDITION",
                )
        if v is None:  # Under MLA, the values are the first elements of the keys.
            k = k[:, None]
            v = k[..., : pool.head_dim - pool.info.rotary_dim]
        self._rows[layer].append((k, v))

    def __call__(
        self,
        layer: int,
        q: torch.Tensor,
        *,
        scale: float,
        softcap: float | None,
        sinks: torch.Tensor | None,
    ) -> torch.Tensor:
        keys, values = (
            torch.cat(parts)
            .to(self._precision)
            .repeat_interleave(q.shape[1] // parts[0].shape[1], 1)
            for parts in zip(*self._rows[layer], strict=True)
        )
        scores = torch.einsum("qhd,khd->qhk", q.to(self._precision), keys) * scale
        if softcap:
            scores = (scores / softcap).tanh() * softcap
        key_index = np.arange(len(keys))
        query_index = key_index[-len(q) :, None, None]
        first_visible = self._connection.windows[layer].get_first_visible_index(query_index)
        is_masked = torch.from_numpy((key_index > query_index) | (key_index < first_visible))
        scores = scores.masked_fill(is_masked.to(q.device), -torch.inf)
        output = torch.einsum("qhk,khd->qhd", scores.softmax(2).to(values.dtype), values)
        if sinks is not None:
            output = output * (scores.logsumexp(2) - sinks).sigmoid()[..., None]
        return output.to(q.dtype).contiguous()


class _Probe:
    """Runs a fixed sequence of pseudo-random tokens through the model."""

    def __init__(self, runner: ModelRunner, connection: PoolConnection) -> None:
        self._runner, self._connection, self._model = runner, connection, runner.model
        self._forward = runner.get_unwrapped_forward()
        vocabulary_size = self._model.config.get_text_config(decoder=True).vocab_size
        # The range avoids both ends of the vocabulary, which contain the special tokens.
        ids = np.random.default_rng(0).integers(
            vocabulary_size // 4, vocabulary_size // 2 + 1, (1, _TOKEN_COUNT)
        )
        self._ids = torch.tensor(ids, device=self._model.device)

    def run_on_own_cache(self, with_positions: bool) -> torch.Tensor:
        """Returns the logits of a prefill and a decode step on a `DynamicCache`.

        The probe is too short to test windows; `MaskChecker` checks them in every pass.
        """
        cache = DynamicCache(config=self._model.config.get_text_config(decoder=True))
        outputs = [
            self._forward(**self._make_arguments(begin, end, cache, with_positions))[0]
            for begin, end in ((0, _TOKEN_COUNT - 1), (_TOKEN_COUNT - 1, _TOKEN_COUNT))
        ]
        return torch.cat(outputs, 1)

    def run_model_with_adapter(self, precision: torch.dtype) -> torch.Tensor:
        """Returns the logits of `_POOL_PASSES`, with attention computed in dtype `precision`."""
        dense, outputs = _DenseAttention(self._connection, precision), []
        implementation = self._runner.get_implementation()
        for begin, end in _POOL_PASSES:
            context = self._connection.make_layer_context(
                dense, dense, implementation, np.ones((1, end), np.bool_), end - begin
            )
            # Each pass gets a new cache object, because a hit restores only keys and values.
            arguments = self._make_arguments(begin, end, PoolCache(self._connection), True)
            outputs.append(self._runner.run_layers(context, self._forward, arguments)[0])
        return torch.cat(outputs, 1)

    def _make_arguments(
        self, begin: int, end: int, cache: object, with_positions: bool
    ) -> dict[str, Any]:
        arguments = {
            "input_ids": self._ids[:, begin:end],
            "attention_mask": torch.ones_like(self._ids[:, :end]),
            CACHE_NAME: cache,
            "use_cache": True,
            "return_dict": True,
        }
        if with_positions:
            arguments["position_ids"] = torch.arange(begin, end, device=self._ids.device)[None]
        return arguments


def _compute_relative_errors(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Returns the relative error of each token's logits, ignoring logits that are masked."""
    is_unmasked = expected.abs() < 1e4
    actual, expected = (x.double().where(is_unmasked, 0).flatten(2)[0] for x in (actual, expected))
    errors: torch.Tensor = (actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)
    return errors


def probe_model(runner: ModelRunner, connection: PoolConnection) -> bool:
    """Raises `Error` unless the logits agree. Returns whether the model needs `position_ids`."""
    name = type(runner.model).__name__
    try:
        with torch.no_grad():
            return _compare_logits(runner.model, _Probe(runner, connection))
    except (Error, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise make_error(
            f"a forward pass of {name} on {_TOKEN_COUNT} tokens raised "
            f"{type(error).__name__}: {error}",
            "UNIMPLEMENTED",
        ) from error


def _compare_logits(model: Any, probe: _Probe) -> bool:
    expected = probe.run_on_own_cache(with_positions=True)
    actual = probe.run_model_with_adapter(torch.float64)
    errors, tolerance = _compute_relative_errors(actual, expected), _MIN_TOLERANCE
    error = float(errors.max())
    if not error <= tolerance:
        # The same attention in two precisions measures the rounding noise. In 16 bits, rounding can
        # also route a few tokens to other experts, so the median replaces the maximum.
        noise = _compute_relative_errors(probe.run_model_with_adapter(model.dtype), actual)
        tolerance = max(tolerance, _NOISE_FACTOR * float(noise.max()))
        if model.dtype.itemsize < 4 or torch.is_autocast_enabled(actual.device.type):
            error = float(errors.median())
            tolerance = max(tolerance, 2 * torch.finfo(torch.bfloat16).eps)
    if not error <= tolerance:
        raise make_error(
            f"with paged attention, the output of {type(model).__name__} has a relative "
            f"error of {error:.2g}, above the tolerance of {tolerance:.2g}",
            "UNIMPLEMENTED",
        )
    default_position_logits = probe.run_on_own_cache(with_positions=False)
    return float(_compute_relative_errors(default_position_logits, expected).median()) > tolerance
