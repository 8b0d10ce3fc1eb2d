"""Derives page keys from a prompt's tokens and media."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

# The offset and the length of a media item's placeholder tokens, and the item's digest.
MediaSpan = tuple[int, int, str]


class KeyedPrompt:
    """A token sequence, and a key for each of its full blocks.

    A key is a SHA-256 chain over the tokens and the media up to the end of its block. `media` is
    sorted by offset, and its spans do not overlap.
    """

    def __init__(
        self,
        scope: str,
        tokens: NDArray[np.int32],
        block_tokens: int,
        media: Sequence[MediaSpan] = (),
    ) -> None:
        self.scope, self.tokens, self.media = scope, tokens, media
        self._block_tokens = block_tokens
        self._block_media: dict[int, list[MediaSpan]] = {}
        for offset, length, digest in media:
            for index in range(offset // block_tokens, -(-(offset + length) // block_tokens)):
                span = (offset - index * block_tokens, length, digest)
                self._block_media.setdefault(index, []).append(span)
        self.keys: list[bytes] = []
        data, block_bytes, key = tokens.tobytes(), block_tokens * tokens.itemsize, bytes(32)
        for index in range(len(tokens) // block_tokens):
            block = data[index * block_bytes : (index + 1) * block_bytes]
            if index in self._block_media:
                block += repr(self._block_media[index]).encode()
            key = hashlib.sha256(key + block).digest()
            self.keys.append(key)

    def make_event_keywords(self, block_count: int) -> dict[str, Any]:
        """Returns the `tokens` and `media` of `acquire_pages` for the first `block_count` keys."""
        end = block_count * self._block_tokens
        media = [(x, min(length, end - x), digest) for x, length, digest in self.media if x < end]
        return {"tokens": self.tokens[:end], "media": media}

    def make_entry(self, index: int, page: int, for_events: bool) -> Any:
        """Returns the `publish_pages` entry that publishes `page` as block `index`."""
        entry = (self.keys[index], self.keys[index - 1] if index else None, page)
        if not for_events:
            return entry
        tokens = self.tokens[index * self._block_tokens : (index + 1) * self._block_tokens]
        return (*entry, tokens, self._block_media.get(index))
