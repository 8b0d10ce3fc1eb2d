"""Measures CLI latency, the effect of monitoring on step latency, and idle CPU use.

Each metric is measured on a small and a large daemon, without a GPU. Every command's baseline is
`--version`, which only starts the process.
"""

import argparse
import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from support.daemon.process import Daemon
from support.paths import BIN

SHAPE = {"layers": 1, "kv_heads": 1, "head_dim": 8}
SIZES = {
    "small": {"sequences": 10, "clients": 2, "pools": 1, "pins": 1, "tokens": 1024},
    "large": {
        "sequences": 100_000,
        "clients": 500,
        "pools": 100,
        "pins": 10_000,
        "tokens": 1 << 20,
    },
}
SCRAPER_SOURCE = """
import sys, time, urllib.request
while urllib.request.build_opener(urllib.request.ProxyHandler({})).open(sys.argv[1]).read():
    time.sleep(0.1)
"""


def write_sequence(pool, tokens, scope):
    seq = pool.admit(tokens, scope)
    rows = np.zeros((1, len(tokens), 1, 8), np.float16)
    seq.write(rows, rows)
    return seq


@contextlib.contextmanager
def start_populated_daemon(size):
    """Yields a daemon of `size` and its pool "p", in which each client forks one sequence."""
    daemon = Daemon(metrics="127.0.0.1:0", detect_deadlocks=False)
    with daemon, contextlib.ExitStack() as stack:
        clients = [stack.enter_context(daemon.connect()) for _ in range(size["clients"])]
        pages = size["tokens"] // 16 + size["pins"] + 1024
        options = {"shape": SHAPE, "dtype": "fp16", "max_tokens": 2 * size["tokens"]}
        pool = clients[0].create_pool("p", pages=pages, max_pages=2 * pages, **options)
        for number in range(1, size["pools"]):
            clients[0].create_pool(f"p{number}", pages=8, **options)
        write_sequence(pool, range(size["tokens"]), "long").release()
        (daemon.directory / "tokens").write_text(json.dumps(list(range(size["tokens"]))))
        for number in range(size["pins"]):
            write_sequence(pool, [number] * 16, "pinned").release()
            pool.pin([number] * 16, "pinned", 3600)
        sequences = []
        for client in clients:
            client_pool = client.pool("p")
            daemon.parent, batch = client_pool.admit([1], "s"), client_pool.batch()
            fork_count = size["sequences"] // size["clients"] - 1
            sequences += [daemon.parent, *(batch.fork(daemon.parent) for _ in range(fork_count))]
            batch.send()
        yield daemon, pool


def time_commands(daemon, pool):
    """Returns the milliseconds of each command. Destructive commands run last, and only once."""
    client = json.loads(daemon.run_cli("client", "list", "--json").stdout)[0]["name"]
    prompt = f"p --scope long --tokens-file {daemon.directory}/tokens"
    repeated = {
        "--version": "",
        "status": "",
        "doctor": "",
        "top": "--interval 10ms",
        "pool list": "",
        "pool list --json": "",
        "pool describe": "p",
        "pool sync": "p",
        "sequence list": "",
        "sequence list --limit 0": "",
        "sequence list --limit 0 --json": "",
        "sequence describe": f"p {daemon.parent.id}",
        "client list": "",
        "client describe": client,
        "prefix list": "p",
        "prefix match": prompt,
        "prefix pin": prompt,
        "prefix unpin": prompt,
        "restart": "",
    }
    destructive = {
        "pool resize": f"p --pages {2 * pool.stats().capacity}",
        "pool create": "new --layers 1 --kv-heads 1 --head-dim 8 --pages 8",
        "client release": f"{client} --yes",
        "sequence release": "p --scope s --yes",
        "prefix drop": "p --scope long --yes",
        "prefix flush": "p --yes",
        "pool delete": "p --yes",
    }

    def time_command(line):
        start = time.perf_counter()
        command = [BIN / "kvkeep", *line.split()]
        result = subprocess.run(
            command, env=daemon.env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
        )
        assert result.returncode == 0, (line, result.stderr)
        return 1e3 * (time.perf_counter() - start)

    times = {
        name: statistics.median(time_command(f"{name} {arguments}") for _ in range(5))
        for name, arguments in repeated.items()
    }
    return times | {
        name: time_command(f"{name} {arguments}") for name, arguments in destructive.items()
    }


def measure_step_latencies(daemon, pool, seconds):
    """Returns step latency quantiles in microseconds, alone and with each monitor at 10 Hz."""
    url = f"http://{daemon.connect().status().metrics_address}/metrics"
    loop = 'while "$@" >/dev/null 2>&1; do sleep 0.1; done'
    monitors = {
        "alone": ["true"],
        "scrapes": [sys.executable, "-c", SCRAPER_SOURCE, url],
        "top": [BIN / "kvkeep", "top", "--count", "0", "--interval", "100ms"],
        "sequence list": [BIN / "kvkeep", "sequence", "list"],
    }
    worker, seq, results = pool.attach(external_writes=True), pool.admit([], "s"), {}
    for name, command in monitors.items():
        times = []
        with subprocess.Popen(
            ["sh", "-c", loop, "-", *command], env=daemon.env, process_group=0
        ) as monitor:
            end = time.monotonic() + seconds
            while time.monotonic() < end:
                start = time.perf_counter()
                step = pool.step([seq])
                times.append(1e6 * (time.perf_counter() - start))
                with worker.run(step):
                    pass
                step.commit()
                seq.truncate(0)
            assert monitor.poll() is None, f"{name} has failed"
            os.killpg(monitor.pid, signal.SIGTERM)
        quantiles = np.percentile(times, [50, 99, 99.9, 100])
        results[name] = dict(zip(("p50", "p99", "p99.9", "max"), quantiles, strict=True))
    seq.release()
    return results


def measure_idle_cpu(daemon, seconds):
    """Returns the fraction of one core that the idle server and keeper use together."""
    pids = [daemon.pid, daemon.process.pid]

    def read_cpu_nanoseconds():
        tasks = [path for pid in pids for path in Path(f"/proc/{pid}/task").glob("*/schedstat")]
        return {path: int(path.read_text().split()[0]) for path in tasks}

    time.sleep(1)
    before = read_cpu_nanoseconds()
    if not before:  # The Linux kernel does not provide schedstat.
        return float("nan")
    time.sleep(seconds)
    return (
        sum(
            nanoseconds - before.get(path, 0)
            for path, nanoseconds in read_cpu_nanoseconds().items()
        )
        / 1e9
        / seconds
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=5, help="duration of each measurement")
    parser.add_argument("--json", type=Path, help="also write the results here")
    flags = parser.parse_args()
    results = {}
    for name, size in SIZES.items():
        with start_populated_daemon(size) as (daemon, pool):
            results[name] = {
                "idle_share": measure_idle_cpu(daemon, flags.seconds),
                "step_us": measure_step_latencies(daemon, pool, flags.seconds),
                "command_ms": time_commands(daemon, pool),
            }
    small, large = results.values()
    print(f"{'command, ms':32}{'small':>8}{'large':>8}")
    for name, ms in small["command_ms"].items():
        print(f"{name:32}{ms:8.1f}{large['command_ms'][name]:8.1f}")
    for size, result in results.items():
        print(f"\n{size}: {SIZES[size]}; idle CPU use is {result['idle_share']:.4%} of a core")
        for name, quantiles in result["step_us"].items():
            print(
                f"  a step, {name:16}",
                *(f"{q} {us:.0f} us" for q, us in quantiles.items()),
                sep="  ",
            )
    if flags.json:
        flags.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
