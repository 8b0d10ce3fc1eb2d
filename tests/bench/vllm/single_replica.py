"""Times one replica's first token and decoding, and checks the default size of its pool."""

import contextlib
import statistics
import time

from context import GIB, PAUSE_SECONDS, evict_cached_pages, summarize_samples
from support.serving.launcher import get_pool
from support.serving.replica import Request
from support.waiting import wait_until

PROMPT_COUNT = 7
DECODE_PROMPT_TOKENS, DECODE_OUTPUT_TOKENS = 32, 192


class FirstTokenTimer:
    """Times the first token of each of several prompts, and verifies each cache hit."""

    def __init__(self, context):
        self._context = context
        self._prompts = [context.make_prompt() for _ in range(PROMPT_COUNT)]
        self._hit_tokens = None
        self.median_milliseconds = {}

    def time_prompts(self, name, replica, expects_hit=True):
        block_tokens, responses = replica.wait_until_ready().block_tokens, []
        for prompt in self._prompts:
            time.sleep(PAUSE_SECONDS)
            responses.append(replica.generate_response(prompt))
        samples = [response.first_token_seconds * 1e3 for response in responses]
        self.median_milliseconds[name] = statistics.median(samples)
        summary = summarize_samples(samples) | {"first request": samples[0]}
        self._context.record_result(f"first token, {name}, ms", summary)
        full_block_tokens = (len(self._prompts[0]) - 1) // block_tokens * block_tokens
        cached_counts = [response.cached_token_count for response in responses]
        assert set(cached_counts) == {full_block_tokens * expects_hit}, (name, cached_counts)
        if expects_hit:
            tokens = [response.tokens for response in responses]
            self._hit_tokens = self._hit_tokens or tokens
            assert tokens == self._hit_tokens, f"{name}: got {tokens}, expected {self._hit_tokens}"


def measure_decode_rates(replica, requests):
    """Returns tokens a second while all of `requests` decode, and from submission to the end."""
    responses = replica.generate_responses(requests)
    start_time = max(response.token_times[0] for response in responses)
    end_time = min(response.token_times[-1] for response in responses)
    token_times = [token_time for response in responses for token_time in response.token_times]
    decoded_count = sum(start_time < token_time <= end_time for token_time in token_times)
    total_seconds = max(token_times) - responses[0].submit_time
    return decoded_count / (end_time - start_time), len(token_times) / total_seconds


def compare_decoding(context, pool_replica, plain_replica):
    replicas = {"kvkeep": pool_replica, "plain": plain_replica}
    for batch_size in context.options.batch_sizes:
        rates = {name: [] for name in replicas}
        for round_index in range(context.options.rounds + 1):  # Round 0 is a short warm-up.
            output_tokens = DECODE_OUTPUT_TOKENS if round_index else 32
            requests = [
                Request(context.make_prompt(DECODE_PROMPT_TOKENS), output_tokens)
                for _ in range(batch_size)
            ]
            for name in sorted(replicas, reverse=round_index % 2 == 1):
                if round_index:
                    rates[name].append(measure_decode_rates(replicas[name], requests))
                else:
                    replicas[name].generate_responses(requests)
        prefix = f"decode, batch {batch_size}"
        for name, samples in rates.items():
            summary = summarize_samples([decode_rate for decode_rate, _ in samples])
            context.record_result(f"{prefix}, {name}, tokens/s", summary)
        for index, label in enumerate(("kvkeep over plain", "the same with admission and prefill")):
            pairs = zip(rates["kvkeep"], rates["plain"], strict=True)
            ratios = [ours[index] / plain[index] for ours, plain in pairs]
            context.record_result(f"{prefix}, {label}", summarize_samples(ratios))


def record_first_token_ratios(context, milliseconds):
    for numerator, denominator in (
        ("new engine after SIGKILL", "plain, hit"),
        ("offloading, from host", "new engine after SIGKILL"),
        ("offloading, from host", "kvkeep, from host"),
    ):
        if {numerator, denominator} <= milliseconds.keys():
            ratio = milliseconds[numerator] / milliseconds[denominator]
            context.record_result(f"first token, {numerator} over {denominator}", ratio)


def measure_latency(context):
    """Runs two engines at a time, of which one is idle while the other is timed."""
    timer, cache_bytes = FirstTokenTimer(context), context.get_cache_bytes(PROMPT_COUNT + 1)
    with context.launcher.start_daemon("latency") as daemon, contextlib.ExitStack() as stack:

        def start_pool_replica():
            return context.start_pool_replica(
                "latency.kvkeep", daemon, cache_bytes, host_bytes=cache_bytes
            )

        # The GPU cache holds fewer than three prompts, so a cycle through all of them misses it.
        offloading = context.start_plain_replica(
            "latency.offloading", context.get_cache_bytes(3), kv_offloading_size=cache_bytes / GIB
        )
        with offloading, start_pool_replica() as first_replica:
            first_replica.wait_until_ready()
            pool = get_pool(stack.enter_context(daemon.connect()))
            context.wait_for_host_tier(pool)
            with context.record_failure("first token, offloading"):
                timer.time_prompts("offloading, cold", offloading, expects_hit=False)
                timer.time_prompts("offloading, first load", offloading)
                timer.time_prompts("offloading, from host", offloading)
            timer.time_prompts("kvkeep, cold", first_replica, expects_hit=False)
            time.sleep(PAUSE_SECONDS)
        wait_until(lambda: pool.stats().held == 0)

        plain = stack.enter_context(context.start_plain_replica("latency.plain", cache_bytes))
        replica = stack.enter_context(start_pool_replica())
        replica.wait_until_ready()
        timer.time_prompts("plain, cold", plain, expects_hit=False)
        timer.time_prompts("plain, hit", plain)
        with context.record_failure("first token, kvkeep"):
            timer.time_prompts("new engine after SIGKILL", replica)
            timer.time_prompts("kvkeep, hit", replica)
            for name in ("kvkeep, first load", "kvkeep, from host"):
                evict_cached_pages(pool)
                timer.time_prompts(name, replica)
        record_first_token_ratios(context, timer.median_milliseconds)
        compare_decoding(context, replica, plain)


def measure_default_size(context):
    """Compares the cache sizes that vLLM's default memory settings give with and without a pool."""
    arguments = {"gpu_memory_utilization": None}

    def record_size(name, replica):
        block_count = replica.wait_until_ready().block_count
        replica.generate_response(context.make_prompt())
        used_mib = int(context.query_gpu("memory.used"))
        context.record_result(f"default size, {name}", {"blocks": block_count, "MiB": used_mib})

    with context.start_plain_replica("size.plain", None, **arguments) as replica:
        record_size("plain", replica)
    with context.launcher.start_daemon("size") as daemon:
        for name in ("kvkeep", "kvkeep after SIGKILL"):
            with context.start_pool_replica("size.kvkeep", daemon, None, **arguments) as replica:
                record_size(name, replica)
