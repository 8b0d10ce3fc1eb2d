"""The `vllm.general_plugins` entry point, which vLLM calls in each of its processes.

Both hooks only call vLLM's own method, unless the configuration selects kvkeep.
"""

import functools
from typing import Any

from kvkeep.vllm.options import OPTION_NAME
from kvkeep.vllm.start_method import prevent_fork_after_connect


def _is_enabled(additional_config: object) -> bool:
    """Returns whether vLLM's `additional_config` selects a pool as the KV cache."""
    return (
        isinstance(additional_config, dict)
        and additional_config.get(OPTION_NAME, False) is not False
    )


@functools.cache
def register_hooks() -> None:
    """Wraps the creation of vLLM's configuration and of its KV cache. Later calls do nothing."""
    from vllm.engine.arg_utils import EngineArgs
    from vllm.v1.engine.core import EngineCore

    create_vllm_config = EngineArgs.create_engine_config

    @functools.wraps(create_vllm_config)
    def create_engine_config(arguments: EngineArgs, *args: Any, **kwargs: Any) -> Any:
        create_config = functools.partial(create_vllm_config, arguments, *args, **kwargs)
        if _is_enabled(getattr(arguments, "additional_config", None)):
            from kvkeep.vllm.zero_copy import engine_config

            prevent_fork_after_connect()
            return engine_config.create_config(arguments, create_config)
        config = create_config()
        if getattr(config.kv_transfer_config, "kv_connector", None) == "KvkeepConnector":
            prevent_fork_after_connect()
        return config

    EngineArgs.create_engine_config = create_engine_config

    # A vLLM without this method must still start without kvkeep. With it, `create_config` raises.
    initialize_vllm_caches = getattr(EngineCore, "_initialize_kv_caches", None)
    if initialize_vllm_caches is None:
        return

    @functools.wraps(initialize_vllm_caches)
    def initialize_kv_caches(core: EngineCore, *args: Any, **kwargs: Any) -> Any:
        initialize_caches = functools.partial(initialize_vllm_caches, core, *args, **kwargs)
        additional_config = getattr(core.vllm_config, "additional_config", None)
        if _is_enabled(additional_config):
            raise ValueError("kvkeep requires a VllmConfig from EngineArgs.create_engine_config")
        if not hasattr(additional_config, "kvkeep_settings"):
            return initialize_caches()
        from kvkeep.vllm.zero_copy.startup import EngineStartup

        return EngineStartup(core.vllm_config, core.model_executor).initialize_caches(
            initialize_caches
        )

    EngineCore._initialize_kv_caches = initialize_kv_caches
