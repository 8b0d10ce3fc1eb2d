"""Measures prefix fetches and sequence transfers between two daemons, against ucx_perftest.

The daemons run in network namespaces joined by a veth pair, or with --loopback in one namespace.
Each time covers the client's whole call, and every round's bytes are verified. Rounds alternate
with one run of each ucx_perftest variant on the same link, and the variant with the best median is
the baseline. The gRPC transport always uses TLS.
"""

import argparse
import contextlib
import json
import os
import shutil
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from support.arrays import torch
from support.daemon.peer_pools import make_pools
from support.daemon.peers import (
    TRANSPORTS,
    LoopbackHost,
    NamespacesUnavailableError,
    create_namespaces,
    start_peers,
)
from support.waiting import wait_until

LLAMA = {"layers": 32, "kv_heads": 8, "head_dim": 128}
QWEN = {"layers": 24, "kv_heads": 2, "head_dim": 64}
# Each case is (name, shape, prompt length, whether the whole sequence is transferred).
CASES = [
    ("Llama-3.1-8B, prefix", LLAMA, 8193, False),
    ("Llama-3.1-8B, hand-off", LLAMA, 8200, True),
    ("Llama-3.1-8B, short prefix", LLAMA, 257, False),
    ("Llama-3.1-8B, short hand-off", LLAMA, 264, True),
    ("Qwen2.5-0.5B, prefix", QWEN, 32769, False),
]
# The ucx_perftest variants, as (flags, environment). The last variant uses the daemon's settings.
SEGMENT_SIZE_VARIABLES = {"UCX_TCP_TX_SEG_SIZE": "512K", "UCX_TCP_RX_SEG_SIZE": "512K"}
BASELINES = {
    "tag_bw": ("-t tag_bw", {}),
    "tag_bw, sleeping": ("-t tag_bw -E sleep", {}),
    "tag_bw, as the daemon": ("-t tag_bw -E sleep -e", SEGMENT_SIZE_VARIABLES),
}
MESSAGE_BYTES, MESSAGES = 2 << 20, 512


def run_ucx_perftest(hosts, flags, settings):
    """Returns the bytes per second that ucx_perftest sends from the sender host to the receiver."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]

    def start_process(host, *arguments):
        env = {**os.environ, **settings, "UCX_TLS": "tcp", "UCX_NET_DEVICES": host.interface}
        command = [*host.prefix, "ucx_perftest", "-p", str(port), *arguments]
        return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True)

    with start_process(hosts[1]) as receiver, contextlib.ExitStack() as stack:
        stack.callback(receiver.kill)
        sockets = Path(f"/proc/{receiver.pid}/net/tcp")
        wait_until(lambda: f":{port:04X} 00000000:0000 0A" in sockets.read_text())
        options = f"{flags} -s {MESSAGE_BYTES} -n {MESSAGES} -w 16 -f".split()
        with start_process(hosts[0], hosts[1].address, *options) as sender:
            stack.callback(sender.kill)
            last_line = sender.communicate(timeout=300)[0].splitlines()[-1]
    return float(last_line.split()[-3]) * (1 << 20)


class MappedPool:
    """One daemon's pool, with a worker that maps its pages."""

    def __init__(self, pool):
        self.pool = pool
        self.worker = pool.attach(max_step_tokens=pool.max_tokens, external_writes=True)
        self.library = np if self.worker.device == "cpu" else torch
        parts = [part for layer in range(pool.num_layers) for part in self.worker.pages(layer)]
        self.parts = [self.library.from_dlpack(part).view(self.library.int64) for part in parts]

    def prefill_sequence(self, tokens, rng):
        seq = self.pool.admit(tokens, scope="s")
        step = self.pool.step([(seq, len(tokens))])
        with self.worker.run(step):
            self.table = self.read_page_table()
            for part in self.parts:
                if self.library is np:
                    part[1:] = rng.integers(1 << 63, size=part[1:].shape)
                else:
                    part[1:].random_()
        step.commit()
        return seq

    def read_page_table(self):
        return self.library.from_dlpack(self.worker.plan(0).page_table)[0].tolist()

    def check_and_clear_pages(self, seq, sender):
        full_pages, rows = divmod(seq.length, self.pool.page_tokens)
        step = self.pool.step([seq])
        with self.worker.run(step):
            receiver_pages, sender_pages = self.read_page_table(), sender.table
            for copy, original in zip(self.parts, sender.parts, strict=True):
                assert (
                    copy[receiver_pages[:full_pages]] == original[sender_pages[:full_pages]]
                ).all()
                assert (
                    copy[receiver_pages[full_pages], :rows]
                    == original[sender_pages[full_pages], :rows]
                ).all()
                copy[1:] = 0
        step.wait()
        self.pool.clear()


