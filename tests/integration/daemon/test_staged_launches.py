"""Tests that daemon launches on staged tensors survive a stopped keeper and a server crash."""

import signal

import numpy as np

from support.daemon.process import Daemon, replace_server
from support.procfs import stop_process

SHAPE = {"layers": 1, "kv_heads": 1, "head_dim": 16}


def append_and_check_rows(pool, worker, row_count):
    rows = np.full((row_count, 1, 16), row_count, np.float16)
    sequence = pool.admit([], "s")
    step = pool.step([(sequence, row_count)])
    with worker.run(step):
        worker.append(0, rows, rows)
    step.commit()
    np.testing.assert_array_equal(sequence.read(0)[0], rows)


def test_staging_buffer_grows_without_keeper_and_is_recreated_after_crash():
    with Daemon() as daemon, daemon.connect() as client:
        pool = client.create_pool("p", shape=SHAPE, dtype="fp16", pages=256)
        worker = pool.attach("daemon")
        stop_process(daemon.process.pid)
        for row_count in (1, 1000):
            append_and_check_rows(pool, worker, row_count)
        daemon.process.send_signal(signal.SIGCONT)
        replace_server(daemon)
        append_and_check_rows(pool, worker, 2)
