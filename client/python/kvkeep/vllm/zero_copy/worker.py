"""Extends vLLM's worker, which runs one rank, so that its KV cache is a shard of a pool."""

import contextlib
import copy
import dataclasses
import functools
import pkgutil
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker import gpu_worker
from vllm.v1.worker import utils as worker_utils

import kvkeep
from kvkeep._adapters.devices import get_unique_name
from kvkeep.vllm.scopes import compute_layout_digest
from kvkeep.vllm.zero_copy.compatibility import check_names, replace_attribute
from kvkeep.vllm.zero_copy.pool_selection import (
    PROCESS_OVERHEAD_BYTES,
    MemoryProfile,
    describe_idle_pools,
)
from kvkeep.vllm.zero_copy.settings import Settings


@functools.cache
def __getattr__(name: str) -> type:
    """Returns a subclass of the worker class whose qualified name, with slashes, is `name`.

    vLLM selects a worker class by a string, and the base class depends on the platform.
    """
    if "/" not in name:
        raise AttributeError(f"{__name__} has no attribute {name!r}")
    check_names()
    base_class = pkgutil.resolve_name(name.replace("/", "."))
    return type(f"Pool{base_class.__name__}", (PoolWorker, base_class), {})


def _request_unchecked_memory(snapshot: Any, *args: Any) -> Any:
    """Returns vLLM's memory budget, although an existing pool has allocated most of it."""
    snapshot = copy.copy(snapshot)
    snapshot.free_memory = snapshot.total_memory
    return worker_utils.request_memory(snapshot, *args)


