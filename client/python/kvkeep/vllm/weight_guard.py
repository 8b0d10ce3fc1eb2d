"""Connects a `WeightVerifier` to vLLM's engine core, and to a `WeightMonitor` in each rank.

When the engine core has its own process, which is the default, the user's code reaches a rank only
through `collective_rpc`, of which `apply_model` is a special case.
"""

from collections.abc import Callable
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.engine.core import EngineCoreProc

from kvkeep._adapters.weight_monitor import WeightMonitor
from kvkeep._adapters.weight_verifier import WeightVerifier
from kvkeep.vllm.engine_core import find_engine_core, observe_method

# With these load formats, other processes can map the memory of the weights.
_SHARED_LOAD_FORMATS = ("ipc_cache", "model_share", "modelexpress")


class WeightGuard(WeightVerifier):
    """The `WeightVerifier` of the engine core whose constructor is running on this thread.

    The guard records requests and exposure itself. Its owner calls `begin_step` and `verify_steps`.
    Calls through `executor`, which is the engine core's executor, do not expose the weights.
    """

    def __init__(self, config: VllmConfig, on_change: Callable[[], None]) -> None:
        super().__init__(self._detect_change_in_ranks, on_change)
        core = find_engine_core()
        self.executor = core.model_executor
        self.executor.collective_rpc(_create_monitor)
        observe_method(core, "collective_rpc", lambda *_, **__: self.expose_weights())
        observe_method(core, "add_request", lambda *_, **__: self.record_request())
        if (
            not isinstance(core, EngineCoreProc)
            or not str(config.parallel_config.worker_cls).startswith(("vllm.", "kvkeep."))
            or config.load_config.load_format in _SHARED_LOAD_FORMATS
        ):
            self.expose_weights()

    def _detect_change_in_ranks(self) -> bool:
        # Sleep mode unmaps the weights, so they cannot be read or verified.
        if "weights" in self.executor.sleeping_tags:
            return True
        return any(self.executor.collective_rpc(_detect_change))


# The executor calls the following functions in each rank.


def _create_monitor(worker: Any) -> None:
    models = [worker.get_model(), worker.get_draft_model()]
    worker.kvkeep_weight_monitor = WeightMonitor(x for x in models if x is not None)


def _detect_change(worker: Any) -> bool:
    monitor: WeightMonitor = worker.kvkeep_weight_monitor
    return monitor.detect_change()
