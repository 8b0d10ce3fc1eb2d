"""Runs scheduler_cost's workloads on vLLM's KVCacheManager, and prints the samples as JSON.

The benchmark makes the per-request calls of vLLM's scheduler, with vLLM's default block hash. It
omits the scheduler's common-prefix search and the rest of its loop.
"""

import itertools
import json
import os
import sys

os.environ["VLLM_LOGGING_LEVEL"] = "CRITICAL"  # vLLM logs to stdout, which carries the JSON.

import torch
from vllm.config import CacheConfig
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup
from vllm.v1.request import Request
from workload import LONG_PROMPT_TOKENS, PAGE_COUNT, PAGE_TOKENS, time_workloads

SAMPLING = SamplingParams()


class VllmEngine:
    def __init__(self):
        spec = AttentionSpec(
            block_size=PAGE_TOKENS, num_kv_heads=1, head_size=8, dtype=torch.float16
        )
        group = KVCacheGroup({"layer": spec}, FullAttentionManager.config(), PAGE_TOKENS)
        config = KVCacheConfig(PAGE_COUNT + 1, [], [group])
        self.manager = KVCacheManager(config, LONG_PROMPT_TOKENS, PAGE_TOKENS, PAGE_TOKENS)
        hash_function = get_hash_fn_by_name(CacheConfig.prefix_caching_hash_algo)
        init_none_hash(hash_function)
        self.hasher = get_request_block_hasher(PAGE_TOKENS, hash_function)
        self.request_ids = map(str, itertools.count())
        self.worker_seconds = 0

    def make_request(self, tokens):
        return Request(next(self.request_ids), tokens, SAMPLING, None, block_hasher=self.hasher)

    def prefill_prompt(self, tokens):
        self.manager.new_step_starts()
        request = self.make_request(tokens)
        blocks, cached, _ = self.manager.get_computed_blocks(request)
        assert self.manager.allocate_slots(request, len(tokens) - cached, cached, blocks)
        self.manager.get_blocks(request.request_id).get_block_ids()
        request.num_computed_tokens = len(tokens)
        return request, cached

    def run_decode_step(self, requests, ids):
        self.manager.new_step_starts()
        allocate = self.manager.allocate_slots
        for request, token in zip(requests, ids, strict=True):
            request.append_output_token_ids(token)
            allocate(request, 1).get_block_ids(allow_none=True)
            request.num_computed_tokens += 1

    def match_prefix(self, tokens):
        return self.manager.get_computed_blocks(self.make_request(tokens))[1]

    def release_sequence(self, request):
        self.manager.free(request)

    def count_cached_pages(self):
        return len(self.manager.block_pool.cached_block_hash_to_block)


if __name__ == "__main__":
    json.dump(time_workloads(VllmEngine()), sys.stdout)
