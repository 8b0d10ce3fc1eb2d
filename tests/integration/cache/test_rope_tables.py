"""Tests the cos/sin tables that pools derive from model configs, and the resulting rotations.

The tests of published configs need ../shared/models. Each has a counterpart with synthetic configs,
whose expected frequencies are computed here from the definitions of the scaling methods.
"""

import json

import numpy as np
import pytest

from support import reference
from support.errors import expect_error
from support.oracle.pool import Oracle
from support.oracle.small_models import GQA
from support.paths import SHARED

MODELS = SHARED / "models"
needs_models = pytest.mark.skipif(not MODELS.is_dir(), reason="needs ../shared/models")
MODEL_NAMES = sorted(path.parent.name for path in MODELS.glob("*/expected.json"))

BASE_CONFIG = {
    "model_type": "llama",
    "hidden_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_hidden_layers": 2,
    "max_position_embeddings": 16384,
    "rope_theta": 10000,
}
BASE_FREQUENCIES = reference.compute_inv_freq(16)
ORIGINAL_LENGTH, SCALING_FACTOR = 4096, 4
SCALING = {"factor": SCALING_FACTOR, "original_max_position_embeddings": ORIGINAL_LENGTH}


def interpolate_frequencies(scaled_weights):
    """Blends each base frequency with its scaled value, by weights that are clipped to [0, 1]."""
    weights = np.clip(scaled_weights, 0, 1)
    return BASE_FREQUENCIES * (1 - weights + weights / SCALING_FACTOR)


# Llama 3 scales pairs with under 1 rotation in ORIGINAL_LENGTH, but not pairs with over 4.
LLAMA3_FREQUENCIES = interpolate_frequencies(
    (4 - ORIGINAL_LENGTH * BASE_FREQUENCIES / (2 * np.pi)) / (4 - 1)
)
# YaRN's ramp spans 32 rotations to 1 rotation, which round outward to pair indices 2 and 6.
YARN_FREQUENCIES = interpolate_frequencies((np.arange(8) - 2) / (6 - 2))
# Maps a name to (overrides of BASE_CONFIG, frequencies of each layer, attention factor).
SYNTHETIC_MODELS = {
    "unscaled": ({}, [BASE_FREQUENCIES] * 2, 1),
    "linear": (
        {"rope_scaling": {"rope_type": "linear", "factor": SCALING_FACTOR}},
        [BASE_FREQUENCIES / SCALING_FACTOR] * 2,
        1,
    ),
    "llama3": (
        {
            "rope_scaling": {
                "rope_type": "llama3",
                "low_freq_factor": 1,
                "high_freq_factor": 4,
                **SCALING,
            }
        },
        [LLAMA3_FREQUENCIES] * 2,
        1,
    ),
    "yarn": (
        {"model_type": "qwen3", "rope_scaling": {"rope_type": "yarn", **SCALING}},
        [YARN_FREQUENCIES] * 2,
        1 + 0.1 * np.log(SCALING_FACTOR),
    ),
    "partial": (
        {"model_type": "phi", "partial_rotary_factor": 0.5},
        [reference.compute_inv_freq(8)] * 2,
        1,
    ),
    # DeepSeek moves YaRN's attention factor to the softmax scale if both mscale values are equal.
    "mla": (
        {
            "model_type": "deepseek_v3",
            "head_dim": None,
            "kv_lora_rank": 32,
            "qk_nope_head_dim": 32,
            "qk_rope_head_dim": 16,
            "rope_scaling": {"rope_type": "yarn", "mscale": 1, "mscale_all_dim": 1, **SCALING},
        },
        [YARN_FREQUENCIES] * 2,
        1,
    ),
    "local-and-global": (
        {
            "model_type": "gemma3_text",
            "sliding_window": 24,
            "sliding_window_pattern": 2,
            "rope_local_base_freq": 100,
            "rope_scaling": {"rope_type": "linear", "factor": 8},
        },
        [reference.compute_inv_freq(16, 100), BASE_FREQUENCIES / 8],
        1,
    ),
}


def load_expected_values(name):
    return json.loads((MODELS / name / "expected.json").read_text())


