"""Opens the pool while vLLM's engine core creates its KV cache, and installs the scheduler."""

import functools
import math
from collections.abc import Callable
from typing import Any

from vllm.config import VllmConfig
from vllm.utils.math_utils import round_up
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups, plan_kv_cache
from vllm.v1.core.kv_cache_utils import resolve_dcp_kv_block_size
from vllm.v1.core.sched.prefix_lm_scheduler import PrefixLMAsyncScheduler, PrefixLMScheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SinkFullAttentionManager
from vllm.v1.executor.abstract import Executor
from vllm.v1.kv_cache_interface import KVCacheConfig

import kvkeep
from kvkeep.vllm.log import logger
from kvkeep.vllm.scopes import ScopeBuilder
from kvkeep.vllm.weight_guard import WeightGuard
from kvkeep.vllm.zero_copy.compatibility import replace_attribute
from kvkeep.vllm.zero_copy.engine_config import WORKER_CLASS_PREFIX
from kvkeep.vllm.zero_copy.page_keys import PageKeyBuilder
from kvkeep.vllm.zero_copy.pool_selection import PageFormat, PoolSelector
from kvkeep.vllm.zero_copy.scheduler import LeaseResources, make_scheduler_class
from kvkeep.vllm.zero_copy.settings import Settings

# In these layouts, a block of all layers is contiguous, and so is each layer within it.
_PAGE_LAYOUTS = ("BLNHC", "BLHNC")
_PAGE_ALIGNMENT_BYTES = 16
_UNLIMITED_BYTES = 1 << 50
_POOL_PAGES_PER_SPARE_PAGE = 256
_MIN_SPARE_PAGES = 4
_NO_DAEMON_CODES = ("UNAVAILABLE", "DEADLINE_EXCEEDED", "NOT_FOUND")


