"""A minimal engine on a kvkeep.PageLease, with its own client and one worker."""

from support.opaque_pools import SCOPE, fill_pages, make_entries
from support.waiting import wait_until


class LeaseEngine:
    def __init__(self, daemon, pool_name, spare_pages=4, timeout=20):
        self.client = daemon.connect()
        self.pool = self.client.pool(pool_name)
        self.worker = self.pool.attach()
        self.lease = self.pool.lease([self.worker.id], spare_pages=spare_pages, timeout=timeout)
        self.wait_for_state("connected")  # The first allocation can exceed a short timeout.

    def take_pages(self, count):
        assert self.lease.ensure_spare_pages(count) >= count
        return self.lease.take_pages(count)

    def wait_for_pages(self, count):
        """Like take_pages, but retries until other engines have returned enough pages."""
        wait_until(lambda: self.lease.ensure_spare_pages(count) >= count)
        return self.lease.take_pages(count)

    def run_step(self):
        self.worker.signal_fence(self.lease.advance_fence())

    def store_pages(self, keys):
        """Writes and publishes one page for each key, filling page i with i + 1. Returns them."""
        pages = self.take_pages(len(keys))
        fill_pages(self.worker, pages, range(1, len(keys) + 1))
        self.run_step()
        self.lease.publish_pages(SCOPE, make_entries(keys, pages))
        return pages

    def release_pages(self, pages):
        self.lease.release_pages(pages[::-1])
        self.lease.flush()

    def wait_for_state(self, state):
        wait_until(lambda: self.lease.state == state)

    def close(self):
        self.lease.close()
        self.worker.detach()
        self.client.close()
