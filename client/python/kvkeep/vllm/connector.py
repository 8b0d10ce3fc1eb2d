"""vLLM's connector interface. vLLM creates one instance in its scheduler and one in each rank."""

from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from kvkeep._adapters.pool_settings import PoolSettings
from kvkeep.vllm.metadata import HandshakeMetadata, StepMetadata, WorkerMetadata
from kvkeep.vllm.scheduler import ConnectorScheduler
from kvkeep.vllm.settings import check_supported
from kvkeep.vllm.worker import ConnectorWorker


class KvkeepConnector(base.KVConnectorBase_V1):
    """Saves vLLM's blocks to a pool, and loads cached prefixes from it.

    Select it with `kv_connector="KvkeepConnector"` and `kv_connector_module_path="kvkeep.vllm"`.
    Its methods implement `KVConnectorBase_V1`, and are not for users. It uses no per-layer hook, so
    full CUDA graphs stay enabled.

    Raises:
        ValueError: The connector does not support the model or the configuration, or an option in
            `kv_connector_extra_config` is invalid.
    """

    def __init__(
        self, vllm_config: VllmConfig, role: base.KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        check_supported(vllm_config, kv_cache_config)
        if role == base.KVConnectorRole.SCHEDULER:
            # vLLM's default policy fails a request if loading its prefix fails.
            vllm_config.kv_transfer_config.kv_load_failure_policy = "recompute"
            self._scheduler = ConnectorScheduler(vllm_config, kv_cache_config)
        else:
            self._worker = ConnectorWorker(vllm_config, kv_cache_config)

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @property
    def has_unordered_loads(self) -> bool:
        return False

    @classmethod
    def only_restores_canonical_kv(cls, kv_transfer_config: object) -> bool:
        return True

    def shutdown(self) -> None:
        if self.role == base.KVConnectorRole.SCHEDULER:
            self._scheduler.close()
        else:
            self._worker.close()

    # vLLM calls the following methods in its scheduler.

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: dict[tuple[int, int], HandshakeMetadata]
    ) -> None:
        self._scheduler.handle_handshakes([metadata[rank] for rank in sorted(metadata)])

    def bind_kv_cache_manager(self, kv_cache_manager: KVCacheManager) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        reset_prefix_cache = kv_cache_manager.reset_prefix_cache

        # Trainers reset the prefix cache after a weight update, and by default vLLM does not notify
        # the connector.
        def reset_prefix_cache_and_scope() -> Any:
            self._scheduler.invalidate_scope("the prefix cache was reset")
            return reset_prefix_cache()

        kv_cache_manager.reset_prefix_cache = reset_prefix_cache_and_scope

    def on_new_request(self, request: Request) -> None:
        self._scheduler.handle_new_request(request)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        return self._scheduler.count_loadable_tokens(request, num_computed_tokens), False

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        self._scheduler.handle_allocation(request, blocks.get_block_ids()[0], num_external_tokens)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> StepMetadata:
        return self._scheduler.build_step_metadata(scheduler_output)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        if metadata := connector_output.kv_connector_worker_meta:
            self._scheduler.handle_step_output(metadata, bool(connector_output.invalid_block_ids))

    def request_finished(self, request: Request, block_ids: list[int]) -> tuple[bool, None]:
        self._scheduler.handle_finished_request(request, block_ids)
        return False, None

    def reset_cache(self) -> bool:
        """Does nothing, because the wrapper from `bind_kv_cache_manager` handles every reset."""
        return True

    # vLLM calls the following methods in each rank.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        # Another connector's loads would not wait for this connector's copies from freed blocks.
        if get_kv_transfer_group() is not self:
            raise ValueError("kvkeep's connector does not support MultiConnector")
        self._worker.register_caches(kv_caches)

    def start_session(self, settings: PoolSettings) -> WorkerMetadata:
        """Connects this rank to the pool. The scheduler's connector calls it at startup."""
        return self._worker.start_session(settings)

    def get_handshake_metadata(self) -> HandshakeMetadata:
        return self._worker.build_handshake_metadata()

    def handle_preemptions(self, kv_connector_metadata: StepMetadata) -> None:
        self._worker.run_early_saves(kv_connector_metadata)

    def start_load_kv(self, forward_context: object, **kwargs: Any) -> None:
        self._worker.run_loads(self._get_connector_metadata())

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Does nothing, because loads are queued before the forward pass on the same stream."""

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        """Does nothing, because `wait_for_save` copies all layers after the forward pass."""

    def wait_for_save(self) -> None:
        self._worker.run_late_saves(self._get_connector_metadata())

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._worker.take_failed_blocks()

    def build_connector_worker_meta(self) -> WorkerMetadata:
        return self._worker.build_worker_metadata()
