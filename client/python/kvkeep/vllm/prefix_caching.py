"""Detects when vLLM disables its own prefix cache, because a hit in the pool is then also invalid.

vLLM then clears `enable_prefix_caching`, as does `--no-enable-prefix-caching`, with which the pool
is still valid. If the field is false, this module reruns vLLM's checks on a copy that enables it.
"""

import copy
from collections.abc import Iterable
from typing import Any

from vllm import envs
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import PrefillPrefixLMAttention
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import KVCacheConfig

# The results of these backends depend on the prefix length, which batch invariance forbids.
_BATCH_VARIANT_BACKENDS = ("FLASHINFER", "TRITON_MLA")


def find_uncacheable_reason(
    config: VllmConfig, cache: KVCacheConfig, layer_names: Iterable[str]
) -> str | None:
    """Returns why this engine must not reuse prefixes, or None. Only a rank may call it."""
    for name in layer_names:
        layer = config.compilation_config.static_forward_context[name]
        backend = layer.get_attn_backend().get_name()
        if isinstance(layer, PrefillPrefixLMAttention):
            return f"{name} attends to the whole prompt, and not causally"
        if envs.VLLM_BATCH_INVARIANT and backend in _BATCH_VARIANT_BACKENDS:
            return f"vLLM has no prefix caching for {backend} with VLLM_BATCH_INVARIANT"
    scheduler = str(config.scheduler_config.scheduler_cls)
    if config.attention_config.use_non_causal or "PrefixLM" in scheduler:
        return "attention is not causal"
    if not all(group.prefix_cacheable for group in cache.kv_cache_groups):
        return "vLLM has no prefix caching for this kind of KV cache"
    if config.cache_config.enable_prefix_caching:
        return None
    if not config.model_config.is_prefix_caching_supported:
        return f"vLLM has no prefix caching for {config.model_config.attn_type} models"
    return _rerun_config_hooks(config)


def _rerun_config_hooks(config: VllmConfig) -> str | None:
    """Runs the model's and the platform's config hooks on a copy with prefix caching enabled."""
    architecture = config.model_config.architecture
    try:
        config_copy = _copy_config(config)
        config_copy.cache_config.enable_prefix_caching = True
        config_copy.model_config.config_updated = False
        config_copy.try_verify_and_update_config()
        current_platform.check_and_update_config(config_copy)
    except Exception as error:
        return f"vLLM rejects {architecture} with prefix caching: {error!r}"
    if config_copy.cache_config.enable_prefix_caching:
        return None
    return f"vLLM turns prefix caching off for {architecture} on this platform"


def _copy_config(config: VllmConfig) -> Any:
    """Returns a deep copy of `config` that shares the model's layers."""
    layers = config.compilation_config.static_forward_context
    return copy.deepcopy(config, {id(layers): layers})
