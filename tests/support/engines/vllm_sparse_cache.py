"""Plans the cache of DeepSeek V3.2, which has a latent and an indexer cache in each layer.

vLLM has no sparse attention kernel for a CPU. The specs, the layout, the plan and the layers' views
are vLLM's own, and a simulated model replaces the kernels. This module imports vLLM.
"""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache
from vllm.v1.attention.backends.mla.flashmla_sparse import FlashMLASparseBackend
from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerBackend
from vllm.v1.attention.backends.mla.sparse_utils import flat_kv_row_view
from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts, resolve_kv_cache_layout
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups, plan_kv_cache
from vllm.v1.worker.utils import allocate_kv_cache, customize_layer_config

from kvkeep.vllm.zero_copy.pool_selection import MemoryProfile
from kvkeep.vllm.zero_copy.settings import extract_settings
from kvkeep.vllm.zero_copy.startup import EngineStartup
from kvkeep.vllm.zero_copy.worker import _pad_blocks
from support.engines.vllm_simulation import SimulatedModel

BLOCK_TOKENS = 64
LAYER_COUNT = 3
INDEXER_ROW_BYTES = 132
LATENT_ROW_BYTES = {"bfloat16": 1152, "fp8_ds_mla": 656}
_BUDGET_BYTES = 8 << 20


def _create_layer_configs(config, cache_dtype):
    attention = SimpleNamespace(
        kv_cache_dtype=cache_dtype,
        head_size=576,
        sliding_window=None,
        topk_buffer_width=2048,
        impl=SimpleNamespace(get_fp8_ds_mla_row_bytes=lambda: LATENT_ROW_BYTES["fp8_ds_mla"]),
        indexer=SimpleNamespace(
            head_dim=INDEXER_ROW_BYTES, dtype=torch.uint8, cache_config=config.cache_config
        ),
    )
    caches = {
        "indexer.k_cache": (DeepseekV32IndexerCache, attention.indexer, DeepseekV32IndexerBackend),
        "attn": (MLAAttention, attention, FlashMLASparseBackend),
    }
    return {
        (name := f"model.layers.{index}.self_attn.{suffix}"): customize_layer_config(
            backend, layer_class.get_kv_cache_config(layer, config), name
        )
        for index in range(LAYER_COUNT)
        for suffix, (layer_class, layer, backend) in caches.items()
    }


class CachePlan:
    """Opens a pool with kvkeep's `EngineStartup`. `executor` is a mock that records the RPCs."""

    def __init__(self, config, daemon, cache_dtype, **options):
        config.additional_config = extract_settings(
            {"kvkeep": {"runtime_dir": str(daemon.runtime_dir), **options}}
        )
        config.cache_config.block_size = BLOCK_TOKENS
        self._config, self._layers = config, [_create_layer_configs(config, cache_dtype)]
        layouts = get_supported_kv_cache_layouts([DeepseekV32IndexerBackend, FlashMLASparseBackend])
        self.executor = mock.Mock()
        self.executor.get_kv_cache_layer_configs.return_value = self._layers
        self.executor.get_supported_kv_cache_layouts.return_value = [[x.name for x in layouts]]
        results = {"get_device_id": ["cpu"], "profile_memory": [MemoryProfile(_BUDGET_BYTES)]}
        self.executor.collective_rpc.side_effect = lambda name, **_: results.get(name)
        startup = EngineStartup(config, self.executor)
        # The simulated engine creates its own lease and scheduler.
        startup._create_resources = startup._install_scheduler = mock.Mock()
        startup.initialize_caches(self._plan_caches)
        self.pool = startup._pool

    def _plan_caches(self):
        config, layers = self._config, self._layers
        layouts = self.executor.get_supported_kv_cache_layouts()
        self.layout = resolve_kv_cache_layout(config, layouts, layers[0].values())
        sizes = self.executor.determine_available_memory()
        groups = get_global_kv_cache_groups(config, layers)
        self.scheduler_cache, (self._worker_cache,) = plan_kv_cache(config, layers, sizes, groups)
        return self.scheduler_cache

    def create_model(self, worker):
        """Returns a simulated model whose layers are views of the pool of `worker`."""
        pages = torch.from_dlpack(worker.get_page_buffer())
        caches = allocate_kv_cache(
            _pad_blocks(self._worker_cache, pages.shape[1]),
            pages.device,
            self.layout,
            allocate=lambda byte_count: pages.view(torch.int8).view(byte_count),
        )
        for name, cache in caches.items():
            if name.endswith(".attn") and cache.dtype == torch.bfloat16:
                # This kernel indexes rows, and the view asserts that pages are whole rows apart.
                flat_kv_row_view(cache.squeeze(1), BLOCK_TOKENS)
        return _SparseModel(
            worker, [x.squeeze(1).view(torch.uint8).numpy() for x in caches.values()]
        )


class _SparseModel(SimulatedModel):
    """Writes and checks every byte of each token's row, in each of `caches`."""

    def __init__(self, worker, caches):
        super().__init__(worker, ["full"])
        self.caches = caches

    def _access_group(self, kind, table, values, begin):
        indices = np.arange(len(values))
        pages, rows = table[indices // BLOCK_TOKENS], indices % BLOCK_TOKENS
        for cache_index, cache in enumerate(self.caches):
            value_bytes = (values + cache_index).view(np.uint8).reshape(-1, 8)
            expected = value_bytes[:, np.arange(cache.shape[2]) % 8]
            np.testing.assert_array_equal(cache[pages[:begin], rows[:begin]], expected[:begin])
            cache[pages[begin:], rows[begin:]] = expected[begin:]
