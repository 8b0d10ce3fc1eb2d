"""Paged attention replaces a model's attention only if their results are equal."""

import copy
import functools

import pytest

import kvkeep
from support.engines.language_models import (
    create_small_model,
    make_random_tokens,
    pad_prompts,
    torch,
    transformers,
)
from support.engines.transformers_adapter import (
    PROMPT,
    TOKENS,
    assert_close,
    compare_generation,
    compare_repeated_generation,
    get_warnings,
    make_cache_argument,
    on_cpu,
)

pytestmark = on_cpu


def install_doubled_queries(model, monkeypatch, implementation):
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
    from transformers.models.llama import modeling_llama

    is_eager = implementation == "eager"
    original = (
        modeling_llama.eager_attention_forward if is_eager else ALL_ATTENTION_FUNCTIONS["sdpa"]
    )

    @functools.wraps(original)
    def compute_attention_with_doubled_queries(module, query, *arguments, **keywords):
        return original(module, 2 * query, *arguments, **keywords)

    if is_eager:
        monkeypatch.setattr(
            modeling_llama, "eager_attention_forward", compute_attention_with_doubled_queries
        )
        return
    monkeypatch.setitem(
        ALL_ATTENTION_FUNCTIONS._global_mapping,
        implementation,
        compute_attention_with_doubled_queries,
    )
    masks = ALL_MASK_ATTENTION_FUNCTIONS._global_mapping
    monkeypatch.setitem(masks, implementation, masks["sdpa"])
    model.set_attn_implementation(implementation)


@pytest.mark.parametrize("implementation", ["doubled", "sdpa", "eager"])
def test_attach_rejects_custom_attention_function(attach_model, model, monkeypatch, implementation):
    install_doubled_queries(model, monkeypatch, implementation)
    with pytest.raises(kvkeep.Error, match=f"would skip .*{implementation}"):
        attach_model(model)
    assert "generate" not in vars(model)


@pytest.mark.parametrize("implementation", ["doubled", "sdpa", "eager"])
def test_custom_attention_installed_after_attach_is_used(
    attach_model, model, monkeypatch, caplog, implementation
):
    attach_model(model)
    compare_generation(model, PROMPT)
    install_doubled_queries(model, monkeypatch, implementation)
    assert compare_repeated_generation(model, PROMPT) == [[0], [0]]
    assert len(get_warnings(caplog)) == 1


def test_attention_function_can_change_with_filled_cache(attach_model, model, monkeypatch):
    reference, ids, logits = copy.deepcopy(model), PROMPT["input_ids"], []
    caches = attach_model(model).cache(), transformers.DynamicCache(config=model.config)
    for subject, cache in zip((model, reference), caches, strict=True):
        subject(ids[:, :30], **make_cache_argument(cache))
        install_doubled_queries(subject, monkeypatch, "doubled")
        logits.append(subject(ids[:, 30:], **make_cache_argument(cache)).logits)
    assert_close(*logits)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_probe_rejects_model_that_reads_earlier_hidden_states(attach_model, monkeypatch, dtype):
    from transformers.models.llama.modeling_llama import LlamaAttention

    model, original = create_small_model().to(getattr(torch, dtype)), LlamaAttention.forward

    def forward(self, hidden_states, *arguments, **keywords):
        # `cumsum` reads earlier tokens, which a forward pass after a prefix hit does not receive.
        return original(self, hidden_states.cumsum(1), *arguments, **keywords)

    monkeypatch.setattr(LlamaAttention, "forward", forward)
    with pytest.raises(kvkeep.Error, match="relative error"):
        attach_model(model)


@pytest.mark.parametrize("length", [30, 60, 100])
def test_window_absent_from_mask_is_not_applied(attach_model, make_pool, length):
    model = create_small_model(
        sliding_window=64
    )  # Llama's cache applies `sliding_window`, but its attention mask does not.
    shape = {"layers": 2, "kv_heads": 2, "head_dim": 128, "window": 64}
    adapter = attach_model(model, make_pool(shape=shape, dtype="fp32"))
    hits = compare_repeated_generation(model, pad_prompts([make_random_tokens(length)]))
    assert hits[1] == [{30: 16, 60: 48, 100: 0}[length]]
    assert bool(adapter.misses) == (length > 30)


@pytest.mark.parametrize("mask", ["shorter", "longer", "chunked"])
def test_model_mask_overrides_pool_window(attach_model, monkeypatch, mask):
    from transformers import masking_utils

    def make_overlay(window):
        if mask == "chunked":
            return masking_utils.chunked_overlay(window, torch.zeros(1, dtype=torch.int64))
        size = window + (1 if mask == "longer" else -1)
        return lambda row, head, query, key: key > query - size

    # A modeling module that is first imported during the patch would keep the patched function.
    model = create_small_model("gemma3_text")
    monkeypatch.setattr(masking_utils, "sliding_window_overlay", make_overlay)
    adapter = attach_model(model)
    for length in (40, 20):
        compare_generation(model, pad_prompts([make_random_tokens(length)]))
    assert adapter.misses == {"the model's mask differs from the pool's window of 24 tokens": 2}


def test_padding_inside_window_matches_transformers(attach_model):
    model = create_small_model("gemma3_text")
    attach_model(model)
    compare_generation(
        model, pad_prompts([[*TOKENS[:30], 0, 0, 0, 0, *TOKENS[30:]], make_random_tokens(44, 1)])
    )


def test_loss_over_padding_matches_transformers(attach_model, model):
    inputs = pad_prompts([TOKENS, TOKENS[:20]], side="right")
    inputs["labels"] = inputs["input_ids"]
    expected = model(**inputs).loss
    assert_close(model(**inputs, **make_cache_argument(attach_model(model).cache())).loss, expected)


def test_model_specific_default_positions_do_not_share_pages(attach_model, make_pool):
    from support.engines.tiny_causal_lms import create_tiny_model

    model, ids = create_tiny_model("roberta"), PROMPT["input_ids"]
    shape = {"layers": 4, "kv_heads": 4, "head_dim": 16}
    expected, adapter = model(ids).logits, attach_model(model, make_pool(shape=shape, dtype="fp32"))
    compare_generation(model, PROMPT)
    assert_close(
        model(ids, logits_to_keep=1, **make_cache_argument(adapter.cache())).logits,
        expected[:, -1:],
    )


def test_attach_raises_only_kvkeep_errors(attach_model, make_pool, model, monkeypatch):
    from kvkeep.transformers import attach

    pool = make_pool(model.config, dtype="fp32")
    for arguments in ((None, pool), (model, 7)):
        with pytest.raises(kvkeep.Error):
            attach(*arguments)
    monkeypatch.setattr(type(model), "get_decoder", lambda self: [][0])
    with pytest.raises(kvkeep.Error, match="IndexError") as raised:
        attach(model, pool)
    assert isinstance(raised.value.__cause__, IndexError)
    assert not pool.workers()
