"""Checks that vLLM has the internals that this package replaces, and replaces them."""

import contextlib
import dataclasses
import inspect
import pkgutil
from collections.abc import Iterator

import vllm

_SUPPORTED_VERSION = "0.36"

# Maps a module or class to the names that this package overrides, replaces or calls although they
# are private. Parentheses list the leading parameters that it passes or receives by position.
_REQUIRED_NAMES = {
    "vllm.config:SchedulerConfig": ["get_scheduler_cls"],
    "vllm.v1.core.block_pool:BlockHashToBlockMap": ["insert(key,block)", "pop(key,block_id)"],
    "vllm.v1.core.block_pool:BlockPool": [
        "_remove_cached_block_hashes(block)",
        "cache_full_blocks(request,blocks,num_cached_blocks,num_full_blocks,block_size)",
        "cache_partial_block(request,block,num_tokens,kv_cache_group_id,block_size)",
        "free_blocks(ordered_blocks,evict_first)",
        "get_new_blocks(num_blocks)",
        "get_num_free_blocks",
        "get_usage",
        "move_block_hashes(src_block,dst_block)",
        "reset_prefix_cache",
    ],
    "vllm.v1.core.kv_cache_coordinator": ["BlockPool"],
    "vllm.v1.core.kv_cache_coordinator:KVCacheCoordinator": ["get_num_blocks_to_allocate"],
    "vllm.v1.core.kv_cache_manager:KVCacheManager": [
        "allocate_slots(request)",
        "free(request)",
        "get_computed_blocks(request,max_cache_hit_length)",
        "get_num_cached_tokens(request)",
        "new_step_starts",
    ],
    "vllm.v1.core.kv_cache_utils:KVCacheBlock": ["block_hash", "block_hash_num_tokens", "ref_cnt"],
    "vllm.v1.core.sched.scheduler": ["KVCacheManager"],
    "vllm.v1.core.sched.scheduler:Scheduler": [
        "_free_cow_retained_blocks(blocks,fence_seq)",
        "_handle_blocked_waiting_request(request)",
        "_preempt_request(request)",
        "add_request(request)",
        "schedule",
        "shutdown",
        "update_from_output(scheduler_output,model_runner_output)",
    ],
    "vllm.v1.engine.core:EngineCore": [
        "_initialize_kv_caches",
        "add_lora(lora_request)",
        "add_request",
        "collective_rpc",
    ],
    "vllm.v1.executor.abstract:Executor": [
        "determine_available_memory",
        "get_supported_kv_cache_layouts",
    ],
    "vllm.v1.worker.gpu_worker": ["request_memory(init_snapshot,cache_config)"],
    "vllm.v1.worker.gpu_worker:Worker": [
        "determine_available_memory",
        "execute_model(scheduler_output)",
        "init_device",
        "initialize_from_config(kv_cache_config)",
        "load_model",
        "sample_tokens(grammar_output)",
        "shutdown",
    ],
    "vllm.v1.worker.utils": ["_allocate_kv_cache_buffer(raw_size,device)"],
}


def check_version() -> None:
    """Raises `RuntimeError` unless vLLM is the release that this package was written for."""
    if not vllm.__version__.startswith(f"{_SUPPORTED_VERSION}."):
        raise RuntimeError(
            f"kvkeep supports vLLM {_SUPPORTED_VERSION}, but vLLM {vllm.__version__} is installed"
        )


def check_names() -> None:
    """Raises `RuntimeError` if a required name is missing or has other parameters."""
    for owner_name, declarations in _REQUIRED_NAMES.items():
        for declaration in declarations:
            if mismatch := _find_mismatch(owner_name, declaration):
                raise RuntimeError(
                    f"kvkeep requires {owner_name}.{declaration}, but in this build of vLLM "
                    f"{vllm.__version__} {mismatch}"
                )


def _find_mismatch(owner_name: str, declaration: str) -> str | None:
    name, _, parameters = declaration.rstrip(")").partition("(")
    try:
        value = getattr(pkgutil.resolve_name(owner_name), name)
    except (ImportError, AttributeError):
        return "it does not exist"
    if not parameters:
        return None
    expected = parameters.split(",")
    actual = [x for x in inspect.signature(value).parameters if x != "self"]
    return None if actual[: len(expected)] == expected else f"its parameters are {actual}"


@contextlib.contextmanager
def replace_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """Replaces an attribute of a module, or a method of an instance, until the context exits."""
    attributes = vars(owner)
    original = attributes.get(name, dataclasses.MISSING)
    attributes[name] = value
    try:
        yield
    finally:
        if original is dataclasses.MISSING:
            del attributes[name]
        else:
            attributes[name] = original
