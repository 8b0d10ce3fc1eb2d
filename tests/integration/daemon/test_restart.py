"""Tests that acknowledged state survives a server crash or restart."""

import os
import shutil
import signal
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest

import kvkeep
from support.daemon.process import Daemon, install_program, replace_server
from support.paths import BIN
from support.prefixes import SHAPE
from support.procfs import list_open_files
from support.waiting import wait_until


def append_constant_rows(worker, arrays, step, value):
    rows = arrays.make_array(np.full((sum(step.counts), 2, 16), value), "fp16")
    with worker.run(step):
        for layer in range(2):
            worker.append(layer, rows, rows)


def read_row_values(seq):
    return np.asarray(seq.read(1)[1])[:, 0, 0].tolist()


@pytest.mark.parametrize("launch", ["worker", "daemon"])
@pytest.mark.parametrize("trigger", [signal.SIGKILL, signal.SIGHUP, "restart"], ids=str)
def test_all_state_survives_server_replacement(daemon, client, make_pool, arrays, trigger, launch):
    pool = make_pool(shape=SHAPE)
    worker = pool.attach(launch)
    address = worker.pages(0)[0].data_ptr
    seq, released = pool.admit(range(40), scope="s"), pool.admit(range(100, 133), scope="s")
    step = pool.step([(seq, 40), (released, 33)])
    append_constant_rows(worker, arrays, step, 1)
    step.commit()
    released.release()
    assert pool.pin(range(100, 116), scope="s", seconds=600) == 16
    child = seq.fork(20)
    running_step, queued_step = pool.step([(child, 2)]), pool.step([(seq, 1)])
    rows = client.buffer((2, 2, 16), "fp16")
    stats_before = pool.stats()

    with worker.run(running_step):
        worker.append(0, rows, rows)
        replace_server(daemon, trigger)
        assert pool.stats() == stats_before
        worker.append(1, rows, rows)
    append_constant_rows(worker, arrays, queued_step, 3)
    running_step.commit()
    queued_step.commit()

    assert read_row_values(child) == [1] * 20 + [0] * 2
    assert read_row_values(seq) == [1] * 40 + [3]
    assert pool.match(range(100, 133), scope="s") == 32
    assert worker.pages(0)[0].data_ptr == address
    assert pool.attach().id in [attached.id for attached in pool.workers()]


def test_decode_loop_has_no_errors_while_servers_are_killed(daemon, make_pool, arrays):
    pool = make_pool(shape=SHAPE, pages=4096, max_tokens=1 << 16)
    worker = pool.attach()
    seq = pool.admit([], scope="s")
    kill_thread = threading.Thread(target=lambda: [replace_server(daemon) for _ in range(5)])
    kill_thread.start()
    batch = pool.batch()
    values = []
    while kill_thread.is_alive() and len(values) < 60_000:
        step = batch.step([seq])
        values.append(len(values) % 1000)
        append_constant_rows(worker, arrays, step, values[-1])
        batch.commit(step, values[-1:])
    kill_thread.join()
    batch.send()
    assert read_row_values(seq) == values
    assert pool.match([*values, 0], scope="s") == len(values) // 16 * 16


def test_state_is_recovered_after_journal_compaction(daemon, make_pool, arrays):
    pool = make_pool(max_tokens=1 << 18)
    worker = pool.attach()
    sequences = []
    for value in range(40):
        pool.admit(np.arange(1 << 18), scope="bulk").release()  # Writes 1 MiB to the journal.
        sequences.append(pool.admit([], scope="s"))
        step = pool.step([(sequences[-1], 3)])
        append_constant_rows(worker, arrays, step, value)
        step.commit()
    replace_server(daemon)
    assert [read_row_values(seq) for seq in sequences] == [[value] * 3 for value in range(40)]
    assert "saving the live state" not in daemon.read_log()


