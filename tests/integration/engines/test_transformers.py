"""An attached model returns the same results as with transformers' own cache."""

import copy
import itertools
import re

import pytest

import kvkeep
from support.daemon.process import Daemon
from support.engines.language_models import (
    FAMILIES,
    LONG_ROPE_SWITCH,
    create_small_model,
    download_smollm,
    encode_chats,
    load_smollm,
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
    get_output_cache,
    make_cache_argument,
    on_cpu,
)
from support.paths import ROOT

QUESTIONS = ("What is the capital of France?", "Count from one to ten, and then back again.")


@on_cpu
@pytest.mark.parametrize("beams", [1, 3])
def test_smollm_tokens_match_on_miss_and_hit(attach_model, beams):
    (model, tokenizer), inputs = load_smollm(), encode_chats(*QUESTIONS)
    options = {**inputs, "max_new_tokens": 8, "do_sample": False, "num_beams": beams}
    expected = model.generate(**options)
    assert "Paris" in tokenizer.decode(expected[0])
    pool = attach_model(model).pool
    assert model.generate(**options).tolist() == expected.tolist()
    assert pool.stats().hit_tokens == 0
    assert model.generate(**options).tolist() == expected.tolist()
    assert (pool.stats().hit_tokens, pool.stats().held) == (64, 0)


SECOND_PROCESS_SOURCE = """
import sys, torch, transformers
import kvkeep.transformers

model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
pool = kvkeep.transformers.attach(model, sys.argv[2], size="64MiB").pool
ids = torch.tensor([[int(word) for word in sys.argv[3:]]])
output = model.generate(ids, max_new_tokens=8, do_sample=False)
print(pool.stats().hit_tokens, output.tolist())
"""


@on_cpu
def test_second_process_hits_prompt_of_first_process(daemon, attach_model, model, tmp_path):
    model.save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    pool = attach_model(model).pool
    output = model.generate(**PROMPT, max_new_tokens=8, do_sample=False)
    with daemon.spawn_client(SECOND_PROCESS_SOURCE, tmp_path, pool.name, *TOKENS) as process:
        assert process.stdout.read() == f"32 {output.tolist()}\n"


def compute_chunked_logits(model, inputs, cache):
    """Returns the unmasked logits of a prefill, three decode steps and a final chunk."""
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    positions, ends = (mask.cumsum(1) - 1).clamp(min=0), [0, 90, 91, 92, 93, ids.shape[1]]
    with torch.no_grad():
        chunks = [
            model(
                ids[:, begin:end],
                attention_mask=mask[:, :end],
                position_ids=positions[:, begin:end],
                **make_cache_argument(cache),
            ).logits
            for begin, end in itertools.pairwise(ends)
        ]
    return torch.cat(chunks, 1)[mask.bool()].float()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_dynamic_cache(daemon, attach_model, family, dtype):
    from transformers import DynamicCache

    model = create_small_model(family, daemon.device)
    inputs = pad_prompts(
        [make_random_tokens(count, count) for count in (120, 75, 29)], daemon.device
    )
    float32_logits = compute_chunked_logits(model, inputs, DynamicCache(config=model.config))
    model.to(getattr(torch, dtype))
    expected = compute_chunked_logits(model, inputs, DynamicCache(config=model.config))
    actual = compute_chunked_logits(model, inputs, attach_model(model).cache())
    if dtype == "float32":
        assert_close(actual, expected)
    else:
        assert (
            (actual - float32_logits).norm()
            < 1.2 * (expected - float32_logits).norm()
            < 0.1 * float32_logits.norm()
        )


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "deepseek_v3"])
def test_batch_rows_have_independent_hits_and_padding(daemon, attach_model, family):
    model = create_small_model(family, daemon.device)
    attach_model(model)
    cached_prompt, other_prompt = make_random_tokens(70), make_random_tokens(90, 1)
    assert compare_generation(model, pad_prompts([cached_prompt], daemon.device)) == [0]
    prompts = [cached_prompt, cached_prompt[:50] + other_prompt[:7], cached_prompt]
    assert compare_generation(model, pad_prompts(prompts, daemon.device)) == [64, 48, 64]
    assert compare_generation(
        model, pad_prompts([other_prompt, cached_prompt[:33]], daemon.device)
    ) == [0, 32]


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_beams_share_prompt_pages(daemon, attach_model, family):
    model = create_small_model(family, daemon.device)
    pool = attach_model(model).pool
    inputs = pad_prompts([make_random_tokens(100), make_random_tokens(37, 1)], daemon.device)
    compare_generation(model, inputs, num_beams=4, num_return_sequences=2)
    assert pool.stats().held == 0
    pool.clear()
    output = model.generate(**inputs, num_beams=4, max_new_tokens=3, return_dict_in_generate=True)
    assert len(get_output_cache(output).sequences) == 8
    assert 0 < pool.stats().held <= (6 + 2 + 8) * pool.info.groups


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_assisted_decoding_rolls_back_rejected_tokens(daemon, attach_model, family):
    model, inputs = (
        create_small_model(family, daemon.device),
        pad_prompts([make_random_tokens(60)], daemon.device),
    )
    reference = copy.deepcopy(model)
    assistant = create_small_model("llama", daemon.device, seed=1)
    assistant.generation_config.update(num_assistant_tokens=20, assistant_confidence_threshold=0.0)
    pool = attach_model(model).pool
    attach_model(assistant)
    expected = reference.generate(**inputs, **GREEDY)
    assert (
        model.generate(**inputs, **GREEDY, assistant_model=assistant).tolist() == expected.tolist()
    )
    assert (
        model.generate(**inputs, **GREEDY, prompt_lookup_num_tokens=4).tolist() == expected.tolist()
    )
    # The accepted tokens are cached under their own ids.
    assert compare_generation(model, pad_prompts(expected.tolist(), daemon.device)) == [64]
    assert pool.stats().held == 0


