"""Validates vLLM's configuration, and derives the connector's settings from it."""

from collections.abc import Mapping
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig

from kvkeep._adapters.pool_settings import PoolSettings
from kvkeep.vllm.options import check_options
from kvkeep.vllm.scopes import CACHELESS_SPECULATION_METHODS


def get_connector_options(config: VllmConfig) -> Mapping[str, Any]:
    """Returns the validated `kv_connector_extra_config`."""
    return check_options(config.kv_transfer_config.kv_connector_extra_config)


def check_supported(config: VllmConfig, cache: KVCacheConfig) -> None:
    """Raises `ValueError` if the engine uses a feature that the connector does not support."""
    parallel, groups = config.parallel_config, cache.kv_cache_groups
    speculation = config.speculative_config and config.speculative_config.method
    specs = [spec for group in groups for spec in group.kv_cache_specs.values()]
    unsupported = {
        "pooling, diffusion or non-causal models": config.model_config.runner_type != "generate"
        or config.model_config.is_diffusion
        or not getattr(config.model_config.hf_config, "is_causal", True),
        "models whose cache is not one table of attention blocks": len(groups) != 1
        or groups[0].manager_cls not in (FullAttentionManager, SlidingWindowManager)
        or not all(isinstance(spec, AttentionSpec) for spec in specs)
        or any(spec.tokens_per_state != 1 for spec in specs),
        "blocks that are not a multiple of 8 tokens": any(g.block_size % 8 for g in groups),
        "context parallelism": parallel.decode_context_parallel_size > 1
        or parallel.prefill_context_parallel_size > 1,
        "one replica on several hosts": parallel.nnodes_within_dp > 1,
        f"speculation by {speculation}": speculation
        and speculation not in CACHELESS_SPECULATION_METHODS,
        "weights that are updated while serving": config.weight_transfer_config is not None,
    }
    for feature, is_used in unsupported.items():
        if is_used:
            raise ValueError(f"kvkeep's connector does not support {feature}")


def make_pool_settings(
    config: VllmConfig, cache: KVCacheConfig, devices: tuple[str, ...]
) -> PoolSettings:
    """Returns the settings of the replica whose ranks are on `devices`."""
    options = get_connector_options(config)
    size_option = {"size": options["size"]} if "size" in options else {}
    settings = PoolSettings(
        name=options.get("pool", "vllm"),
        block_tokens=cache.kv_cache_groups[0].block_size,
        block_bytes=cache.max_stage_bytes_per_block,
        devices=devices,
        max_tokens=config.model_config.max_model_len,
        create_options=size_option | options.get("pool_options", {}),
        runtime_dir=options.get("runtime_dir"),
        timeout_seconds=options.get("timeout", PoolSettings.timeout_seconds),
    )
    parallel = config.parallel_config
    return settings.select_replica(
        parallel.data_parallel_index, parallel.data_parallel_rank_local or 0
    )
