"""Compares vLLM on a pool with plain vLLM, on a GPU with 80 GB, at Llama-3.1-8B's shape.

equality  Tokens and logprobs, cold and from a new engine after SIGKILL, also for small models.
latency   The first token after SIGKILL and from host memory, and decode throughput.
size      The cache size with vLLM's default memory settings.
replicas  The distinct tokens that two replicas keep, and failover between them.
trace     A trace replay, with and without host memory.

The exit code is 1 if a measurement failed or gave a wrong output.
"""

import argparse
import importlib.metadata
import sys
from pathlib import Path

from context import Context
from equality import EQUALITY_CASES, measure_equality
from single_replica import measure_default_size, measure_latency
from support.paths import ROOT
from support.serving.traces import AGENT_TRACE_PATH
from trace_replay import SYSTEMS, measure_trace_replay
from two_replicas import measure_two_replicas

SECTIONS = {
    "equality": measure_equality,
    "latency": measure_latency,
    "size": measure_default_size,
    "replicas": measure_two_replicas,
    "trace": measure_trace_replay,
}


def parse_options():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_option, gpu_models = parser.add_argument, [x for x in EQUALITY_CASES if x != "tiny"]
    add_option("--sections", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    add_option("--device", choices=["cuda:0", "cpu"], default="cuda:0")
    add_option("--model", choices=["llama-8b", "dense", "tiny"], default="llama-8b")
    add_option("--equality-models", nargs="+", choices=EQUALITY_CASES, default=gpu_models)
    add_option("--jobs", type=int, default=6, help="the number of models compared concurrently")
    add_option("--prompt-tokens", type=int, default=10_000)
    add_option("--batch-sizes", type=int, nargs="+", default=[1, 64, 256])
    add_option("--rounds", type=int, default=4, help="the number of rounds of each batch size")
    add_option("--overhead-mib", type=int, default=640, help="kvkeep's GPU memory beside a pool")
    add_option("--trace", type=Path, default=AGENT_TRACE_PATH, help="in Mooncake's format, xz")
    add_option("--trace-systems", nargs="+", choices=SYSTEMS, default=SYSTEMS)
    add_option("--trace-requests", type=int, default=1000)
    add_option("--trace-divisor", type=int, choices=[2**n for n in range(10)], default=64)
    add_option("--log-directory", type=Path, default=ROOT / "build" / "vllm-logs")
    add_option("--json", type=Path)
    return parser.parse_args()


def main():
    context = Context(parse_options())
    versions = {name: importlib.metadata.version(name) for name in ("vllm", "torch")}
    context.record_result("setup", versions | {"GPU": context.query_gpu("name,driver_version")})
    for name in context.options.sections:
        with context.record_failure(name):
            SECTIONS[name](context)
    return f"failed: {'; '.join(context.failures)}" if context.failures else 0


if __name__ == "__main__":
    sys.exit(main())
