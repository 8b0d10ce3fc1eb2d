"""Tests that invalid calls raise errors that name the cause and values, and change no state."""

import re

import numpy as np
import pytest

import kvkeep
from support import reference

each_launch = pytest.mark.parametrize("launch", ["worker", "daemon"])


def expect_error_containing(*substrings):
    """Returns a context manager that requires a kvkeep.Error containing all `substrings`."""
    return pytest.raises(
        kvkeep.Error, match="(?s)" + "".join(f"(?=.*{re.escape(text)})" for text in substrings)
    )


@each_launch
def test_invalid_tensors_are_rejected_and_step_continues(make_pool, arrays, rng, launch):
    pool = make_pool()
    worker = pool.attach(launch)
    seq = pool.admit(range(4), scope="s")
    values = reference.generate_random_values(rng, (4, 2, 16), "fp16")
    q, k, v = (arrays.make_array(values, "fp16") for _ in range(3))

    def make_ones(*shape, dtype="fp16"):
        return arrays.make_array(np.ones(shape), dtype)

    step = pool.step([(seq, 4)])
    with worker.run(step):
        for substrings, arguments in [
            (["3 heads", "2 heads"], (0, q, make_ones(4, 3, 16), make_ones(4, 3, 16))),
            (["[4, 2, 8]"], (0, q, k, make_ones(4, 2, 8))),
            (["[4, 2, 8]"], (0, make_ones(4, 2, 8), k, v)),
            (
                ["3 rows", "4 tokens"],
                (0, make_ones(3, 2, 16), make_ones(3, 2, 16), make_ones(3, 2, 16)),
            ),
            (["q has 3 tokens"], (0, make_ones(3, 2, 16), k, v)),
            (["fp32", "fp16"], (0, q, make_ones(4, 2, 16, dtype="fp32"), v)),
            (["int32"], (0, *(make_ones(4, 2, 16, dtype="int32") for _ in range(3)))),
            (["layer 2", "2 layers"], (2, q, k, v)),
            (["layer -1"], (-1, q, k, v)),
            (["v is absent"], (0, q, k)),
            (["k", "list"], (0, q, [1, 2], v)),
        ]:
            with expect_error_containing(*substrings):
                worker.rope_append(*arguments)
        with expect_error_containing("not an MLA pool"):
            worker.mla_rope_append(0, q, k)
        np.testing.assert_array_equal(arrays.to_numpy(q), values)
        assert not any(arrays.to_numpy(part).any() for part in worker.pages(0))
        for layer in range(2):
            worker.append(layer, k, v)
    step.commit()
    np.testing.assert_array_equal(seq.read(1)[0], values)


def test_invalid_ids_and_lengths_change_nothing(make_pool):
    pool, other_pool = make_pool(), make_pool()
    worker = pool.attach(external_writes=True)
    seq, released, foreign = (
        owner.admit(range(20), scope="s") for owner in (pool, pool, other_pool)
    )
    step = pool.step([(seq, 20)])
    with worker.run(step):
        pass
    step.commit()
    released.release()
    before = pool.stats()
    for substrings, call in [
        ([str(released.id)], lambda: pool.step([(seq, 1), (released, 1)])),
        ([str(released.id)], released.release),
        ([str(foreign.id)], lambda: pool.step([(foreign, 1)])),
        (["worker 12345"], lambda: pool.step([(seq, 1)], workers=[12345])),
        (["no worker on shard 0"], lambda: other_pool.step([(foreign, 1)])),
        (["-3"], lambda: pool.step([(seq, -3)])),
        (["21", "20"], lambda: seq.fork(21)),
        (["21", "20"], lambda: seq.truncate(21)),
        (["21", "20"], lambda: seq.read(0, 0, 21)),
        (["layer 5"], lambda: seq.read(5)),
        (["scope"], lambda: pool.admit([1], scope="")),
        (["scope"], lambda: pool.admit([1])),
        (["-1"], lambda: pool.admit([-1], scope="s")),
        (["tokens", "float"], lambda: pool.admit([1.5], scope="s")),
        ([f"step {step.id}"], step.commit),
        ([f"step {step.id}"], worker.run(step).__enter__),
        (["not running a step"], lambda: worker.plan(0)),
        (["shard 1"], lambda: pool.attach(shard=1)),
        (["'gpu'"], lambda: pool.attach("gpu")),
    ]:
        with expect_error_containing(*substrings):
            call()
    assert pool.stats() == before
    assert (seq.length, seq.reserved) == (20, 20)