def test_sampling_with_early_stop_matches_reference(daemon, attach_model):
    model = create_small_model(device=daemon.device)
    reference, pool = copy.deepcopy(model), attach_model(model).pool
    inputs = pad_prompts([make_random_tokens(40), make_random_tokens(21, 1)], daemon.device)
    options = {**GREEDY, "do_sample": True, "num_return_sequences": 3, "eos_token_id": [*range(40)]}
    outputs = []
    for subject in (reference, model, model):
        torch.manual_seed(0)
        outputs.append(subject.generate(**inputs, **options).tolist())
    assert outputs == [outputs[0]] * 3
    assert (pool.stats().hit_tokens, pool.stats().held) == (48, 0)


@on_cpu
@pytest.mark.parametrize("variant", ["early exit", "prompt tuning", "prefix tuning", "compiled"])
def test_early_exit_peft_and_compiled_models_match_reference(attach_model, variant):
    model, options = (
        create_small_model(head_dim=16),
        {**pad_prompts([make_random_tokens(40)]), **GREEDY},
    )
    if variant.endswith("tuning"):
        peft = pytest.importorskip("peft")
        config_class = (
            peft.PromptTuningConfig if variant == "prompt tuning" else peft.PrefixTuningConfig
        )
        model = peft.get_peft_model(
            model, config_class(task_type="CAUSAL_LM", num_virtual_tokens=4)
        ).eval()
    expected = model.generate(**options).tolist()
    attach_model(model)
    if variant == "early exit":
        options["assistant_early_exit"] = 1
    elif variant == "compiled":
        compiled_model = torch.compile(model, backend="eager", fullgraph=True)
        assert (
            compiled_model(options["input_ids"], use_cache=False).logits[0, -1].argmax()
            == expected[0][40]
        )
        model.forward = torch.compile(model.forward, backend="eager")
    assert [model.generate(**options).tolist() for _ in range(2)] == [expected] * 2


def test_cache_copies_continue_independently(daemon, attach_model):
    model = create_small_model(device=daemon.device)
    reference, cache = copy.deepcopy(model), attach_model(model).cache()
    inputs = pad_prompts([make_random_tokens(40), make_random_tokens(21, 1)], daemon.device)
    first = model.generate(**inputs, **GREEDY, **make_cache_argument(cache))
    for seed in (2, 3):
        turn = pad_prompts(
            [make_random_tokens(3, seed), make_random_tokens(9, seed)], daemon.device
        )["input_ids"]
        ids = torch.cat([first, turn], 1)
        mask = torch.cat([inputs["attention_mask"], torch.ones_like(first[:, 40:]), turn != 0], 1)
        options = {"input_ids": ids, "attention_mask": mask, **GREEDY}
        actual = model.generate(**options, **make_cache_argument(copy.deepcopy(cache)))
        assert actual.tolist() == reference.generate(**options).tolist()
    assert cache.get_seq_length() == 59


