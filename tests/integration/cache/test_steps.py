"""Tests mixed steps, pipelined steps, step failures and batched operations."""

import itertools
from types import MappingProxyType

import numpy as np
import pytest

import kvkeep
from support.errors import expect_error
from support.oracle.small_models import create_oracle


@pytest.fixture(params=["worker", "daemon"])
def oracle(request, make_pool, arrays):
    return create_oracle(make_pool, arrays, launch=request.param, pages=16)


@pytest.mark.parametrize("launch", ["worker", "daemon"])
@pytest.mark.parametrize("zero_rows", [True, False])
def test_unused_rows_are_zeroed_unless_disabled(make_pool, arrays, launch, zero_rows):
    oracle = create_oracle(
        make_pool, arrays, launch=launch, attach_options={"zero_rows": zero_rows}, pages=1
    )
    oracle.prefill_sequence(3)
    for pages in oracle.workers[0].pages(1):
        np.testing.assert_array_equal(arrays.to_numpy(pages)[1, 3:], 0 if zero_rows else np.nan)


def test_rows_are_zeroed_when_sequence_moves_to_zeroing_worker(make_pool, arrays):
    oracle = create_oracle(make_pool, arrays, attach_options={"zero_rows": False})
    seq = oracle.admit_sequence()
    oracle.run_forward_pass({seq: 3}, lookahead=16)
    oracle.run_forward_pass([seq], workers=oracle.attach_workers())


def test_nested_forks_survive_any_release_order(oracle):
    for order in itertools.permutations(range(3)):
        forks = [oracle.prefill_sequence(20)]
        for _ in range(2):
            forks.append(oracle.fork_sequence(forks[-1]))
        oracle.run_forward_pass(forks)
        oracle.sequences = [forks[i] for i in order]
        oracle.release_all_sequences()


def test_one_commit_covers_tree_and_linear_sequence(oracle):
    tree, linear = oracle.prefill_sequence(14), oracle.prefill_sequence(15)
    step = oracle.schedule_step({tree: 5, linear: 3}, trees={tree: [-1, 0, 0, 1, 2]})
    oracle.run_step(step)
    oracle.batch = oracle.pool.batch()
    oracle.commit_step(step)
    oracle.accept_path(tree, 4)
    step, oracle.batch = oracle.schedule_step([linear, tree]), None
    oracle.run_step(step)
    oracle.commit_step(step)
    assert (tree.handle.length, linear.handle.length) == (18, 19)
    oracle.release_all_sequences()


def test_out_of_pages_reports_shortfall_and_changes_nothing(oracle):
    sequences = [oracle.prefill_sequence(16) for _ in range(3)]
    stats_before = oracle.pool.stats()
    with pytest.raises(kvkeep.OutOfPages) as caught:
        oracle.schedule_step(dict.fromkeys(sequences, 80))
    assert (caught.value.shortfall, oracle.pool.stats()) == (2, stats_before)
    oracle.check_sequences()
    oracle.run_forward_pass(dict.fromkeys(sequences[:2], 80))


def test_chunked_prefill_shares_step_with_decode_and_tree(oracle):
    decoding, drafting = oracle.prefill_sequence(5), oracle.prefill_sequence(7)
    prompt = oracle.admit_sequence(oracle.make_token_ids(70))
    for chunk in (32, 32, 6):
        counts = {decoding: 1, prompt: 32, drafting: 3}
        step = oracle.run_forward_pass(counts, trees={drafting: [-1, 0, 0]}, clip_to_prompt=True)
        assert step.handle.counts == [1, chunk, 3]
        oracle.accept_path(drafting, 2)
    with expect_error("all 70 prompt tokens are reserved"):
        oracle.schedule_step({prompt: 32}, clip_to_prompt=True)
    oracle.release_all_sequences()


def test_lookahead_reserves_pages_for_later_steps(oracle):
    seq, other = oracle.prefill_sequence(14), oracle.prefill_sequence(3)
    plan = oracle.run_forward_pass([seq, other], lookahead={seq.handle: 20}).plans[0]
    assert (plan.page_table != 0).sum(axis=1).tolist() == [3, 1]
    assert oracle.pool.stats().held == 4
    assert (
        oracle.run_forward_pass({seq: 20}).plans[0].page_table[0].tolist()
        == plan.page_table[0].tolist()
    )
    with pytest.raises(kvkeep.OutOfPages):
        oracle.schedule_step([seq], lookahead=256)
    oracle.release_all_sequences()


def test_preempted_sequence_resumes_from_cached_pages(oracle):
    preempted = oracle.prefill_sequence(30)
    oracle.run_forward_pass({preempted: 20})
    step = oracle.schedule_step([preempted])
    tokens = [row[1] for row in preempted.rows]
    oracle.release_sequence(preempted, preempt=True)
    step.handle.commit()
    assert oracle.prefill_sequence(tokens).handle.cached_tokens == 48
    oracle.release_all_sequences()


