"""The part of the connector that runs in each of vLLM's ranks."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from vllm.config import VllmConfig
from vllm.distributed.parallel_state import get_pp_group, get_tp_group
from vllm.v1.kv_cache_interface import KVCacheConfig, group_kernel_blocks

from kvkeep import ops
from kvkeep._adapters.devices import get_unique_name
from kvkeep._adapters.pool_settings import PoolSettings
from kvkeep._adapters.session import ReconnectingSession
from kvkeep._adapters.shard_copier import ShardCopier
from kvkeep._adapters.transfer_plan import TransferPlan
from kvkeep.vllm.log import logger
from kvkeep.vllm.metadata import HandshakeMetadata, StepMetadata, WorkerMetadata
from kvkeep.vllm.prefix_caching import find_uncacheable_reason
from kvkeep.vllm.scopes import compute_layout_digest


class ConnectorWorker:
    """Runs the scheduler's transfers, and reports the loads that it could not run."""

    def __init__(self, config: VllmConfig, cache_config: KVCacheConfig) -> None:
        self._config, self._cache_config = config, cache_config
        self._session: ReconnectingSession[ShardCopier] | None = None
        self._step_number = 0
        self._failed_blocks: set[int] = set()

    def register_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        """Validates and stores the KV cache tensor of each layer."""
        block_count = self._cache_config.num_blocks
        specs = self._cache_config.kv_cache_groups[0].kv_cache_specs
        caches = {name: group_kernel_blocks(kv_caches[name], block_count) for name in specs}
        for name, cache in caches.items():
            spec = specs[name]
            if not spec.unpadded_page_size_bytes <= cache[0].nbytes <= spec.page_size_bytes:
                raise ValueError(
                    f"kvkeep expects {block_count} blocks of {spec.page_size_bytes} bytes in the "
                    f"cache of {name}, but its shape is {tuple(cache.shape)}"
                )
        self._layout_digest = compute_layout_digest(self._config, caches)
        self._uncacheable_reason = find_uncacheable_reason(self._config, self._cache_config, specs)
        self._caches = list(caches.values())
        tp_group, pp_rank = get_tp_group(), get_pp_group().rank_in_group
        self._rank: int = pp_rank * tp_group.world_size + tp_group.rank_in_group

    def build_handshake_metadata(self) -> HandshakeMetadata:
        return HandshakeMetadata(
            layout_digest=self._layout_digest,
            device=get_unique_name(self._caches[0].device),
            uncacheable_reason=self._uncacheable_reason,
            has_prefix_caching=self._config.cache_config.enable_prefix_caching,
        )

    def start_session(self, settings: PoolSettings) -> WorkerMetadata:
        """Starts the session. Its thread calls CUDA, so graph capture must have finished."""
        # This copy loads the kernel before the first request.
        scratch = self._caches[0].new_zeros(2, 16, dtype=torch.uint8)
        ops.transfer_blocks(scratch, scratch, [0], [1])
        self._session = ReconnectingSession(
            settings, lambda pool: ShardCopier(pool, self._rank, self._caches), logger
        )
        return self.build_worker_metadata()

    def close(self) -> None:
        if self._session:
            self._session.close()

    def build_worker_metadata(self) -> WorkerMetadata:
        return WorkerMetadata(self._step_number, {self._rank: self._get_worker_id()})

    def run_early_saves(self, step: StepMetadata) -> None:
        """Saves the blocks of finished requests before the step overwrites them."""
        self._step_number = step.step_number
        if self._session and self._get_worker_id() in step.retired_worker_ids:
            self._session.reconnect()
        if step.plan:
            with self._lock_copier(step.plan) as copier:
                if copier:
                    copier.save_blocks(step.plan.early_save)

    def run_loads(self, step: StepMetadata) -> None:
        """Queues the step's loads, or records that they failed."""
        self._failed_blocks.update(step.failed_blocks)
        if step.plan:
            with self._lock_copier(step.plan) as copier:
                if copier:
                    copier.load_blocks(step.plan.load)
                else:
                    self._failed_blocks.update(step.plan.load.blocks)

    def run_late_saves(self, step: StepMetadata) -> None:
        """Saves the prompts that the step's forward pass completed, and signals the fence."""
        if step.plan:
            with self._lock_copier(step.plan) as copier:
                if copier:
                    copier.save_blocks(step.plan.late_save)
                    copier.signal_fence(step.plan.fence)

    def take_failed_blocks(self) -> set[int]:
        """Returns the blocks whose loads have failed since the previous call."""
        failed_blocks, self._failed_blocks = self._failed_blocks, set()
        return failed_blocks

    def _get_worker_id(self) -> int | None:
        if self._session is None:
            return None
        with self._session.lock_session() as copier:
            return copier.worker_id if copier else None

    @contextmanager
    def _lock_copier(self, plan: TransferPlan) -> Iterator[ShardCopier | None]:
        """Yields the copier, or None if this rank has detached the worker that `plan` is for."""
        assert self._session
        with self._session.lock_session() as copier:
            yield copier if copier and copier.worker_id == plan.worker_ids[self._rank] else None