def test_chunked_prefill_accepts_padding_only_chunks(daemon, attach_model):
    model = create_small_model(device=daemon.device)
    attach_model(model)
    inputs = pad_prompts(
        [[0] * 20 + make_random_tokens(50), make_random_tokens(9, 1)], daemon.device
    )
    compare_generation(model, inputs, prefill_chunk_size=16)


@pytest.mark.parametrize("side", ["left", "right"])
def test_direct_call_returns_all_logits_of_cached_prompt(daemon, attach_model, side):
    model = create_small_model(device=daemon.device)
    adapter = attach_model(model)
    inputs = pad_prompts([make_random_tokens(50), make_random_tokens(35, 1)], daemon.device, side)
    real, expected = inputs["attention_mask"].bool(), model(**inputs).logits
    for _ in range(2):
        assert_close(
            model(**inputs, **make_cache_argument(adapter.cache())).logits[real], expected[real]
        )
    cache = adapter.cache()
    actual = model(**inputs, **make_cache_argument(cache), logits_to_keep=20).logits
    assert_close(actual[real[:, -20:]], expected[:, -20:][real[:, -20:]])
    # Without position_ids, left padding shifts a row's positions.
    assert cache.cached_tokens == [16, 16 if side == "right" else 0]


def test_long_rope_shares_within_table_and_recomputes_at_switch(daemon, attach_model):
    model = create_small_model("phi3", daemon.device)
    reference, tokens = copy.deepcopy(model), make_random_tokens(100)
    adapter = attach_model(model)

    def measure_hit(length, new_tokens):
        """The reference sets use_cache=False: transformers 5.17 drops its cache at the switch."""
        options = {**pad_prompts([tokens[:length]], daemon.device), "max_new_tokens": new_tokens}
        cache = adapter.cache()
        # A callback enables the model monitor, which must ignore the switch of `inv_freq`.
        callbacks = {"logits_processor": [lambda ids, scores: scores]}
        actual = model.generate(**options, **make_cache_argument(cache), **callbacks)
        assert actual.tolist() == reference.generate(**options, use_cache=False).tolist()
        return cache.cached_tokens[0]

    assert [measure_hit(40, 5), measure_hit(40, 5), measure_hit(100, 5), measure_hit(100, 5)] == [
        0,
        32,
        0,
        96,
    ]
    assert measure_hit(LONG_ROPE_SWITCH - 4, 10) == LONG_ROPE_SWITCH - 16


def test_dynamic_ntk_shares_only_below_switch_length(daemon, attach_model):
    rope = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 10000.0}
    model = create_small_model(
        device=daemon.device, rope_parameters=rope, max_position_embeddings=48
    )
    reference, tokens = copy.deepcopy(model), make_random_tokens(100)
    attach_model(model)
    hits = [
        compare_generation(model, pad_prompts([tokens[:length]], daemon.device), reference)[0]
        for length in (100, 70, 40, 40, 70)
    ]
    assert hits == [0, 0, 0, 32, 0]


def test_internal_passes_preserve_dynamic_ntk_table(attach_model, daemon):
    from transformers import DynamicCache

    rope = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 10000.0}
    model = create_small_model(
        device=daemon.device, rope_parameters=rope, max_position_embeddings=48
    )
    reference, ids = (
        copy.deepcopy(model),
        torch.tensor([make_random_tokens(100)], device=daemon.device),
    )
    logits = []
    for subject in (model, reference):
        subject(ids)  # Grows the RoPE table. A pass below the switch length resets the table.
        cache = (
            attach_model(model).cache() if subject is model else DynamicCache(config=model.config)
        )
        after_probe = subject(ids[:, :70]).logits
        subject(ids[:, :40], **make_cache_argument(cache))
        subject(ids)
        logits.append([after_probe, subject(ids[:, 40:70], **make_cache_argument(cache)).logits])
    assert_close(*logits)


def test_generate_works_inside_and_outside_inference_mode(daemon, attach_model):
    model = create_small_model(device=daemon.device).bfloat16()
    attach_model(model)
    inputs = pad_prompts([make_random_tokens(9)], daemon.device)
    with torch.inference_mode():
        first = model.generate(**inputs, **GREEDY)
    assert model.generate(**inputs, **GREEDY).tolist() == first.tolist()


def test_documented_example_runs(monkeypatch):
    download_smollm()
    manual = "".join(page.read_text() for page in sorted((ROOT / "docs").rglob("*.md")))
    examples = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    source = next(x for x in examples if "transformers.attach(" in x and "assert " in x)
    with Daemon() as daemon:
        monkeypatch.setenv("KVKEEP_RUNTIME_DIR", str(daemon.runtime_dir))
        exec(source, {})


