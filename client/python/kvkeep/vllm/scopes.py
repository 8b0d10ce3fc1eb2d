"""Computes a scope from everything but the tokens that determines the bytes of a block.

The scheduler has no reference to the model, and vLLM repacks some weights outside its parameters.
Weights are therefore identified by their source: a Hub commit, or the contents of a directory.
"""

import hashlib
import json
import sys
import uuid
from pathlib import Path
from typing import Any

import torch
import vllm
from vllm.config import LoadConfig, ModelConfig, VllmConfig
from vllm.config.utils import get_compile_factors
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform
from vllm.v1.request import Request

from kvkeep._adapters.directory_digest import compute_directory_digest, is_unchanged_since
from kvkeep.vllm.engine_core import find_engine_core, observe_method
from kvkeep.vllm.log import logger
from kvkeep.vllm.media import MediaHasher

# These methods have no KV cache, so they do not affect the bytes of a block.
CACHELESS_SPECULATION_METHODS = ("ngram", "ngram_gpu", "suffix")

# These load formats read the model's own checkpoint files.
_CHECKPOINT_LOAD_FORMATS = (
    *("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "mistral", "pt"),
    *("runai_streamer", "sharded_state"),
)

_MAX_MEDIA_DIGEST_BYTES = 256


def _hash_json(*properties: object) -> str:
    return hashlib.sha256(json.dumps(properties, sort_keys=True).encode()).hexdigest()


def compute_layout_digest(config: VllmConfig, caches: dict[str, torch.Tensor]) -> str:
    """Returns a digest of the layout and the scales of a rank's [blocks, ...] `caches`."""
    properties: list[object] = [str(current_platform.get_device_capability())]
    for name, cache in caches.items():
        layer = config.compilation_config.static_forward_context[name]
        scales = [getattr(layer, scale, None) for scale in ("_k_scale", "_v_scale")]
        properties += [
            name,
            layer.get_attn_backend().get_name(),
            getattr(layer, "isa", None),
            str(cache.dtype),
            cache.shape[1:],
            sorted(range(cache.ndim), key=cache.stride),
            [scale.tolist() for scale in scales if scale is not None],
        ]
    return _hash_json(properties)


def _identify_weights(
    config: VllmConfig, model: ModelConfig, load: LoadConfig, started_ns: int
) -> str:
    """Returns a string that identifies the weights of `model`, or raises `ValueError`."""
    if config.parallel_config.worker_extension_cls:
        cause = "a worker extension may change them"
    elif load.load_format not in _CHECKPOINT_LOAD_FORMATS:
        cause = f"their load format is {load.load_format}"
    elif model.model_weights:
        cause = f"they come from {model.model_weights}"
    elif commit := getattr(model.revision, "resolved", None):
        return f"commit {commit}"
    elif not Path(model.model).is_dir():
        cause = f"{model.model} is neither a directory nor a Hub commit"
    elif digest := compute_directory_digest(Path(model.model), started_ns):
        return f"files {digest}"
    else:
        logger.warning("kvkeep: sharing no prefix, because %s changed during startup", model.model)
        return f"unknown {uuid.uuid4()}"
    raise ValueError(
        f'kvkeep cannot identify the weights: {cause}. Set its option "weights" to a name that '
        "changes whenever they do"
    )


def _describe_model(model: ModelConfig, load: LoadConfig) -> dict[str, Any]:
    properties: dict[str, Any] = model.compile_factors()
    for location in ("model", "model_weights", "revision"):
        del properties[location]
    if media := model.multimodal_config:
        properties["media"] = get_compile_factors(media, {"mm_shm_cache_buffer_name"})
    return properties | {"load": [load.load_format, load.ignore_patterns]}


def _describe_engine(config: VllmConfig, weights_name: str | None, started_ns: int) -> object:
    def identify_weights(model: ModelConfig, load: LoadConfig) -> str:
        if weights_name:
            return f"named {weights_name}"
        return _identify_weights(config, model, load, started_ns)

    properties = {
        "vllm": vllm.__version__,
        "weights": identify_weights(config.model_config, config.load_config),
        "model": _describe_model(config.model_config, config.load_config),
        "cache": config.cache_config.cache_dtype,
        "tensor parallel": config.parallel_config.tensor_parallel_size,
    }
    speculation = config.speculative_config
    if speculation and speculation.method not in CACHELESS_SPECULATION_METHODS:
        properties["speculation"] = [
            speculation.method,
            speculation.num_speculative_tokens,
            speculation.parallel_drafting,
            speculation.draft_tensor_parallel_size,
            speculation.kv_cache_dtype,
        ]
        if draft := speculation.draft_model_config:
            load = speculation.draft_load_config or config.load_config
            properties["draft"] = _describe_model(draft, load)
            # The layers for multi-token prediction are in the target model's checkpoint.
            if draft.model != config.model_config.model:
                properties["draft weights"] = identify_weights(draft, load)
    return properties


class ScopeBuilder:
    """Computes the scope and the media spans of each request.

    For an engine with LoRA, it must be created during the constructor of vLLM's engine core.

    Args:
        config: The engine's configuration.
        block_count: The number of blocks in the engine's cache.
        weights_name: The user's identifier for the weights, which replaces the derived one.
        properties: JSON values that also determine the keys or the bytes of pages.

    Raises:
        ValueError: The weights have no identifier.
    """

    def __init__(
        self,
        config: VllmConfig,
        block_count: int,
        weights_name: str | None = None,
        properties: object = None,
    ) -> None:
        self._config = config
        # vLLM derives `instance_id` from the time, before it reads any weights.
        self._started_ns = int(config.instance_id)
        self._engine_digest = _hash_json(
            _describe_engine(config, weights_name, self._started_ns), properties
        )
        self.layout_digests: list[str] = []  # The `compute_layout_digest` result of each rank.
        self._is_disabled = self._has_logged_bypass = False
        # Maps each LoRA id to its first source and its digest, which is None if it is uncacheable.
        self._adapters: dict[int, tuple[tuple[str, bool], str | None]] = {}
        if config.lora_config:
            # `add_lora` can replace an id's weights while requests with the old path are running.
            observe_method(find_engine_core(), "add_lora", self._identify_adapter)
        self._media_hasher = MediaHasher(config, block_count)

    def add_request(self, request: Request) -> None:
        """Records the adapter and media of `request`. Call it for every request, on arrival."""
        if request.lora_request:
            self._identify_adapter(request.lora_request)
        if request.mm_features:
            self._media_hasher.get_digests(request)

    def disable_pool(self, reason: str) -> None:
        """Makes `compute_scope` return None for all later requests."""
        if not self._is_disabled:
            logger.warning("kvkeep: this engine neither loads nor saves prefixes: %s", reason)
        self._is_disabled = True

    def disable_sharing(self, cause: str) -> None:
        """Switches to a random scope, which no other engine and no earlier request has."""
        logger.warning("kvkeep: %s, so this engine shares no prefix until it restarts", cause)
        self._engine_digest = str(uuid.uuid4())

    def compute_scope(self, request: Request) -> str | None:
        """Returns the scope of `request`, or None if it must not use the pool."""
        if self._is_disabled:
            return None
        if request.prompt_embeds is not None or request.resumable:
            if not self._has_logged_bypass:
                logger.warning(
                    "kvkeep: requests with prompt embeddings or streaming input bypass the pool"
                )
            self._has_logged_bypass = True
            return None
        scope = f"vllm:{_hash_json(self._engine_digest, self.layout_digests)}"
        if request.lora_request:
            if (adapter := self._identify_adapter(request.lora_request)) is None:
                return None
            scope += f"/lora:{adapter}"
        return f"{scope}/salt:{_hash_json(request.cache_salt)}" if request.cache_salt else scope

    def _identify_adapter(self, lora_request: LoRARequest) -> str | None:
        """Returns a digest of the adapter, or None if the ranks may have loaded other contents.

        Ranks read an adapter at times that the scheduler cannot observe, and cache it by its id. An
        id is therefore cacheable only while every use of it has named the same unchanged files.
        """
        lora_id, path = lora_request.lora_int_id, lora_request.lora_path
        directory, source = Path(path).expanduser(), (path, lora_request.is_3d_lora_weight)
        first_source, digest = self._adapters.get(lora_id, (source, ""))
        if digest is None:
            return None
        if source != first_source or not is_unchanged_since(directory, self._started_ns):
            logger.warning(
                "kvkeep: not caching LoRA %d: %r is not its first path, is not a directory, or "
                "changed after vLLM started",
                lora_id,
                path,
            )
            digest = None
        elif not digest:
            files_digest = compute_directory_digest(directory, self._started_ns)
            factors = self._config.lora_config.compile_factors()
            digest = files_digest and _hash_json(
                files_digest, factors, lora_request.is_3d_lora_weight
            )
        self._adapters[lora_id] = first_source, digest
        return digest

    def list_media_spans(
        self, request: Request, for_events: bool = False
    ) -> tuple[list[tuple[int, int, str]], int]:
        """Returns the (offset, length, digest) of the media items, and a token limit.

        Tokens from the limit on must not use the pool, because an item there has no digest. With
        `for_events`, the first line of a digest is vLLM's identifier, which routers expect.
        """
        spans: list[tuple[int, int, str]] = []
        end = 0
        digests = self._media_hasher.get_digests(request) if request.mm_features else []
        for item, digest in zip(request.mm_features, digests, strict=True):
            begin = item.mm_position.offset
            if digest is None or begin < end:
                # If two items overlap, the keys of the first depend on the second.
                limit = begin if begin >= end else spans.pop()[0]
                return spans, limit
            end = begin + item.mm_position.length
            prefixed_digest = f"{item.identifier}\n{digest}"
            if for_events and len(prefixed_digest.encode()) <= _MAX_MEDIA_DIGEST_BYTES:
                digest = prefixed_digest
            spans.append((begin, item.mm_position.length, digest))
        return spans, sys.maxsize