def test_client_reconnects_from_thread_without_cuda_context(daemon, make_pool, arrays):
    pool = make_pool()
    seq = pool.admit([], scope="s")
    replace_server(daemon)

    def run_daemon_step():
        worker = pool.attach("daemon")
        step = pool.step([(seq, 2)])
        append_constant_rows(worker, arrays, step, 5)
        step.commit()

    thread = threading.Thread(target=run_daemon_step)
    thread.start()
    thread.join()
    assert read_row_values(seq) == [5, 5]


def test_keeper_never_loads_cuda(daemon, make_pool):
    make_pool()
    assert "libcuda" not in Path(f"/proc/{daemon.process.pid}/maps").read_text()


ENGINE_SOURCE = """
import kvkeep

pool = kvkeep.connect().pool("small")
worker = pool.attach()
sequence = pool.admit([], scope="s")
with worker.run(pool.step([(sequence, 40)])):
    print("running")
    input()
"""


def test_engine_killed_during_server_replacement_is_reclaimed():
    with Daemon() as daemon:
        pool = daemon.connect().create_pool("small", shape=SHAPE, pages=8)
        with daemon.spawn_client(ENGINE_SOURCE) as engine:
            assert engine.stdout.readline() == "running\n"
            server_pid = daemon.pid
            os.kill(server_pid, signal.SIGSTOP)
            engine.kill()
        os.kill(server_pid, signal.SIGKILL)
        wait_until(lambda: pool.stats().free == 8 and pool.workers() == [])


def test_corrupt_journal_drops_only_its_pool():
    with Daemon() as daemon:
        client = daemon.connect()
        damaged, intact = (client.create_pool(name, shape=SHAPE, pages=8) for name in "ab")
        worker = damaged.attach()
        damaged.admit([1], scope="find me in the journal")
        seq = intact.admit([1], scope="s")
        for link, target in list_open_files(daemon.process.pid).items():
            if "memfd" in target:
                with link.open("r+b") as memory:
                    if (offset := memory.read(4096).find(b"find me")) >= 0:
                        memory.seek(offset)
                        memory.write(b"F")
        replace_server(daemon)
        assert client.pools() == ["b"]
        daemon.wait_for_log(f"dropped pool/{damaged.info.id}")
        with pytest.raises(kvkeep.Error, match="deleted"):
            worker.next_step(timeout=20)
        seq.release()


def test_restart_runs_installed_binary_only_if_compatible(tmp_path):
    installed = install_program(BIN / "kvkeepd", tmp_path / "kvkeepd")
    with Daemon(program=installed) as daemon:
        client = daemon.connect()
        seq = client.create_pool("small", shape=SHAPE, pages=8).admit([1], scope="s")
        original_pid = daemon.pid
        install_program(shutil.which("true"), installed)
        with pytest.raises(kvkeep.Error, match="does not read state format 3"):
            client.restart()
        daemon.process.send_signal(signal.SIGHUP)
        daemon.wait_for_log("not restarting")
        assert daemon.pid == original_pid

        replace_server(daemon)  # After a crash, the keeper runs the same binary as before.
        install_program(BIN / "kvkeepd", installed)
        assert Path(f"/proc/{client.restart().server_pid}/exe").samefile(installed)
        seq.release()


def test_standalone_keeper_survives_server_container():
    with Daemon(arguments=["--role", "keeper"]) as daemon:
        flags = "--role server --device cpu --metrics-address off"
        command = [BIN / "kvkeepd", *flags.split()]
        client = daemon.connect()
        sequences = []
        for stop_signal in (signal.SIGTERM, signal.SIGKILL, None):
            with subprocess.Popen(command, env=daemon.env, start_new_session=True) as container:
                if not sequences:
                    pool = client.create_pool("small", shape=SHAPE, pages=8)
                    sequences.append(pool.admit([1], scope="s"))
                sequences.append(sequences[-1].fork())
                if stop_signal is None:
                    assert client.pool("small").stats().sequences == 4
                    assert daemon.stop() == 0
                else:
                    os.killpg(container.pid, stop_signal)