@on_cpu
@pytest.mark.parametrize("name", ["cache", "past_key_values"])
def test_generate_accepts_both_cache_keywords(attach_model, model, name):
    from transformers import DynamicCache

    adapter = attach_model(model)
    own_cache = DynamicCache(config=model.config)
    expected = model.generate(**PROMPT, **GREEDY, **{name: own_cache})
    assert (own_cache.get_seq_length(), adapter.pool.stats().steps) == (expected.shape[1] - 1, 0)
    for hit, unset in ((0, {}), (32, {"cache": None, "past_key_values": None})):
        cache = adapter.cache()
        output = model.generate(**PROMPT, **GREEDY, **unset | {name: cache})
        assert (output.tolist(), cache.cached_tokens) == (expected.tolist(), [hit])


def test_batch_continues_after_one_row_finished_early(daemon, attach_model):
    model = create_small_model(device=daemon.device)
    reference, first = (
        copy.deepcopy(model),
        pad_prompts([make_random_tokens(40), make_random_tokens(20, 1)], daemon.device),
    )
    attach_model(model)
    end = int(reference.generate(**first, **GREEDY)[1, 42])
    added = pad_prompts([make_random_tokens(20, 2), [7, 8, 9]], daemon.device)["input_ids"]

    def generate_two_turns(subject):
        first_output = subject.generate(
            **first, **GREEDY, eos_token_id=end, return_dict_in_generate=True
        )
        assert first_output.sequences[1, -2] == 0
        ids = torch.cat([first_output.sequences, added], 1)
        return subject.generate(
            ids,
            attention_mask=(ids != 0).long(),
            **GREEDY,
            **make_cache_argument(get_output_cache(first_output)),
        )

    assert generate_two_turns(model).tolist() == generate_two_turns(reference).tolist()


@on_cpu
def test_prefill_chunk_may_end_in_padding(attach_model, model):
    inputs = pad_prompts([make_random_tokens(40), [5, 6, 7, *[0] * 17, *make_random_tokens(20)]])
    reference = copy.deepcopy(model)
    attach_model(model)
    compare_generation(model, inputs, reference, prefill_chunk_size=8)


@on_cpu
def test_windowed_draft_model_survives_long_rollbacks(attach_model):
    model, draft = (
        create_small_model("gemma3_text"),
        create_small_model("gemma3_text", seed=3, initializer_range=1.0),
    )
    options = {**PROMPT, "max_new_tokens": 60, "do_sample": False}
    expected = model.generate(**options)
    attach_model(model), attach_model(draft)
    assert model.generate(**options, assistant_model=draft).tolist() == expected.tolist()


@on_cpu
def test_checkpoint_with_use_cache_false_uses_pool(attach_model):
    model = create_small_model(use_cache=False)
    expected = model.generate(**PROMPT, **GREEDY).tolist()
    pool = attach_model(model).pool
    for options in ({}, {"use_cache": False}, {"generation_config": model.generation_config}):
        assert model.generate(**PROMPT, **GREEDY, **options).tolist() == expected
    assert (pool.stats().queried_tokens, pool.stats().hit_tokens) == (120, 32)


@on_cpu
def test_output_flags_in_config_are_honored(attach_model):
    model = create_small_model(output_hidden_states=True)
    adapter = attach_model(model)
    for _ in range(2):
        output = model(**PROMPT, **make_cache_argument(adapter.cache()), logits_to_keep=1)
        assert output.hidden_states[0].shape[1] == 40
    model.config.output_attentions = True
    with pytest.raises(kvkeep.Error, match="output_attentions is True"):
        model(**PROMPT, **make_cache_argument(adapter.cache()))


@on_cpu
def test_unknown_family_attaches_with_explicit_shape(daemon, client, monkeypatch):
    from kvkeep.transformers import attach

    monkeypatch.setenv("KVKEEP_RUNTIME_DIR", str(daemon.runtime_dir))
    config = transformers.GPT2Config(n_layer=2, n_head=2, n_embd=32, vocab_size=200)
    model = transformers.GPT2LMHeadModel(config).eval()
    reference = copy.deepcopy(model)
    attach(model, "gpt2", shape={"layers": 2, "kv_heads": 2, "head_dim": 16}, pages=32)
    assert compare_repeated_generation(model, PROMPT, reference) == [[0], [32]]
    client.delete_pool("gpt2", force=True)
