"""Tests layer groups, shards, layer ranges, fp8 scales, and row reads and writes."""

import numpy as np
import pytest

import kvkeep
from support import reference
from support.errors import expect_error
from support.oracle.small_models import GQA, MLA, WINDOWED, create_oracle

each_launch = pytest.mark.parametrize("launch", ["worker", "daemon"])
each_windowed = pytest.mark.parametrize("name", WINDOWED)


def run_basic_operations(oracle):
    """Runs a prefill, a prefix hit, a fork with copy-on-write, a row write and a decode step."""
    tokens = oracle.make_token_ids(37)
    first_sequence, second_sequence = (
        oracle.prefill_sequence(tokens),
        oracle.prefill_sequence(tokens),
    )
    assert second_sequence.handle.cached_tokens == 32
    child = oracle.fork_sequence(first_sequence)
    oracle.write_rows(second_sequence, 13)
    oracle.run_forward_pass({first_sequence: 1, child: 14, second_sequence: 1})
    oracle.release_all_sequences()


@each_windowed
def test_windowed_layers_free_pages_and_reject_rewind(make_pool, arrays, name):
    oracle = create_oracle(make_pool, arrays, name, pages=48)
    layers, windows = oracle.info.layers, WINDOWED[name][1]
    assert [layer.window_tokens for layer in layers] == windows
    assert all(layer.chunked == (name == "llama4") for layer in layers if layer.window_tokens)
    seq = oracle.admit_sequence()
    for count in [*[50] * 6, *[1] * 4]:
        oracle.run_forward_pass({seq: count})
    groups = {layer.group: layer.window_tokens for layer in layers}
    assert oracle.pool.stats().held <= sum(w // 16 + 2 if w else 19 for w in groups.values())
    for rewind in (seq.handle.fork, seq.handle.truncate):
        with expect_error("dropped from the sliding window"):
            rewind(100)
    oracle.run_forward_pass({seq: 30})
    oracle.truncate_sequence(seq, 305, pop=True)
    oracle.run_forward_pass([seq, oracle.fork_sequence(seq), oracle.fork_sequence(seq, 0)])
    oracle.release_all_sequences()


@each_windowed
def test_prefix_hit_holds_only_window_pages_of_windowed_layers(make_pool, arrays, name):
    oracle = create_oracle(make_pool, arrays, name)
    tokens = oracle.make_token_ids(130)
    oracle.release_sequence(oracle.prefill_sequence(tokens))
    for length, hit_tokens in [(130, 128), (81, 80), (20, 16)]:
        seq = oracle.admit_sequence(tokens[:length])
        assert seq.handle.cached_tokens == hit_tokens
        assert hit_tokens < 128 or oracle.pool.stats().held <= 8 + 2 * (oracle.info.groups - 1)
        oracle.run_forward_pass({seq: 20})
        oracle.release_all_sequences()


@each_windowed
def test_keep_context_allows_fork_at_any_length(make_pool, arrays, name):
    oracle = create_oracle(make_pool, arrays, name, keep_context=True)
    seq = oracle.prefill_sequence(150)
    oracle.run_forward_pass([seq])
    oracle.run_forward_pass({oracle.fork_sequence(seq, 50): 3, seq: 1})
    assert oracle.info.groups == 1


@each_launch
@pytest.mark.parametrize(
    ("shape", "options", "heads"),
    [
        (GQA, {"shards": 2}, 1),
        (GQA, {"shards": 4, "layout": "page-major-hnd"}, 1),
        ({**GQA, "kv_heads": 4}, {"shards": 2, "dtype": "bf16", "pairing": "interleaved"}, 2),
        (MLA, {"shards": 2, "page_tokens": 16}, 1),
        ("gemma3", {"shards": 2}, 1),
    ],
    ids=["split", "replicated", "pairs", "mla", "groups"],
)
def test_shards_partition_heads_and_share_page_table(
    make_pool, arrays, launch, shape, options, heads
):
    oracle = create_oracle(make_pool, arrays, shape, launch, **options)
    assert oracle.info.shard_kv_heads == heads
    with expect_error("no worker on shard 1"):
        oracle.schedule_step([oracle.admit_sequence()], oracle.workers[:1])
    run_basic_operations(oracle)


def test_step_fails_if_one_shard_fails(make_pool, arrays):
    oracle = create_oracle(make_pool, arrays, shards=2)
    tokens = oracle.make_token_ids(33)
    step = oracle.schedule_step({oracle.admit_sequence(tokens): 33})
    oracle.commit_step(step)
    oracle.run_step(step, fail=True)
    assert oracle.pool.match(tokens, "s") == 0
    oracle.release_all_sequences()


@pytest.mark.parametrize(("first_layer", "count"), [(0, 2), (2, 2), (3, 1)])
def test_pipeline_stage_numbers_layers_from_zero(make_pool, arrays, first_layer, count):
    oracle = create_oracle(make_pool, arrays, "llama4", first_layer=first_layer, num_layers=count)
    windows = [layer.window_tokens for layer in oracle.info.layers]
    assert windows == WINDOWED["llama4"][1][first_layer : first_layer + count]
    with expect_error(f"layer {count} is out of range"):
        oracle.admit_sequence().handle.read(count)
    run_basic_operations(oracle)


@each_launch
@pytest.mark.parametrize("shape", [GQA, MLA], ids=["gqa", "mla"])
def test_fp8_pool_applies_per_layer_scales(make_pool, arrays, launch, shape):
    scales = {"k_scales": [0.75, 64], "v_scales": [] if shape is MLA else [3]}
    oracle = create_oracle(make_pool, arrays, shape, launch, dtype="fp8", page_tokens=16, **scales)
    assert [layer.k_scale for layer in oracle.info.layers] == [0.75, 64]
    assert shape is MLA or [layer.v_scale for layer in oracle.info.layers] == [3, 3]
    run_basic_operations(oracle)


def read_all_layers(seq, layer_count, *arguments, **options):
    """Returns rows with shape [2 (K and V), layers, tokens, heads, head_dim]."""
    rows = [seq.read(layer, *arguments, **options) for layer in range(layer_count)]
    return np.stack(rows, axis=1).astype(float)


@pytest.mark.parametrize("shards", [1, 4])
@pytest.mark.parametrize("dtype", ["fp16", "bf16", "fp32", "fp8"])
def test_read_and_write_convert_dtype(make_pool, arrays, rng, shards, dtype):
    seq = make_pool(shape=GQA, shards=shards).admit([], "s")
    rows = reference.generate_random_values(rng, (2, 2, 40, 2, 16), dtype)
    for part in (rows[:, :, :19], rows[:, :, 19:]):
        seq.write(*(arrays.make_array(x, dtype) for x in part))
    stored = reference.round_values_to_dtype(rows, "fp16")
    dtype = "fp32" if dtype == "fp8" else dtype
    assert seq.read(0)[0].dtype == "fp16"
    assert seq.read(0, dtype=dtype)[1].dtype == dtype
    for begin, end in [(0, None), (15, 33), (39, 40), (7, 7), (40, None)]:
        expected = reference.round_values_to_dtype(stored[:, :, begin:end], dtype)
        np.testing.assert_array_equal(read_all_layers(seq, 2, begin, end, dtype=dtype), expected)


@pytest.mark.parametrize(
    ("shape", "view"),
    [
        ((2, 2, 21, 16), lambda x: x.swapaxes(1, 2)),
        ((21, 2, 2, 16), lambda x: x.swapaxes(0, 1)),
        ((4, 42, 5, 24), lambda x: x[::2, 1::2, 1:4:2, 3:19]),
    ],
    ids=["heads-first", "tokens-first", "sliced"],
)
def test_write_accepts_strided_rows(make_pool, arrays, rng, shape, view):
    seq = make_pool().admit([], "s")
    keys, values = reference.generate_random_values(rng, (2, *shape), "fp16")
    seq.write(view(arrays.make_array(keys, "fp16")), arrays.make_array(view(values), "fp16"))
    np.testing.assert_array_equal(read_all_layers(seq, 2), [view(keys), view(values)])


def test_rows_larger_than_message_limit_are_chunked(make_pool, arrays, rng):
    shape = {"layers": 2, "kv_heads": 8, "head_dim": 128, "rotary_dim": 128}
    seq = make_pool(shape=shape, dtype="fp32", shards=2, pages=40).admit([], "s")
    rows = rng.integers(1 << 20, size=(2, 2, 600, 8, 128))
    seq.write(*(arrays.make_array(x, "fp32") for x in rows))
    assert (read_all_layers(seq, 2) == rows).all()


@pytest.mark.parametrize("dtype", ["fp32", "fp8"])
def test_fp8_rows_round_trip_between_pools_with_equal_scales(make_pool, arrays, rng, dtype):
    source, target = (make_pool(dtype="fp8", k_scales=[0.3, 50]).admit([], "s") for _ in range(2))
    source.write(*(arrays.make_array(x, "fp32") for x in rng.standard_normal((2, 2, 20, 2, 16))))
    target.write(*(arrays.make_array(x, dtype) for x in read_all_layers(source, 2, dtype=dtype)))
    np.testing.assert_array_equal(read_all_layers(target, 2), read_all_layers(source, 2))


def test_invalid_reads_and_writes_leave_sequence_unchanged(make_pool, arrays):
    oracle = create_oracle(make_pool, arrays, pages=4)
    seq = oracle.admit_sequence(range(30))
    oracle.write_rows(seq, 20)
    oracle.fork_sequence(seq)

    def make_ones(tokens, dtype="fp16", heads=2):
        return arrays.make_array(np.ones((2, tokens, heads, 16)), dtype)

    held_before, handle = oracle.pool.stats().held, seq.handle
    for message, call in [
        ("not within the sequence's 20", lambda: handle.read(0, 0, 21)),
        ("not within the sequence's 20", lambda: handle.read(0, 5, 4)),
        ("only an fp8 pool", lambda: handle.read(0, dtype="fp8")),
        ("layer -1 is out of range", lambda: handle.read(-1)),
        ("not int32", lambda: handle.read(0, dtype="int32")),
        ("not int32", lambda: handle.write(make_ones(2, "int32"), make_ones(2, "int32"))),
        (
            r"expects \[2, tokens, 2, 16\]",
            lambda: handle.write(make_ones(2, heads=3), make_ones(2, heads=3)),
        ),
        ("values", lambda: handle.write(make_ones(2))),
        (
            "must have the dtype and token count of keys",
            lambda: handle.write(make_ones(2), make_ones(3)),
        ),
        (
            "must have the dtype and token count of keys",
            lambda: handle.write(make_ones(2), make_ones(2, "fp32")),
        ),
        (
            "token id at index 21",
            lambda: handle.write(make_ones(2), make_ones(2), ids=[20, 0]),
        ),
    ]:
        with expect_error(message):
            call()
    with pytest.raises(kvkeep.OutOfPages) as caught:
        handle.write(make_ones(60), make_ones(60))
    assert caught.value.shortfall == 2
    handle.write(make_ones(0), make_ones(0))
    assert oracle.pool.stats().held == held_before
    step = oracle.schedule_step([seq])
    oracle.run_step(step)
    with expect_error("uncommitted"):
        oracle.write_rows(seq, 2)
    oracle.commit_step(step)
    oracle.release_all_sequences()
