"""Observes calls of vLLM's engine core, for which vLLM has no hook."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from vllm.v1.engine.core import EngineCore


def find_engine_core() -> EngineCore:
    """Returns the engine core whose constructor is running on this thread.

    The call stack is searched, because vLLM passes no engine core to a scheduler or a connector.
    """
    frame = inspect.currentframe()
    while frame:
        if frame.f_code is EngineCore.__init__.__code__:
            return frame.f_locals["self"]
        frame = frame.f_back
    raise RuntimeError(
        "kvkeep cannot monitor the weights, because EngineCore.__init__ is not creating this "
        "scheduler"
    )


def observe_method(core: EngineCore, name: str, callback: Callable[..., object]) -> None:
    """Calls `callback` before each call of the method `name` of `core`, with its arguments."""
    method = getattr(core, name)

    @functools.wraps(method)
    def call_both(*args: Any, **kwargs: Any) -> Any:
        callback(*args, **kwargs)
        return method(*args, **kwargs)

    setattr(core, name, call_both)
