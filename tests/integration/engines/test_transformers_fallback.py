"""Calls that the pool cannot serve fall back to a local cache, with one warning."""

import contextlib
import copy
import os
import signal
import time
from types import SimpleNamespace

import pytest

import kvkeep
from support.daemon.process import Daemon
from support.engines.language_models import (
    LONG_ROPE_SWITCH,
    create_small_model,
    make_random_tokens,
    pad_prompts,
    torch,
)
from support.engines.transformers_adapter import (
    GREEDY,
    PROMPT,
    TOKENS,
    WITH_LOGITS,
    assert_close,
    compare_generation,
    compare_repeated_generation,
    get_output_cache,
    get_warnings,
    make_cache_argument,
    on_cpu,
)
from support.waiting import wait_until

pytestmark = on_cpu

BATCH = pad_prompts([TOKENS, make_random_tokens(21, 1)])


@pytest.fixture
def private_daemon(daemon, monkeypatch):
    with Daemon() as started_daemon:
        monkeypatch.setenv("KVKEEP_RUNTIME_DIR", str(started_daemon.runtime_dir))
        yield started_daemon


def attach_by_name(model):
    from kvkeep.transformers import attach

    return attach(model, "small", pages=64, page_tokens=16)


def assert_fallback_matches(action, model, reference, inputs, column=45, **options):
    """Compares `generate` with `reference`, and calls `action` once between two decode steps."""
    pending = [action]

    def run_action(ids, scores):
        if ids.shape[1] >= column and pending:
            pending.pop()()
        return scores

    options = {**inputs, **GREEDY, **WITH_LOGITS, **options}
    expected = reference.generate(**options)
    actual = model.generate(**options, logits_processor=[run_action])
    assert not pending
    assert get_output_cache(actual).is_local
    assert actual.sequences.tolist() == expected.sequences.tolist()
    assert_close(actual.logits, expected.logits)


@pytest.mark.parametrize("length", [40, 80])
def test_full_pool_falls_back_and_releases_pages(attach_model, model, caplog, length):
    adapter = attach_model(model, pages=4)
    for seed in range(2):
        compare_generation(
            model, pad_prompts([make_random_tokens(length, seed)]), max_new_tokens=40
        )
    assert (adapter.pool.stats().held, adapter.pool.stats().queried_tokens) == (0, 2 * length)
    assert adapter.misses == {"the pool is full": 2}
    assert len(get_warnings(caplog)) == 1
    assert compare_repeated_generation(model, pad_prompts([make_random_tokens(40, 5)])) == [
        [0],
        [32],
    ]


def test_attach_needs_no_free_page(attach_model, make_pool, model):
    pool = make_pool(model.config, dtype="fp32", pages=2)
    worker, sequence = pool.attach(external_writes=True), pool.admit([], "other")
    with worker.run(pool.step([(sequence, 32)])):
        assert pool.stats().free == 0
    attach_model(model, pool)
    assert compare_generation(model, PROMPT) == [0]


@pytest.mark.parametrize(
    ("family", "inputs", "options"),
    [
        ("llama", BATCH, {}),
        ("llama", BATCH, {"num_beams": 3}),
        ("llama", {**PROMPT, "inputs_embeds": torch.ones(1, 40, 64).cumsum(1).sin()}, {}),
        ("llama", {**BATCH, "position_ids": torch.arange(40) * torch.tensor([[1], [3]])}, {}),
        ("gemma3_text", BATCH, {}),
        ("gemma3_text", PROMPT, {"prompt_lookup_num_tokens": 3}),
        ("deepseek_v3", BATCH, {}),
    ],
    ids=["batch", "beams", "embeds", "positions", "windows", "assisted", "mla"],
)
def test_generate_survives_pool_deletion(attach_model, client, family, inputs, options):
    model = create_small_model(family)
    reference, name = copy.deepcopy(model), attach_model(model).pool.name
    assert_fallback_matches(
        lambda: client.delete_pool(name, force=True), model, reference, inputs, **options
    )


@pytest.mark.parametrize("offset", [-3, 0, 3])
def test_generate_survives_pool_deletion_near_long_rope_switch(attach_model, client, offset):
    model, prompt = (
        create_small_model("phi3"),
        pad_prompts([make_random_tokens(LONG_ROPE_SWITCH - 8)]),
    )
    # A cache that falls back before LONG_ROPE_SWITCH behaves like transformers' own cache.
    expected = model.generate(**prompt, **GREEDY, use_cache=offset < 0)
    name = attach_model(model).pool.name

    def delete_pool(ids, scores):
        if ids.shape[1] == LONG_ROPE_SWITCH + offset:
            client.delete_pool(name, force=True)
        return scores

    assert model.generate(**prompt, **GREEDY, logits_processor=[delete_pool]).equal(expected)


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGKILL])
def test_generate_survives_daemon_exit_and_reconnects(private_daemon, model, caplog, stop_signal):
    reference, adapter = copy.deepcopy(model), attach_by_name(model)
    cache, server_pid = adapter.cache(), private_daemon.pid
    first_turn = model.generate(**PROMPT, **GREEDY, **make_cache_argument(cache))

    def stop_daemon():
        private_daemon.stop(stop_signal)
        with contextlib.suppress(ProcessLookupError):
            os.kill(server_pid, signal.SIGKILL)

    assert_fallback_matches(stop_daemon, model, reference, PROMPT)
    assert compare_repeated_generation(model, PROMPT) == [[0], [0]]
    assert len(get_warnings(caplog)) == 1
    private_daemon.start()
    assert compare_repeated_generation(model, PROMPT) == [[0], [32]]
    second_turn = model.generate(first_turn, **GREEDY, **make_cache_argument(cache))
    assert second_turn.equal(reference.generate(first_turn, **GREEDY))
    cache.reset()
    assert model.generate(**PROMPT, **GREEDY, **make_cache_argument(cache)).equal(first_turn)
    assert cache.cached_tokens == [32]


