"""Detects, in a rank, changes to the weights of its models. Requires PyTorch."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from kvkeep.scope import has_plain_storage, weights_digest


class WeightMonitor:
    """Compares the parameters, forward hooks and `forward` overrides of `models` with a digest.

    An engine can repack weights outside its parameters, so a call of a module's `load_weights` is
    also a change. The constructor wraps those methods.
    """

    def __init__(self, models: Iterable[torch.nn.Module]) -> None:
        self._root = torch.nn.ModuleList(models)
        self._load_count = 0
        for module in self._root.modules():
            if load_weights := getattr(module, "load_weights", None):
                vars(module)["load_weights"] = self._wrap_loader(load_weights)
        self._digest = self._compute_digest()

    def detect_change(self) -> bool:
        """Returns whether the models differ from their state at the previous call.

        The call reads every parameter after the work that is queued on the current stream, and
        waits for the result.
        """
        previous_digest, self._digest = self._digest, self._compute_digest()
        return self._digest != previous_digest

    def _compute_digest(self) -> str:
        parameters = dict(self._root.named_parameters())

        def describe_modules() -> object:
            # A version counter also records a write that was reverted.
            versions = [x._version for x in parameters.values() if not x.is_inference()]
            overrides = [
                [*x._forward_pre_hooks, *x._forward_hooks, id(vars(x).get("forward"))]
                for x in self._root.modules()
            ]
            return self._load_count, versions, overrides

        tensors = ((name, x) for name, x in parameters.items() if has_plain_storage(x))
        return weights_digest(tensors, describe_modules)

    def _wrap_loader(self, load_weights: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(load_weights)
        def load_weights_and_count(*args: Any, **kwargs: Any) -> Any:
            self._load_count += 1
            return load_weights(*args, **kwargs)

        return load_weights_and_count
