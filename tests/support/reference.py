"""Reference implementations of the kernels in float64 NumPy, which share no code with them."""

import numpy as np

# Maps each float dtype to (mantissa bits, smallest normal exponent).
_FORMATS = {"fp32": (23, -126), "fp16": (10, -14), "bf16": (7, -126), "fp8": (3, -6)}
FP8_MAX = 448.0


def compute_ulp(values, dtype):
    """Returns the distance between adjacent `dtype` numbers at each value."""
    bits, min_exponent = _FORMATS[dtype]
    exponent = np.frexp(np.maximum(np.abs(values), 2.0**min_exponent))[1] - 1
    return np.ldexp(1.0, exponent - bits)


def round_values_to_dtype(values, dtype):
    """Rounds `values` to the nearest `dtype` numbers, with ties to even. fp8 saturates."""
    values = np.asarray(values, np.float64)
    if dtype == "fp8":
        values = np.clip(values, -FP8_MAX, FP8_MAX)
    ulp = compute_ulp(values, dtype)
    return np.rint(values / ulp) * ulp


def generate_random_values(rng, shape, dtype):
    """Returns normally distributed values that `dtype` represents exactly."""
    return round_values_to_dtype(rng.standard_normal(shape), dtype)


def assert_close(actual, expected, dtype):
    """Asserts that `actual` equals `expected`, computed in float32 and rounded once to `dtype`.

    NaN matches only NaN.
    """
    expected = np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    if dtype == "fp8":
        expected = np.clip(expected, -FP8_MAX, FP8_MAX)
    float32_error = 1e-6 * np.nanmax(np.abs(expected), initial=1)
    is_close = np.abs(actual - expected) <= compute_ulp(expected, dtype) / 2 + float32_error
    mismatches = np.argwhere(~(is_close | (np.isnan(actual) & np.isnan(expected))))
    if len(mismatches):
        first = tuple(mismatches[0])
        raise AssertionError(
            f"{len(mismatches)} of {actual.size} {dtype} values are wrong; "
            f"at {first}, {actual[first]} should be {expected[first]}"
        )


def compute_inv_freq(rotary_dim, theta=10000.0):
    return theta ** (-np.arange(0, rotary_dim, 2) / rotary_dim)


def compute_angles(positions, frequencies):
    """Returns the rotation angles, with shape [tokens, pairs]."""
    return np.outer(np.asarray(positions, np.float64), frequencies)


def compute_cos_sin_table(row_count, frequencies):
    """Returns a [row_count, rotary_dim] table whose rows hold the cosines and then the sines."""
    angles = compute_angles(np.arange(row_count), frequencies)
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=1)


def apply_rope(x, angles, interleaved=False, factor=1.0):
    """Rotates the leading pairs of `x` [tokens, heads, dim] by `angles` [tokens, pairs]."""
    pair_count = angles.shape[1]
    first = slice(0, 2 * pair_count, 2) if interleaved else slice(0, pair_count)
    second = slice(1, 2 * pair_count, 2) if interleaved else slice(pair_count, 2 * pair_count)
    out = np.array(x, np.float64)
    rotated = (out[..., first] + 1j * out[..., second]) * factor * np.exp(1j * angles)[:, None, :]
    out[..., first], out[..., second] = rotated.real, rotated.imag
    return out


def apply_rope_to_tail(x, angles, interleaved=True, factor=1.0):
    """Rotates the trailing pairs of each head of `x` by `angles`, as MLA does."""
    out = np.array(x, np.float64)
    tail = slice(-2 * angles.shape[1], None)
    out[..., tail] = apply_rope(out[..., tail], angles, interleaved, factor)
    return out


def apply_rms_norm(x, weight, epsilon=1e-6):
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + epsilon) * weight


def scatter_rows(shape, slots, rows):
    """Returns a NaN cache [pages, page_tokens, ...] with `rows` at `slots`. Slot -1 is skipped."""
    cache = np.full((shape[0] * shape[1], *shape[2:]), np.nan)
    slots = np.asarray(slots)
    cache[slots[slots >= 0]] = rows[: len(slots)][slots >= 0]
    return cache.reshape(shape)
