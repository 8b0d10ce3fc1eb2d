"""Adapts vLLM's configuration in the frontend's process, and rejects what cannot use a pool.

This module must not connect to the daemon, because vLLM forks its engine core from this process.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from kvkeep.vllm.zero_copy.compatibility import check_version
from kvkeep.vllm.zero_copy.settings import extract_settings

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.engine.arg_utils import EngineArgs

# The module in this prefix creates a subclass of the worker class whose name follows it.
WORKER_CLASS_PREFIX = "kvkeep.vllm.zero_copy.worker."


def create_config(
    arguments: EngineArgs, create_vllm_config: Callable[[], VllmConfig]
) -> VllmConfig:
    """Returns the configuration for `arguments`, or raises if it cannot use a pool."""
    check_version()
    if arguments.enable_extensible_kv_cache:
        raise ValueError(
            "kvkeep does not support --enable-extensible-kv-cache: the pool owns memory"
        )
    arguments.enable_extensible_kv_cache = False
    config = create_vllm_config()
    _check_features(config)
    config.additional_config = extract_settings(config.additional_config)
    parallel = config.parallel_config
    parallel.worker_cls = WORKER_CLASS_PREFIX + parallel.worker_cls.replace(".", "/")
    return config


def _check_features(config: VllmConfig) -> None:
    from vllm.v1.executor.abstract import Executor
    from vllm.v1.executor.multiproc_executor import MultiprocExecutor
    from vllm.v1.executor.uniproc_executor import UniProcExecutor

    model, parallel = config.model_config, config.parallel_config
    executor_class = Executor.get_class(config)
    hash_algorithm = config.cache_config.prefix_caching_hash_algo
    unsupported = {
        f"--prefix-caching-hash-algo {hash_algorithm}: a collision would return another prompt's "
        "pages; use sha256": not hash_algorithm.startswith("sha256"),
        "KV connectors, KV offloading or HiSparse: use the pool's tiers and peers instead": (
            config.kv_transfer_config is not None
        ),
        "--kv-events-config: only the daemon observes evictions; set events in pool_options": (
            config.kv_events_config and config.kv_events_config.enable_kv_cache_events
        ),
        "auxiliary outputs: the pool does not store them": config.aux_output_config.enabled,
        "diffusion models: they rewrite computed blocks": model.is_diffusion,
        "one replica on several hosts: a pool is on one host": parallel.nnodes_within_dp > 1,
        f"the executor {executor_class.__name__}: one scheduler must call each rank's worker": (
            not issubclass(executor_class, (UniProcExecutor, MultiprocExecutor))
            or parallel.distributed_executor_backend == "external_launcher"
        ),
        "--enable-elastic-ep: new ranks would skip the pool's setup": parallel.enable_elastic_ep,
        "--enable-fault-tolerance: the blocks of a failed step would be published": (
            parallel.enable_fault_tolerance
        ),
        "speculation in a pipeline-parallel recurrent model: its early stages write a step's "
        "state during a later step": (
            (model.is_hybrid or model.is_attention_free)
            and config.speculative_config
            and parallel.pipeline_parallel_size > 1
        ),
    }
    for description, is_used in unsupported.items():
        if is_used:
            raise ValueError(f"kvkeep does not support {description}")
