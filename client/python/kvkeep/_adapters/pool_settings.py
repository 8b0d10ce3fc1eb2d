"""Opens or creates a pool whose pages can store copies of an engine's blocks."""

import operator
from dataclasses import dataclass, field, replace
from typing import Any

import kvkeep
from kvkeep._adapters.devices import find_shard_devices
from kvkeep.pools import open_pool

_PAGE_ALIGNMENT_BYTES = 16
_GEOMETRY_OPTIONS = (
    *("config", "devices", "dtype", "max_tokens", "page_bytes", "page_tokens", "rope_mode"),
    *("shape", "shards"),
)


def make_replica_name(name: str, local_rank: int) -> str:
    """Returns the pool name of the data-parallel replica that is `local_rank` on this host."""
    return f"{name}-dp{local_rank}" if local_rank else name


def select_replica_events(create_options: dict[str, Any], rank: int) -> dict[str, Any]:
    """Returns `create_options` with only the event streams of replica `rank`, if it has any."""
    streams = create_options.get("events")
    if not isinstance(streams, list):
        return create_options
    own_streams = [x for x in streams if x.get("data_parallel_rank", 0) == rank]
    return create_options | {"events": own_streams or streams}


@dataclass(frozen=True)
class PoolSettings:
    """The name of a pool, the engine's requirements of it, and the options that create it."""

    name: str
    block_tokens: int
    block_bytes: int  # The size of one block in all layers of one rank.
    devices: tuple[str, ...]  # The `get_unique_name` result of each rank's device.
    max_tokens: int
    # Keyword arguments of `create_pool`. The pool is created only if they include a size.
    create_options: dict[str, Any] = field(default_factory=dict)
    runtime_dir: str | None = None
    timeout_seconds: float = 2.0

    def __post_init__(self) -> None:
        if reserved := [name for name in _GEOMETRY_OPTIONS if name in self.create_options]:
            raise ValueError(
                f"kvkeep's pool_options cannot have {', '.join(reserved)}: the connector derives "
                "the pool's geometry from the engine's configuration"
            )

    def select_replica(self, rank: int, local_rank: int) -> "PoolSettings":
        """Returns the settings of the data-parallel replica `rank`, which is `local_rank` here.

        Replicas are on different GPUs, so each has its own pool, with its own event streams.
        """
        if "cpu" in self.devices:
            return self
        options = select_replica_events(self.create_options, rank)
        return replace(self, name=make_replica_name(self.name, local_rank), create_options=options)

    def open_pool(self, client: kvkeep.Client) -> kvkeep.Pool:
        """Returns the pool. Raises `ValueError` if it does not meet the engine's requirements."""
        devices = find_shard_devices(client, self.devices)
        if self.create_options.keys() & {"size", "pages"}:
            options = self.create_options | {
                "page_bytes": self.block_bytes + -self.block_bytes % _PAGE_ALIGNMENT_BYTES,
                "page_tokens": self.block_tokens,
                "shards": len(devices),
                "devices": devices,
            }
            pool = open_pool(client, self.name, None, **options)
        else:
            pool = client.pool(self.name)
        info = pool.info
        requirements: dict[str, tuple[Any, Any, Any]] = {
            "tokens per page": (info.page_tokens, operator.eq, self.block_tokens),
            "bytes per page": (info.page_bytes, operator.ge, self.block_bytes),
            "shards": (pool.shards, operator.eq, len(devices)),
            "as its devices": (list(info.devices), operator.eq, devices),
            "windowed layers": (sum(x.window_tokens > 0 for x in info.layers), operator.eq, 0),
        }
        if not info.opaque:
            requirements["max tokens"] = (info.max_tokens, operator.ge, self.max_tokens)
        for description, (actual, compare, required) in requirements.items():
            if not compare(actual, required):
                raise ValueError(
                    f"pool {self.name} has {actual} {description}, but this engine requires "
                    f'{required}; set another "pool" and its "size"'
                )
        return pool
