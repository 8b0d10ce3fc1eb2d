"""Injects random faults into a daemon, its peer, its disk and its clients under load.

The clients (clients.py, lease_client.py) verify every row and page that they read, and every error
that they receive. This process injects the faults (events.py), verifies acknowledged syncs and
drops (probe.py), and checks that the daemon leaks no pages, descriptors or shared memory. The seed
determines the events and each client's choices, but not their timing.
"""

import argparse
import contextlib
import random
import sys
import time
from collections import Counter

from soak.clients import CALL_TIMEOUT_SECONDS, TOTALS
from soak.deployment import start_deployment
from soak.events import EVENT_WEIGHTS, SLOW_EVENTS
from soak.probe import AcknowledgementProbe
from support.daemon.process import scrape_metrics
from support.waiting import wait_until

SLOW_EVENT_INTERVAL = 250
# The minimum and maximum capacity of each pool that several clients share.
SHARED_POOL_PAGES = {"soak": (48, 128), "leased": (10, 40)}
# Substrings of the warnings that the injected faults cause.
EXPECTED_WARNINGS = (
    "ended with signal 9",
    "peer a",
    " open files; ",
    "no heartbeat",
    "without progress",
)


class Soak:
    def __init__(self, deployment, seed):
        self.deployment, self.rng = deployment, random.Random(seed)
        self.event_counts = Counter()
        self.loaded_sources = {name: set() for name in SHARED_POOL_PAGES}

    def generate_events(self, event_count):
        """Yields shuffled rounds of EVENT_WEIGHTS, with a slow event every SLOW_EVENT_INTERVAL."""
        remaining = []
        for number in range(1, event_count + 1):
            if number % SLOW_EVENT_INTERVAL == 0:
                yield SLOW_EVENTS[number // SLOW_EVENT_INTERVAL % len(SLOW_EVENTS)]
                continue
            if not remaining:
                remaining = list(Counter(EVENT_WEIGHTS).elements())
                self.rng.shuffle(remaining)
            yield remaining.pop()

    def administer_pool(self, name):
        """Records a shared pool's load sources, resizes it, and sometimes drops its scope."""
        deployment = self.deployment
        pool, sources = deployment.pools[name], self.loaded_sources[name]
        sources |= {tier.name for tier in pool.describe().tiers if tier.loaded}
        peer_bytes = f'kvkeep_transfer_bytes_total{{pool="{name}",path="peer",direction="in"}}'
        if "peer" not in sources and scrape_metrics(deployment.daemon).get(peer_bytes):
            sources.add("peer")
        pool.resize(pages=self.rng.randint(*SHARED_POOL_PAGES[name]), timeout=0)
        # After a drop, the peer offers no page that it has written earlier.
        if self.rng.random() < 0.1 and (name == "soak" or "peer" in sources):
            pool.drop_scope("soak")

    def expect_resources(self, expected):
        with contextlib.suppress(AssertionError):
            wait_until(lambda: self.deployment.count_resources() == expected, 10)
        actual = self.deployment.count_resources()
        assert actual == expected, f"gained {actual - expected}, lost {expected - actual}"

    def run_events(self, event_count):
        deployment = self.deployment
        initial_resources = deployment.count_resources_without_pools()
        deployment.create_pools()
        probe = AcknowledgementProbe(deployment.pools["probe"])
        probe.issue_operations()
        deployment.admin.restart()
        idle_resources = deployment.count_resources()

        deployment.start_clients(self.rng)
        for event in self.generate_events(event_count):
            for name in SHARED_POOL_PAGES:
                self.administer_pool(name)
            probe.issue_operations()
            event(deployment, self.rng)
            self.event_counts[event.__name__] += 1
            deployment.start_clients(self.rng)
            probe.verify_operations()
            time.sleep(self.rng.uniform(0, 0.02))

        deployment.stop_clients()
        assert deployment.pools["soak"].resize(pages=96)
        assert deployment.pools["leased"].resize(pages=24)
        deployment.admin.restart()  # The restart closes the connection to the peer.
        self.expect_resources(idle_resources)
        for pool in deployment.pools.values():
            stats = pool.stats()
            assert (stats.free + stats.cached, stats.sequences) == (stats.capacity, 0), stats
            deployment.admin.delete_pool(pool.name)
        self.expect_resources(initial_resources)
        warnings = [
            line for line in deployment.daemon.read_log().splitlines() if "[warning]" in line
        ]
        assert not [
            line for line in warnings if not any(text in line for text in EXPECTED_WARNINGS)
        ]

    def sum_counters(self):
        clients = self.deployment.clients
        return {name: sum(client.counters[name] for client in clients) for name in TOTALS}

    def get_max_iteration_seconds(self):
        """Returns an upper bound on call latency, since each iteration makes at least one call."""
        return max(client.counters["max_iteration_ms"] for client in self.deployment.clients) / 1e3


def run_soak(event_count, seed):
    """Runs `event_count` events, and returns the Soak with its statistics."""
    with start_deployment() as deployment:
        soak = Soak(deployment, seed)
        try:
            soak.run_events(event_count)
        except BaseException:
            print(f"seed {seed}, after {soak.event_counts.total()} events")
            print(deployment.daemon.read_log()[-2000:])
            raise
        return soak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    soak = run_soak(options.events, options.seed)
    for name, count in (*sorted(soak.event_counts.items()), *soak.sum_counters().items()):
        print(f"{count:10}  {name.replace('_', ' ')}")
    reclaim_seconds = max(soak.deployment.reclaim_seconds, default=0)
    call_seconds = soak.get_max_iteration_seconds()
    print(
        f"the pages of a killed local client were reclaimed within {reclaim_seconds * 1e3:.0f} ms"
    )
    print(f"no call took more than {call_seconds:.1f} s; the timeout is {CALL_TIMEOUT_SECONDS} s")
    for name, sources in soak.loaded_sources.items():
        if sources != {"host", "disk", "peer"}:
            return f"pool {name} loaded pages only from {sorted(sources)}"
    if reclaim_seconds >= 1 or call_seconds >= CALL_TIMEOUT_SECONDS:
        return (
            f"reclaim took {reclaim_seconds:.1f} s (limit 1 s), and the longest call took "
            f"{call_seconds:.1f} s (limit {CALL_TIMEOUT_SECONDS} s)"
        )
    return 0


if __name__ == "__main__":
    sys.exit(main())
