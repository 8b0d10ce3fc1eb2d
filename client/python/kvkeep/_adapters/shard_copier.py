"""Copies between an engine's blocks and one rank's shard of a pool. Requires PyTorch."""

from collections.abc import Iterable
from contextlib import suppress

import torch

import kvkeep
from kvkeep import ops
from kvkeep._adapters.transfer_plan import Transfer

# A transfer copies bytes, so a cache is viewed as a type of the same size that kvkeep supports.
_TYPES_BY_SIZE = {1: torch.uint8, 2: torch.float16, 4: torch.int32, 8: torch.int64}


class ShardCopier:
    """A rank's session with a pool. `caches` are the engine's [blocks, ...] tensors.

    All work is queued on the current stream.
    """

    def __init__(self, pool: kvkeep.Pool, rank: int, caches: Iterable[torch.Tensor]) -> None:
        self._pool = pool
        self._caches = [cache.view(_TYPES_BY_SIZE[cache.itemsize]) for cache in caches]
        self._worker = pool.attach(shard=rank)
        self.worker_id = self._worker.id
        if pool.opaque:
            self._pages = [self._worker.get_page_buffer()]
        else:
            layers = map(self._worker.pages, range(pool.num_layers))
            self._pages = [x for y in layers for x in (y if isinstance(y, tuple) else [y])]

    def check_connection(self) -> None:
        if all(worker.id != self.worker_id for worker in self._pool.workers()):
            raise ConnectionError(
                f"the daemon has detached worker {self.worker_id} from pool {self._pool.name}"
            )

    def close(self) -> None:
        self._pages = []
        with suppress(kvkeep.Error):  # The daemon may have exited.
            self._worker.detach()

    def save_blocks(self, transfer: Transfer) -> None:
        if transfer.blocks:
            ops.transfer_blocks(self._caches, self._pages, transfer.blocks, transfer.pages)

    def load_blocks(self, transfer: Transfer) -> None:
        if transfer.blocks:
            ops.transfer_blocks(self._pages, self._caches, transfer.pages, transfer.blocks)

    def signal_fence(self, fence: int) -> None:
        device = self._caches[0].device
        stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None
        self._worker.signal_fence(fence, stream)
