"""Tests each calling form of mla_rope_append through the Python binding."""

import numpy as np
import pytest

from kvkeep import ops
from support import reference
from support.arrays import each_backend
from support.reference import apply_rope_to_tail, assert_close

pytestmark = each_backend

TOKENS, HEADS, RANK, ROTARY_DIM = 4, 3, 32, 16
CACHE_SHAPE = (6, 4, RANK + ROTARY_DIM)
FREQUENCIES = reference.compute_inv_freq(ROTARY_DIM)

_rng = np.random.default_rng(1)
Q = reference.generate_random_values(_rng, (TOKENS, HEADS, RANK + ROTARY_DIM), "bf16")
LATENT = reference.generate_random_values(_rng, (TOKENS, 1, RANK + ROTARY_DIM), "bf16")


def apply_reference_rope(heads, positions):
    return apply_rope_to_tail(heads, reference.compute_angles(positions, FREQUENCIES))


def expect_cache(backend, cache, slots, positions, dtype="bf16", scale=1):
    rows = scale * apply_reference_rope(LATENT, positions)[:, 0]
    assert_close(backend.to_numpy(cache), reference.scatter_rows(CACHE_SHAPE, slots, rows), dtype)


def make_cos_sin_table(backend):
    return backend.make_array(reference.compute_cos_sin_table(64, FREQUENCIES), "fp32")


def make_generation_arguments(backend, cache_dtype="bf16"):
    """Returns arguments for one context sequence and two that generate two tokens each.

    The cos/sin table has TensorRT-LLM's layout.
    """
    angles = np.tile(reference.compute_angles(np.arange(64), FREQUENCIES), 2)
    fused_q = Q.copy()
    fused_q[..., RANK:] = np.nan
    return {
        "q": backend.make_array(Q[..., RANK:], "bf16"),
        "latent": backend.make_array(LATENT[:, 0], "bf16"),
        "fused_q": backend.make_array(fused_q, "bf16"),
        "cache": backend.make_nan_array(CACHE_SHAPE, cache_dtype),
        "cos_sin": backend.make_array(np.stack([np.cos(angles), np.sin(angles)], axis=-1), "fp32"),
        "pairing": "interleaved",
        "page_table": backend.make_array([[0, 0], [5, 1], [2, 3]], "int32"),
        "lengths": backend.make_array([7, 5, 2], "int32"),
        "context_sequences": 1,
    }


GENERATION_SLOTS, GENERATION_POSITIONS = [23, 4, 8, 9], [3, 4, 0, 1]


@pytest.mark.parametrize("separate_k_pe", [False, True])
def test_explicit_positions_and_slots(backend, separate_k_pe):
    q, latent = backend.make_array(Q[..., RANK:], "bf16"), backend.make_array(LATENT[:, 0], "bf16")
    cache = backend.make_nan_array(CACHE_SHAPE, "bf16")
    slots, positions = [7, -1, 22, 0], [9, 1, 63, 30]
    ops.mla_rope_append(
        q,
        latent[:, :RANK] if separate_k_pe else latent,
        k_pe=latent[:, RANK:] if separate_k_pe else None,
        cache=cache,
        cos_sin=make_cos_sin_table(backend),
        pairing="interleaved",
        positions=backend.make_array(positions, "int32"),
        slots=backend.make_array(slots, "int32"),
        settled=True,
    )
    assert_close(backend.to_numpy(q), apply_reference_rope(Q, positions)[..., RANK:], "bf16")
    expect_cache(backend, cache, slots, positions)


def test_generation_writes_attention_metadata(backend):
    args = make_generation_arguments(backend)
    metadata = {
        name: backend.make_array([-7] * size, "int32")
        for name, size in [("cu_q_seqlens", 3), ("cu_kv_seqlens", 3), ("tile_counter", 1)]
    }
    ops.mla_rope_append(**args, **metadata)
    assert_close(
        backend.to_numpy(args["fused_q"]), apply_reference_rope(Q, GENERATION_POSITIONS), "bf16"
    )
    expect_cache(backend, args["cache"], GENERATION_SLOTS, GENERATION_POSITIONS)
    assert [backend.to_numpy(out).tolist() for out in metadata.values()] == [
        [0, 6, 12],
        [0, 5, 7],
        [0],
    ]


def test_helix_overrides_positions_and_skips_inactive_ranks(backend):
    args = make_generation_arguments(backend)
    positions = [40, 41, 50, 51]
    ops.mla_rope_append(
        **args,
        positions=backend.make_array(positions, "int32"),
        inactive=backend.make_array([1, 0], "bool"),
    )
    assert_close(backend.to_numpy(args["fused_q"]), apply_reference_rope(Q, positions), "bf16")
    expect_cache(backend, args["cache"], [-1, -1, 8, 9], positions)


@pytest.mark.parametrize(("q_scale", "expected_q_scale"), [(None, 2), (0.25, 0.25)])
def test_fp8_generation_quantizes_q_and_writes_scales(backend, q_scale, expected_q_scale):
    args = make_generation_arguments(backend, "fp8")
    quantized_q = backend.make_nan_array(Q.shape, "fp8")
    bmm1, bmm2 = backend.make_nan_array(2, "fp32"), backend.make_nan_array(1, "fp32")
    ops.mla_rope_append(
        **args,
        quantized_q=quantized_q,
        kv_scale=backend.make_array([2], "fp32"),
        q_scale=q_scale,
        bmm1_scale=bmm1,
        bmm2_scale=bmm2,
        dequant_q=4,
        dequant_kv=backend.make_array([0.5], "fp32"),
        out_scale=3,
        q_scaling=1.5,
        qk_nope_head_dim=48,
    )
    assert_close(
        backend.to_numpy(quantized_q),
        expected_q_scale * apply_reference_rope(Q, GENERATION_POSITIONS),
        "fp8",
    )
    expect_cache(backend, args["cache"], GENERATION_SLOTS, GENERATION_POSITIONS, "fp8", scale=2)
    assert_close(backend.to_numpy(bmm1), np.array([1, np.log2(np.e)]) / 6, "fp32")
    assert backend.to_numpy(bmm2) == [1.5]


def test_context_rotates_head_tails_and_broadcasts_key(backend):
    q, k_out = backend.make_array(Q, "bf16"), backend.make_nan_array(Q.shape, "bf16")
    cache = backend.make_nan_array(CACHE_SHAPE, "bf16")
    ops.mla_rope_append(
        q,
        backend.make_array(LATENT, "bf16"),
        k_out=k_out,
        cache=cache,
        cos_sin=make_cos_sin_table(backend),
        pairing="interleaved",
        page_table=backend.make_array([[5, 1], [2, 3]], "int64"),
        query_starts=backend.make_array([0, 3, 4], "int64"),
        past_lengths=backend.make_array([2, 0], "int64"),
    )
    positions = [2, 3, 4, 0]
    keys = np.full(Q.shape, np.nan)
    keys[..., RANK:] = apply_reference_rope(LATENT, positions)[..., RANK:]
    assert_close(backend.to_numpy(q), apply_reference_rope(Q, positions), "bf16")
    assert_close(backend.to_numpy(k_out), keys, "bf16")
    expect_cache(backend, cache, [22, 23, 4, 8], positions)


def test_append_without_table_does_not_rotate(backend):
    cache, slots = backend.make_nan_array(CACHE_SHAPE, "bf16"), [3, 9, 10, 11]
    latent = backend.make_array(LATENT, "bf16")
    ops.mla_rope_append(None, latent, cache=cache, slots=backend.make_array(slots, "int32"))
    expect_cache(backend, cache, slots, positions=[0] * TOKENS)
