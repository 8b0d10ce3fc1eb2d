"""The vLLM integrations: a pool as vLLM's KV cache, and `KvkeepConnector`, which copies blocks."""

# `plugin` and `zero_copy` make a pool vLLM's KV cache. The connector is `connector`, `scheduler`,
# `scheduler_session`, `worker`, `metadata` and `settings`. Both use the other modules.
from typing import Any

from kvkeep.vllm.start_method import prevent_fork_after_connect


def __getattr__(name: str) -> Any:
    # The import is deferred, because vLLM imports `plugin` in every process.
    if name != "KvkeepConnector":
        raise AttributeError(f"kvkeep.vllm has no attribute {name!r}; it exports KvkeepConnector")
    from kvkeep.vllm.connector import KvkeepConnector

    # vLLM looks the connector up while it builds its configuration, before it starts any process.
    prevent_fork_after_connect()
    return KvkeepConnector
