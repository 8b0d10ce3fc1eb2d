"""Ports the test scenarios of TVM's paged KV cache, and adds error cases that they omit."""

import numpy as np
import pytest

import kvkeep
from support.errors import expect_error
from support.oracle.small_models import GQA, MLA, create_oracle

MODES = ["none", "normal", "inline"]
PREFILLS = [{0: 6}, {1: 8}, {2: 11}, {3: 16}, {4: 19, 5: 20}, {6: 21, 7: 24}, {8: 24, 2: 5, 4: 7}]
CHUNKS = [{6: 13}, {8: 19, 0: 1}, {1: 3, 3: 8, 5: 12, 7: 11}]
DECODES = [dict.fromkeys(ids, 1) for ids in (range(9), range(9), range(0, 9, 2), range(4, 9))]


def run_steps(oracle, sequences, steps):
    for counts in steps:
        oracle.run_forward_pass({sequences[i]: count for i, count in counts.items()})


def make_binary_tree(node_count):
    return [(node - 1) // 2 for node in range(node_count)]


def make_chain(node_count):
    return list(range(-1, node_count - 1))


def append_tree_nodes(oracle, parents_by_sequence):
    oracle.run_forward_pass(
        {seq: len(parents) for seq, parents in parents_by_sequence.items()},
        trees=parents_by_sequence,
    )


def run_prefill_and_decode(oracle):
    run_steps(oracle, [oracle.admit_sequence() for _ in range(9)], PREFILLS + CHUNKS + DECODES)


def run_release_scenario(oracle):
    sequences = [oracle.admit_sequence() for _ in range(5)]
    for i in range(5):
        oracle.run_forward_pass(sequences)
        oracle.release_sequence(sequences[i])
        oracle.check_sequences()
        sequences[i] = oracle.admit_sequence()


def run_fork_scenario(oracle):
    sequences = [oracle.prefill_sequence(tokens) for tokens in (60, 88, 17, 4)]
    for parent, count in [(3, 35), (0, 20), (5, 102)]:
        sequences.append(oracle.fork_sequence(sequences[parent]))
        oracle.run_forward_pass({sequences[-1]: count})
    sequences += [oracle.fork_sequence(sequences[0]), oracle.fork_sequence(sequences[5])]
    run_steps(
        oracle,
        sequences,
        [{7: 3, 8: 71}, {2: 1, 4: 1, 7: 1, 6: 1, 8: 1}, {7: 10, 6: 2, 8: 3, 0: 19}],
    )
    fork_points = [(1, 33), *((0, length) for length in (0, 15, 16, 17, 60))]
    for parent, length in fork_points + [(5, length) for length in (60, 75, 76, 77, 80)]:
        sequences.append(oracle.fork_sequence(sequences[parent], length))
        oracle.run_forward_pass({sequences[-1]: 11, sequences[parent]: 1})
    oracle.release_all_sequences()
    root = oracle.prefill_sequence(7)
    child, grandchild = oracle.fork_sequence(root), oracle.fork_sequence(root, 3)
    oracle.run_forward_pass({child: 200, grandchild: 14})
    oracle.run_forward_pass([root, child, grandchild])


def run_nested_fork_scenario(oracle):
    sequences = [oracle.prefill_sequence(30)]
    for parent in (0, 1, 2, 2, 3, 5, 5, 6, 8, 9, 4):
        sequences.append(oracle.fork_sequence(sequences[parent]))
        oracle.run_forward_pass({sequences[-1]: 3 + 5 * len(sequences) % 17})
    run_steps(
        oracle, sequences, [dict.fromkeys(ids, 1) for ids in ([3, 6, 9], [7, 1, 10], [11, 0, 8, 4])]
    )


def run_pop_scenario(oracle):
    sequences = [oracle.prefill_sequence(tokens) for tokens in (35, 88, 17, 4)]
    sequences.append(oracle.fork_sequence(sequences[3]))
    oracle.run_forward_pass({sequences[4]: 35})
    for seq, count in zip(sequences, (17, 57, 16, 0, 37), strict=True):
        oracle.truncate_sequence(seq, seq.length - count, pop=True)
        oracle.check_sequences()
    oracle.run_forward_pass(sequences)


def run_window_scenario(oracle, relative=False):
    sequences = [oracle.admit_sequence() for _ in range(5)]
    for seq, sizes in zip(sequences, [(20, 6), (25, 4), (30, 8), (35, 3), (40, 7)], strict=True):
        oracle.set_window(seq, *sizes, relative)
    for counts in [(4, 6, 6, 7, 7), (20, 19, 30, 35, 40), (6, 5, 4, 3, 2), *[[1] * 5] * 20]:
        oracle.run_forward_pass(dict(zip(sequences, counts, strict=True)))
    # Each sequence holds one page for its sink, and the pages that the rest of its window spans.
    assert oracle.pool.stats().held <= sum(
        2 + -(-(seq.window - seq.sink) // 16) for seq in sequences
    )
    assert oracle.pool.stats().held < sum(-(-seq.length // 16) for seq in sequences)


def run_window_and_fork_scenario(oracle, relative=False):
    sizes = [(30, 15), (35, 20), (40, 25)]
    sequences = [
        oracle.admit_sequence(
            window=window_tokens, sink_tokens=sink_tokens, relative_positions=relative
        )
        for window_tokens, sink_tokens in sizes
    ]
    run_steps(oracle, sequences, [{0: 12, 1: 18, 2: 28}])
    sequences += [
        oracle.fork_sequence(sequences[0], 10),
        oracle.fork_sequence(sequences[1]),
        oracle.fork_sequence(sequences[2], 18),
    ]
    with expect_error("within its sink of 25"):
        sequences[2].handle.fork(26)
    run_steps(
        oracle, sequences, [dict(enumerate([9, 15, 4, 10, 3, 7])), dict.fromkeys(range(6), 21)]
    )
    sequences.append(oracle.fork_sequence(sequences[5], 18))
    oracle.set_window(sequences[6], 25, 24, relative)
    run_steps(oracle, sequences, [{3: 10, 4: 12, 6: 10}, {6: 30}, dict.fromkeys(range(7), 1)])


def run_layer_window_scenario(oracle):
    seq = oracle.admit_sequence()
    for count in (3, 2, 1, 60, 1, 1):
        oracle.run_forward_pass({seq: count})
    assert oracle.pool.stats().held == 1


def run_tree_scenario(oracle):
    forest = make_binary_tree(7) + [-1] + [parent + 7 for parent in make_binary_tree(7)[1:]]
    rounds = [
        ([make_binary_tree(7), make_binary_tree(15), make_chain(10), forest], [6, 11, 6, 13]),
        ([make_chain(7), make_chain(15), make_chain(10), make_chain(14)], [2, 6, -1, 4]),
        (
            [make_chain(3), make_binary_tree(256), make_binary_tree(33), make_chain(4)],
            [-1, 255, 32, 3],
        ),
    ]
    sequences = [oracle.prefill_sequence(tokens) for tokens in (10, 20, 30, 40)]
    for shapes, leaves in rounds:
        append_tree_nodes(oracle, dict(zip(sequences, shapes, strict=True)))
        for seq, leaf in reversed(list(zip(sequences, leaves, strict=True))):
            oracle.accept_path(seq, leaf)
        oracle.check_sequences()
        for _ in range(5):
            oracle.run_forward_pass(sequences)


def run_multi_step_tree_scenario(oracle):
    sequences = [oracle.prefill_sequence(tokens) for tokens in (10, 20, 30, 40)]
    for level in range(5):
        append_tree_nodes(
            oracle,
            dict.fromkeys(sequences, make_binary_tree(31)[2**level - 1 : 2 ** (level + 1) - 1]),
        )
    for seq, leaf in zip(sequences, (30, 15, 4, -1), strict=True):
        oracle.accept_path(seq, leaf)
    assert [seq.handle.length for seq in sequences] == [15, 25, 33, 40]
    oracle.run_forward_pass([oracle.fork_sequence(sequences[0]), *sequences])


def make_cases(scenarios, modes, shape=GQA, name=""):
    return [
        pytest.param(scenario, mode, shape, id=f"{name}{scenario.__name__}-{mode}")
        for scenario in scenarios
        for mode in modes
    ]


@pytest.mark.parametrize(
    ("scenario", "mode", "shape"),
    [
        *make_cases(
            [
                run_prefill_and_decode,
                run_release_scenario,
                run_fork_scenario,
                run_nested_fork_scenario,
                run_pop_scenario,
                run_window_scenario,
                run_window_and_fork_scenario,
            ],
            MODES,
        ),
        *make_cases([run_tree_scenario, run_multi_step_tree_scenario], ["none", "normal"]),
        *make_cases([run_layer_window_scenario], MODES, {**GQA, "window": 3}),
        *make_cases(
            [run_prefill_and_decode, run_release_scenario, run_fork_scenario, run_pop_scenario],
            ["none", "normal"],
            MLA,
            "mla-",
        ),
    ],
)
def test_scenario_matches_oracle(make_pool, arrays, scenario, mode, shape):
    oracle = create_oracle(make_pool, arrays, shape, rope_mode=mode, page_tokens=16)
    scenario(oracle)
    oracle.release_all_sequences()


@pytest.mark.parametrize(
    "scenario",
    [run_fork_scenario, run_window_and_fork_scenario, run_tree_scenario],
    ids=lambda function: function.__name__,
)
def test_scenario_matches_oracle_with_daemon_launches(make_pool, arrays, scenario):
    oracle = create_oracle(make_pool, arrays, launch="daemon", dtype="fp32", layout="layer-major")
    scenario(oracle)
    oracle.release_all_sequences()


def test_prefill_and_decode_with_tvm_model_shape(make_pool, arrays):
    shape = {"layers": 4, "q_heads": 32, "kv_heads": 4, "head_dim": 64, "rotary_dim": 64}
    run_prefill_and_decode(create_oracle(make_pool, arrays, shape, pages=24))


@pytest.mark.parametrize(
    "scenario",
    [run_window_scenario, run_window_and_fork_scenario],
    ids=lambda function: function.__name__,
)
def test_windows_with_relative_positions(make_pool, arrays, scenario):
    oracle = create_oracle(make_pool, arrays, rope_mode="inline")
    scenario(oracle, relative=True)
    oracle.release_all_sequences()


@pytest.mark.parametrize("mode", MODES)
def test_transfer_between_two_pools(make_pool, arrays, mode):
    sender = create_oracle(make_pool, arrays, rope_mode=mode)
    receiver = create_oracle(make_pool, arrays, rope_mode=mode, shards=2, page_tokens=8)
    sent = [sender.admit_sequence() for _ in range(9)]
    run_steps(sender, sent, PREFILLS + CHUNKS)
    for seq in sent:
        handle = receiver.pool.admit([], "s")
        keys, values = np.stack([seq.handle.read(layer) for layer in range(2)], axis=1)
        handle.write(arrays.make_array(keys, "fp16"), arrays.make_array(values, "fp16"))
        receiver.sequences.append(seq.copy(handle=handle))
    run_steps(receiver, list(receiver.sequences), DECODES)
    receiver.release_all_sequences()


def test_invalid_operations_are_rejected_and_change_nothing(make_pool, arrays):
    oracle = create_oracle(make_pool, arrays)
    pool = oracle.pool
    linear, tree, released = (oracle.prefill_sequence(20) for _ in range(3))
    windowed = oracle.prefill_sequence(60, window=20, sink_tokens=4)
    inline = oracle.prefill_sequence(5, rope_mode="inline")
    append_tree_nodes(oracle, {tree: make_chain(3)})
    oracle.release_sequence(released)
    stats_before = pool.stats()
    for message, call in [
        ("no sequence", released.handle.release),
        ("no sequence", released.handle.fork),
        ("outside the sequence's 20", lambda: linear.handle.fork(21)),
        ("outside the sequence's 20", lambda: linear.handle.truncate(-1)),
        ("cannot pop 21", lambda: linear.handle.pop(21)),
        ("no open tree", lambda: linear.handle.accept(0)),
        ("sink < window", lambda: linear.handle.set_window(8, 8)),
        ("requires inline RoPE", lambda: linear.handle.set_window(8, 2, True)),
        ("already", lambda: windowed.handle.set_window(30)),
        ("dropped from the sliding window", lambda: windowed.handle.truncate(30)),
        ("open tree", tree.handle.fork),
        ("open tree", lambda: pool.step([linear.handle, tree.handle])),
        ("leaf|node", lambda: tree.handle.accept(3)),
        ("count is 0", lambda: pool.step([(linear.handle, 0)])),
        ("twice", lambda: pool.step([linear.handle, linear.handle])),
        ("different RoPE modes", lambda: pool.step([linear.handle, inline.handle])),
        ("parent", lambda: pool.step([(linear.handle, 2)], trees={linear.handle: [-1, 1]})),
        ("no parents", lambda: pool.step([(linear.handle, 2)], trees={linear.handle: []})),
        (
            "256",
            lambda: pool.step([(linear.handle, 257)], trees={linear.handle: make_binary_tree(257)}),
        ),
        (
            "a tree cannot be combined",
            lambda: pool.step([windowed.handle], trees={windowed.handle: [-1]}),
        ),
        (
            "a tree cannot be combined",
            lambda: pool.step([inline.handle], trees={inline.handle: [-1]}),
        ),
    ]:
        with expect_error(message):
            call()
    assert pool.stats() == stats_before
    oracle.release_all_sequences()


def test_full_pool_allows_fork_and_pop_but_rejects_copy_on_write(make_pool, arrays):
    oracle = create_oracle(make_pool, arrays, pages=2)
    parent = oracle.prefill_sequence(20)
    child = oracle.fork_sequence(parent)
    oracle.truncate_sequence(child, 7, pop=True)
    with pytest.raises(kvkeep.OutOfPages) as caught:
        oracle.schedule_step([child])
    assert caught.value.shortfall == 1
    oracle.check_sequences()
    oracle.release_sequence(parent)
    oracle.run_forward_pass([child])
    oracle.release_all_sequences()
