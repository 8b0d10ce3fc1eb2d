"""The adapter never shares keys that might differ, and rejects unsupported calls."""

import copy
import pickle
import sys

import pytest

import kvkeep
from support.engines.language_models import (
    VOCABULARY_SIZE,
    create_small_model,
    make_random_tokens,
    pad_prompts,
    torch,
    transformers,
)
from support.engines.transformers_adapter import (
    GREEDY,
    PROMPT,
    TOKENS,
    assert_close,
    compare_generation,
    compare_repeated_generation,
    make_cache_argument,
    on_cpu,
)

pytestmark = on_cpu


def test_sharing_requires_equal_weights_tenant_and_config(attach_model, model):
    pool = attach_model(model).pool
    compare_generation(model, PROMPT)
    for other, tenant, hit in [
        (create_small_model(), "", 32),
        (create_small_model(), "another", 0),
        (create_small_model(seed=1), "", 0),
        (create_small_model(rms_norm_eps=0.1), "", 0),
    ]:
        attach_model(other, pool, tenant)
        assert compare_generation(other, PROMPT) == [hit]


def test_unrotated_pages_do_not_match_normal_rope_mode(attach_model, model):
    adapter = attach_model(model)
    compare_generation(model, PROMPT)
    modes = ("none", "normal")
    assert [adapter.pool.match(TOKENS, adapter.scope(), rope_mode=x) for x in modes] == [32, 0]


def test_in_place_weight_write_changes_scope(attach_model, model):
    attach_model(model)
    weight = model.model.layers[0].self_attn.k_proj.weight
    hits = []
    for _ in range(3):
        hits += compare_generation(model, PROMPT)
        weight.data[0, 0] *= -1  # A write through .data does not increment the version counter.
    assert hits == [0, 0, 32]


@pytest.mark.parametrize("variant", ["field", "module", "class", "function", "closure"])
def test_patched_model_has_separate_scope(attach_model, model, monkeypatch, variant):
    attach_model(model)
    compare_generation(model, PROMPT)
    layer = model.model.layers[0]
    if variant == "field":
        layer.self_attn.scaling *= 3
    elif variant == "module":
        layer.mlp.act_fn = torch.nn.Tanh().eval()
    elif variant == "class":
        monkeypatch.setattr(type(layer.mlp), "forward", lambda self, x: -x)
    else:

        def make_rotation(factor):
            return lambda x: factor * x

        modeling_module = sys.modules[type(layer).__module__]
        if variant == "closure":
            monkeypatch.setattr(modeling_module, "rotate_half", make_rotation(2))
            compare_generation(model, PROMPT)
        monkeypatch.setattr(modeling_module, "rotate_half", make_rotation(3))
    assert compare_repeated_generation(model, PROMPT) == [[0], [32]]


@pytest.mark.parametrize("variant", ["write", "data", "storage", "parameter", "hook", "lora"])
def test_tokens_after_model_change_in_generate_are_not_published(attach_model, model, variant):
    if variant == "lora":
        peft = pytest.importorskip("peft")
        config = peft.LoraConfig(target_modules=["k_proj"], init_lora_weights=False)
        model = peft.get_peft_model(model, config).eval().get_base_model()
    attach_model(model)
    projection = model.model.layers[0].self_attn.k_proj

    def toggle_change():
        if variant == "lora":
            projection.enable_adapters(projection.disable_adapters)
        elif variant == "write":
            projection.weight.neg_()
        elif variant == "data":
            projection.weight.data.neg_()
        elif variant == "storage":
            projection.weight.data = -projection.weight.data
        elif variant == "parameter":
            projection.weight = torch.nn.Parameter(-projection.weight)
        elif projection._forward_hooks:
            projection._forward_hooks.clear()
        else:
            projection.register_forward_hook(lambda *call: -call[2])

    def toggle_change_between_steps(ids, scores):
        if ids.shape[1] in (42, 52):
            toggle_change()
        return scores

    output = model.generate(**PROMPT, **GREEDY, logits_processor=[toggle_change_between_steps])
    assert compare_generation(model, pad_prompts(output.tolist())) == [32]


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize(("columns", "expected_hit"), [((42,), 48), ((42, 45), 64)])
def test_sparse_write_during_generate_publishes_no_stale_page(
    attach_model, family, columns, expected_hit
):
    """If `columns` has two entries, the weight is restored before the affected page is full."""
    model, other = create_small_model(family), create_small_model(family)
    attach_model(other, attach_model(model).pool)
    weight = model.model.layers[0].self_attn.v_proj.weight
    values = [weight[100, 7].item(), 8.0]

    def write_element(ids, scores):
        if ids.shape[1] in columns:
            weight.data[100, 7] = values.pop()
        if ids.shape[1] == 55:
            assert compare_generation(other, pad_prompts(ids.tolist()), max_new_tokens=1) == [32]
        return scores

    output = model.generate(**PROMPT, max_new_tokens=30, logits_processor=[write_element])
    # The other model's call inside the callback has cached 48 tokens.
    assert compare_generation(other, pad_prompts(output.tolist())) == [expected_hit]


