"""Tests the startup, shutdown, socket permissions and metrics of kvkeepd."""

import contextlib
import os
import re
import select
import signal
import stat
import subprocess
import time
from collections import Counter
from pathlib import Path

import pytest

import kvkeep
from support.arrays import HAS_GPU
from support.daemon.process import Daemon, replace_server, scrape_metrics
from support.paths import BIN, ROOT
from support.prefixes import PAGE_BYTES, count_hit_pages, evict_all_pages, make_prompt, store_prefix
from support.procfs import LISTENING, has_ipv6_loopback, list_tcp_sockets
from support.waiting import wait_until

SHAPE = {"layers": 1, "kv_heads": 1, "head_dim": 8}


def run_daemon(env, *arguments):
    command = [BIN / "kvkeepd", *arguments]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)


def list_listening_addresses(pid):
    return list(list_tcp_sockets(pid, LISTENING).values())


def test_daemon_listens_only_on_private_unix_sockets(daemon):
    assert stat.S_IMODE(daemon.runtime_dir.stat().st_mode) == 0o700
    sockets = [path for path in daemon.runtime_dir.iterdir() if path.is_socket()]
    assert [stat.S_IMODE(path.stat().st_mode) for path in sockets] == [0o600] * 3
    assert list_listening_addresses(daemon.pid) == []


def test_metrics_listen_on_loopback_by_default():
    with Daemon(metrics=None) as daemon:
        assert list_listening_addresses(daemon.pid) == [f"0100007F:{9477:04X}"]


@pytest.mark.skipif(not has_ipv6_loopback(), reason="needs IPv6")
def test_metrics_are_served_on_ipv6_address():
    with Daemon(metrics="[::1]:0") as daemon:
        assert daemon.connect().status().metrics_address.startswith("[::1]:")
        assert scrape_metrics(daemon)["kvkeep_restarts_total"] == 0


def test_metrics_reflect_pool_state():
    with Daemon(metrics="127.0.0.1:0") as daemon, daemon.connect() as client:
        pool = client.create_pool("small", shape=SHAPE, pages=8)
        worker = pool.attach(external_writes=True)
        sequences = [pool.admit(range(20), scope="secret"), pool.admit([], scope="secret")]
        with worker.run(pool.step([(sequences[0], 20)])):
            pass
        with pytest.raises(kvkeep.OutOfPages):
            pool.step([(sequences[1], 200)])
        with pytest.raises(ZeroDivisionError), worker.run(pool.step([sequences[1]])):
            raise ZeroDivisionError
        pool.match([1], "secret")  # The response to `match` reports the failed step.
        samples = scrape_metrics(daemon)
        client.delete_pool("small", force=True)
        assert not any("small" in name for name in scrape_metrics(daemon))
    assert samples['kvkeep_pages{pool="small",state="held"}'] == 2
    assert samples['kvkeep_pages{pool="small",state="free"}'] == 6
    assert samples['kvkeep_queried_tokens_total{pool="small"}'] == 20
    assert samples['kvkeep_call_seconds_count{code="RESOURCE_EXHAUSTED",method="Schedule"}'] == 1
    assert samples['kvkeep_step_seconds_bucket{pool="small",le="+Inf"}'] == 2
    assert samples['kvkeep_failed_steps_total{pool="small"}'] == 1
    assert samples['kvkeep_refusals_total{pool="small",reason="out_of_pages"}'] == 1
    assert samples['kvkeep_refusals_total{pool="small",reason="invalid"}'] == 0
    assert all(name.startswith("kvkeep_") and "secret" not in name for name in samples)

    manual = (ROOT / "docs/reference/metrics.md").read_text()
    names = {re.sub(r"(_bucket|_sum|_count)?({.*)?$", "", name) for name in samples}
    assert [name for name in names if f"`{name}`" not in manual] == []


def test_metrics_count_tiers_and_transfers():
    with Daemon(metrics="127.0.0.1:0") as daemon, daemon.connect() as client:
        shape = {"layers": 2, "kv_heads": 2, "head_dim": 16}
        pool = client.create_pool("p", shape=shape, dtype="fp16", pages=8, host_size="64KiB")
        store_prefix(pool, make_prompt(1, 3))
        evict_all_pages(pool)
        assert count_hit_pages(pool, make_prompt(1, 3)) == 3
        samples = scrape_metrics(daemon)

    def count_transferred_pages(path, direction):
        labels = f'pool="p",path="{path}",direction="{direction}"'
        return samples[f"kvkeep_transfer_bytes_total{{{labels}}}"] / PAGE_BYTES

    assert (count_transferred_pages("host", "out"), count_transferred_pages("host", "in")) == (3, 3)
    assert (count_transferred_pages("rpc", "in"), count_transferred_pages("rpc", "out")) == (
        3 + 1 / 16 + 8,
        3,
    )
    assert samples['kvkeep_tier_pages{pool="p",tier="host",state="stored"}'] == 3
    assert samples['kvkeep_evicted_pages_total{pool="p"}'] == 3


