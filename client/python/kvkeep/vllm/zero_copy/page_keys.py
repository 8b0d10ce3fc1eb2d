"""Derives scopes and page keys from vLLM's block hashes."""

import bisect
import hashlib
import sys
import uuid
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from vllm.v1.core.kv_cache_utils import KVCacheBlock, get_group_id, make_block_hash_with_group_id
from vllm.v1.request import Request

from kvkeep.vllm.scopes import ScopeBuilder

# A request, its blocks in one group, and the number of tokens in a block of that group.
BlockRun = tuple[Request, list[KVCacheBlock], int]


class PageKeyBuilder:
    """Computes the keys under which blocks are acquired and published.

    A key is vLLM's hash and group id. vLLM identifies media by the client's uuid, so the key of a
    block at or after a media item also has a digest of the items' contents. A block that must not
    be shared gets a scope or a key that no other engine computes, and is still cached.

    Args:
        scopes: The source of scopes and media digests.
        hash_tokens: The number of tokens between two of a request's hashes.
        lookahead_tokens: The number of tokens after a block that its contents depend on.
        event_group_id: The group whose tokens the daemon needs for KV events, or None.
    """

    def __init__(
        self,
        scopes: ScopeBuilder,
        hash_tokens: int,
        lookahead_tokens: int,
        event_group_id: int | None,
    ) -> None:
        self._scopes = scopes
        self._hash_tokens, self._lookahead_tokens = hash_tokens, lookahead_tokens
        self.event_group_id = event_group_id
        self._private_id = uuid.uuid4()

    def add_request(self, request: Request) -> None:
        """Records a new request. It must be called for each one."""
        self._scopes.add_request(request)

    def disable_sharing(self, cause: str) -> None:
        """Makes all earlier pages unreachable for this engine, and its later pages private."""
        self._scopes.disable_sharing(cause)
        self._private_id = uuid.uuid4()

    def compute_scope(self, request: Request) -> str:
        """Returns the current scope of `request`."""
        return self._scopes.compute_scope(request) or f"vllm-private:{self._private_id}"

    def make_keys(
        self, request: Request, hashes: list[bytes], token_counts: list[int]
    ) -> list[bytes]:
        """Returns the keys for `hashes`, which cover the first `token_counts` of `request`."""
        if not request.mm_features:
            return hashes
        spans, token_limit = self._scopes.list_media_spans(request)
        # Each suffix applies to the blocks that depend on the token at its offset.
        suffixes = [(-1, b"")]
        for span in spans:
            digest = hashlib.sha256(suffixes[-1][1] + repr(span).encode()).digest()
            suffixes.append((span[0], digest))
        if token_limit < sys.maxsize:
            suffixes.append((token_limit, self._private_id.bytes))
        offsets = [offset for offset, _ in suffixes]
        return [
            block_hash
            + suffixes[bisect.bisect_left(offsets, count + self._lookahead_tokens) - 1][1]
            for block_hash, count in zip(hashes, token_counts, strict=True)
        ]

    def describe_tokens(self, request: Request, token_count: int) -> dict[str, Any]:
        """Returns the keyword arguments that give KV events to the first `token_count` tokens."""
        if self.event_group_id is None:
            return {}
        spans, _ = self._scopes.list_media_spans(request, for_events=True)
        media = [(x, min(n, token_count - x), id) for x, n, id in spans if x < token_count]
        return {"tokens": request.all_token_ids[:token_count], "media": media}

    def make_publications(self, runs: Iterable[BlockRun]) -> dict[str, list[Any]]:
        """Returns, by scope, the `publish_pages` entries of the blocks that still have a hash."""
        publications: defaultdict[str, list[Any]] = defaultdict(list)
        default_scope = None
        for request, blocks, block_tokens in runs:
            # Most requests have the same scope, which takes longer to compute than an entry.
            if request.lora_request or request.cache_salt or _has_private_input(request):
                scope = self.compute_scope(request)
            else:
                scope = default_scope = default_scope or self.compute_scope(request)
            publications[scope] += self._make_entries(request, blocks, block_tokens)
        return publications

    def _make_entries(
        self, request: Request, blocks: list[KVCacheBlock], block_tokens: int
    ) -> list[tuple[Any, ...]]:
        blocks = [block for block in blocks if block.block_hash is not None]
        if not blocks:
            return []
        group_id = get_group_id(blocks[0].block_hash)
        group_suffix = make_block_hash_with_group_id(b"", group_id)
        ends = [block.block_hash_num_tokens for block in blocks]
        begins = [(end - 1) // block_tokens * block_tokens for end in ends]
        keys = self.make_keys(request, [block.block_hash for block in blocks], ends)
        parent_hashes = [
            request.block_hashes[begin // self._hash_tokens - 1] + group_suffix if begin else b""
            for begin in begins
        ]
        parent_keys = self.make_keys(request, parent_hashes, begins)
        entries: list[tuple[Any, ...]] = [
            (key, parent_key if begin else None, block.block_id)
            for key, parent_key, begin, block in zip(keys, parent_keys, begins, blocks, strict=True)
        ]
        if group_id == self.event_group_id:
            spans, _ = self._scopes.list_media_spans(request, for_events=True)
            for index, (begin, end) in enumerate(zip(begins, ends, strict=True)):
                if end - begin == block_tokens:
                    media = [(x - begin, n, id) for x, n, id in spans if begin - n < x < end]
                    entries[index] += (request.all_token_ids[begin:end], media)
        return entries


def _has_private_input(request: Request) -> bool:
    return bool(request.resumable or request.prompt_embeds is not None)