def test_lookup_inside_callback_detects_sparse_write(attach_model, model):
    adapter = attach_model(model)

    def modify_weight_and_look_up_prefix(ids, scores):
        if ids.shape[1] == 42:
            model.model.layers[0].self_attn.v_proj.weight.data[100, 7] += 8
            cache = adapter.cache()
            model(**PROMPT, **make_cache_argument(cache), logits_to_keep=1)
            assert cache.cached_tokens == [0]
        return scores

    model.generate(**PROMPT, **GREEDY, logits_processor=[modify_weight_and_look_up_prefix])


@pytest.mark.parametrize("past_columns", [0, 8])
def test_sparse_write_during_direct_call_publishes_nothing(
    attach_model, model, monkeypatch, past_columns
):
    embedding, weight = model.model.embed_tokens, model.model.layers[0].self_attn.v_proj.weight

    def forward(self, ids):
        if ids.shape[1] > 30:
            weight.data[100, 7] += 8
        return self.weight[ids]

    monkeypatch.setattr(type(embedding), "forward", forward)
    adapter, ids = attach_model(model), PROMPT["input_ids"]
    cache = adapter.cache()
    if past_columns:
        model(ids[:, :past_columns], **make_cache_argument(cache))
    model(ids[:, past_columns:], **make_cache_argument(cache))
    cache.reset()
    assert adapter.pool.stats().cached == 0


@pytest.mark.parametrize("beam_count", [1, 3])
def test_output_is_published_despite_callbacks(attach_model, model, beam_count):
    adapter = attach_model(model)
    options = {**GREEDY, "num_beams": beam_count, "logits_processor": [lambda ids, scores: scores]}
    output = model.generate(**pad_prompts([TOKENS, TOKENS[3:]]), **options)
    stats = adapter.pool.stats()
    assert (stats.hit_tokens, stats.held, adapter.misses) == (0, 0, {})
    assert compare_generation(model, pad_prompts(output.tolist())) == [48, 48]


def test_second_turn_is_published_despite_callbacks(attach_model, model):
    options = {**GREEDY, "logits_processor": [lambda ids, scores: scores]}
    cache, ids = attach_model(model).cache(), PROMPT["input_ids"]
    for _ in range(2):
        ids = model.generate(ids, **options, **make_cache_argument(cache))
    assert compare_generation(model, pad_prompts(ids.tolist())) == [64]


@pytest.mark.parametrize("write_count", [1, 2], ids=["changed", "restored"])
def test_weight_write_during_prefill_publishes_nothing(
    attach_model, model, monkeypatch, write_count
):
    norm, weight = model.model.norm, model.model.layers[0].self_attn.k_proj.weight
    original = type(norm).forward

    def forward(self, states):
        if self is norm and states.shape[1] == 40:
            for _ in range(write_count):
                weight.neg_()
        return original(self, states)

    monkeypatch.setattr(type(norm), "forward", forward)
    pool = attach_model(model).pool
    model.generate(**PROMPT, max_new_tokens=1)
    assert pool.stats().cached == 0


def test_tokens_appended_after_weight_change_are_not_published(attach_model, model):
    cache, tokens = attach_model(model).cache(), make_random_tokens(81)
    weight = model.model.layers[0].self_attn.k_proj.weight
    for begin, end in ((0, 20), (20, 40), (40, 80)):
        model(torch.tensor([tokens[begin:end]]), **make_cache_argument(cache))
        weight.data.neg_()
    weight.data.neg_()
    assert compare_generation(model, pad_prompts([tokens])) == [16]


@pytest.mark.parametrize(("family", "target"), [("llama", "k_proj"), ("deepseek_v3", "kv_b_proj")])
def test_each_lora_state_has_separate_scope(attach_model, family, target):
    peft = pytest.importorskip("peft")
    base = create_small_model(family)
    attach_model(base)
    assert compare_generation(base, PROMPT) == [0]
    config = peft.LoraConfig(
        target_modules=[target], init_lora_weights=False, task_type="CAUSAL_LM"
    )
    model = peft.get_peft_model(base, config)
    model.add_adapter("second", config)
    model.eval()
    hits = []
    for name in ("default", "second", "default"):
        model.set_adapter(name)
        hits += compare_generation(model, PROMPT)
    with model.disable_adapter():
        hits += compare_generation(model, PROMPT)
    assert compare_generation(model, PROMPT, adapter_names=["second"]) == [0]
    hits += compare_generation(model, PROMPT)
    model.merge_adapter()
    assert hits + compare_generation(model, PROMPT) == [0, 0, 32, 0, 32, 0]


