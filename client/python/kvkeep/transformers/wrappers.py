"""Installs the wrappers of an attached model's methods."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from kvkeep._errors import make_error
from kvkeep.transformers.attachment import Attachment
from kvkeep.transformers.cache import PoolCache
from kvkeep.transformers.forward import ForwardPass
from kvkeep.transformers.generate import generate
from kvkeep.transformers.generate_batch import generate_batch, init_continuous_batching
from kvkeep.transformers.generation import get_generation_state


def wrap_methods(model: Any) -> None:
    """Wraps the methods of `model`. Each call uses the attachment in `model._kvkeep`, if any."""
    wrappers: dict[str, Callable[..., Any]] = {
        "forward": _dispatch_forward,
        "generate": generate,
        "generate_batch": generate_batch,
        "init_continuous_batching": init_continuous_batching,
    }
    for name, wrapper in wrappers.items():
        if original := getattr(model, name, None):
            # `copy.deepcopy` rebinds a partial to the copied model, but would not rebind a closure.
            bound = functools.partial(wrapper, model, original)
            functools.update_wrapper(bound, original, ("__name__", "__doc__"), ())
            setattr(model, name, bound)


def _dispatch_forward(model: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    attachment: Attachment | None = model._kvkeep
    cache = next((x for x in (*args, *kwargs.values()) if isinstance(x, PoolCache)), None)
    if cache is None:
        # A compiled graph cannot acquire a lock.
        if attachment is None or torch.compiler.is_compiling():
            return forward(*args, **kwargs)
        with attachment.lock:
            return forward(*args, **kwargs)
    if attachment is None or cache.connection is not attachment.connection:
        raise make_error(
            f"the PoolCache passed to {type(model).__name__} belongs to another model, or to an "
            "adapter that was replaced or detached",
            "FAILED_PRECONDITION",
        )
    if args:
        kwargs |= dict(zip(inspect.signature(forward).parameters, args, strict=False))
    return _run_forward_pass(attachment, cache, forward, kwargs)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _run_forward_pass(
    attachment: Attachment, cache: PoolCache, forward: Callable[..., Any], arguments: dict[str, Any]
) -> Any:
    with attachment.lock:
        return ForwardPass(
            attachment, cache, forward, arguments, get_generation_state(cache)
        ).compute_output()