def test_crashes_are_counted_separately_from_restarts():
    with Daemon(metrics="127.0.0.1:0") as daemon:
        for trigger in (signal.SIGKILL, "restart", signal.SIGUSR2, signal.SIGHUP, signal.SIGTERM):
            replace_server(daemon, trigger)
        samples = scrape_metrics(daemon)
    assert (samples["kvkeep_restarts_total"], samples["kvkeep_crashes_total"]) == (5, 2)


def count_context_switches(pids):
    """Returns the context switch count of each thread, omitting threads that exit meanwhile."""
    counts = Counter()
    for path in [path for pid in pids for path in Path(f"/proc/{pid}/task").glob("*/status")]:
        with contextlib.suppress(OSError):
            counts[path] = sum(map(int, re.findall(r"switches:\s+(\d+)", path.read_text())))
    return counts


def test_idle_daemon_does_not_poll():
    with Daemon(metrics="127.0.0.1:0") as daemon, daemon.connect() as client:
        shape = {"layers": 2, "kv_heads": 2, "head_dim": 16}
        options = {"pages": 8, "max_pages": 16, "host_size": "1MiB", "dtype": "fp16"}
        pool = client.create_pool("p", shape=shape, **options)
        worker = pool.attach()
        store_prefix(pool, make_prompt(1, 3))
        pids = [daemon.pid, daemon.process.pid]

        def is_idle():
            before = count_context_switches(pids)
            time.sleep(1)
            return (
                count_context_switches(pids) - before
            ).total() <= 10  # Heartbeats and timers cause a few wakeups.

        assert wait_until(is_idle)
        assert pool.describe().workers[0].id == worker.id


def test_second_daemon_is_rejected_and_first_keeps_serving(daemon, make_pool):
    pool = make_pool()
    second = run_daemon(daemon.env, "--device", "cpu")
    assert second.returncode == 1
    assert f"pid {daemon.process.pid}" in second.stderr
    assert str(daemon.runtime_dir) in second.stderr
    assert daemon.connect().pool(pool.name).stats().capacity == 64


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--device", "tpu"], '"tpu"'),
        (["--device", "cuda:99"], "cuda:99.*--device cpu"),
        (["--device", "cpu", "--metrics-address", "9477"], '"9477".*HOST:PORT'),
        pytest.param([], "cuda:0.*--device cpu", marks=pytest.mark.skipif(HAS_GPU, reason="a GPU")),
    ],
)
def test_startup_failure_reports_cause(arguments, message):
    with Daemon() as daemon:
        daemon.stop()
        result = run_daemon(daemon.env, *arguments)
        assert result.returncode == 1
        assert re.search(message, result.stderr)
        assert not any(path.is_socket() for path in daemon.runtime_dir.iterdir())


def test_metrics_port_in_use_is_reported():
    with Daemon(metrics="127.0.0.1:0") as first, Daemon() as second:
        second.stop()
        address = first.connect().status().metrics_address
        result = run_daemon(second.env, "--device", "cpu", "--metrics-address", address)
    assert result.returncode == 1
    assert address in result.stderr


def test_world_writable_runtime_directory_is_rejected():
    with Daemon() as daemon:
        daemon.stop()
        daemon.runtime_dir.chmod(0o777)
        assert "other users" in run_daemon(daemon.env, "--device", "cpu").stderr


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=str)
def test_clients_detect_shutdown_and_new_daemon_starts(stop_signal):
    with Daemon() as daemon:
        pool = daemon.connect().create_pool("small", shape=SHAPE, pages=8)
        worker = pool.attach()
        seq = pool.admit([1, 2], scope="s")
        server_pidfd = os.pidfd_open(daemon.pid)
        assert daemon.stop(stop_signal) == (-stop_signal if stop_signal == signal.SIGKILL else 0)
        assert select.select([server_pidfd], [], [], 60)[0], "the server outlived its keeper"
        os.close(server_pidfd)
        for call in (seq.release, pool.stats, worker.next_step, daemon.connect):
            with pytest.raises(kvkeep.Error, match="daemon") as raised:
                call()
            assert raised.value.code == "UNAVAILABLE"
        daemon.start()
        assert daemon.connect().pools() == []