def test_pipelined_steps_run_and_commit_in_order(oracle):
    seq = oracle.prefill_sequence(15)
    first, second = oracle.schedule_step([seq]), oracle.schedule_step({seq: 17})
    with expect_error("must run step"), oracle.workers[0].run(second.handle):
        pass
    with expect_error("commit that first"):
        second.handle.commit()
    with expect_error("must use the same workers"):
        oracle.schedule_step([seq], oracle.attach_workers())
    for step in (first, second):
        oracle.check_sequences()
        oracle.commit_step(step)
    with expect_error("committed already"):
        second.handle.commit()
    with expect_error("has not finished"):
        seq.handle.read(0, timeout=0.001)
    child = oracle.fork_sequence(seq)
    for step in (first, second):
        oracle.run_step(step)
    oracle.run_forward_pass([child, seq], workers=oracle.attach_workers())
    oracle.release_all_sequences()


def test_abort_cancels_dependent_steps(oracle):
    seq, other = oracle.prefill_sequence(20), oracle.prefill_sequence(3)
    oracle.fork_sequence(seq)
    first, second = oracle.schedule_step({seq: 20}), oracle.schedule_step([other, seq])
    oracle.run_step(first)
    oracle.abort_step(first)
    assert (seq.handle.reserved, other.handle.reserved) == (20, 3)
    oracle.run_step(second)
    with expect_error("was aborted"):
        second.handle.commit()
    assert oracle.pool.take_failures() == {}
    oracle.run_forward_pass([seq, other])
    oracle.release_all_sequences()


@pytest.mark.parametrize("committed", [False, True])
def test_step_failure_propagates_to_dependents_and_indexes_nothing(oracle, committed):
    tokens = oracle.make_token_ids(65)
    seq = oracle.admit_sequence(tokens)
    oracle.run_forward_pass({seq: 16})
    first, second = oracle.schedule_step({seq: 16}), oracle.schedule_step({seq: 32})
    earlier_fork = oracle.fork_sequence(seq, 16)
    if committed:
        oracle.commit_step(first)
        oracle.commit_step(second)
        oracle.fork_sequence(oracle.fork_sequence(seq, 20))
    oracle.run_step(first, fail=True)
    oracle.run_step(second)
    assert set(oracle.pool.take_failures()) == {first.handle.id, second.handle.id}
    assert [s.handle.failed for s in oracle.sequences] == [
        s is not earlier_fork for s in oracle.sequences
    ]
    assert {s.handle.length for s in oracle.sequences} == {16}
    assert oracle.pool.match(tokens, "s") == 16
    with expect_error("truncate the sequence to 16"):
        oracle.schedule_step([seq])
    oracle.truncate_sequence(seq, 16)
    oracle.run_forward_pass({seq: 49, earlier_fork: 1})
    oracle.release_all_sequences()


@pytest.mark.parametrize("appends_after_truncate", [False, True])
def test_failed_tree_step_rolls_back_whole_tree(oracle, appends_after_truncate):
    seq = oracle.prefill_sequence(10)
    first = oracle.schedule_step({seq: 2}, trees={seq: [-1, -1]})
    second = oracle.schedule_step({seq: 2}, trees={seq: [0, 1]})
    oracle.run_step(first)
    oracle.run_step(second, fail=True)
    oracle.truncate_sequence(seq, 10)
    if appends_after_truncate:
        oracle.run_step(oracle.schedule_step({seq: 2}))
    oracle.commit_step(first)
    oracle.release_all_sequences()


@pytest.mark.parametrize("own_worker", [True, False])
def test_worker_detach_rolls_back_sequence_length(daemon, oracle, own_worker):
    seq = oracle.prefill_sequence(20)
    with daemon.connect() as other:
        worker = (oracle.pool if own_worker else other.pool(oracle.pool.name)).attach()
        step = oracle.schedule_step({seq: 5}, [worker])
        oracle.commit_step(step)
        worker.detach()
        if not own_worker:
            step.handle.wait()
    oracle.cancel_step(step, "failed")
    oracle.release_all_sequences()


def test_sequence_cannot_exceed_max_tokens(oracle):
    with expect_error("max_tokens is 513"):
        oracle.pool.admit([1], "s", max_tokens=513)
    with expect_error("21 tokens, more than its max_tokens of 20"):
        oracle.pool.admit(range(21), "s", max_tokens=20)
    seq = oracle.prefill_sequence(19, max_tokens=20)
    oracle.run_forward_pass({seq: 3}, trees={seq: [-1, -1, -1]}, lookahead=8)
    oracle.accept_path(seq, 1)
    for append_token in (lambda s: oracle.schedule_step([s]), lambda s: oracle.write_rows(s, 1)):
        for full_sequence in (seq, oracle.fork_sequence(seq)):
            with expect_error("21 tokens, more than its max_tokens of 20"):
                append_token(full_sequence)
    oracle.release_all_sequences()


