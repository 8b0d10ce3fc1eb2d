"""Measures two replicas on one GPU: prefix sharing, usable capacity and failover."""

import contextlib
import itertools
import time

from context import PAUSE_SECONDS, evict_cached_pages
from support.serving.launcher import get_pool
from support.serving.replica import ReplicaExitedError, Request, Response

CACHE_PROMPT_COUNT = 15  # The KV cache size of one plain replica.
# The search for the largest working set starts at this fraction of the nominal capacity.
INITIAL_FILL = 0.95
FAILOVER_REQUEST_COUNT, FAILOVER_OUTPUT_TOKENS = 16, 200


def find_largest_working_set(context, replicas, nominal_tokens):
    """Returns the most prompts that stay completely cached while both replicas serve all of them.

    Each prompt is a whole number of blocks and one more token, which no cache stores.
    """
    block_tokens = replicas[0].wait_until_ready().block_tokens

    def make_requests(token_count, count):
        length = max(1, int(token_count) // block_tokens) * block_tokens + 1
        return [Request(context.make_prompt(length), 1) for _ in range(count)]

    prompt_count = round(nominal_tokens / context.options.prompt_tokens)
    working_set = []
    new_requests = make_requests(nominal_tokens * INITIAL_FILL / prompt_count, prompt_count)
    for checked_replica in itertools.cycle(replicas):
        for replica in replicas:
            replica.generate_responses(new_requests, concurrency=1)
        candidate = working_set + new_requests
        for request in candidate:
            response = checked_replica.generate_response(request.prompt)
            if response.cached_token_count < len(request.prompt) - 1:
                assert working_set, f"{INITIAL_FILL:.0%} of {nominal_tokens} tokens did not fit"
                return working_set
        working_set, new_requests = candidate, make_requests(nominal_tokens / 400, 1)


def measure_used_mib(context, replicas):
    # PyTorch keeps the activation memory of the longest prefill, so all replicas run an equal one.
    for replica in replicas:
        replica.generate_response(context.make_prompt())
    return int(context.query_gpu("memory.used"))


def record_working_set(context, name, replicas, cache_bytes, used_mib):
    working_set = find_largest_working_set(
        context, replicas, cache_bytes // context.model.token_bytes
    )
    token_count = sum(len(request.prompt) - 1 for request in working_set)
    context.record_result(f"two replicas, {name}", {"tokens kept": token_count, "MiB": used_mib})
    return working_set, token_count


def measure_shared_prefix(context, pool, replicas):
    prompt, cached_counts, page_counts = context.make_prompt(), [], []
    for replica in replicas:
        cached_counts.append(replica.generate_response(prompt).cached_token_count)
        time.sleep(PAUSE_SECONDS)
        page_counts.append(pool.stats().cached)
    context.record_result(
        "two replicas, one prompt on each",
        {"cached tokens": cached_counts, "cached pages afterwards": page_counts},
    )
    assert cached_counts[1] > 0 and page_counts[0] == page_counts[1]


def measure_usable_capacity(context, pool, replicas, working_set):
    """Overloads each replica while the other is idle, and records the peak of concurrent tokens."""
    block_tokens, fractions = replicas[0].wait_until_ready().block_tokens, []
    prompts = [request.prompt for request in working_set]
    prompts += [context.make_prompt(len(prompts[-1])) for _ in range(16)]
    # The output fits in the block of the prompt's last token, so no request is preempted.
    requests = [Request(prompt, block_tokens - 2) for prompt in prompts]
    for replica in replicas:
        responses = replica.generate_responses(requests)
        block_counts = [len(request.prompt) // block_tokens + 1 for request in requests]
        peak_block_count = max(
            sum(
                block_count
                for block_count, other in zip(block_counts, responses, strict=True)
                if other.token_times[0] <= response.token_times[0] <= other.token_times[-1]
            )
            for response in responses
        )
        fractions.append(round(peak_block_count / pool.stats().capacity, 4))
    context.record_result("two replicas, pool fraction in one replica's requests", fractions)


def measure_failover(context, failing_replica, surviving_replica):
    """Kills a replica while it decodes requests whose lengths differ modulo the block size."""
    block_tokens = failing_replica.wait_until_ready().block_tokens
    lengths = [
        context.options.prompt_tokens // 4 + index * block_tokens // FAILOVER_REQUEST_COUNT
        for index in range(FAILOVER_REQUEST_COUNT)
    ]
    requests = [Request(context.make_prompt(n), 2 * FAILOVER_OUTPUT_TOKENS) for n in lengths]
    partial_responses = [Response() for _ in requests]
    with contextlib.suppress(ReplicaExitedError):
        for _ in failing_replica.stream_responses(requests, partial_responses):
            if len(partial_responses[-1].tokens) >= FAILOVER_OUTPUT_TOKENS:
                failing_replica.kill()
    answer_lengths = [len(response.tokens) for response in partial_responses]
    assert FAILOVER_OUTPUT_TOKENS <= answer_lengths[-1] < 2 * FAILOVER_OUTPUT_TOKENS, answer_lengths
    resent_requests = [
        Request(request.prompt + response.tokens, 8)
        for request, response in zip(requests, partial_responses, strict=True)
    ]
    responses = surviving_replica.generate_responses(resent_requests)
    recomputed_counts = [
        len(request.prompt) - response.cached_token_count
        for request, response in zip(resent_requests, responses, strict=True)
    ]
    context.record_result(
        "failover",
        {
            "block tokens": block_tokens,
            "recomputed tokens": sorted(recomputed_counts),
            "max first token, ms": max(r.first_token_seconds for r in responses) * 1e3,
        },
    )


def measure_two_replicas(context):
    cache_bytes, plain_token_count = context.get_cache_bytes(CACHE_PROMPT_COUNT), None
    with context.record_failure("two replicas, plain"), contextlib.ExitStack() as stack:
        replicas = [
            stack.enter_context(context.start_plain_replica(f"replicas.plain{index}", cache_bytes))
            for index in range(2)
        ]
        plain_mib = measure_used_mib(context, replicas)
        _, plain_token_count = record_working_set(
            context, "plain", replicas, cache_bytes, plain_mib
        )

    # The pool is smaller than the two plain caches by the GPU memory that kvkeep itself uses.
    pool_bytes = 2 * cache_bytes - (context.options.overhead_mib << 20)
    with context.launcher.start_daemon("replicas") as daemon, contextlib.ExitStack() as stack:
        replicas = [
            stack.enter_context(
                context.start_pool_replica(f"replicas.kvkeep{index}", daemon, pool_bytes)
            )
            for index in range(2)
        ]
        for replica in replicas:
            replica.wait_until_ready()
        pool = get_pool(stack.enter_context(daemon.connect()))
        with context.record_failure("two replicas, shared prefix"):
            measure_shared_prefix(context, pool, replicas)
        with context.record_failure("two replicas, kvkeep"):
            used_mib = measure_used_mib(context, replicas)
            evict_cached_pages(pool)
            working_set, token_count = record_working_set(
                context, "kvkeep", replicas, pool_bytes, used_mib
            )
            if plain_token_count:
                excess_tokens = ((used_mib - plain_mib) << 20) / context.model.token_bytes
                ratios = {
                    "measured": token_count / plain_token_count,
                    "corrected to equal memory": (token_count - excess_tokens) / plain_token_count,
                }
                context.record_result("two replicas, tokens kept over plain", ratios)
            measure_usable_capacity(context, pool, replicas, working_set)
        measure_failover(context, *replicas)
