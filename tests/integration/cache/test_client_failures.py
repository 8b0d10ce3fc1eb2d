"""Tests that a client failure at any point neither leaks pages nor frees them too early."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest

import kvkeep
from support.opaque_pools import get_page_counts
from support.waiting import wait_until

ENGINE_SOURCE = """
import sys
import kvkeep

client = kvkeep.connect()
pool = client.pool(sys.argv[1])
worker = pool.attach(external_writes=True)

def pause_at(name):
    if name == sys.argv[2]:
        print(name)
        input()

pause_at("attached")
step = pool.step([(pool.admit(range(1600), scope="engine"), 1600)])
pause_at("reserved")
with worker.run(step):
    pause_at("running")
    if sys.argv[2] == "closed":
        client.close()
    pause_at("closed")
step.commit()
pause_at("committed")
"""


def count_descriptors(daemon):
    return len(list(Path(f"/proc/{daemon.pid}/fd").iterdir()))


def write_and_verify_step(pool, worker, arrays, value):
    seq = pool.admit([], scope="other")
    rows = arrays.make_array(np.full((3, 2, 16), value), "fp16")
    step = pool.step([(seq, 3)])
    with worker.run(step):
        for layer in range(pool.num_layers):
            worker.append(layer, rows, rows)
    step.commit()
    assert (np.asarray(seq.read(0)[1]) == value).all()
    seq.release()


def test_killed_clients_leave_only_committed_pages(daemon, client, make_pool, arrays):
    pool = make_pool(pages=128)
    worker = pool.attach()
    write_and_verify_step(pool, worker, arrays, 0)
    initial_descriptors = count_descriptors(daemon)
    free_bytes = client.status().devices[0].free_bytes
    for iteration, stage in enumerate(["attached", *9 * ["reserved", "running"], "committed"]):
        with daemon.spawn_client(ENGINE_SOURCE, pool.name, stage) as engine:
            assert engine.stdout.readline().strip() == stage
            assert get_page_counts(pool)[0] == (0 if stage == "attached" else 100)
            write_and_verify_step(pool, worker, arrays, iteration + 1)
            engine.kill()
        cached = 100 if stage == "committed" else 0
        wait_until(lambda cached=cached: get_page_counts(pool) == (0, 0, cached))
        assert pool.match(range(1601), scope="engine") == 16 * cached
    wait_until(
        lambda: len(pool.workers()) == 1 and count_descriptors(daemon) <= initial_descriptors
    )
    if daemon.device != "cpu":
        wait_until(lambda: client.status().devices[0].free_bytes >= free_bytes - (16 << 20))


@pytest.mark.parametrize("outcome", ["completed", "killed"])
def test_closed_socket_keeps_running_step_quarantined(daemon, make_pool, outcome):
    pool = make_pool(pages=128)
    with daemon.spawn_client(
        ENGINE_SOURCE.replace("step.commit()", "input()"), pool.name, "closed"
    ) as engine:
        assert engine.stdout.readline().strip() == "closed"
        assert get_page_counts(pool) == (0, 100, 0)
        if outcome == "killed":
            engine.kill()
        else:
            print(file=engine.stdin, flush=True)
        wait_until(lambda: get_page_counts(pool) == (0, 0, 0))
        engine.kill()


BLOCKING_WORKER_SOURCE = """
import sys
import kvkeep

worker = kvkeep.connect().pool(sys.argv[1]).attach(external_writes=True)
print(worker.id)
with worker.run(worker.next_step()):
    print("running")
    input()
input()
"""


def test_stopped_worker_quarantines_pages_of_started_step(daemon, make_pool):
    pool = make_pool(pages=8)
    with daemon.spawn_client(BLOCKING_WORKER_SOURCE, pool.name) as engine:
        workers = [int(engine.stdout.readline())]
        started, queued = (pool.admit([], scope="s") for _ in range(2))
        step = pool.step([(started, 80)], workers)
        pool.step([(queued, 48)], workers)
        assert engine.stdout.readline().strip() == "running"
        engine.send_signal(signal.SIGSTOP)
        started.release()
        queued.release()
        assert get_page_counts(pool) == (0, 5, 0)
        with pytest.raises(kvkeep.Error, match="has not finished"):
            step.wait(timeout=0.01)
        engine.send_signal(signal.SIGCONT)
        print(file=engine.stdin, flush=True)
        step.wait()
        assert get_page_counts(pool) == (0, 0, 0)
        engine.kill()


def test_worker_death_fails_scheduler_step(daemon, make_pool):
    pool = make_pool()
    with daemon.spawn_client(BLOCKING_WORKER_SOURCE, pool.name) as engine:
        worker = int(engine.stdout.readline())
        seq = pool.admit(range(40), scope="s")
        step = pool.step([(seq, 40)], [worker])
        assert engine.stdout.readline().strip() == "running"
        engine.kill()
    step.wait()
    with pytest.raises(kvkeep.Error, match=f"worker {worker} detached"):
        step.commit()
    assert (seq.length, seq.failed, get_page_counts(pool)) == (0, True, (0, 0, 0))


DESCRIPTOR_LIMIT_SOURCE = """
import os, resource, sys
import kvkeep

pool = kvkeep.connect().pool(sys.argv[1])
pool.stats()
resource.setrlimit(resource.RLIMIT_NOFILE, (os.dup(0) + 2, 1024))
try:
    pool.attach()
except kvkeep.Error as error:
    print(error)
input()
"""


def test_failed_mapping_raises_and_leaks_nothing(daemon, make_pool):
    pool = make_pool()
    with daemon.spawn_client(DESCRIPTOR_LIMIT_SOURCE, pool.name) as engine:
        assert "cannot attach" in engine.stdout.readline()
        assert pool.workers() == []
        assert "memfd:kvkeep" not in Path(f"/proc/{engine.pid}/maps").read_text()
        daemon.connect().delete_pool(pool.name)
        assert "memfd:kvkeep" not in Path(f"/proc/{daemon.pid}/maps").read_text()
        engine.kill()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_process_cannot_use_parent_connection(make_pool, arrays):
    pool = make_pool()
    worker = pool.attach()
    if (child := os.fork()) == 0:
        del worker
        try:
            pool.stats()
        except kvkeep.Error as error:
            os._exit(0 if "spawn" in str(error) else 1)
        os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    write_and_verify_step(pool, worker, arrays, 1)


INTERRUPTED_WAIT_SOURCE = """
import os, signal, sys, threading
import kvkeep

pool = kvkeep.connect().pool(sys.argv[1])
step = pool.step([pool.admit([], scope="s")], [(worker := pool.attach()).id])
threading.Thread(target=pool.attach().next_step, daemon=True).start()
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
try:
    step.wait(timeout=float("inf"))
except KeyboardInterrupt:
    print("interrupted")
"""


def test_waiting_process_handles_sigint_and_exits_cleanly(daemon, make_pool):
    with daemon.spawn_client(INTERRUPTED_WAIT_SOURCE, make_pool().name) as process:
        assert process.wait(60) == 0
        assert process.stdout.read() == "interrupted\n"
