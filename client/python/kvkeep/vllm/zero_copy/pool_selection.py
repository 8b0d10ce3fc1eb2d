"""Names, sizes, creates and validates the pool of an engine."""

import hashlib
from dataclasses import dataclass
from typing import Any

import kvkeep
from kvkeep._adapters.devices import find_shard_devices
from kvkeep.pools import open_pool
from kvkeep.vllm.zero_copy.settings import Settings

# An estimate of a process's CUDA context and libraries, which vLLM's profile does not include.
PROCESS_OVERHEAD_BYTES = 1 << 30


@dataclass(frozen=True)
class PageFormat:
    """An engine's requirements of a pool."""

    page_bytes: int
    page_tokens: int
    devices: tuple[str, ...]  # The `DeviceStatus.unique_name` of each rank's device.
    description: str  # The layout and the data types of a page.

    def make_pool_name(self) -> str:
        """Returns a name that only engines with the same format compute."""
        return f"vllm-{hashlib.sha256(repr(self).encode()).hexdigest()[:12]}"


@dataclass(frozen=True)
class MemoryProfile:
    """The result of vLLM's memory profiling on one rank."""

    cache_bytes: int  # vLLM's budget for its own cache.
    engine_bytes: int = 0  # The size of the weights, the activations and the CUDA graphs.
    missing_bytes: int = 0  # The part of vLLM's whole budget that other processes have allocated.

    def count_missing_bytes(self, replica_count: int) -> int:
        """Returns `missing_bytes` without the memory that is reserved for the other replicas."""
        return max(self.missing_bytes - self._count_reserved_bytes(replica_count), 0)

    def compute_cache_bytes(self, replica_count: int) -> int:
        """Returns the cache size with which `replica_count` such engines fit on the device."""
        missing_bytes = self.count_missing_bytes(replica_count)
        if missing_bytes:
            missing_bytes += PROCESS_OVERHEAD_BYTES
        return self.cache_bytes - self._count_reserved_bytes(replica_count) - missing_bytes

    def _count_reserved_bytes(self, replica_count: int) -> int:
        if not self.engine_bytes:
            return 0
        return (replica_count - 1) * (self.engine_bytes + PROCESS_OVERHEAD_BYTES)


def describe_idle_pools(client: kvkeep.Client, devices: tuple[str, ...]) -> str | None:
    """Returns advice that lists the pools on `devices` that no engine uses, or None."""
    names = {x.name for x in client.status().devices if x.unique_name in devices}
    statuses = (client.pool(name).describe() for name in client.pools())
    idle_pools = [
        f"{status.info.name} ({status.memory_bytes / 2**30:.1f} GiB)"
        for status in statuses
        if not status.workers and names.intersection(status.info.devices)
    ]
    if not idle_pools:
        return None
    return (
        f"kvkeep holds memory on this device in pools that no engine uses: {', '.join(idle_pools)}."
        " Free it with `kvkeep pool delete NAME`"
    )


class PoolSelector:
    """Finds or creates the pool for `page_format`. Its methods raise `ValueError` on a mismatch."""

    def __init__(self, client: kvkeep.Client, settings: Settings, page_format: PageFormat) -> None:
        self._client, self._settings, self._format = client, settings, page_format
        self._name = settings.pool or page_format.make_pool_name()
        self._shard_devices = find_shard_devices(client, page_format.devices)

    def find_pool(self) -> kvkeep.Pool | None:
        """Returns the pool, or None if it does not exist."""
        if self._name not in self._client.pools():
            return None
        return self._check_pool(self._client.pool(self._name))

    def create_pool(self, **options: Any) -> kvkeep.Pool:
        """Creates the pool with the user's options and `options`, unless another engine has."""
        options |= self._settings.create_options
        options |= {
            "page_bytes": self._format.page_bytes,
            "page_tokens": self._format.page_tokens,
            "shards": len(self._shard_devices),
            "devices": self._shard_devices,
        }
        try:
            return self._check_pool(open_pool(self._client, self._name, None, **options))
        except kvkeep.Error as error:
            if error.code == "RESOURCE_EXHAUSTED" and (advice := self._describe_idle_pools()):
                raise ValueError(f"cannot create pool {self._name}: {error}. {advice}") from error
            raise

    def compute_pool_bytes(self, profiles: list[MemoryProfile]) -> list[int]:
        """Returns the default size of the pool for each rank."""
        replica_count = self._settings.replicas
        missing_bytes = max(x.count_missing_bytes(replica_count) for x in profiles)
        if missing_bytes and (advice := self._describe_idle_pools()):
            raise ValueError(
                f"cannot create pool {self._name}: {missing_bytes / 2**30:.1f} GiB of vLLM's "
                f'memory budget is in use. {advice}, or set kvkeep\'s option "size"'
            )
        return [x.compute_cache_bytes(replica_count) for x in profiles]

    def _describe_idle_pools(self) -> str | None:
        return describe_idle_pools(self._client, self._format.devices)

    def _check_pool(self, pool: kvkeep.Pool) -> kvkeep.Pool:
        info = pool.info
        requirements = {
            "opaque": (info.opaque, True),
            "page_bytes": (info.page_bytes, self._format.page_bytes),
            "page_tokens": (info.page_tokens, self._format.page_tokens),
            "devices": (list(info.devices), self._shard_devices),
        }
        for name, (actual, expected) in requirements.items():
            if actual != expected:
                raise ValueError(
                    f"pool {self._name} has {name} {actual}, but this engine requires {expected}; "
                    'delete the pool, or change or omit kvkeep\'s option "pool"'
                )
        return pool