def measure_transfer(pair, case, rounds, finish_round):
    name, shape, length, transfers_sequence = case
    options = {"shape": shape, "pages": length // 16 + 2, "max_tokens": length + 1}
    sender, receiver = map(MappedPool, make_pools(pair, **options))
    rng = np.random.default_rng(0)
    tokens = rng.integers(100_000, size=length)
    original = sender.prefill_sequence(tokens, rng)
    ticket = original.ticket()
    expected = length if transfers_sequence else (length - 1) // 16 * 16
    seconds = []
    for _ in range(1 + rounds):
        start_time = time.perf_counter()
        if transfers_sequence:
            seq = receiver.pool.receive(tokens, scope="s", peer="a", ticket=ticket)
        else:
            seq = receiver.pool.admit(tokens, scope="s", peer="a")
        seconds.append(time.perf_counter() - start_time)
        assert seq.cached_tokens == expected, pair.receiver.read_log()
        receiver.check_and_clear_pages(seq, sender)
        finish_round(len(seconds) > 1)
    for daemon in pair.sender, pair.receiver:
        daemon.connect().delete_pool(sender.pool.name, force=True)
    token_bytes = 4 * shape["layers"] * shape["kv_heads"] * shape["head_dim"]
    return {"case": name, "tokens": expected, "bytes": expected * token_bytes, "s": seconds[1:]}


def format_rates(rates):
    low, middle, high = (statistic(rates) / 1e9 for statistic in (min, statistics.median, max))
    return f"{middle:.2f} GB/s ({low:.2f} to {high:.2f})"


def run_comparison(hosts, options):
    baselines = {name: [] for name in BASELINES}

    def finish_round(is_measured):
        for name, rates in baselines.items():
            if is_measured and len(rates) < options.rounds:
                rates.append(run_ucx_perftest(hosts, *BASELINES[name]))

    with start_peers(
        hosts,
        options.device,
        lanes=options.lanes,
        transport=options.transport,
        tls=True,
        detect_deadlocks=False,
    ) as pair:
        results = [measure_transfer(pair, case, options.rounds, finish_round) for case in CASES]
    for name, rates in baselines.items():
        print(f"ucx_perftest {name:22} {format_rates(rates)}")
    best = max(map(statistics.median, baselines.values()))
    for result in results:
        median = statistics.median(result["s"])
        print(
            f"{result['case']:29} {result['tokens']:6} tokens {median * 1e3:7.1f} ms",
            format_rates([result["bytes"] / seconds for seconds in result["s"]]),
            f"{result['bytes'] / median / best:.0%} of the best",
        )
    if options.json:
        options.json.write_text(json.dumps({"baselines": baselines, "cases": results}, indent=1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--transport", choices=TRANSPORTS, default="grpc")
    parser.add_argument("--loopback", action="store_true")
    parser.add_argument("--rate", help="rate limit of the link, such as 10gbit")
    parser.add_argument("--lanes", type=int, help="connection count; ucx_perftest uses one")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, help="output file for the results")
    options = parser.parse_args()
    if options.loopback and options.rate:
        parser.error("--rate applies to the link between namespaces and conflicts with --loopback")
    if not shutil.which("ucx_perftest"):
        parser.error("ucx_perftest was not found; install the Debian package ucx-utils")
    try:
        with (
            contextlib.nullcontext([LoopbackHost] * 2)
            if options.loopback
            else create_namespaces() as hosts
        ):
            if options.rate:
                hosts[0].limit_send_rate(options.rate)
            run_comparison(hosts, options)
    except NamespacesUnavailableError as error:
        parser.error(f"{error}; --loopback needs neither")


if __name__ == "__main__":
    main()