@pytest.mark.parametrize("variant", ["embeds", "positions", "hook", "patch", "training"])
def test_opaque_inputs_and_models_bypass_prefix_cache(attach_model, model, variant):
    pool, inputs, undo = attach_model(model).pool, dict(PROMPT), model.eval
    compare_generation(model, pad_prompts([TOKENS[:17]]), max_new_tokens=1)
    if variant == "embeds":
        inputs["inputs_embeds"] = torch.randn(1, 40, 64)
    elif variant == "positions":
        inputs["position_ids"] = torch.arange(0, 80, 2)[None]
    elif variant == "hook":
        undo = model.model.layers[0].register_forward_hook(lambda *call: call[2] * 2).remove
    elif variant == "patch":
        mlp = model.model.layers[0].mlp
        mlp.forward, undo = torch.neg, lambda: delattr(mlp, "forward")
    else:
        model.train()
    assert compare_generation(model, inputs) == [0]
    undo()
    assert pool.stats().cached == 1
    assert compare_generation(model, PROMPT) == [16]


def test_hidden_states_cover_whole_prompt_and_keep_sharing(attach_model, model):
    attach_model(model)
    options = {**PROMPT, **GREEDY, "output_hidden_states": True, "return_dict_in_generate": True}
    expected = copy.deepcopy(model).generate(**options).hidden_states
    for _ in range(2):
        assert_close(model.generate(**options).hidden_states, expected)
    assert compare_generation(model, PROMPT) == [32]


def create_vision_model(family, text_family, **settings):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    config = transformers.AutoConfig.for_model(
        family,
        text_config=create_small_model(
            text_family, vocab_size=VOCABULARY_SIZE + 1
        ).config.to_dict(),
        vision_config=vision,
        image_token_index=VOCABULARY_SIZE,
        **settings,
    )
    return transformers.AutoModelForImageTextToText.from_config(config).eval()


def make_image_inputs(seed):
    torch.manual_seed(seed)
    return {
        **pad_prompts([[5, *[VOCABULARY_SIZE] * 4, *TOKENS]]),
        "pixel_values": torch.randn(1, 3, 8, 8),
    }


def test_different_images_with_same_placeholders_share_nothing(attach_model):
    model = create_vision_model("llava", "llama")
    attach_model(model)
    assert [compare_generation(model, make_image_inputs(seed)) for seed in (1, 2)] == [[0], [0]]
    assert compare_repeated_generation(model, PROMPT) == [[0], [32]]


def test_gemma3_shares_text_and_bypasses_bidirectional_image_tokens(attach_model):
    model = create_vision_model("gemma3", "gemma3_text", mm_tokens_per_image=4)
    attach_model(model)
    text = {**PROMPT, "token_type_ids": torch.zeros_like(PROMPT["input_ids"])}
    assert compare_repeated_generation(model, text) == [[0], [32]]
    inputs = make_image_inputs(1)
    image_tokens = (inputs["input_ids"] == VOCABULARY_SIZE).long()
    assert compare_generation(model, inputs, token_type_ids=image_tokens) == [0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"attention_mask": torch.ones(1, 1, 40, 40)},
            r"is \[1, 1, 40, 40\], but must be \[1, 40\]",
        ),
        ({"position_ids": torch.arange(3)[None]}, "3 position_ids for 40 tokens"),
        ({"output_attentions": True}, "output_attentions"),
        ({"is_causal": False}, "is not causal|bidirectional"),
        ({**pad_prompts([TOKENS, [1]], side="right"), "logits_to_keep": 1}, 'padding_side="left"'),
    ],
)
def test_unsupported_arguments_are_rejected(attach_model, model, arguments, message):
    adapter = attach_model(model)
    with pytest.raises(kvkeep.Error, match=message):
        model(**PROMPT | arguments, **make_cache_argument(adapter.cache()))
    assert adapter.pool.stats().held == 0