def apply_rope(pool, worker, arrays, layer, x, position, max_tokens=None):
    """Runs RoPE on `x` at `position`, and returns the rotary part of q and the stored k."""
    info = pool.info
    rotary = slice(-len(x), None) if info.mla else slice(len(x))
    row = np.ones((1, info.kv_heads, info.head_dim))
    row[..., rotary] = x
    q, k = (arrays.make_array(row, pool.dtype) for _ in range(2))
    axes = 3 if info.mrope_axes else 1
    seq = pool.admit([1], "s", positions=[[position]] * axes, max_tokens=max_tokens)
    step = pool.step([seq])
    with worker.run(step):
        if info.mla:
            worker.mla_rope_append(layer, q, k[:, 0])
        else:
            worker.rope_append(layer, q, k, k)
    step.commit()
    key = np.asarray(seq.read(layer))[None] if info.mla else np.asarray(seq.read(layer)[0])
    seq.release()
    query_and_key = np.concatenate([arrays.to_numpy(q), key], axis=1)[0]
    assert (np.delete(query_and_key, rotary, axis=1) == 1).all()
    return query_and_key[:, rotary]


@needs_models
@pytest.mark.parametrize("name", MODEL_NAMES or [None])
def test_published_model_rotation_matches_transformers(make_pool, arrays, name):
    expected = load_expected_values(name)
    tables = expected["tables"]
    max_tokens = 1 + max(sample["position"] for table in tables for sample in table["samples"])
    pool = make_pool(MODELS / name, dtype="fp32", page_tokens=1, pages=8, max_tokens=max_tokens)
    worker = pool.attach(max_sequences=1, max_step_tokens=1, external_writes=True)
    sizes = [expected[key] for key in ("num_layers", "num_kv_heads", "head_dim")]
    assert [pool.num_layers, pool.kv_heads, pool.head_dim] == sizes
    assert pool.info.softmax_scale == pytest.approx(expected["softmax_scale"], rel=1e-5)
    x = (7 * np.arange(expected["rotary_dim"]) % 13 - 6) / 4
    last_layers = {layer["table"]: i for i, layer in enumerate(expected["layers"])}
    for table, layer in last_layers.items():
        assert (worker.cos_sin(layer) is None) == (table is None)
        unrotated_samples = [{"position": 1000, "output": x}]
        for sample in unrotated_samples if table is None else tables[table]["samples"]:
            position = sample["position"]
            actual = apply_rope(pool, worker, arrays, layer, x, position, position + 1)
            assert np.abs(actual - sample["output"]).max() < 2e-5 + 1e-6 * position


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("name", SYNTHETIC_MODELS)
def test_synthetic_model_rotation_matches_reference(make_pool, arrays, name, dtype):
    overrides, layer_frequencies, factor = SYNTHETIC_MODELS[name]
    pool = make_pool(BASE_CONFIG | overrides, dtype=dtype, page_tokens=1, pages=8, max_tokens=16000)
    worker = pool.attach(max_sequences=1, max_step_tokens=1, external_writes=True)
    x = (7 * np.arange(pool.info.rotary_dim) % 13 - 6) / 4
    is_interleaved = name == "mla"
    assert pool.info.mla == is_interleaved
    for layer, frequencies in enumerate(layer_frequencies):
        for position in (0, 1, 1000, 15962):
            angles = reference.compute_angles([position], frequencies)
            expected = reference.apply_rope(x[None, None], angles, is_interleaved, factor)[0, 0]
            actual = apply_rope(pool, worker, arrays, layer, x, position, position + 1)
            tolerance = reference.compute_ulp(expected, dtype) / 2 + 2e-5 + 1e-6 * position
            assert (np.abs(actual - expected) < tolerance).all(), (layer, position)


@needs_models
@pytest.mark.parametrize(
    ("name", "layer", "position", "cos"),
    [
        ("llama-3.1-8b", 0, 15962, -0.9080),
        ("deepseek-v2-lite", 0, 0, 1),
        ("qwen3-4b-yarn", 0, 0, 1.13863),
        ("gemma-3-27b", 0, 1, np.cos(1)),
        ("gemma-3-27b", 5, 1, np.cos(0.125)),
    ],
)
def test_published_model_first_cosine_in_bf16_pool(make_pool, arrays, name, layer, position, cos):
    pool = make_pool(MODELS / name, dtype="bf16", page_tokens=1, pages=8, max_tokens=16000)
    worker = pool.attach(max_sequences=1, max_step_tokens=1, external_writes=True)
    entry = arrays.to_numpy(worker.cos_sin(layer)[position])[0]
    assert entry == pytest.approx(cos, abs=0 if cos == 1 else 5e-5)
    actual = apply_rope(pool, worker, arrays, layer, np.eye(pool.info.rotary_dim)[0], position)
    assert (actual[:, 0] == reference.round_values_to_dtype(cos, "bf16")).all()


