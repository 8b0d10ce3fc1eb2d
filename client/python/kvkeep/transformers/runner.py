"""Runs a model with a selected attention implementation, and reads its current state."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from contextvars import copy_context
from typing import Any

import torch

from kvkeep.transformers.attention_functions import find_custom_attention
from kvkeep.transformers.fingerprint import ModelFingerprint
from kvkeep.transformers.layers import PAGED_IMPLEMENTATION, LayerContext, current_layer_context
from kvkeep.transformers.misses import BypassError
from kvkeep.transformers.rope import RopeScaling

_IMPLEMENTATION_FIELD = "_attn_implementation_internal"


class ModelRunner:
    """The operations on an attached model that do not involve the pool."""

    def __init__(self, model: Any, tenant: str) -> None:
        self.model, self._tenant = model, tenant
        config = model.config.get_text_config(decoder=True)
        self._configs = [config, getattr(model.get_decoder(), "config", config)]
        self._layer_count = getattr(config, "num_hidden_layers", None)
        self.rope = RopeScaling.from_config(config)

    def compute_fingerprint(self, monitor: bool = False) -> ModelFingerprint:
        """Reads every byte of the weights. See `ModelFingerprint` for `monitor`."""
        return ModelFingerprint(self.model, self.rope, self._tenant, monitor)

    def has_concurrent_writers(self) -> bool:
        """Returns whether another thread or process, or a signal handler, can write the weights."""
        # A tqdm progress bar leaves its monitor thread running.
        if sum(not type(x).__module__.startswith("tqdm") for x in threading.enumerate()) > 1:
            return True
        handlers = map(signal.getsignal, signal.valid_signals())
        if any(callable(x) and x is not signal.default_int_handler for x in handlers):
            return True
        # `is_shared` is true for every CUDA tensor.
        is_on_cpu = self.model.device.type == "cpu"
        return is_on_cpu and any(x.is_shared() for x in self.model.parameters())

    def has_all_layers(self) -> bool:
        """Returns False while `assistant_early_exit` has reduced the config's layer count."""
        return getattr(self._configs[0], "num_hidden_layers", None) == self._layer_count

    def get_implementation(self) -> str | None:
        """Returns the name of the attention implementation that the config selects."""
        name: str | None = vars(self._configs[0])[_IMPLEMENTATION_FIELD]
        return name

    def get_unwrapped_forward(self) -> Callable[..., Any]:
        """Returns the class's `forward` bound to the model, without the adapter's wrapper."""
        forward: Callable[..., Any] = type(self.model).forward.__get__(self.model)
        return forward

    def check_attention_function(self, fingerprint: ModelFingerprint) -> None:
        """Raises `BypassError` if the model uses a custom attention function."""
        if description := find_custom_attention(
            self.get_implementation(), fingerprint.module_names
        ):
            raise BypassError(f"paged attention would skip {description}")

    @contextlib.contextmanager
    def use_attention(self, implementation: str | None) -> Iterator[None]:
        """Selects `implementation` for the decoder. A vision tower keeps its implementation."""
        # `setattr` would make the config validate its fields.
        config_fields = [vars(config) for config in self._configs]
        original = config_fields[0][_IMPLEMENTATION_FIELD]
        try:
            for fields in config_fields:
                fields[_IMPLEMENTATION_FIELD] = implementation
            yield
        finally:
            for fields in config_fields:
                fields[_IMPLEMENTATION_FIELD] = original

    def run_layers(
        self, layer_context: LayerContext, forward: Callable[..., Any], arguments: dict[str, Any]
    ) -> Any:
        """Calls `forward(**arguments)` with the attention of `layer_context` in every layer."""
        context = copy_context()
        context.run(current_layer_context.set, layer_context)
        with torch.no_grad(), self.use_attention(PAGED_IMPLEMENTATION):
            output = context.run(forward, **arguments)
        layer_context.check_all_layers_ran()
        return output
