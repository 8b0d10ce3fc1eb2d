"""Compares the tokens and logprobs of vLLM on a pool with those of plain vLLM, bit for bit."""

import time
from concurrent.futures import ThreadPoolExecutor

from context import GIB, PAUSE_SECONDS
from support.serving.models import MODELS, prepare_model
from support.serving.traces import make_tokens

# "connector" is the dense model with the copying connector.
EQUALITY_CASES = [*MODELS, "connector"]
OUTPUT_TOKENS = 160  # The output fills at least two blocks of an attention-only model.


class Conversation:
    """Three requests: a cold prompt, a second turn after its answer, and the prompt again."""

    def __init__(self, prompt):
        self.prompt, self.responses = prompt, {}

    def _send_request(self, name, replica, prompt):
        self.responses[name] = replica.generate_response(prompt, OUTPUT_TOKENS, with_logprobs=True)
        time.sleep(PAUSE_SECONDS)

    def send_cold_request(self, replica):
        self._send_request("cold", replica, self.prompt)

    def send_cached_requests(self, replica):
        second_turn = self.prompt + self.responses["cold"].tokens + self.prompt[:20]
        self._send_request("second turn", replica, second_turn)
        self._send_request("hit", replica, self.prompt)


def compare_responses(actual, expected):
    """Returns the compared quantities as (kvkeep's, plain vLLM's) where they are counts."""
    differences = [abs(a - b) for a, b in zip(actual.logprobs, expected.logprobs, strict=True)]
    return {
        "equal": (actual.tokens, actual.logprobs) == (expected.tokens, expected.logprobs),
        "max logprob difference": max(differences),
        "cached tokens": (actual.cached_token_count, expected.cached_token_count),
        # With speculation, the number of steps shows how many draft tokens were accepted.
        "steps": (len(set(actual.token_times)), len(set(expected.token_times))),
    }


def check_model(context, name):
    launcher, is_main_model = context.launcher, name == context.options.model
    model_name, start_replica = name, launcher.start_pool_replica
    if name == "connector":
        model_name, start_replica = "dense", launcher.start_connector_replica
    arguments = prepare_model(launcher, model_name)
    vocabulary_size = MODELS[model_name].config["vocab_size"]
    cache_bytes = context.get_cache_bytes(3) if is_main_model else GIB
    if not is_main_model:
        arguments |= {"max_num_seqs": 8, "max_num_batched_tokens": 2048}
    prompt = make_tokens(0, context.options.prompt_tokens, vocabulary_size)
    actual, expected = Conversation(prompt), Conversation(prompt)
    log_name = f"equality.{name}"
    with launcher.start_daemon(log_name) as daemon:
        # The cached requests go to a new engine, after SIGKILL of the first.
        for send_requests in (actual.send_cold_request, actual.send_cached_requests):
            with start_replica(log_name, daemon, cache_bytes, **arguments) as replica:
                send_requests(replica)
    with launcher.start_plain_replica(f"{log_name}.plain", cache_bytes, **arguments) as replica:
        expected.send_cold_request(replica)
        expected.send_cached_requests(replica)
        altered_prompt = make_tokens(1, 64, vocabulary_size) + prompt[64:]
        control = replica.generate_response(altered_prompt, 8, with_logprobs=True)
    assert control.logprobs != expected.responses["cold"].logprobs[:8], (
        "the logprobs do not depend on the prompt's first 64 tokens"
    )
    comparisons = {
        case: compare_responses(response, expected.responses[case])
        for case, response in actual.responses.items()
    }
    for case, comparison in comparisons.items():
        context.record_result(f"equality, {name}, {case}", comparison)
    assert actual.responses["hit"].cached_token_count > 0, "the new engine had no cache hit"
    for case, comparison in comparisons.items():
        assert comparison["equal"] and len(set(comparison["steps"])) == 1, f"{case}: {comparison}"


def measure_equality(context):
    def check_model_independently(name):
        with context.record_failure(f"equality, {name}"):
            check_model(context, name)

    with ThreadPoolExecutor(context.options.jobs) as executor:
        list(executor.map(check_model_independently, context.options.equality_models))
