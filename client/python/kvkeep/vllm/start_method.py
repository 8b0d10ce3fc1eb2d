"""Selects how vLLM starts its processes."""

import os

from kvkeep._core import _has_process_connected
from kvkeep.vllm.log import logger

_VARIABLE = "VLLM_WORKER_MULTIPROC_METHOD"


def prevent_fork_after_connect() -> None:
    """Makes vLLM spawn its processes if a fork of this process could not connect to the daemon.

    vLLM makes the same change if CUDA has been initialized.
    """
    if _has_process_connected() and os.environ.get(_VARIABLE) != "spawn":
        logger.warning("kvkeep: setting %s to spawn, because this process has connected", _VARIABLE)
        os.environ[_VARIABLE] = "spawn"
