"""Identifies images, audio and video by the tensors that the encoder receives.

vLLM's own hash is unsuitable: it is derived from the client's `uuid` if there is one, and with
processor options it is then indistinguishable from a content hash.
"""

from collections import OrderedDict
from weakref import WeakKeyDictionary

from vllm.config import VllmConfig
from vllm.multimodal.hasher import MultiModalHasher
from vllm.multimodal.inputs import MultiModalFeatureSpec
from vllm.v1.request import Request

# An upper bound of the number of items in vLLM's cache of encoder outputs.
_MAX_ENCODER_CACHE_ITEMS = 65536


class MediaHasher:
    """Computes a content digest for each multimodal item. Every request must be hashed."""

    def __init__(self, config: VllmConfig, block_count: int) -> None:
        self._config = media = config.model_config.multimodal_config
        # With a shared-memory cache or a remote encoder, the scheduler does not have the tensors.
        self._lacks_tensors = config.ec_transfer_config is not None or bool(
            media and media.mm_processor_cache_gb and media.mm_processor_cache_type == "shm"
        )
        self._request_digests: WeakKeyDictionary[Request, list[str | None]] = WeakKeyDictionary()
        # An LRU map from vLLM's hash to the content digest, which is None if it is ambiguous.
        self._digests_by_hash: OrderedDict[str, str | None] = OrderedDict()
        self._capacity = block_count + _MAX_ENCODER_CACHE_ITEMS

    def get_digests(self, request: Request) -> list[str | None]:
        """Returns the digest of each item, or None where vLLM might use other contents."""
        items = request.mm_features
        if request not in self._request_digests:
            self._request_digests[request] = [self._hash_item(item) for item in items]
        return [
            digest if self._digests_by_hash.get(item.mm_hash) == digest else None
            for item, digest in zip(items, self._request_digests[request], strict=False)
        ]

    def _hash_item(self, item: MultiModalFeatureSpec) -> str | None:
        digest: str | None = None
        if not (self._lacks_tensors or item.data is None or item.is_metadata_only):
            tensors = {item.modality: item.data.get_data()}
            digest = MultiModalHasher.hash_kwargs(self._config.mm_hasher_algorithm, **tensors)
            # vLLM caches encoder outputs and blocks by `mm_hash`, so after two different contents
            # have had the same `mm_hash`, vLLM may use either content.
        is_consistent = self._digests_by_hash.pop(item.mm_hash, digest) == digest
        self._digests_by_hash[item.mm_hash] = digest if is_consistent else None
        if len(self._digests_by_hash) > self._capacity:
            self._digests_by_hash.popitem(last=False)
        return digest
