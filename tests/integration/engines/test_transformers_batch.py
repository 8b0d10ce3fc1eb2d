"""`generate_batch` uses the pool, and matches transformers' continuous batching."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support.engines.language_models import (
    create_small_model,
    make_random_tokens,
    pad_prompts,
    transformers,
)
from support.engines.transformers_adapter import TOKENS, compare_generation, get_warnings, on_cpu

pytestmark = on_cpu

PROMPTS = [TOKENS, make_random_tokens(70, 1), TOKENS[:35] + make_random_tokens(4, 2), [5]]


@pytest.fixture
def model():
    return create_small_model(head_dim=16)


def generate_batch(model, batching_options=None, **settings):
    options = {"num_blocks": 16, "max_batch_tokens": 128, **(batching_options or {})}
    return model.generate_batch(
        PROMPTS,
        transformers.GenerationConfig(**{"max_new_tokens": 8, "do_sample": False, **settings}),
        transformers.ContinuousBatchingConfig(**options),
        warmup=False,
    )


def summarize_outputs(outputs):
    return [
        (name, x.request_id, x.prompt_ids, x.generated_tokens, x.status, x.error)
        for name, x in outputs.items()
    ]


@pytest.mark.parametrize("page_count", [128, 3])
def test_results_match_continuous_batching(attach_model, model, page_count):
    eos = model.generate(**pad_prompts([TOKENS]), max_new_tokens=3)[0, -1].item()
    arguments = {"batching_options": {"return_logprobs": True}, "eos_token_id": eos}
    expected = generate_batch(model, **arguments)
    assert len({len(output.generated_tokens) for output in expected.values()}) > 1
    pool = attach_model(model, pages=page_count).pool
    for _ in range(2):
        actual = generate_batch(model, **arguments)
        assert summarize_outputs(actual) == summarize_outputs(expected)
        for name, output in actual.items():
            assert output.logprobs == pytest.approx(expected[name].logprobs, abs=1e-3)
    assert pool.stats().held == 0
    assert page_count == 3 or pool.stats().hit_tokens == 32 + 64 + 32


def test_sampling_applies_processors_and_returns_all_sequences(attach_model, model):
    # With top_k=1, sampling is greedy. Continuous batching ignores repetition_penalty.
    settings = {"do_sample": True, "top_k": 1, "num_return_sequences": 2, "repetition_penalty": 9.0}
    expected = generate_batch(model, **settings)
    adapter = attach_model(model)
    actual = generate_batch(model, **settings)
    assert len(actual) == 2 * len(PROMPTS)
    # transformers 5.17 returns only one sequence for each prompt.
    assert summarize_outputs({name: actual[name] for name in expected}) == summarize_outputs(
        expected
    )
    assert adapter.pool.stats().cached > 0


def test_output_is_published_while_another_thread_runs(attach_model, model):
    eos = model.generate(**pad_prompts([TOKENS]), max_new_tokens=10)[0, -1].item()
    attach_model(model)
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(generate_batch, model, max_new_tokens=20, eos_token_id=eos)
    rows = [x.prompt_ids + x.generated_tokens for x in future.result().values()]
    assert compare_generation(model, pad_prompts(rows)) == [
        (len(row) - 1) // 16 * 16 for row in rows
    ]


def test_fallback_to_continuous_batching_is_counted_as_miss(attach_model, model, caplog):
    expected = generate_batch(model, suppress_tokens=[1])
    pool = attach_model(model).pool
    assert summarize_outputs(generate_batch(model, suppress_tokens=[1])) == summarize_outputs(
        expected
    )
    (message,) = get_warnings(caplog)
    assert "generate_batch uses SuppressTokensLogitsProcessor" in message
    assert pool.stats().queried_tokens == sum(map(len, PROMPTS))
