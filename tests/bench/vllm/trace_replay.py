"""Replays a scaled trace on plain vLLM and on a pool, each with and without host memory."""

import contextlib
import itertools

import numpy as np

from context import GIB
from support.serving.launcher import get_pool
from support.serving.traces import read_requests

CONCURRENCY = 8
# Capacities are in tokens of the unscaled trace.
GPU_CAPACITY_TOKENS, HOST_CAPACITY_TOKENS = 3 << 20, 8 << 20
# The engines of a group start together, and are then timed in turn.
SYSTEM_GROUPS = (("plain", "kvkeep"), ("offloading", "kvkeep-host"))
SYSTEMS = [name for group in SYSTEM_GROUPS for name in group]


def start_system(context, stack, name):
    """Returns the replica of system `name`, and a function that waits until it can be timed."""
    bytes_per_token = context.model.token_bytes / context.options.trace_divisor
    cache_bytes = int(GPU_CAPACITY_TOKENS * bytes_per_token)
    host_bytes = int(HOST_CAPACITY_TOKENS * bytes_per_token)
    log_name, arguments = f"trace.{name}", {}
    if name.startswith("kvkeep"):
        daemon = stack.enter_context(context.launcher.start_daemon(log_name))
        if name == "kvkeep-host":
            arguments["host_bytes"] = host_bytes
        replica = context.start_pool_replica(log_name, daemon, cache_bytes, **arguments)
    else:
        if name == "offloading":
            arguments["kv_offloading_size"] = host_bytes / GIB
        replica = context.start_plain_replica(log_name, cache_bytes, **arguments)
    stack.enter_context(replica)

    def wait_for_system():
        replica.generate_response(context.make_prompt(100), 4)
        if name == "kvkeep-host":
            with daemon.connect() as client:
                context.wait_for_host_tier(get_pool(client))

    return replica, wait_for_system


def summarize_replay(requests, responses):
    seconds = max(response.token_times[-1] for response in responses) - responses[0].submit_time
    prompt_token_count = sum(len(request.prompt) for request in requests)
    milliseconds = [response.first_token_seconds * 1e3 for response in responses]
    return {
        "hit rate": sum(response.cached_token_count for response in responses) / prompt_token_count,
        "p50 first token, ms": float(np.percentile(milliseconds, 50)),
        "p99 first token, ms": float(np.percentile(milliseconds, 99)),
        "requests/s": len(requests) / seconds,
        "output tokens/s": sum(len(response.tokens) for response in responses) / seconds,
    }


def measure_trace_replay(context):
    options = context.options
    if not options.trace.exists():
        context.record_result("trace", f"skipped, because {options.trace} does not exist")
        return
    max_request = (options.prompt_tokens * 3 // 2, 256)
    vocabulary_size, divisor = context.model.config["vocab_size"], options.trace_divisor
    all_requests = read_requests(options.trace, vocabulary_size, divisor, divisor, max_request)
    requests = list(itertools.islice(all_requests, options.trace_requests))
    reference_tokens = None
    for group in SYSTEM_GROUPS:
        with contextlib.ExitStack() as stack:
            started_systems, ready_replicas = {}, {}
            for name in filter(options.trace_systems.__contains__, group):
                with context.record_failure(f"trace, {name}"):
                    started_systems[name] = start_system(context, stack, name)
            for name, (replica, wait_for_system) in started_systems.items():
                with context.record_failure(f"trace, {name}"):
                    wait_for_system()
                    ready_replicas[name] = replica
            for name, replica in ready_replicas.items():
                with context.record_failure(f"trace, {name}"):
                    responses = replica.generate_responses(requests, concurrency=CONCURRENCY)
                    first_tokens = np.array([response.tokens[0] for response in responses])
                    if reference_tokens is None:
                        reference_tokens = first_tokens
                    # Batches differ between systems, so rounding changes a few greedy tokens.
                    agreement = float(np.mean(first_tokens == reference_tokens))
                    summary = summarize_replay(requests, responses)
                    context.record_result(
                        f"trace, {name}", summary | {"equal first tokens": agreement}
                    )