class PoolWorker(gpu_worker.Worker):
    """Maps the pool instead of allocating a cache, and signals each step's fence.

    It behaves like its base class unless the engine core calls `attach_pool`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._pool_settings: Settings = self.vllm_config.additional_config.kvkeep_settings
        self._pool_client: kvkeep.Client | None = None
        self._pool_worker: kvkeep.Worker | None = None
        self._needs_zeroing = False
        self._scratch_context = contextlib.ExitStack()
        self._pending_fence = 0

    # The engine core calls the following methods through `collective_rpc`.

    def get_device_id(self) -> str:
        """Returns the daemon's `unique_name` for this rank's device."""
        return get_unique_name(self.device)

    def profile_memory(self) -> MemoryProfile:
        """Runs vLLM's memory profiling."""
        cache_bytes = self.determine_available_memory()
        if self.cache_config.kv_cache_memory_bytes or self.device.type != "cuda":
            return MemoryProfile(cache_bytes)
        other_process_bytes = 0
        if self._pool_settings.replicas > 1:
            # vLLM attributes to this rank what a replica that starts concurrently has allocated.
            own_bytes = torch.cuda.memory_reserved(self.device) + 2 * PROCESS_OVERHEAD_BYTES
            other_process_bytes = max(self.total_consumed - own_bytes, 0)
        return MemoryProfile(
            cache_bytes=cache_bytes + other_process_bytes,
            engine_bytes=self.requested_memory - cache_bytes - other_process_bytes,
            missing_bytes=self.requested_memory
            - self.init_snapshot.free_memory
            + other_process_bytes,
        )

    def skip_memory_profiling(self, pool_bytes: int) -> None:
        """Runs only the forward pass of the profiling, which fails if a replica frees memory."""
        with replace_attribute(self.cache_config, "kv_cache_memory_bytes", pool_bytes):
            self.determine_available_memory()

    def attach_pool(self, name: str, needs_zeroing: bool) -> int:
        """Attaches to this rank's shard of the pool `name`, and returns the worker's id."""
        self._pool_client = kvkeep.connect(self._pool_settings.runtime_dir)
        self._pool_worker = self._pool_client.pool(name).attach(shard=self.rank)
        self._needs_zeroing = needs_zeroing
        return self._pool_worker.id

    def finish_warm_up(self) -> str:
        """Replaces the scratch memory by the pool, and returns the digest of the page layout."""
        self.synchronize_device()
        self._scratch_context.close()
        layers = self.compilation_config.static_forward_context
        groups = self.model_runner.kv_cache_config.kv_cache_groups
        # A recurrent layer has a tuple of states, which its spec describes completely.
        caches = {
            name: layers[name].kv_cache
            for group in groups
            for name in group.layer_names
            if isinstance(layers[name].kv_cache, torch.Tensor)
        }
        return compute_layout_digest(self.vllm_config, caches)

    # vLLM calls the following methods.

    def init_device(self) -> None:
        with self._skip_free_memory_check():
            super().init_device()

    def load_model(self, **kwargs: Any) -> None:
        with self._skip_free_memory_check():
            super().load_model(**kwargs)

    def determine_available_memory(self) -> Any:
        with self._skip_free_memory_check():
            return super().determine_available_memory()

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        if self._pool_worker is None:
            super().initialize_from_config(kv_cache_config)
            return
        pages = from_dlpack(self._pool_worker.get_page_buffer())
        kv_cache_config = _pad_blocks(kv_cache_config, page_bytes=pages.shape[1])
        kv_cache_config.needs_kv_cache_zeroing |= self._needs_zeroing

        def get_pool_buffer(byte_count: int, device: torch.device) -> torch.Tensor:
            if (byte_count, device) != (pages.nbytes, pages.device):
                raise RuntimeError(
                    f"vLLM requests a KV cache of {byte_count} bytes on {device}, but the pool has "
                    f"{pages.nbytes} bytes on {pages.device}"
                )
            return pages.view(torch.int8).view(-1)

        # Warm-up and graph capture write blocks that this engine has not leased.
        self._scratch_context.enter_context(self._pool_worker.redirect_to_scratch())
        with replace_attribute(worker_utils, "_allocate_kv_cache_buffer", get_pool_buffer):
            super().initialize_from_config(kv_cache_config)

    def execute_model(self, scheduler_output: SchedulerOutput) -> Any:
        output = super().execute_model(scheduler_output)
        # The steps of the warm-up have no fence.
        self._pending_fence = getattr(scheduler_output, "kvkeep_fence", 0)
        # Otherwise `sample_tokens` follows, in which a draft model writes its KV cache.
        if output is not None or not scheduler_output.total_num_scheduled_tokens:
            self._signal_fence()
        return output

    def sample_tokens(self, grammar_output: Any) -> Any:
        output = super().sample_tokens(grammar_output)
        self._signal_fence()
        return output

    def shutdown(self) -> None:
        super().shutdown()
        self._scratch_context.close()
        if self._pool_client:
            self._pool_client.close()

    def _signal_fence(self) -> None:
        if self._pending_fence and self._pool_worker:
            is_cuda = self.device.type == "cuda"
            stream = torch.cuda.current_stream(self.device).cuda_stream if is_cuda else None
            self._pool_worker.signal_fence(self._pending_fence, stream=stream)
            self._pending_fence = 0

    @contextlib.contextmanager
    def _skip_free_memory_check(self) -> Iterator[None]:
        """Skips vLLM's check of the free memory, and lists idle pools if memory runs out."""
        try:
            with replace_attribute(gpu_worker, "request_memory", _request_unchecked_memory):
                yield
        except torch.OutOfMemoryError as error:
            advice = None
            settings = self._pool_settings
            with contextlib.suppress(kvkeep.Error), kvkeep.connect(settings.runtime_dir) as client:
                advice = describe_idle_pools(client, (self.get_device_id(),))
            advice = advice or (
                'If other replicas use this GPU, set kvkeep\'s option "replicas" on all of them, '
                "and delete their pool"
            )
            raise RuntimeError(f"the GPU has too little free memory for vLLM. {advice}") from error


def _pad_blocks(config: KVCacheConfig, page_bytes: int) -> KVCacheConfig:
    """Returns a copy of `config` whose block stride is `page_bytes`, as that of other stages."""
    config = copy.copy(config)
    for tensor in config.kv_cache_tensors:
        if tensor.size != config.num_blocks * tensor.block_stride:
            raise ValueError(
                f"kvkeep requires contiguous blocks, but {tensor.layers[0]} has a block stride of "
                f"{tensor.block_stride} in {tensor.size} bytes for {config.num_blocks} blocks"
            )
    config.kv_cache_tensors = [
        dataclasses.replace(tensor, size=config.num_blocks * page_bytes, block_stride=page_bytes)
        for tensor in config.kv_cache_tensors
    ]
    return config
