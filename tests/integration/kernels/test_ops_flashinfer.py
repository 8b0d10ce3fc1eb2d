"""Tests that the kernels match FlashInfer's equivalent operations to within one ULP."""

import numpy as np
import pytest

from kvkeep import ops
from support import reference
from support.arrays import TorchBackend, needs_gpu

pytestmark = needs_gpu

GPU = TorchBackend("cuda:0")
PAGE_TOKENS, PAGES = 16, 12
# Three sequences append 5, 1 and 20 tokens after 14, 31 and 0 existing tokens.
PAGE_TABLE = [[7, 2], [9, 0], [4, 11]]
COUNTS, PAST_LENGTHS = [5, 1, 20], [14, 31, 0]
TOKENS = sum(COUNTS)


@pytest.fixture
def flashinfer():
    return pytest.importorskip("flashinfer")


class Batch:
    def __init__(self, rotary_dim):
        def make_int32_array(values):
            return GPU.make_array(values, "int32")

        self.rng = np.random.default_rng(1)
        self.table = GPU.make_array(
            ops.rope_table(reference.compute_inv_freq(rotary_dim), 32), "fp32"
        )
        self.positions = make_int32_array(
            [p + j for p, n in zip(PAST_LENGTHS, COUNTS, strict=True) for j in range(n)]
        )
        self.sequences = make_int32_array(np.repeat(range(3), COUNTS))
        self.csr = make_int32_array(np.ravel(PAGE_TABLE)), make_int32_array([0, 2, 4, 6])
        self.last_page_lengths = make_int32_array([3, 16, 4])
        self.kvkeep_arguments = {
            "cos_sin": self.table,
            "page_table": make_int32_array(PAGE_TABLE),
            "query_starts": make_int32_array(np.cumsum([0, *COUNTS])),
            "past_lengths": make_int32_array(PAST_LENGTHS),
        }

    def make_random_tensor(self, *shape):
        return GPU.make_array(self.rng.standard_normal((TOKENS, *shape)), "bf16")


def make_caches(count, dtype, *row_shape):
    return [GPU.make_nan_array((PAGES, PAGE_TOKENS, *row_shape), dtype) for _ in range(count)]


def assert_within_one_ulp(actual_tensors, expected_tensors, dtype):
    """Asserts that over 99% of the values are equal, and that none differs by more than one ULP."""
    for actual, expected in zip(
        map(GPU.to_numpy, actual_tensors), map(GPU.to_numpy, expected_tensors), strict=True
    ):
        written = ~np.isnan(expected)
        np.testing.assert_array_equal(~np.isnan(actual), written)
        difference = np.abs(actual - expected)[written]
        assert (difference <= reference.compute_ulp(expected[written], dtype) + 1e-6).all()
        assert np.mean(difference == 0) > 0.99


@pytest.mark.parametrize(("pairing", "rotary_dim"), [("half", 128), ("interleaved", 64)])
def test_rope_then_append(flashinfer, pairing, rotary_dim):
    batch = Batch(rotary_dim)
    q, k, v = (
        batch.make_random_tensor(32, 128),
        batch.make_random_tensor(8, 128),
        batch.make_random_tensor(8, 128),
    )
    actual_q, keys, values, *expected_caches = q.clone(), *make_caches(4, "bf16", 8, 128)
    ops.rope_append(
        actual_q,
        k,
        v,
        key_cache=keys,
        value_cache=values,
        pairing=pairing,
        **batch.kvkeep_arguments,
    )
    flashinfer.apply_rope_with_cos_sin_cache_inplace(
        batch.positions, q.flatten(1), k.flatten(1), 128, batch.table, is_neox=pairing == "half"
    )
    flashinfer.append_paged_kv_cache(
        k,
        v,
        batch.sequences,
        batch.positions,
        tuple(expected_caches),
        *batch.csr,
        batch.last_page_lengths,
    )
    assert_within_one_ulp([actual_q, keys, values], [q, *expected_caches], "bf16")


def test_fp8_rope_append(flashinfer):
    batch = Batch(128)
    q, k, v = (
        batch.make_random_tensor(32, 128),
        batch.make_random_tensor(8, 128),
        batch.make_random_tensor(8, 128),
    )
    actual_q, keys, values, *expected_caches = (
        GPU.make_nan_array(q.shape, "fp8"),
        *make_caches(4, "fp8", 8, 128),
    )
    outputs = {"q_out": actual_q, "key_cache": keys, "value_cache": values}
    ops.rope_append(
        q, k, v, q_scale=3, k_scale=150, v_scale=150, **outputs, **batch.kvkeep_arguments
    )
    expected_q, _ = flashinfer.rope.rope_quantize_fp8_append_paged_kv_cache(
        *(q, k, None, None, v, batch.table, batch.positions, tuple(expected_caches), *batch.csr),
        *(batch.sequences, batch.positions),
        quant_scale_q=3.0,
        quant_scale_kv=150.0,
        page_size=PAGE_TOKENS,
    )
    assert_within_one_ulp([actual_q, keys, values], [expected_q, *expected_caches], "fp8")


def test_mla_rope_then_append(flashinfer):
    batch = Batch(64)
    q, latent = batch.make_random_tensor(16, 64), batch.make_random_tensor(576)
    actual_q, actual_cache, expected_cache = q.clone(), *make_caches(2, "bf16", 576)
    ops.mla_rope_append(
        actual_q, latent, cache=actual_cache, pairing="interleaved", **batch.kvkeep_arguments
    )
    flashinfer.apply_rope_with_cos_sin_cache_inplace(
        batch.positions, q.flatten(1), latent[:, 512:], 64, batch.table, is_neox=False
    )
    flashinfer.append_paged_mla_kv_cache(
        *(*latent.split(512, -1), batch.sequences, batch.positions, *expected_cache.split(512, -1)),
        *(*batch.csr, batch.last_page_lengths),
    )
    assert_within_one_ulp([actual_q, actual_cache], [q, expected_cache], "bf16")


def test_fp8_mla_rope_append(flashinfer):
    batch = Batch(64)
    q, latent = batch.make_random_tensor(16, 576), batch.make_random_tensor(576)
    (q_nope, q_pe), (k_nope, k_pe) = q.split(512, -1), latent.split(512, -1)
    actual_q, actual_cache, expected_cache = (
        GPU.make_nan_array(q.shape, "fp8"),
        *make_caches(2, "fp8", 576),
    )
    outputs = {"fused_q": q, "quantized_q": actual_q, "cache": actual_cache}
    ops.mla_rope_append(
        q_pe, latent, kv_scale=2, pairing="interleaved", **outputs, **batch.kvkeep_arguments
    )
    expected_pe, expected_nope = flashinfer.rope.rope_quantize_fp8_append_paged_kv_cache(
        *(
            q_pe,
            k_pe,
            q_nope,
            k_nope,
            None,
            batch.table,
            batch.positions,
            expected_cache.split(512, -1),
        ),
        *(*batch.csr, batch.sequences, batch.positions),
        is_neox=False,
        quant_scale_q=2.0,
        quant_scale_kv=2.0,
        page_size=PAGE_TOKENS,
    )
    assert_within_one_ulp(
        [*actual_q.split(512, -1), actual_cache],
        [expected_nope, expected_pe, expected_cache],
        "fp8",
    )