def test_out_of_pages_reports_shortfall(make_pool):
    pool = make_pool(pages=4)
    worker = pool.attach()
    seq = pool.admit([], scope="s")
    with pytest.raises(kvkeep.OutOfPages) as raised:
        pool.step([(seq, 100)])
    assert raised.value.shortfall == 3
    assert worker.next_step(timeout=0) is None


def test_steps_run_in_order(make_pool):
    pool = make_pool()
    worker = pool.attach()
    first, second = (pool.step([(pool.admit([], scope="s"), 1)]) for _ in range(2))
    with expect_error_containing(f"step {first.id} before step {second.id}"), worker.run(second):
        pass
    with (
        worker.run(first),
        expect_error_containing(f"still in step {first.id}"),
        worker.run(second),
    ):
        pass


def test_cancelled_steps_do_not_fill_queue_of_idle_worker(make_pool):
    pool = make_pool()
    worker = pool.attach()
    seq = pool.admit([], scope="s")
    for _ in range(1100):
        pool.step([seq]).abort()
    assert pool.step([seq]).id == worker.next_step().id


def test_daemon_rejects_pool_write_outside_step(client, make_pool):
    pages = make_pool().attach().pages(0)
    with expect_error_containing("view of a pool"):
        kvkeep.ops.copy_blocks(list(pages), [1], [2], daemon=client)


def test_step_exceeding_worker_limits_is_rejected(make_pool):
    pool = make_pool()
    worker = pool.attach(max_sequences=2, max_step_tokens=40, max_table_pages=2)
    sequences = [pool.admit([], scope="s") for _ in range(3)]
    for substrings, items in [
        (["3 sequences", "is 2"], sequences),
        (["42", "40"], [(seq, 21) for seq in sequences[:2]]),
        (["3", "2"], [(sequences[0], 33)]),
    ]:
        with expect_error_containing(*substrings):
            pool.step(items)
    assert pool.stats().held == 0
    assert worker.next_step(timeout=0) is None


@pytest.mark.parametrize(
    ("options", "substrings"),
    [
        ({"size": "4000TiB"}, ["3.906 PiB", "more than the device's"]),
        ({"size": "100%", "layout": "layer-major"}, ["cannot allocate", "free of"]),
        ({"size": "lots"}, ['"lots"', "8GiB"]),
        ({"size": "1KiB"}, ["1 KiB", "too small"]),
        ({"size": "1MiB", "pages": 4}, ["size", "pages", "not both"]),
        ({"dtype": "fp4"}, ['"fp4"']),
        ({"layout": "diagonal"}, ["diagonal", "page-major"]),
        ({"page_tokens": 0}, ["page_tokens is 0"]),
        ({"page_tokens": "16"}, ["page_tokens", "integer"]),
        ({"colour": "red"}, ['"colour"']),
        ({"config": "/no/such/config.json"}, ["/no/such/config.json"]),
        ({"config": {"model_type": "martian"}}, ["martian", "--family"]),
    ],
    ids=str,
)
def test_invalid_pool_options_are_rejected(client, make_pool, options, substrings):
    before = client.pools()
    with expect_error_containing(*substrings):
        make_pool(**options)
    assert client.pools() == before


def test_duplicate_invalid_and_unknown_pool_names_are_rejected(client, make_pool):
    pool = make_pool()
    shape = {"layers": 1, "kv_heads": 1, "head_dim": 8}
    with expect_error_containing("already", pool.name):
        client.create_pool(pool.name, shape=shape, pages=4)
    with expect_error_containing(r'"a\nb\x1b"', "not a pool name"):
        client.create_pool("a\nb\x1b", shape=shape, pages=4)
    with expect_error_containing('no pool named "absent"'):
        client.pool("absent")


def test_stale_handles_do_not_access_recreated_pool(client, make_pool):
    pool = make_pool()
    worker = pool.attach()
    with expect_error_containing("in use", "1 workers"):
        client.delete_pool(pool.name)
    client.delete_pool(pool.name, force=True)
    client.create_pool(pool.name, shape={"layers": 1, "kv_heads": 1, "head_dim": 8}, pages=4)
    for call in (lambda: pool.admit([1], scope="s"), pool.stats, worker.next_step, pool.attach):
        with expect_error_containing("deleted"):
            call()


def test_connect_error_names_socket_path(tmp_path):
    with expect_error_containing("no kvkeep daemon", "/nowhere/grpc.sock", "KVKEEP_RUNTIME_DIR"):
        kvkeep.connect("/nowhere")
    with expect_error_containing("shorter"):
        kvkeep.connect(tmp_path / ("x" * 120))
