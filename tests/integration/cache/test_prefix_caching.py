"""Tests prefix cache hits, misses and eviction order."""

import numpy as np
import pytest

import kvkeep
from support.errors import expect_error
from support.oracle.pool import Oracle
from support.oracle.small_models import WINDOWED, create_oracle
from support.waiting import wait_until

TOKENS = list(range(33))


@pytest.fixture
def oracle(make_pool, arrays):
    return create_oracle(make_pool, arrays, pages=12)


def prefill_and_count_hit_tokens(oracle, tokens, **options):
    """Admits and prefills `tokens`, releases the sequence, and returns its cached token count."""
    seq = oracle.prefill_sequence(tokens, **options)
    oracle.release_sequence(seq)
    return seq.handle.cached_tokens


def test_hit_covers_whole_pages_in_same_scope_and_excludes_last_token(oracle):
    assert [prefill_and_count_hit_tokens(oracle, TOKENS, scope=scope) for scope in "aba"] == [
        0,
        0,
        32,
    ]
    assert prefill_and_count_hit_tokens(oracle, TOKENS[:32], scope="a") == 16
    assert prefill_and_count_hit_tokens(oracle, [*TOKENS[:31], 99, 32], scope="a") == 16
    assert prefill_and_count_hit_tokens(oracle, [99, *TOKENS[1:]], scope="a") == 0
    with expect_error("scope is required"):
        oracle.pool.admit(TOKENS, "")


def test_other_client_hits_prefix_and_match_has_no_side_effects(daemon, oracle):
    oracle.prefill_sequence(TOKENS)
    stats_before = oracle.pool.stats()
    with daemon.connect() as other_client:
        pool = other_client.pool(oracle.pool.name)
        assert pool.match(np.array(TOKENS), "s") == 32
        assert pool.stats() == stats_before
        hit_sequence, original = pool.admit(TOKENS, "s"), oracle.sequences[0].handle
        np.testing.assert_array_equal(hit_sequence.read(1), original.read(1, 0, 32))
        with expect_error("no sequence"):
            pool.step([original], [oracle.workers[0].id])
        pool.clear(keep_index=True)
    oracle.check_sequences()


@pytest.mark.parametrize(
    ("options", "hit_tokens"),
    [
        ({"media": [(16, 33, b"\0" * 31 + b"\1")]}, 16),
        ({"media": [(16, 32, bytes(32))]}, 16),
        ({"media": []}, 16),
        ({"rope_mode": "none"}, 0),
        ({"rope_mode": "inline"}, 0),
        ({"window": 64}, 0),
        ({"positions": [*range(32), *range(33, 50)]}, 32),
        ({"max_tokens": 60}, 48),
    ],
    ids=str,
)
def test_prefix_key_covers_every_option_that_affects_rows(oracle, options, hit_tokens):
    tokens, image = [*range(16), *[7] * 33], {"media": [(16, 33, bytes(32))]}
    assert [prefill_and_count_hit_tokens(oracle, tokens, **image) for _ in range(2)] == [0, 48]
    assert prefill_and_count_hit_tokens(oracle, tokens, **{**image, **options}) == hit_tokens


def test_mrope_rotates_pairs_by_axis_and_continues_from_max_position(make_pool, arrays):
    scaling = {"type": "mrope", "mrope_section": [2, 3, 3]}
    config = {**WINDOWED["llama4"][0], "model_type": "qwen2_vl", "rope_scaling": scaling}
    del config["attention_chunk_size"]
    oracle = Oracle(make_pool(config), arrays)
    assert oracle.info.mrope_axes == [0, 0, 1, 1, 1, 2, 2, 2]

    def make_positions(*grid):
        return np.hstack([np.tile(np.arange(16), (3, 1)), 16 + np.indices(grid).reshape(3, -1)])

    tokens = [*range(16), *[7] * 24]
    assert prefill_and_count_hit_tokens(oracle, tokens, positions=make_positions(1, 4, 6)) == 0
    assert prefill_and_count_hit_tokens(oracle, tokens, positions=make_positions(1, 6, 4)) == 16
    seq, text = (
        oracle.prefill_sequence(tokens, positions=make_positions(1, 4, 6)),
        oracle.prefill_sequence(5),
    )
    assert seq.handle.cached_tokens == 32
    child = oracle.fork_sequence(seq, 19)
    plan = oracle.run_forward_pass([seq, text, child]).plans[0]
    assert plan.positions.tolist() == [[22, 5, 19]] * 3
    oracle.run_forward_pass({seq: 3, text: 1}, trees={seq: [-1, 0, 0]})
    oracle.accept_path(seq, 2)
    oracle.run_forward_pass([seq])
    with expect_error("require 120 positions"):
        oracle.pool.admit(tokens, "s", positions=range(40))


