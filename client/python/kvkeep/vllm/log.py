"""The logger of kvkeep's vLLM modules."""

import logging

# `logger` is a child of vLLM's logger, so it uses vLLM's handlers.
logger = logging.getLogger("vllm.kvkeep")
