"""Tests that a killed worker's pages stay quarantined while any process can still write them."""

import os
import signal

from support.daemon.process import Daemon, replace_server
from support.waiting import wait_until

WORKER_WITH_CHILD = """
import os, sys, kvkeep
pool = kvkeep.connect().pool("p")
worker, sequence = pool.attach(), pool.admit([], "s")
with worker.run(pool.step([(sequence, 48)])):
    if os.fork() == 0:
        print("forked")
    sys.stdin.read()
    os._exit(0)
"""


def test_pages_stay_quarantined_until_forked_child_exits():
    with Daemon() as daemon, daemon.connect() as client:
        pool = client.create_pool("p", shape={"layers": 1, "kv_heads": 1, "head_dim": 16}, pages=8)
        with daemon.spawn_client(WORKER_WITH_CHILD) as worker:
            assert worker.stdout.readline() == "forked\n"
            os.kill(worker.pid, signal.SIGKILL)
            worker.wait()
            wait_until(lambda: pool.stats().sequences == 0)
            assert pool.stats().quarantined == 3
            replace_server(daemon)
            assert pool.stats().quarantined == 3
        # The child exits because the end of the `with` block closed its standard input.
        wait_until(lambda: pool.stats().free == 8)
