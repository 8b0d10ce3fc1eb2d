"""Tests each calling form of rope_append through the Python binding."""

import numpy as np
import pytest

from kvkeep import ops
from support import reference
from support.arrays import each_backend
from support.reference import assert_close

pytestmark = each_backend

TOKENS, Q_HEADS, KV_HEADS, HEAD_DIM = 6, 4, 2, 32
CACHE_SHAPE = (5, 4, KV_HEADS, HEAD_DIM)
POSITIONS = [3, 0, 63, 17, 17, 40]
SLOTS = [13, 2, -1, 19, 4, 5]


class Inputs:
    """Random q, k and v as views of one packed array, and caches that are filled with NaN."""

    def __init__(self, backend, dtype="bf16", cache_dtype=None, rotary_dim=HEAD_DIM):
        self.backend, self.dtype, self.cache_dtype = backend, dtype, cache_dtype or dtype
        rng = np.random.default_rng(1)
        self.values = reference.generate_random_values(
            rng, (TOKENS, Q_HEADS + 2 * KV_HEADS, HEAD_DIM), dtype
        )
        self.q, self.k, self.v = np.split(self.values, [Q_HEADS, Q_HEADS + KV_HEADS], axis=1)
        self.packed = backend.make_array(self.values, dtype)
        self.views = [self.packed[:, heads] for heads in np.s_[:4, 4:6, 6:]]
        self.frequencies = reference.compute_inv_freq(rotary_dim)
        self.angles = reference.compute_angles(POSITIONS, self.frequencies)
        self.table = backend.make_array(
            reference.compute_cos_sin_table(64, self.frequencies), "fp32"
        )
        self.rope_arguments = {
            "cos_sin": self.table,
            "positions": backend.make_array(POSITIONS, "int64"),
        }
        self.caches = {
            name: backend.make_nan_array(CACHE_SHAPE, self.cache_dtype)
            for name in ("key_cache", "value_cache")
        }
        self.cache_arguments = {**self.caches, "slots": backend.make_array(SLOTS, "int32")}

    def expect_inputs(self, q, k):
        expected = np.concatenate([q, k, self.v], axis=1)
        assert_close(self.backend.to_numpy(self.packed), expected, self.dtype)

    def expect_caches(self, k, v, slots=SLOTS):
        for cache, rows in zip(self.caches.values(), (k, v), strict=True):
            expected = reference.scatter_rows(CACHE_SHAPE, slots, rows)
            assert_close(self.backend.to_numpy(cache), expected, self.cache_dtype)


@pytest.mark.parametrize("dtype", ["fp16", "bf16", "fp32"])
@pytest.mark.parametrize(("pairing", "rotary_dim"), [("half", 32), ("interleaved", 12)])
def test_rotates_q_in_place_and_stores_k_and_v(backend, dtype, pairing, rotary_dim):
    inputs = Inputs(backend, dtype, rotary_dim=rotary_dim)
    ops.rope_append(
        *inputs.views, **inputs.rope_arguments, **inputs.cache_arguments, pairing=pairing
    )
    q, k = (
        reference.apply_rope(heads, inputs.angles, pairing == "interleaved")
        for heads in (inputs.q, inputs.k)
    )
    inputs.expect_inputs(q, inputs.k)
    inputs.expect_caches(k, inputs.v)


def test_rotates_k_in_place_on_request(backend):
    inputs = Inputs(backend)
    ops.rope_append(
        *inputs.views,
        **inputs.rope_arguments,
        **inputs.cache_arguments,
        k_in_place=True,
        settled=True,
    )
    inputs.expect_inputs(
        reference.apply_rope(inputs.q, inputs.angles), reference.apply_rope(inputs.k, inputs.angles)
    )
    inputs.expect_caches(reference.apply_rope(inputs.k, inputs.angles), inputs.v)


@pytest.mark.parametrize("with_key", [False, True])
def test_rotates_flat_heads_with_no_cache(backend, with_key):
    inputs = Inputs(backend)
    q, k = (backend.make_array(heads.reshape(TOKENS, -1), "bf16") for heads in (inputs.q, inputs.k))
    ops.rope_append(q, k if with_key else None, **inputs.rope_arguments, head_dim=HEAD_DIM)
    expected_k = reference.apply_rope(inputs.k, inputs.angles) if with_key else inputs.k
    assert_close(
        backend.to_numpy(q).reshape(inputs.q.shape),
        reference.apply_rope(inputs.q, inputs.angles),
        "bf16",
    )
    assert_close(backend.to_numpy(k).reshape(inputs.k.shape), expected_k, "bf16")


def test_append_without_table_does_not_rotate(backend):
    inputs = Inputs(backend)
    ops.rope_append(k=inputs.views[1], v=inputs.views[2], **inputs.cache_arguments)
    inputs.expect_inputs(inputs.q, inputs.k)
    inputs.expect_caches(inputs.k, inputs.v)