def test_filled_cache_rejects_different_prompt(attach_model, model):
    cache = attach_model(model).cache()
    model.generate(**PROMPT, max_new_tokens=2, **make_cache_argument(cache))
    for prompts, message in [
        ([make_random_tokens(60, 1)], "do not extend them"),
        ([TOKENS], "do not extend them"),
        ([TOKENS, TOKENS], "2 rows"),
    ]:
        with pytest.raises(kvkeep.Error, match=message):
            model.generate(**pad_prompts(prompts), max_new_tokens=2, **make_cache_argument(cache))
    with pytest.raises(kvkeep.Error, match="differ from the cached mask"):
        model(torch.tensor([[1]]), torch.arange(42)[None] > 0, **make_cache_argument(cache))
    cache.sequences[0].pop(1)
    expected = model(torch.tensor([[*cache.rows.ids[0], 1]])).logits[:, -1:]
    assert_close(model(torch.tensor([[1]]), **make_cache_argument(cache)).logits, expected)
    cache.reset()
    model.generate(**PROMPT, max_new_tokens=2, **make_cache_argument(cache))
    assert cache.cached_tokens == [32]


@pytest.mark.parametrize(
    "variant", ["assistant_model", "assistant_early_exit", "prompt_lookup_num_tokens"]
)
def test_assisted_decoding_rejects_filled_cache(attach_model, model, variant):
    reference, cache = copy.deepcopy(model), attach_model(model).cache()
    options = {**GREEDY, variant: create_small_model(seed=1) if variant == "assistant_model" else 1}
    turn = pad_prompts(model.generate(**PROMPT, **options, **make_cache_argument(cache)).tolist())
    with pytest.raises(kvkeep.Error, match=r"requires an empty cache.* 59 columns"):
        model.generate(**turn, **options, **make_cache_argument(cache))
    cache.reset()
    actual = model.generate(**turn, **options, **make_cache_argument(cache))
    assert (actual.tolist(), cache.cached_tokens) == (
        reference.generate(**turn, **GREEDY).tolist(),
        [48],
    )


def test_two_different_caches_are_rejected(attach_model, model):
    adapter = attach_model(model)
    with pytest.raises(kvkeep.Error, match="must be the same object"):
        model.generate(**PROMPT, **GREEDY, cache=adapter.cache(), past_key_values=adapter.cache())


def create_small_falcon(**settings):
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.FalconConfig(
        vocab_size=VOCABULARY_SIZE, eos_token_id=None, initializer_range=0.1, **sizes, **settings
    )
    torch.manual_seed(0)
    return transformers.FalconForCausalLM(config).eval()


def test_falcon_is_supported_with_rope_and_rejected_with_alibi(attach_model):
    if not transformers.FalconForCausalLM._can_set_attn_implementation():
        pytest.skip("this release's Falcon does not use AttentionInterface")
    model = create_small_falcon()
    pool = attach_model(model).pool
    assert compare_repeated_generation(model, PROMPT) == [[0], [32]]
    with pytest.raises(kvkeep.Error, match="uses ALiBi"):
        attach_model(create_small_falcon(alibi=True), pool)


def test_cache_is_rejected_by_other_models(attach_model, model):
    adapter = attach_model(model)
    for other in (
        model.model,
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
        create_small_model(),
    ):
        with pytest.raises(kvkeep.Error, match="another model"):
            other(**PROMPT, **make_cache_argument(adapter.cache()))


def test_mismatched_pool_is_rejected(attach_model, make_pool, model):
    with pytest.raises(kvkeep.Error, match=r"float32 on cpu, but pool \S+ is torch.bfloat16"):
        attach_model(model, dtype="bf16")
    for other in (create_small_model("gemma3_text"), create_small_model(num_hidden_layers=3)):
        with pytest.raises(kvkeep.Error, match="created for a different model"):
            attach_model(model, make_pool(other.config, dtype="fp32"))
    with pytest.raises(kvkeep.Error, match=r"different model: it has 4 key heads of 128 .* 2 of"):
        attach_model(
            model, make_pool(create_small_model(num_key_value_heads=4).config, dtype="fp32")
        )


def test_detached_model_and_other_caches_do_not_use_pool(attach_model, model):
    adapter = attach_model(model)
    expected = model.generate(**PROMPT, **GREEDY, use_cache=False).tolist()
    assert model.generate(**PROMPT, **GREEDY, cache_implementation="static").tolist() == expected
    adapter.detach()
    assert model.generate(**PROMPT, **GREEDY).tolist() == expected
    assert adapter.pool.stats().steps == 0


def test_hybrid_cache_implementation_uses_pool(attach_model):
    model = create_small_model("gemma3_text")
    model.generation_config.cache_implementation = "hybrid"
    attach_model(model)
    assert compare_repeated_generation(model, PROMPT) == [[0], [32]]


def test_importing_kvkeep_imports_no_framework(daemon):
    source = "import sys, kvkeep.pools; print({'torch', 'transformers'} & set(sys.modules))"
    with daemon.spawn_client(source) as process:
        assert process.stdout.read() == "set()\n"
