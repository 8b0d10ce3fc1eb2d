"""Runs vLLM's initialization once in the fork server, instead of at each engine's startup."""

import gc
import importlib

from transformers.conversion_mapping import get_checkpoint_conversion_mapping

_LAZILY_IMPORTED_MODULES = (
    "vllm.entrypoints.llm",
    "vllm.entrypoints.common.cli_args",
    "vllm.model_executor.models.transformers",
    "vllm.v1.worker.cpu.standalone_model_runner",
    "vllm.v1.worker.cpu_worker",
    "compressed_tensors",
    "transformers.generation.continuous_batching",
    "transformers.models.llama.modeling_llama",
    "triton.experimental.gluon",
)

for module_name in _LAZILY_IMPORTED_MODULES:
    importlib.import_module(module_name)
get_checkpoint_conversion_mapping("llama")  # The first call builds the table for all models.
# An engine runs seven full garbage collections at startup. `freeze` excludes imported objects.
gc.freeze()
