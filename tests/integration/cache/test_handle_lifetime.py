"""Tests that a sequence is released with its last reference, and no earlier."""

import os
import signal

import numpy as np
import pytest

import kvkeep
from support.prefixes import admit_and_write_prompt, assert_rows_match, count_hit_pages, make_prompt
from support.waiting import wait_until


def run_step(pool, worker, step, arrays):
    zeros = np.zeros((sum(step.counts), pool.kv_heads, pool.head_dim))
    with worker.run(step):
        for layer in range(pool.num_layers):
            keys, values = (arrays.make_array(zeros, "fp16") for _ in range(2))
            worker.rope_append(layer, None, keys, values)


def test_unreferenced_sequence_is_released_in_background(daemon, client, make_pool):
    observer = make_pool()
    with daemon.connect() as owner:
        sequence = admit_and_write_prompt(owner.pool(observer.name), make_prompt(1, 3))
        assert observer.stats().held == 4
        del sequence  # This also deletes the last reference to the owner's pool handle.
        wait_until(lambda: observer.stats().held == 0)
    assert count_hit_pages(observer, make_prompt(1, 3)) == 3


def test_release_is_visible_to_next_call_of_owner(client, make_pool):
    pool = make_pool(pages=4)
    for number in range(20):
        admit_and_write_prompt(pool, make_prompt(number, 3))
    assert pool.stats().sequences == 0
    pool.admit([1], "s")
    client.delete_pool(pool.name)


def test_context_manager_releases_once(make_pool):
    pool = make_pool()
    with pytest.raises(KeyError), admit_and_write_prompt(pool, make_prompt(1, 2)) as sequence:
        raise KeyError
    assert pool.stats().sequences == 0
    with pytest.raises(kvkeep.Error, match="no sequence"):
        sequence.fork()
    for release_early in (kvkeep.Sequence.release, lambda _: pool.clear()):
        with pool.admit([1], "s") as sequence:
            release_early(sequence)
    assert pool.stats().sequences == 0


def test_uncommitted_step_references_its_sequences(make_pool, arrays):
    pool = make_pool()
    worker = pool.attach()
    step = pool.step((pool.admit(make_prompt(number, 2), "s"), 33) for number in (1, 2))
    assert pool.stats().sequences == 2
    run_step(pool, worker, step, arrays)
    step.commit()
    assert (pool.stats().sequences, pool.match(make_prompt(2, 2), "s")) == (0, 32)


def test_unreferenced_step_is_cancelled_with_its_sequences(make_pool):
    pool = make_pool()
    worker = pool.attach()
    for _ in range(1100):  # The count exceeds the limit on a client's open steps.
        pool.step([(pool.admit([], "s"), 40)])
    assert (pool.stats().free, worker.next_step(0)) == (64, None)


def test_unreferenced_step_of_live_sequence_still_runs(make_pool, arrays):
    pool = make_pool()
    worker, sequence = pool.attach(), pool.admit([], "s")
    pool.step([(sequence, 5)])
    step = worker.next_step()
    run_step(pool, worker, step, arrays)
    step.commit()
    assert sequence.length == 5


def test_batch_references_its_sequences(make_pool):
    pool = make_pool()
    batch = pool.batch()
    child = batch.fork(admit_and_write_prompt(pool, make_prompt(1, 2)))
    batch.admit([1], "s")
    assert pool.stats().sequences == 1
    batch.send()
    assert pool.stats().sequences == 1
    assert_rows_match(pool, child, make_prompt(1, 2))
    batch.release(child)
    del batch, child
    assert pool.stats().sequences == 0


def test_ticket_keeps_sequence_alive(make_pool):
    pool = make_pool()
    admit_and_write_prompt(pool, make_prompt(1, 1)).ticket()
    assert pool.stats().sequences == 1


def test_admin_release_does_not_block_background_release(daemon, make_pool):
    pool = make_pool()
    sequences = [pool.admit([1], scope) for scope in "ab" * 20]
    assert daemon.run_cli("sequence", "release", pool.name, "--scope", "a", "-y").returncode == 0
    sequences.clear()
    assert pool.stats().sequences == 0


def test_forked_process_does_not_release_parent_sequences(make_pool):
    pool = make_pool()
    sequences = [admit_and_write_prompt(pool, make_prompt(1, 1))]
    child_pid = os.fork()
    if child_pid == 0:
        signal.alarm(20)
        sequences.clear()
        os._exit(0)
    assert os.waitpid(child_pid, 0)[1] == 0
    assert_rows_match(pool, sequences[0], make_prompt(1, 1))
