"""Parses the value of the key "kvkeep" in vLLM's `additional_config`."""

from dataclasses import dataclass, field, replace
from typing import Any

from kvkeep._adapters.pool_settings import make_replica_name, select_replica_events
from kvkeep.vllm.options import OPTION_NAME, check_options

_DERIVED_POOL_OPTIONS = ("config", "devices", "page_bytes", "page_tokens", "shape", "shards")


@dataclass(frozen=True)
class Settings:
    """The user's options. docs/guides/vllm.md describes them."""

    pool: str | None = None
    size: str | int | None = None
    replicas: int = 1
    pool_options: dict[str, Any] = field(default_factory=dict)
    runtime_dir: str | None = None
    timeout: float = 2.0
    weights: str | None = None

    def __post_init__(self) -> None:
        if self.replicas < 1:
            raise ValueError(f"kvkeep's replicas is {self.replicas}, but must be at least 1")
        if derived := [name for name in _DERIVED_POOL_OPTIONS if name in self.pool_options]:
            raise ValueError(
                f"kvkeep's pool_options cannot have {', '.join(derived)}, which kvkeep derives "
                "from vLLM's configuration"
            )
        if self.size is not None and self.pool_options.keys() & {"size", "pages"}:
            raise ValueError("kvkeep's size is set, so its pool_options cannot have size or pages")

    def select_replica(self, rank: int, local_rank: int) -> "Settings":
        """Returns the settings of the data-parallel replica `rank`, which is `local_rank` here."""
        return replace(
            self,
            pool=self.pool and make_replica_name(self.pool, local_rank),
            pool_options=select_replica_events(self.pool_options, rank),
        )

    @property
    def create_options(self) -> dict[str, Any]:
        """The user's keyword arguments of `Client.create_pool`."""
        return self.pool_options | ({} if self.size is None else {"size": self.size})


class AdditionalConfig(dict[str, Any]):
    """vLLM's `additional_config`, with kvkeep's item moved to an attribute.

    vLLM hashes the items for its compilation cache, and the settings do not affect compiled code.
    """

    kvkeep_settings: Settings


def extract_settings(additional_config: dict[str, Any]) -> AdditionalConfig:
    """Returns a copy of `additional_config`, or raises `ValueError` if a setting is invalid."""
    result = AdditionalConfig(additional_config)
    result.kvkeep_settings = _parse_settings(result.pop(OPTION_NAME))
    return result


def _parse_settings(options: object) -> Settings:
    if options is True:
        return Settings()
    if not isinstance(options, dict):
        raise ValueError(
            f'additional_config["{OPTION_NAME}"] is {options!r}, but must be true, false or a '
            "mapping of options"
        )
    return Settings(**check_options(options, {"replicas": (int,)}))