def check_longrope_table_selection(pool, arrays, short, long):
    """Checks that max_tokens at admission selects the `short` or `long` table for all steps.

    Each table is a dict with "inv_freq" and "attention_factor". The switch length must be 4096.
    """
    worker = pool.attach()
    with expect_error("max_tokens is required"):
        pool.admit(range(20), "s")
    tokens = list(range(3900))
    for max_tokens, counts, table in [
        (4400, [3900, 196, 1, 303], long),
        (4096, [3900, 196], short),
        (100, [4], short),
    ]:
        seq = pool.admit(tokens[: 20 if max_tokens == 100 else None], "s", max_tokens=max_tokens)
        assert seq.cached_tokens == (16 if max_tokens == 100 else 0)
        queries = []
        for count in counts:
            q, k = (arrays.make_array(np.ones((count, 1, pool.head_dim)), "fp16") for _ in range(2))
            step = pool.step([(seq, count)])
            with worker.run(step):
                worker.rope_append(0, q, k, k)
                row = worker.plan(host=True).rope_offsets.tolist()[0] + 1
            step.commit()
            queries.append(arrays.to_numpy(q))
        keys = np.asarray(seq.read(0)[0])
        np.testing.assert_array_equal(np.concatenate(queries), keys[seq.cached_tokens :])
        angles = reference.compute_angles(range(len(keys)), table["inv_freq"])
        factor = table["attention_factor"]
        expected = reference.apply_rope(np.ones(keys.shape), angles, False, factor)
        assert np.abs(keys - expected).max() < 3e-3
        sines = np.split(arrays.to_numpy(worker.cos_sin(0)[row]), 2)[1]
        np.testing.assert_allclose(sines, factor * np.sin(angles[1]), rtol=1e-5)


@needs_models
@pytest.mark.parametrize("name", ["phi-3-mini-128k-su", "phi-4-mini"])
def test_max_tokens_selects_longrope_table_of_published_model(make_pool, arrays, name):
    short = load_expected_values(name)["tables"][0]
    settings = {"num_attention_heads": 1, "num_key_value_heads": 1}
    settings["hidden_size"] = load_expected_values(name)["head_dim"]
    pool = make_pool(MODELS / name, settings=settings, num_layers=1, pages=600, max_tokens=8192)
    check_longrope_table_selection(pool, arrays, short, short["beyond"][0])


def test_max_tokens_selects_longrope_table_of_synthetic_model(make_pool, arrays):
    divisors = {"short_factor": np.linspace(1, 1.7, 8), "long_factor": np.linspace(2, 9, 8)}
    config = BASE_CONFIG | {
        "model_type": "phi3",
        "hidden_size": 16,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "original_max_position_embeddings": ORIGINAL_LENGTH,
        "rope_scaling": {"type": "longrope", **{key: list(divisors[key]) for key in divisors}},
    }
    attention_factor = np.sqrt(1 + np.log(SCALING_FACTOR) / np.log(ORIGINAL_LENGTH))
    short, long = (
        {"inv_freq": BASE_FREQUENCIES / divisor, "attention_factor": attention_factor}
        for divisor in divisors.values()
    )
    pool = make_pool(config, num_layers=1, pages=600, max_tokens=8192)
    check_longrope_table_selection(pool, arrays, short, long)


def test_sequences_with_different_tables_share_step(make_pool, arrays):
    long, short = np.linspace(2, 9, 8), np.linspace(1, 1.7, 8)
    factors = {"extension_factors": [*long, *short], "switch_length": 64, "attention_factor": 1}
    oracle = Oracle(make_pool(shape={**GQA, **factors}, max_tokens=512), arrays)
    tokens = oracle.make_token_ids(40)
    a, b = (
        oracle.prefill_sequence(
            tokens,
            frequencies=[reference.compute_inv_freq(16) / divisors] * 2,
            max_tokens=max_tokens,
        )
        for divisors, max_tokens in [(short, 64), (long, 65)]
    )
    assert b.handle.cached_tokens == 0
    oracle.run_forward_pass(
        {b: 25, a: 24, oracle.fork_sequence(b, 20): 1, oracle.fork_sequence(a, 20): 1}
    )
    oracle.release_all_sequences()
