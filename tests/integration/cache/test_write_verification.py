"""Tests that a page is indexed only if its step wrote every layer in the declared RoPE mode."""

import numpy as np
import pytest

import kvkeep
from support.arrays import needs_gpu, torch
from support.model_configs import DEEPSEEK

PROMPT = list(range(33))
each_launch = pytest.mark.parametrize("launch", ["worker", "daemon"])
on_gpu = pytest.mark.parametrize("daemon", [pytest.param("cuda:0", marks=needs_gpu)], indirect=True)


@pytest.fixture
def make_rows(arrays):
    return lambda row_count: arrays.make_array(np.ones((row_count, 2, 16)), "fp16")


def run_prefill(pool, worker, write_layers, prompt=PROMPT, **options):
    sequence = pool.admit(prompt, "s", **options)
    try:
        step = pool.step([(sequence, len(prompt) - sequence.cached_tokens)])
        with worker.run(step):
            write_layers()
        step.commit()
    finally:
        sequence.release()


def append_layers(worker, rows, layers, rotate=True):
    for layer in layers:
        if rotate:
            worker.rope_append(layer, None, rows, rows)
        else:
            worker.append(layer, rows, rows)


@each_launch
@pytest.mark.parametrize(("layers", "missing"), [([], 0), ([0], 1), ([1, 1], 0)])
def test_step_that_skips_layer_fails(make_pool, make_rows, launch, layers, missing):
    pool = make_pool()
    worker, rows = pool.attach(launch), make_rows(len(PROMPT))
    with pytest.raises(kvkeep.Error, match=f"layer {missing} was not written.*external_writes"):
        run_prefill(pool, worker, lambda: append_layers(worker, rows, layers))
    assert pool.match(PROMPT, "s") == 0
    run_prefill(pool, worker, lambda: append_layers(worker, rows, [1, 0]))
    assert pool.match(PROMPT, "s") == 32


@each_launch
def test_earlier_steps_and_dry_runs_do_not_count_as_writes(make_pool, make_rows, launch):
    pool = make_pool()
    worker, rows = pool.attach(launch), make_rows(len(PROMPT))
    run_prefill(pool, worker, lambda: append_layers(worker, rows, [0, 1]), prompt=PROMPT[::-1])
    with worker.dry_run():
        append_layers(worker, rows, [0, 1])
    with pytest.raises(kvkeep.Error, match="layer 1 was not written"):
        run_prefill(pool, worker, lambda: append_layers(worker, rows, [0]))


def test_mla_step_that_skips_layer_fails(make_pool, arrays):
    pool = make_pool(DEEPSEEK, page_tokens=16)
    worker, latent = pool.attach(), arrays.make_array(np.ones((len(PROMPT), 576)), "fp16")

    def write_layers(layer_count):
        for layer in range(layer_count):
            worker.mla_rope_append(layer, None, latent)

    with pytest.raises(kvkeep.Error, match=f"layer {pool.num_layers - 1} was not written"):
        run_prefill(pool, worker, lambda: write_layers(pool.num_layers - 1))
    run_prefill(pool, worker, lambda: write_layers(pool.num_layers))
    assert pool.match(PROMPT, "s") == 32


def test_external_writes_are_not_checked(make_pool):
    pool = make_pool()
    run_prefill(pool, pool.attach(external_writes=True), lambda: None)
    assert pool.match(PROMPT, "s") == 32


@each_launch
def test_appended_keys_are_indexed_only_under_rope_mode_none(make_pool, make_rows, launch, capfd):
    pool = make_pool()
    worker, rows = pool.attach(launch), make_rows(len(PROMPT))

    def write_layers():
        append_layers(worker, rows, [0, 1], rotate=False)

    for _ in range(2):
        run_prefill(pool, worker, write_layers)
    assert pool.stats().cached == 0
    assert capfd.readouterr().err.count('admit them with rope_mode="none"') == 1
    run_prefill(pool, worker, write_layers, rope_mode="none")
    assert pool.match(PROMPT, "s", rope_mode="none") == 32
    assert pool.match(PROMPT, "s") == 0


@each_launch
def test_unrotated_append_after_hit_on_rotated_keys_fails(make_pool, make_rows, launch):
    pool = make_pool()
    worker, rows = pool.attach(launch), make_rows(len(PROMPT))
    run_prefill(pool, worker, lambda: append_layers(worker, rows, [0, 1]))
    with pytest.raises(kvkeep.Error, match="prefix whose keys kvkeep rotated"):
        run_prefill(pool, worker, lambda: append_layers(worker, rows, [0, 1], rotate=False))


def test_unrotated_append_to_fork_of_hit_fails(make_pool, make_rows):
    pool = make_pool()
    worker, rows = pool.attach(), make_rows(len(PROMPT))
    run_prefill(pool, worker, lambda: append_layers(worker, rows, [0, 1]))
    with pool.admit(PROMPT, "s") as parent:
        step = pool.step([parent.fork()])
    with worker.run(step):
        append_layers(worker, rows, [0, 1], rotate=False)
    with pytest.raises(kvkeep.Error, match="prefix whose keys kvkeep rotated"):
        step.commit()


@on_gpu
@pytest.mark.parametrize(
    ("layers", "row_count", "rope_mode", "message"),
    [
        ([0], 33, "normal", "layer 1 was not written"),
        ([0, 1], 32, "normal", "layer 0 was not written for all tokens"),
        ([0, 1], 33, "none", "captured for another rope_mode"),
    ],
)
def test_graph_that_does_not_match_step_fails(
    make_pool, make_rows, layers, row_count, rope_mode, message
):
    pool = make_pool()
    worker = pool.attach()
    tensors = [make_rows(row_count), make_rows(64)]
    graphs = [torch.cuda.CUDAGraph() for _ in tensors]
    for graph, rows, graph_layers in zip(graphs, tensors, [layers, [0, 1]], strict=True):
        with torch.cuda.graph(graph):
            append_layers(worker, rows, graph_layers)
    mismatched, complete = graphs
    complete.replay()  # A replay outside a step must not count as a write of the next step.
    with pytest.raises(kvkeep.Error, match=message):
        run_prefill(pool, worker, mismatched.replay, rope_mode=rope_mode)
    assert pool.stats().cached == 0
    run_prefill(pool, worker, complete.replay)
    assert pool.match(PROMPT, "s") == 32