def test_pages_are_indexed_only_after_commit_and_completion(oracle):
    pool, tokens = oracle.pool, list(range(49))
    seq = oracle.admit_sequence(tokens)
    step = oracle.schedule_step({seq: 48})
    assert oracle.admit_sequence(tokens).handle.cached_tokens == 0
    oracle.run_step(step)
    assert pool.match(tokens, "s") == 0
    oracle.abort_step(step)
    assert oracle.admit_sequence(tokens).handle.cached_tokens == 0
    step = oracle.schedule_step({seq: 48})
    oracle.commit_step(step)
    assert pool.match(tokens, "s") == 0
    oracle.run_step(step)
    assert prefill_and_count_hit_tokens(oracle, tokens) == 48


@pytest.mark.parametrize("step_without_ids", [None, 3])
def test_generated_tokens_are_indexed_up_to_first_missing_id(oracle, step_without_ids):
    seq = oracle.prefill_sequence(14)
    for i in range(6):
        step = oracle.schedule_step({seq: 6})
        oracle.run_step(step)
        oracle.commit_step(step, with_token_ids=i != step_without_ids)
    assert prefill_and_count_hit_tokens(oracle, [row[1] for row in seq.rows]) == (
        32 if step_without_ids else 48
    )


def test_accepted_path_is_indexed_and_truncated_tokens_are_not(oracle):
    seq = oracle.prefill_sequence(14)
    oracle.run_forward_pass({seq: 5}, trees={seq: [-1, -1, 0, 1, 3]})
    oracle.accept_path(seq, 4)
    oracle.run_forward_pass([seq])
    accepted_ids = [row[1] for row in seq.rows]
    oracle.truncate_sequence(seq, 15)
    oracle.run_forward_pass({seq: 3})
    assert [
        prefill_and_count_hit_tokens(oracle, ids)
        for ids in (accepted_ids, [row[1] for row in seq.rows])
    ] == [16, 16]


def test_prefix_misses_after_first_page_is_evicted(oracle):
    tokens = list(range(49))
    prefill_and_count_hit_tokens(oracle, tokens)
    assert oracle.pool.prioritize(tokens, "s", 5) == 48
    assert oracle.pool.prioritize(tokens[:16], "s", -5) == 16
    oracle.prefill_sequence(10 * 16)
    assert (oracle.pool.stats().cached, oracle.pool.match(tokens, "s")) == (2, 0)


@pytest.mark.parametrize("protection", ["pin", "priority", "preempt"])
def test_protected_prefix_is_evicted_after_newer_prefixes(make_pool, arrays, protection):
    oracle = create_oracle(make_pool, arrays, pages=8)
    oracle.release_sequence(oracle.prefill_sequence(TOKENS), preempt=protection == "preempt")
    if protection == "pin":
        assert oracle.pool.pin(TOKENS, "s", 600) == 32
    if protection == "priority":
        assert oracle.pool.prioritize(TOKENS, "s", 1) == 32
    newer_prompts = [oracle.make_token_ids(33) for _ in range(2)]
    for tokens in newer_prompts:
        prefill_and_count_hit_tokens(oracle, tokens)
    oracle.prefill_sequence(4 * 16)
    hits = [oracle.pool.match(tokens, "s") for tokens in (TOKENS, *newer_prompts)]
    assert (hits[0], sum(hits)) == (32, 64)


@pytest.mark.parametrize("seconds", [0, 0.02])
def test_pin_holds_pages_until_replacement_pin_expires(oracle, seconds):
    prefill_and_count_hit_tokens(oracle, TOKENS)
    assert oracle.pool.pin(TOKENS, "s", 600) == 32
    with expect_error("seconds must be a number" if seconds else "must be at least 0 seconds"):
        oracle.pool.pin(TOKENS, "s", float("nan") if seconds else -1)
    seq = oracle.admit_sequence()
    with pytest.raises(kvkeep.OutOfPages) as caught:
        oracle.schedule_step({seq: 12 * 16})
    assert caught.value.shortfall == 2
    oracle.pool.pin(TOKENS, "s", seconds)
    wait_until(lambda: oracle.pool.stats().held == 0)
    oracle.run_forward_pass({seq: 12 * 16})


def test_dropped_scope_is_not_reindexed_by_live_sequences(oracle):
    live = oracle.prefill_sequence(TOKENS, scope="a")
    prefill_and_count_hit_tokens(oracle, TOKENS, scope="b")
    oracle.pool.pin(TOKENS, "a", 600)
    assert oracle.drop_scope("a") == 2
    oracle.run_forward_pass({live: 16, oracle.fork_sequence(live): 16})
    oracle.release_all_sequences()
    assert [prefill_and_count_hit_tokens(oracle, TOKENS, scope=scope) for scope in "aba"] == [
        0,
        32,
        32,
    ]


@pytest.mark.parametrize("keep_index", [False, True])
def test_clear_releases_sequences_and_steps(oracle, keep_index):
    seq = oracle.prefill_sequence(TOKENS)
    oracle.schedule_step({seq: 20})
    oracle.pool.clear(keep_index)
    stats = oracle.pool.stats()
    assert (stats.sequences, stats.cached, stats.free) == (0, 2 * keep_index, 12 - 2 * keep_index)
    with expect_error("no sequence"):
        _ = seq.handle.length
    oracle.sequences.clear()
    assert prefill_and_count_hit_tokens(oracle, TOKENS) == 32 * keep_index
