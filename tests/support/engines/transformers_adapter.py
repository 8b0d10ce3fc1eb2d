"""Compares attached models with copies that use transformers' own cache."""

import copy

import pytest

from support.engines.language_models import make_random_tokens, pad_prompts, torch

TOKENS = make_random_tokens(40)
PROMPT = pad_prompts([TOKENS])
GREEDY = {"max_new_tokens": 20, "do_sample": False}
WITH_LOGITS = {"output_logits": True, "return_dict_in_generate": True}
on_cpu = pytest.mark.parametrize("daemon", ["cpu"], indirect=True)


def make_cache_argument(cache):
    """Returns `cache` under the keyword that the installed transformers release prefers."""
    from kvkeep.transformers.cache import CACHE_NAME

    return {CACHE_NAME: cache}


def get_output_cache(output):
    """Returns the cache in the output of `generate`."""
    (name,) = make_cache_argument(None)
    return output[name]


def get_warnings(caplog):
    """Returns the messages that the adapter has logged."""
    return [record.getMessage() for record in caplog.records if record.name == "kvkeep"]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-3)


def compare_generation(model, inputs, reference=None, **options):
    """Asserts that tokens and logits equal an unattached copy's. Returns each row's hit length."""
    (cached_tokens,) = compare_repeated_generation(model, inputs, reference, 1, **options)
    return cached_tokens


def compare_repeated_generation(model, inputs, reference=None, call_count=2, **options):
    """Returns the results of `call_count` comparisons, which share one reference generation.

    The default of 10 new tokens makes decoding complete a page after `PROMPT`.
    """
    options = {**inputs, **GREEDY, "max_new_tokens": 10, **WITH_LOGITS, **options}
    expected = (reference or copy.deepcopy(model)).generate(**options)
    assert type(get_output_cache(expected)).__name__ == "DynamicCache"

    def compare_outputs():
        actual = model.generate(**options)
        assert actual.sequences.tolist() == expected.sequences.tolist()
        assert_close(actual.logits, expected.logits)
        return get_output_cache(actual).cached_tokens

    return [compare_outputs() for _ in range(call_count)]