def test_generate_survives_hung_daemon(private_daemon, model, caplog, monkeypatch):
    from kvkeep.transformers import attach, backoff

    reference, server_pid = copy.deepcopy(model), private_daemon.pid
    private_daemon.connect().create_pool("small", model.config, pages=64, dtype="fp32")
    adapter = attach(model, kvkeep.connect(timeout=2).pool("small"))
    try:
        assert_fallback_matches(
            lambda: os.kill(server_pid, signal.SIGSTOP), model, reference, PROMPT
        )
        assert adapter._attachment.connection.backoff.is_active
        assert compare_generation(model, PROMPT) == [0]
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(server_pid, signal.SIGCONT)
    assert len(get_warnings(caplog)) == 1
    # Advance the clock to the end of the first backoff interval.
    monkeypatch.setattr(backoff, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + 5))
    wait_until(lambda: compare_generation(model, PROMPT, max_new_tokens=1) == [32], 60)
    wait_until(lambda: adapter.pool.stats().held == 0)


def test_hot_restart_preserves_hits(private_daemon, model):
    adapter = attach_by_name(model)
    compare_generation(model, PROMPT)
    private_daemon.connect().restart()
    assert (compare_generation(model, PROMPT), adapter.misses) == ([32], {})


def test_fallback_raises_if_weights_changed_after_fill(attach_model, client, model):
    adapter, ids = attach_model(model), PROMPT["input_ids"]
    cache = adapter.cache()
    model(ids[:, :30], **make_cache_argument(cache))
    model.model.layers[0].self_attn.k_proj.weight.data.neg_()
    client.delete_pool(adapter.pool.name, force=True)
    with pytest.raises(kvkeep.Error, match="model has changed since it was filled"):
        model(ids[:, 30:], **make_cache_argument(cache))


def test_crop_into_released_window_pages_recomputes(attach_model):
    model, ids = create_small_model("gemma3_text"), torch.tensor([make_random_tokens(100)])
    expected, cache = model(ids).logits, attach_model(model).cache()
    for begin, end in ((0, 80), (80, 99), (99, 100)):
        model(ids[:, begin:end], **make_cache_argument(cache))
    cache.crop(20)
    for subject in (copy.deepcopy(cache), cache):
        assert_close(
            model(ids[:, 20:50], **make_cache_argument(subject)).logits, expected[:, 20:50]
        )
        assert_close(
            model(ids[:, 50:], **make_cache_argument(copy.deepcopy(subject))).logits,
            expected[:, 50:],
        )


def test_row_longer_than_max_tokens_falls_back(attach_model, model):
    attach_model(model, max_tokens=48)
    for length in (40, 60):
        compare_generation(model, pad_prompts([make_random_tokens(length)]))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"cache_implementation": "static"}, "cache_implementation is 'static'"),
        ({"use_cache": False}, "use_cache is False"),
        ({"output_attentions": True}, "output_attentions"),
        ({"inputs_embeds": torch.ones(2, 40, 64)}, "given inputs_embeds"),
        ({"attention_mask": BATCH["attention_mask"].flip(1)}, "ends in padding"),
        ({"output_hidden_states": True}, "every column"),
        ({"prefill_chunk_size": 24}, "only the first chunk"),
    ],
)
def test_uncacheable_call_is_counted_and_logged_once(attach_model, model, caplog, options, reason):
    options = {**BATCH, "max_new_tokens": 3, **options}
    expected, adapter = model.generate(**options), attach_model(model)
    for _ in range(2):
        assert model.generate(**options).equal(expected)
    (message,) = get_warnings(caplog)
    assert reason in message
    assert list(adapter.misses.values()) == [2]
    assert adapter.pool.stats().queried_tokens == 2 * (40 + 21)


@pytest.mark.parametrize("source", ["keyword", "checkpoint", "generation_config"])
def test_dynamic_cache_implementation_uses_pool(attach_model, model, caplog, source):
    options = {"cache_implementation": "dynamic"}
    if source == "checkpoint":
        model.generation_config.update(**options)
        options = {}
    elif source == "generation_config":
        options = {"generation_config": type(model.generation_config)(**options)}
    attach_model(model)
    assert compare_repeated_generation(model, PROMPT, **options) == [[0], [32]]
    assert not get_warnings(caplog)


def test_tokenizer_argument_does_not_disable_sharing(attach_model, model):
    attach_model(model)
    assert compare_repeated_generation(model, PROMPT, tokenizer=object()) == [[0], [32]]
