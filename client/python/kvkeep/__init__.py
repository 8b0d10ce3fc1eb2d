"""A KV cache in GPU memory that outlives engine processes. The entry point is `connect`."""

from kvkeep import ops
from kvkeep._core import (
    BadExport,
    BadIndex,
    Batch,
    Client,
    Error,
    OutOfPages,
    PendingPages,
    Plan,
    Pool,
    Sequence,
    Step,
    Tensor,
    Worker,
    WrongType,
    as_tensor,
    connect,
)

__all__ = [
    "BadExport",
    "BadIndex",
    "Batch",
    "Client",
    "Error",
    "OutOfPages",
    "PendingPages",
    "Plan",
    "Pool",
    "Sequence",
    "Step",
    "Tensor",
    "Worker",
    "WrongType",
    "as_tensor",
    "connect",
    "ops",
]