def test_relative_positions_allow_length_beyond_rope_table(make_pool, arrays):
    oracle = create_oracle(make_pool, arrays, rope_mode="inline", max_tokens=512, pages=8)
    seq = oracle.admit_sequence(window=24, sink_tokens=4, relative_positions=True, max_tokens=64)
    for _ in range(6):
        oracle.run_forward_pass({seq: 40})
    with expect_error("max_tokens of 64"):
        oracle.schedule_step({seq: 41})


def test_step_exceeding_worker_limits_is_rejected(oracle):
    workers = oracle.attach_workers(max_sequences=2, max_step_tokens=40, max_table_pages=3)
    a, b, c = (oracle.prefill_sequence(10) for _ in range(3))
    for message, counts in [
        ("max_sequences", [a, b, c]),
        ("at most 40", {a: 21, b: 20}),
        ("4 pages", {a: 39}),
    ]:
        with expect_error(message):
            oracle.schedule_step(counts, workers)
    oracle.run_forward_pass({a: 38, b: 2}, workers=workers)


def test_step_accepts_any_mapping_type(oracle):
    seq = oracle.admit_sequence().handle
    items, trees, lookahead = (MappingProxyType({seq: x}) for x in (3, [-1, 0, 0], 16))
    assert oracle.pool.step(items, trees=trees, lookahead=lookahead).counts == [3]
    assert oracle.pool.stats().held == 2


def test_batch_has_no_effect_until_sent(oracle):
    pool, tokens = oracle.pool, oracle.make_token_ids(40)
    oracle.release_sequence(oracle.prefill_sequence(tokens))
    batch = pool.batch()
    seq = batch.admit(tokens, "s")
    child = batch.fork(seq, 20)
    batch.pop(child, 3)
    batch.set_window(child, 30, 2)
    assert (len(batch), pool.stats().sequences) == (4, 0)
    with expect_error("not been sent"):
        _ = seq.cached_tokens
    step = batch.step({seq: np.int64(64), child: 1}, clip_to_prompt=True)
    assert (len(batch), seq.cached_tokens, step.counts, step.lengths) == (0, 32, [8, 1], [40, 18])
    batch.abort(step)
    batch.truncate(seq, 5)
    batch.release(child)
    assert (seq.length, seq.reserved) == (32, 40)
    batch.send()
    assert (seq.length, seq.reserved, pool.stats().sequences) == (5, 5, 1)


def test_batch_discards_rejected_operation_and_keeps_later_ones(oracle):
    a, b, c = (oracle.prefill_sequence(20).handle for _ in range(3))
    batch = oracle.pool.batch()
    batch.pop(a, 1)
    batch.pop(b, 21)
    batch.pop(c, 3)
    with expect_error(f"{b.id}.*cannot pop 21"):
        batch.step([a, b, c])
    assert (len(batch), [seq.reserved for seq in (a, b, c)]) == (1, [19, 20, 20])
    with pytest.raises(kvkeep.OutOfPages):
        batch.step([(a, 400)])
    assert (len(batch), [seq.reserved for seq in (a, b, c)]) == (0, [19, 20, 17])
    batch.pop(a, 1)
    with pytest.raises(kvkeep.WrongType):
        batch.step([(a, 1.5)])
    assert batch.step([a, b, c]).lengths == [19, 21, 18]


@pytest.mark.parametrize(
    "make_ids",
    [
        lambda a, b: [14, 15, 16, 50, 60],
        lambda a, b: np.array([14, 15, 16, 50, 60], np.uint32),
        lambda a, b: {b: np.int64(60), a: [50]},
        lambda a, b: {a: np.array([14, 15, 16, 50]), b: 60},
    ],
)
def test_commit_accepts_all_id_formats_and_validates_prompt(make_pool, arrays, make_ids):
    oracle = create_oracle(make_pool, arrays, page_tokens=2)
    a, b = oracle.admit_sequence(range(17)), oracle.prefill_sequence([7])
    oracle.run_forward_pass({a: 14})
    step = oracle.schedule_step({a: 4, b: 1})
    oracle.run_step(step)
    for message, invalid_ids in [
        ("index 15", [14, 0, 16, 50, 60]),
        ("5 tokens", [1]),
        ("2 token ids", {a.handle: [1, 2]}),
    ]:
        with expect_error(message):
            step.handle.commit(invalid_ids)
    step.handle.commit(make_ids(a.handle, b.handle))
    assert oracle.pool.match([*range(17), 50, 0], "s") == 18
    assert oracle.pool.match([7, 60, 0], "s") == 2
