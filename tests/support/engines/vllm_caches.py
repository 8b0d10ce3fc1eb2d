"""Tensors with the layouts of vLLM's KV caches, and a planner and copiers that use them."""

import itertools

import numpy as np
import torch

from kvkeep._adapters.devices import get_unique_name
from kvkeep._adapters.keyed_prompt import KeyedPrompt
from kvkeep._adapters.pool_settings import PoolSettings
from kvkeep._adapters.shard_copier import ShardCopier
from kvkeep._adapters.transfer_planner import LoadRequest, SaveRequest, TransferPlanner

# vLLM's names for the memory order of layer, block, head, token and content (K, then V).
LAYOUTS = ("LBNHC", "LBHNC", "BLNHC", "BLHNC", "BHLNC", "LHBNC")


def make_random_cache(layout, shape, dtype, device):
    """Returns a cache of `shape` [L, B, H, N, C]. Every bit is random, so it contains NaNs."""
    sizes = dict(zip("LBHNC", shape, strict=True))
    memory = torch.empty([sizes[axis] for axis in layout], dtype=dtype, device=device)
    memory.view(-1).view(torch.int64).random_(-(2**63), None)
    return memory.permute([layout.index(axis) for axis in "LBHNC"])


def view_as_bytes(cache):
    return cache.view(torch.uint8)


class Replica:
    """The connector of one engine, without vLLM. It has one [L, B, H, N, C] cache for each rank."""

    def __init__(self, daemon, pool_name, *caches, **create_options):
        self.caches = caches
        self.settings = PoolSettings(
            pool_name,
            block_tokens=caches[0].shape[3],
            block_bytes=caches[0][:, 0].numel() * caches[0].element_size(),
            devices=tuple(get_unique_name(cache.device) for cache in caches),
            max_tokens=16384,
            create_options=create_options,
        )
        self.client = daemon.connect()
        self.pool = self.settings.open_pool(self.client)
        self.copiers = [ShardCopier(self.pool, rank, cache) for rank, cache in enumerate(caches)]
        worker_ids = [copier.worker_id for copier in self.copiers]
        self.planner = TransferPlanner(self.pool, worker_ids, timeout_seconds=60)
        self.step_numbers = itertools.count(1)

    def close(self):
        for session in (self.planner, *self.copiers, self.client):
            session.close()

    def make_prompt(self, seed, block_count, media=()):
        block_tokens = self.settings.block_tokens
        tokens = np.arange(seed, seed + block_count * block_tokens, dtype=np.int32)
        return KeyedPrompt("model", tokens, block_tokens, media)

    def make_save(self, seed, blocks):
        return SaveRequest(self.make_prompt(seed, len(blocks)), blocks)

    def make_load(self, seed, blocks, first_block=0):
        """Looks up a prompt, which must hit, and returns its load."""
        prompt = self.make_prompt(seed, first_block + len(blocks))
        assert all(self.planner.look_up_pages(prompt))
        return LoadRequest(prompt, blocks, first_block)

    def plan_transfers(self, **requests):
        self.step = next(self.step_numbers)
        return self.planner.plan_transfers(self.step, **requests)

    def run_plan(self, plan, ranks=None):
        """Runs `plan` on `ranks`, or on all ranks."""
        for copier in self.copiers if ranks is None else [self.copiers[x] for x in ranks]:
            copier.save_blocks(plan.early_save)
            copier.load_blocks(plan.load)
            copier.save_blocks(plan.late_save)
            copier.signal_fence(plan.fence)

    def publish_saves(self):
        self.planner.publish_saves(self.step, wait=True)

    def run_step(self, **requests):
        """Plans, runs and publishes one step, and returns its plan."""
        if plan := self.plan_transfers(**requests):
            self.run_plan(plan)
        self.publish_saves()
        if self.caches[0].is_cuda:
            torch.cuda.synchronize()
        return plan

    def count_cached_blocks(self, seed, block_count):
        keys = self.make_prompt(seed, block_count).keys
        return self.pool.match(keys=keys, scope="model") // self.settings.block_tokens
