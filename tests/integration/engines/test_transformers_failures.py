"""Exceptions, KeyboardInterrupt and threads neither leak pages nor change results."""

import collections
import functools
import linecache
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvkeep
from support.engines.language_models import create_small_model, make_random_tokens, pad_prompts
from support.engines.transformers_adapter import (
    GREEDY,
    PROMPT,
    TOKENS,
    assert_close,
    compare_generation,
    make_cache_argument,
    on_cpu,
)

pytestmark = on_cpu
BOOKKEEPING_FILES = ("/sequence_owner.py", "transformers/cache.py", "transformers/forward.py")


@pytest.mark.parametrize("cached_columns", [0, 20])
@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_exception_between_layers_leaves_cache_unchanged(
    attach_model, model, cached_columns, error
):
    adapter, ids = attach_model(model), PROMPT["input_ids"]
    cache, layer, expected = adapter.cache(), model.model.layers[1], model(ids).logits
    if cached_columns:
        model(ids[:, :cached_columns], **make_cache_argument(cache))

    def raise_error(*arguments, **keywords):
        raise error

    layer.forward = raise_error
    with pytest.raises(error):
        model(ids[:, cached_columns:], **make_cache_argument(cache))
    del layer.forward
    assert (
        adapter.pool.match(TOKENS, adapter.scope(), rope_mode="none") == cached_columns // 16 * 16
    )
    assert adapter.pool.stats().sequences == (cached_columns > 0)
    assert_close(
        model(ids[:, cached_columns:], **make_cache_argument(cache)).logits,
        expected[:, cached_columns:],
    )
    assert_close(model(ids).logits, expected)


def test_threads_share_model_and_pool(attach_model, model):
    prompts = [pad_prompts([TOKENS + make_random_tokens(n, n), TOKENS[n:]]) for n in range(1, 5)]
    expected = [model.generate(**prompt, **GREEDY).tolist() for prompt in prompts]
    attach_model(model)

    def generate_tokens(i):
        return model.generate(**prompts[i], **GREEDY, use_cache=i > 0).tolist()

    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(generate_tokens, range(4))) == expected


def run_call_with_interrupt(location, function):
    """Calls `function`, and raises KeyboardInterrupt at the (file, line, visit count) `location`.

    Returns the locations in the adapter's bookkeeping code that were reached.
    """
    visits, reached = collections.Counter(), []

    def trace_line(frame, event, argument):
        line = frame.f_code.co_filename, frame.f_lineno
        if not line[0].endswith(BOOKKEEPING_FILES):
            return None
        # Python delivers no signal between the end of a block and its `__exit__`.
        if event == "line" and not linecache.getline(*line).lstrip().startswith(("with ", "try:")):
            visits[line] += 1
            reached.append((*line, visits[line]))
            if reached[-1] == location:
                raise KeyboardInterrupt
        return trace_line

    sys.settrace(trace_line)
    try:
        function()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(None)
    return reached


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_keyboard_interrupt_at_any_line_leaks_no_page(attach_model):
    model = create_small_model(num_hidden_layers=1, head_dim=16)
    pool = attach_model(model).pool
    run_beam_search = functools.partial(model.generate, **PROMPT, max_new_tokens=2, num_beams=3)
    run_beam_search()
    locations = [
        location for location in run_call_with_interrupt(None, run_beam_search) if location[2] <= 2
    ]
    assert len(locations) > 100
    for location in locations:
        run_call_with_interrupt(location, run_beam_search)
        assert (pool.stats().sequences, pool.stats().held) == (0, 0), location
    compare_generation(model, PROMPT)


def test_model_with_same_config_runs_in_another_thread(attach_model, model):
    other = type(model)(model.config).eval()
    expected, norm = other(**PROMPT).logits, model.model.norm
    cache = attach_model(model).cache()
    model(PROMPT["input_ids"][:, :20], **make_cache_argument(cache))
    model_with_shared_config = type(model)(model.config)

    def run_other_models(states):
        with ThreadPoolExecutor(1) as executor:
            assert_close(executor.submit(other, **PROMPT).result().logits, expected)
            with pytest.raises(kvkeep.Error, match="this model's config object"):
                executor.submit(model_with_shared_config, **PROMPT).result()
        return states

    norm.forward = run_other_models
    model(PROMPT["input_ids"][:, 20:], **make_cache_argument(cache))
