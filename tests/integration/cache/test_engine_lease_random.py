"""Runs random requests on competing page leases, and checks that no page is overwritten."""

import collections
import contextlib
import os
import random
import signal
import time

from support.daemon.process import stop_server
from support.engines.lease_engine import LeaseEngine
from support.opaque_pools import SCOPE, make_entries, make_keys, view_pages
from support.waiting import wait_until

SEED = int(os.environ.get("KVKEEP_LEASE_SEED", "1"))
PROMPT_COUNT = 12
MAX_PROMPT_PAGES = 12
CAPACITY = 48


class AsynchronousEngine(LeaseEngine):
    """Executes each step some time after scheduling it, as a GPU does."""

    def __init__(self, daemon, pool_name, rng):
        super().__init__(daemon, pool_name, timeout=0.2)
        self.hit_count = self.request_count = 0
        self._rng = rng
        self._memory = view_pages(self.worker)
        self._requests = []  # Each request is a list of (page, expected value).
        self._queued_steps = collections.deque()

    def schedule_step(self):
        writes = self._admit_request() if len(self._requests) < 2 else []
        reads = [entry for request in self._requests for entry in request]
        self._queued_steps.append((self.lease.advance_fence(), writes, reads))
        if writes and self._rng.random() < 0.8:
            self.lease.publish_pages(SCOPE, [entry for entry, _ in writes])
        if self._requests and self._rng.random() < 0.6:
            self.release_pages([page for page, _ in self._requests.pop(0)])
        self.lease.flush()
        self.execute_steps(remaining_count=self._rng.randrange(3))

    def execute_steps(self, remaining_count=0):
        while len(self._queued_steps) > remaining_count:
            fence, writes, reads = self._queued_steps.popleft()
            for (_, _, page), value in writes:
                self._memory[page] = value
            for page, value in reads:
                assert (self._memory[page] == value).all(), f"page {page}, seed {SEED}"
            self.worker.signal_fence(fence)

    def release_all_pages(self):
        self.release_pages([page for request in self._requests for page, _ in request])
        self._requests.clear()

    def _admit_request(self):
        """Returns the (publication entry, value) of each page that the request must write."""
        prompt = self._rng.randrange(PROMPT_COUNT)
        keys = make_keys(self._rng.randint(1, MAX_PROMPT_PAGES), b"prompt%d/" % prompt)
        values = [1 + prompt * MAX_PROMPT_PAGES + index for index in range(len(keys))]
        hits = self.lease.acquire_pages(SCOPE, keys)
        miss_count = hits.count(0)
        if self.lease.available_page_count < miss_count:
            self.execute_steps()  # Otherwise the lease would wait for these steps' fences.
        if self.lease.ensure_spare_pages(miss_count) < miss_count:
            self.lease.release_pages([page for page in hits if page != 0], fence=0)
            return []
        new_pages = self.lease.take_pages(miss_count)
        pages = [page or new_pages.pop() for page in hits]
        self._requests.append(list(zip(pages, values, strict=True)))
        self.request_count += 1
        self.hit_count += len(keys) - miss_count
        entries = zip(make_entries(keys, pages), values, hits, strict=True)
        return [(entry, value) for entry, value, hit in entries if hit == 0]


def run_steps(engines, step_count):
    for _ in range(step_count):
        for engine in engines:
            engine.schedule_step()
        time.sleep(0.002)


def test_competing_engines_never_overwrite_a_page(isolated_daemon):
    daemon, rng = isolated_daemon, random.Random(SEED)
    pool = daemon.connect().create_pool("opaque", page_bytes=4096, pages=CAPACITY)
    with contextlib.ExitStack() as stack:
        engines = [
            stack.enter_context(contextlib.closing(AsynchronousEngine(daemon, pool.name, rng)))
            for _ in range(3)
        ]
        for kills_server in (False, True):
            run_steps(engines, 40)
            with stop_server(daemon) as server_pid:
                run_steps(engines, 20)
                if kills_server:
                    os.kill(server_pid, signal.SIGKILL)
            for engine in engines:
                engine.wait_for_state("connected")
        run_steps(engines, 40)
        assert all(engine.hit_count > 0 for engine in engines)

        daemon.process.terminate()

        def has_takeover_begun():
            run_steps(engines, 1)
            return all(engine.lease.state == "takeover" for engine in engines)

        wait_until(has_takeover_begun)
        assert daemon.process.wait(60) == 0
        request_counts = [engine.request_count for engine in engines]
        run_steps(engines, 100)
        for engine, request_count in zip(engines, request_counts, strict=True):
            assert engine.request_count > request_count
            engine.execute_steps()

        # If a page had leaked, the last engine could not obtain the whole pool.
        for engine in engines[1:]:
            engine.lease.close()
        engines[0].release_all_pages()
        engines[0].wait_for_pages(CAPACITY)
