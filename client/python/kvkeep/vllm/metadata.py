"""The messages that vLLM transmits between its scheduler's connector and its ranks' connectors."""

from collections.abc import Sequence
from dataclasses import dataclass

from vllm.distributed.kv_transfer.kv_connector.v1 import base

from kvkeep._adapters.transfer_plan import TransferPlan


@dataclass
class HandshakeMetadata(base.KVConnectorHandshakeMetadata):  # type: ignore[misc]
    """The message that each rank sends at startup, and when it resumes from vLLM's sleep mode."""

    layout_digest: str
    device: str  # The `get_unique_name` result of the rank's device.
    uncacheable_reason: str | None
    has_prefix_caching: bool  # A layer's constructor can disable prefix caching in one rank.


@dataclass
class StepMetadata(base.KVConnectorMetadata):  # type: ignore[misc]
    """The message that the scheduler sends to all ranks with each engine step."""

    step_number: int
    plan: TransferPlan | None
    failed_blocks: list[int]  # The destination blocks of loads that could not be planned.
    # A worker can be bound to only one lease, so ranks replace the workers of a lease that ended.
    retired_worker_ids: Sequence[int]


@dataclass
class WorkerMetadata(base.KVConnectorWorkerMetadata):  # type: ignore[misc]
    """The message that the ranks return after each engine step."""

    step_number: int
    # Maps each rank to its worker id, which is None while the rank is not attached to the pool.
    worker_ids: dict[int, int | None]

    def aggregate(self, other: "WorkerMetadata") -> "WorkerMetadata":
        return WorkerMetadata(
            min(self.step_number, other.step_number), self.worker_ids | other.worker_ids
        )