@pytest.mark.parametrize("searches_query_starts", [False, True])
def test_splits_packed_qkv_and_uses_page_table(backend, searches_query_starts):
    inputs = Inputs(backend)
    outputs = [
        backend.make_nan_array(heads.shape, "bf16") for heads in (inputs.q, inputs.k, inputs.v)
    ]
    ops.rope_append(
        qkv=backend.make_array(inputs.values.reshape(TOKENS, -1), "bf16"),
        **dict(zip(("q_out", "k_out", "v_out"), outputs, strict=True)),
        **inputs.caches,
        cos_sin=inputs.table,
        page_table=backend.make_array([[3, 1], [4, 2]], "int32"),
        query_starts=backend.make_array([0, 2, 6], "int32"),
        token_sequences=None
        if searches_query_starts
        else backend.make_array([0, 0, 1, 1, 1, 1], "int32"),
        past_lengths=backend.make_array([3, 1], "int32"),
    )
    angles = reference.compute_angles([3, 4, 1, 2, 3, 4], inputs.frequencies)
    expected = (
        reference.apply_rope(inputs.q, angles),
        reference.apply_rope(inputs.k, angles),
        inputs.v,
    )
    for output, values in zip(outputs, expected, strict=True):
        assert_close(backend.to_numpy(output), values, "bf16")
    inputs.expect_caches(*expected[1:], slots=[15, 4, 17, 18, 19, 8])


def test_accepts_per_token_cos_and_sin(backend):
    inputs = Inputs(backend, rotary_dim=16)
    cos, sin = (
        backend.make_array(function(inputs.angles), "fp32") for function in (np.cos, np.sin)
    )
    ops.rope_append(qkv=inputs.packed, kv_heads=KV_HEADS, cos=cos, sin=sin, rotary_dim=16)
    inputs.expect_inputs(
        reference.apply_rope(inputs.q, inputs.angles), reference.apply_rope(inputs.k, inputs.angles)
    )


def test_mrope_selects_position_axis_per_pair(backend):
    inputs = Inputs(backend)
    positions = np.random.default_rng(2).integers(64, size=(3, TOKENS))
    axes = np.repeat([0, 1, 2], [4, 6, 6])
    ops.rope_append(
        *inputs.views[:2],
        cos_sin=inputs.table,
        positions=backend.make_array(positions, "int32"),
        mrope_axes=axes,
    )
    angles = positions[axes].T * inputs.frequencies
    inputs.expect_inputs(
        reference.apply_rope(inputs.q, angles), reference.apply_rope(inputs.k, angles)
    )


def test_normalizes_each_head_before_rotating(backend):
    inputs = Inputs(backend)
    weights = reference.generate_random_values(np.random.default_rng(3), (2, HEAD_DIM), "bf16")
    ops.rope_append(
        *inputs.views,
        **inputs.rope_arguments,
        **inputs.cache_arguments,
        q_norm_weight=backend.make_array(weights[0], "bf16"),
        k_norm_weight=backend.make_array(weights[1], "bf16"),
        norm_epsilon=0.25,
        norm_weight_offset=1,
    )
    inputs.expect_inputs(
        reference.apply_rope(
            reference.apply_rms_norm(inputs.q, 1 + weights[0], 0.25), inputs.angles
        ),
        inputs.k,
    )
    inputs.expect_caches(
        reference.apply_rope(
            reference.apply_rms_norm(inputs.k, 1 + weights[1], 0.25), inputs.angles
        ),
        inputs.v,
    )


def test_scales_and_saturates_fp8(backend):
    inputs = Inputs(backend, cache_dtype="fp8")
    q_out = backend.make_nan_array(inputs.q.shape, "fp8")
    scales = {
        "q_scale": np.float32(0.5),
        "k_scale": backend.make_array([3], "fp32"),
        "v_scale": 400,
    }
    ops.rope_append(
        *inputs.views, **inputs.rope_arguments, **inputs.cache_arguments, **scales, q_out=q_out
    )
    assert_close(
        backend.to_numpy(q_out), 0.5 * reference.apply_rope(inputs.q, inputs.angles), "fp8"
    )
    inputs.expect_inputs(inputs.q, inputs.k)
    inputs.expect_caches(3 * reference.apply_rope(inputs.k, inputs.angles), 400 * inputs.v)


def test_zero_tokens_change_nothing(backend):
    inputs = Inputs(backend)
    ops.rope_append(
        *(view[:0] for view in inputs.views), **inputs.rope_arguments, **inputs.cache_arguments
    )
    inputs.expect_caches(inputs.k, inputs.v, slots=[-1] * TOKENS)


def test_longrope_table_divides_each_frequency(backend):
    inputs = Inputs(backend)
    factors = np.linspace(1, 8, HEAD_DIM // 2)
    table = ops.rope_table(
        inputs.frequencies,
        64,
        extension_factors=factors,
        attention_factor=1.25,
        first_position=1000,
    )
    ops.rope_append(
        inputs.views[0], **{**inputs.rope_arguments, "cos_sin": backend.make_array(table, "fp32")}
    )
    angles = reference.compute_angles(np.add(POSITIONS, 1000), inputs.frequencies / factors)
    inputs.expect_inputs(reference.apply_rope(inputs.q, angles, factor=1.25), inputs.k)