class EngineStartup:
    """Replaces the layout and the size that vLLM would choose for its cache by those of a pool."""

    def __init__(self, config: VllmConfig, executor: Executor) -> None:
        self._config, self._executor = config, executor
        self._settings: Settings = config.additional_config.kvkeep_settings
        self._pool: kvkeep.Pool | None = None
        self._worker_ids: list[int] = []
        # A pool that the user named can have served another data type, in which its bytes are NaN.
        self._needs_zeroing = self._settings.pool is not None

    def initialize_caches(self, initialize_caches: Callable[[], KVCacheConfig]) -> KVCacheConfig:
        """Calls `initialize_caches`, which is vLLM's method, and returns its result."""
        try:
            client = kvkeep.connect(self._settings.runtime_dir)
        except kvkeep.Error as error:
            if error.code not in _NO_DAEMON_CODES:
                raise
            logger.warning("kvkeep: serving from vLLM's own cache until a restart: %s", error)
            with self._replace_sizing(self._size_private_cache):
                return initialize_caches()
        try:
            return self._initialize_with_pool(client, initialize_caches)
        except BaseException:
            client.close()
            raise

    def _initialize_with_pool(
        self, client: kvkeep.Client, initialize_caches: Callable[[], KVCacheConfig]
    ) -> KVCacheConfig:
        list_layouts = self._executor.get_supported_kv_cache_layouts
        with (
            replace_attribute(
                self._executor,
                "get_supported_kv_cache_layouts",
                lambda: [_select_layouts(layouts) for layouts in list_layouts()],
            ),
            self._replace_sizing(functools.partial(self._open_pool, client)),
        ):
            cache = initialize_caches()
        if self._pool is None:
            logger.warning("kvkeep: this model has no KV cache, so it uses no pool")
            client.close()
            return cache
        cache.needs_kv_cache_zeroing |= self._needs_zeroing
        self._install_scheduler(self._create_resources(client, self._pool, cache))
        return cache

    def _replace_sizing(self, compute_sizes: Callable[[], list[int]]) -> Any:
        return replace_attribute(self._executor, "determine_available_memory", compute_sizes)

    def _size_private_cache(self) -> list[int]:
        profiles = self._executor.collective_rpc("profile_memory")
        replica_count = self._settings.replicas
        return [x.compute_cache_bytes(replica_count) // replica_count for x in profiles]

    def _open_pool(self, client: kvkeep.Client) -> list[int]:
        """Opens or creates the pool, attaches the ranks, and returns each rank's cache size."""
        executor, cache_config = self._executor, self._config.cache_config
        layers = executor.get_kv_cache_layer_configs()
        groups = get_global_kv_cache_groups(self._config, layers)

        def plan_cache(sizes: list[int]) -> KVCacheConfig:
            return plan_kv_cache(self._config, layers, sizes, groups)[0]

        unlimited_cache = plan_cache([_UNLIMITED_BYTES] * len(layers))
        page_format = self._describe_pages(unlimited_cache)
        settings, parallel = self._settings, self._config.parallel_config
        if "cpu" not in page_format.devices:
            local_rank = parallel.data_parallel_rank_local or 0
            settings = settings.select_replica(parallel.data_parallel_index, local_rank)
        selector = PoolSelector(client, settings, page_format)
        pool = selector.find_pool()
        if pool is None and self._settings.create_options.keys() & {"size", "pages"}:
            pool = selector.create_pool()
        # The data-parallel replicas of a mixture of experts run every forward pass together, so
        # one cannot skip the profiling that another, which has no pool yet, requires.
        if pool is not None and parallel.data_parallel_size == 1:
            executor.collective_rpc("skip_memory_profiling", args=(pool.info.shard_bytes,))
        else:
            profiles = executor.collective_rpc("profile_memory")
            pool = selector.find_pool()  # A replica can have created it during the profiling.
        if pool is None:
            pool_bytes = max(min(selector.compute_pool_bytes(profiles)), 0)
            # `plan_cache` raises vLLM's error if the longest request does not fit.
            plan_cache([pool_bytes] * len(layers))
            block_count = (
                cache_config.num_gpu_blocks_override or pool_bytes // page_format.page_bytes
            )
            pool = selector.create_pool(pages=block_count - 1)  # Block 0 is private to each rank.

        self._pool, info = pool, pool.info
        logger.info(
            "kvkeep: the KV cache is pool %s, which has %d pages of %d bytes",
            *(pool.name, info.pages, info.page_bytes),
        )
        arguments = (pool.name, self._needs_zeroing)
        self._worker_ids = executor.collective_rpc("attach_pool", args=arguments)
        cache_config.num_gpu_blocks_override = None
        # vLLM's block count is that of the pipeline stage with the largest blocks.
        return [info.pages * unlimited_cache.max_stage_bytes_per_block] * len(layers)

    def _describe_pages(self, cache: KVCacheConfig) -> PageFormat:
        groups = cache.kv_cache_groups
        if any(issubclass(group.manager_cls, SinkFullAttentionManager) for group in groups):
            raise ValueError(
                "kvkeep does not support static attention sinks: they write fixed block ids, which "
                "this engine does not lease"
            )
        specs = [spec for group in groups for spec in group.kv_cache_specs.values()]
        alignments = (spec.get_block_stride_alignment() for spec in specs)
        return PageFormat(
            page_bytes=round_up(
                cache.max_stage_bytes_per_block, math.lcm(_PAGE_ALIGNMENT_BYTES, *alignments)
            ),
            page_tokens=resolve_dcp_kv_block_size(
                groups[_find_event_group(cache)],
                self._config.parallel_config.decode_context_parallel_size,
            ),
            devices=tuple(self._executor.collective_rpc("get_device_id")),
            description=repr([cache.kv_cache_layout, sorted(set(map(repr, specs)))]),
        )

    def _create_resources(
        self, client: kvkeep.Client, pool: kvkeep.Pool, cache: KVCacheConfig
    ) -> LeaseResources:
        config, settings = self._config, self._settings
        if not config.cache_config.enable_prefix_caching:
            logger.warning("kvkeep: prefix caching is off, so this engine shares only capacity")
        scopes = ScopeBuilder(
            config, cache.num_blocks, settings.weights, _describe_keys(config, cache)
        )
        scopes.layout_digests = self._executor.collective_rpc("finish_warm_up")
        status = pool.describe()
        capacity = status.stats.capacity
        lease = pool.lease(
            workers=self._worker_ids,
            spare_pages=max(
                capacity // _POOL_PAGES_PER_SPARE_PAGE, min(_MIN_SPARE_PAGES, capacity // 8)
            ),
            timeout=settings.timeout,
        )
        # The first call of a lease allocates buffers, which would delay the first request.
        lease.acquire_pages("vllm-warm-up", [b"%36d" % index for index in range(1024)])
        key_builder = PageKeyBuilder(
            scopes,
            hash_tokens=cache.hash_block_size,
            lookahead_tokens=config.num_hash_lookahead_tokens,
            event_group_id=_find_event_group(cache) if status.events else None,
        )
        return LeaseResources(
            client, lease, key_builder, bool(status.tiers), functools.partial(_create_guard, config)
        )

    def _install_scheduler(self, resources: LeaseResources) -> None:
        """Makes the engine core's next `get_scheduler_cls` call return a leased scheduler."""
        scheduler_config = self._config.scheduler_config
        base_class = scheduler_config.get_scheduler_cls()
        # `PrefixLMScheduler` selects its asynchronous variant only if it is not subclassed.
        if base_class is PrefixLMScheduler and scheduler_config.async_scheduling:
            base_class = PrefixLMAsyncScheduler

        def get_scheduler_class() -> Any:
            del vars(scheduler_config)["get_scheduler_cls"]
            return functools.partial(make_scheduler_class(base_class), resources)

        vars(scheduler_config)["get_scheduler_cls"] = get_scheduler_class


def _select_layouts(layouts: list[str]) -> list[str]:
    if selected_layouts := [layout for layout in layouts if layout in _PAGE_LAYOUTS]:
        return selected_layouts
    raise ValueError(
        f"kvkeep requires the KV cache layout {' or '.join(_PAGE_LAYOUTS)}, but the attention "
        f"backend supports only {', '.join(layouts)}; select another --attention-backend, or use "
        "KvkeepConnector, which copies"
    )


def _find_event_group(cache: KVCacheConfig) -> int:
    """Returns the first group with full attention, whose blocks form a chain, or else group 0."""
    groups = enumerate(cache.kv_cache_groups)
    return next((id for id, x in groups if issubclass(x.manager_cls, FullAttentionManager)), 0)


def _describe_keys(config: VllmConfig, cache: KVCacheConfig) -> object:
    """Returns the properties that determine the meaning of a hash and of a group id."""
    parallel = config.parallel_config
    return {
        "groups": [
            [repr(group.kv_cache_specs), repr(group.manager_config), group.block_size]
            for group in cache.kv_cache_groups
        ],
        "layout": cache.kv_cache_layout,
        "stages": [sorted(stage.layers) for stage in cache.pipeline_stages],
        "hashes": [
            config.cache_config.prefix_caching_hash_algo,
            cache.hash_block_size,
            config.num_hash_lookahead_tokens,
        ],
        "context parallel": [
            parallel.decode_context_parallel_size,
            parallel.prefill_context_parallel_size,
            parallel.cp_kv_cache_interleave_size,
        ],
    }


def _create_guard(config: VllmConfig, on_change: Callable[[], None]) -> WeightGuard:
    guard = WeightGuard(config, on_change)
    # The user's own worker class can write the weights at any time.
    if not config.parallel_config.worker_cls.startswith(f"{WORKER_CLASS_PREFIX}vllm/"):
        guard.expose_weights()
    return guard
