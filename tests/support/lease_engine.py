"""Writes and verifies leased pages. A page's bytes are a function of its key and its shard."""

import numpy as np

from support.arrays import create_backend
from support.opaque_pools import make_entries, view_pages
from support.page_contents import compute_page_bytes


class LeaseEngine:
    """Leases the pages of `pool`, with one worker for each shard. It uses no fences."""

    def __init__(self, pool):
        self.pool = pool
        self.workers = [pool.attach(shard=shard) for shard in range(len(pool.info.devices))]
        self.buffers = [view_pages(worker) for worker in self.workers]
        self.backend = create_backend(self.workers[0].device)

    def publish_keys(self, keys, scope="s", tokens=None):
        """Writes and publishes a chain of `keys`, and returns its pages, which stay leased."""
        pages = self.pool.allocate_pages(len(keys))
        for shard, buffer in enumerate(self.buffers):
            for key, page in zip(keys, pages, strict=True):
                contents = compute_page_bytes(key, self.pool.info.page_bytes, shard)
                buffer[page] = self.backend.make_array(contents, "uint8")
            self.backend.to_numpy(buffer[0, :1])  # The copy waits for the writes.
        entries = make_entries(keys, pages)
        if tokens is not None:
            page_tokens = np.reshape(tokens, (len(keys), -1))
            entries = [(*entry, ids) for entry, ids in zip(entries, page_tokens, strict=True)]
        self.pool.publish_pages(scope, entries)
        return pages

    def store_keys(self, keys, scope="s", tokens=None):
        """Caches a chain of `keys`, and waits until every tier has written it."""
        self.pool.release_pages(self.publish_keys(keys, scope, tokens)[::-1])
        self.pool.sync()

    def assert_pages_match(self, keys, pages):
        for shard, buffer in enumerate(self.buffers):
            for key, page in zip(keys, pages, strict=True):
                expected = compute_page_bytes(key, self.pool.info.page_bytes, shard)
                is_equal = np.array_equal(self.backend.to_numpy(buffer[page]), expected)
                assert is_equal, f"page {page} of shard {shard} differs from key {key}"

    def find_hit_keys(self, keys, scope="s", **options):
        """Acquires `keys`, verifies and releases the pages that hit, and returns their keys."""
        pages = self.pool.acquire_pages(scope, keys, **options)
        hit_keys = [key for key, page in zip(keys, pages, strict=True) if page]
        hit_pages = [page for page in pages if page]
        self.assert_pages_match(hit_keys, hit_pages)
        self.pool.release_pages(hit_pages[::-1])
        return hit_keys

    def evict_all_pages(self):
        """Evicts and zeroes every page that is neither leased nor pinned."""
        pages = self.pool.allocate_pages(self.pool.stats().capacity)
        for buffer in self.buffers:
            buffer[pages] = 0
            self.backend.to_numpy(buffer[0, :1])  # The copy waits for the writes.
        self.pool.release_pages(pages)
        assert self.pool.stats().cached == 0
