"""The soak's engine that leases opaque pages.

It publishes and releases pages before it writes them, so only its fences keep other clients from
reading or reusing them too early.
"""

import signal
import time

import numpy as np

from support.page_contents import compute_page_bytes, make_chain_keys

LEASE_PAGE_BYTES = 4096 + 16
CHAIN_COUNT, MAX_CHAIN_PAGES = 24, 8


class LeaseClient:
    def __init__(self, pool, counters, rng):
        self.pool, self.counters, self.rng = pool, counters, rng
        self.worker = pool.attach()
        self.memory = self.worker.get_page_buffer().numpy()
        self.fence = 0
        pool.bind_workers([self.worker.id])

    def run_requests(self):
        while not self.counters["quit"]:
            with self.counters.record_iteration():
                self.run_request()

    def verify_pages(self, pages_by_key):
        for key, page in pages_by_key.items():
            expected = compute_page_bytes(key, LEASE_PAGE_BYTES)
            assert np.array_equal(self.memory[page], expected), f"page {page} is not key {key}"

    def acquire_pages(self, keys):
        """Returns {key: page} for the keys that hit."""
        source = {"peer": "a"} if self.rng.random() < 0.5 else {}
        if self.rng.random() < 0.3:
            self.pool.prefetch(keys=keys, scope="soak", **source)
        pages = self.pool.acquire_pages("soak", keys, **source)
        return {key: page for key, page in zip(keys, pages, strict=True) if page}

    def run_request(self):
        keys = make_chain_keys(
            self.rng.randrange(CHAIN_COUNT), self.rng.randint(1, MAX_CHAIN_PAGES)
        )
        if self.rng.random() < 0.2:
            self.pool.reserve_pages(self.rng.randrange(len(keys)))
        hit_pages = self.acquire_pages(keys)
        self.verify_pages(hit_pages)
        self.counters.increment_counter("acquired_pages", len(hit_pages))
        missing_keys = [key for key in keys if key not in hit_pages]
        # A nearly full pool allocates fewer pages.
        new_pages = dict(
            zip(missing_keys, self.pool.allocate_pages(len(missing_keys)), strict=False)
        )
        for page in new_pages.values():
            self.memory[page] = 0

        self.fence += 1
        parent_keys = dict(zip(keys[1:], keys, strict=False))
        entries = [(key, parent_keys.get(key), page) for key, page in new_pages.items()]
        batch = self.pool.batch()
        batch.publish_pages("soak", entries, fence=self.fence)
        batch.release_pages(
            [*new_pages.values(), *hit_pages.values()],
            fence=self.fence,
            preempt=self.rng.random() < 0.1,
        )
        batch.send()

        if self.counters["suspend_process_during_step"]:
            self.counters.increment_counter("suspend_process_during_step", -1)
            signal.raise_signal(signal.SIGSTOP)
        time.sleep(self.rng.random() * 0.004)
        for key, page in new_pages.items():
            assert not self.memory[page].any(), f"page {page} was reused before its fence"
            self.memory[page] = compute_page_bytes(key, LEASE_PAGE_BYTES)
        self.verify_pages(hit_pages | new_pages)
        self.worker.signal_fence(self.fence)
        self.counters.increment_counter("fences")
