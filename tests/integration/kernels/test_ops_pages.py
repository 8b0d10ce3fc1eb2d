"""Tests the kernels that copy rows and pages through the Python binding."""

import numpy as np
import pytest

import kvkeep
from kvkeep import ops
from support import reference
from support.arrays import each_backend

pytestmark = each_backend

# The axes are [page, layer, K/V, token, head, dim].
POOL = reference.generate_random_values(np.random.default_rng(1), (7, 3, 2, 4, 2, 8), "bf16")


@pytest.mark.parametrize("per_layer", [False, True])
@pytest.mark.parametrize("lists_on_device", [False, True])
def test_copy_blocks_copies_each_source_to_its_destinations(backend, per_layer, lists_on_device):
    pool = backend.make_array(POOL, "bf16")
    pages = [pool[:, layer, kv] for layer in range(3) for kv in range(2)] if per_layer else pool
    lists = {"sources": [5, 1], "destinations": [0, 6, 2], "ends": [2, 3], "rows": (4, 3)}
    if lists_on_device:
        lists = {name: backend.make_array(values, "int32") for name, values in lists.items()}
    ops.copy_blocks(pages, **lists)
    expected = POOL.copy()
    expected[[0, 6]] = POOL[5]
    expected[2, :, :, :3] = POOL[1, :, :, :3]
    np.testing.assert_array_equal(backend.to_numpy(pool), expected)


@pytest.mark.parametrize("destinations", [[3, 3], [2, 3], [3, 7]])
def test_conflicting_copies_are_rejected_and_change_nothing(backend, destinations):
    pool = backend.make_array(POOL, "bf16")
    with pytest.raises(kvkeep.Error):
        ops.copy_blocks(pool, [1, 2], destinations)
    np.testing.assert_array_equal(backend.to_numpy(pool), POOL)


def test_copy_pages_and_zero_rows_affect_only_given_rows(backend):
    pool = backend.make_array(POOL, "bf16")
    ops.copy_pages(pool, backend.make_array([1, 4, 2], "int32"))
    ops.zero_rows(pool, backend.make_array([4, 3], "int32"))
    expected = POOL.copy()
    expected[4, :, :, :2] = POOL[1, :, :, :2]
    expected[4, :, :, 3:] = 0
    np.testing.assert_array_equal(backend.to_numpy(pool), expected)


def test_move_rows_applies_moves_in_order(backend):
    pool = backend.make_array(POOL, "bf16")
    moves = [(6, 5), (9, 6), (27, 24)]
    ops.move_rows(
        pool, backend.make_array(np.ravel(moves), "int32"), backend.make_array([0, 2, 3], "int32")
    )
    expected = POOL.copy()
    for source, destination in moves:
        expected[destination // 4, :, :, destination % 4] = POOL[source // 4, :, :, source % 4]
    np.testing.assert_array_equal(backend.to_numpy(pool), expected)


def test_gather_by_page_table(backend):
    out = backend.make_nan_array((6, 2, 8), "bf16")
    keys = backend.make_array(POOL, "bf16")[:, 1, 0]
    ops.gather(keys, out, page_table=backend.make_array([5, 0, 3], "int32"), first_row=3)
    np.testing.assert_array_equal(backend.to_numpy(out), np.concatenate(POOL[[5, 0, 3], 1, 0])[3:9])


def test_gather_by_slots_dequantizes_fp8(backend):
    stored = reference.round_values_to_dtype(POOL[:, 0, 0], "fp8")
    out = backend.make_nan_array((2, 2, 8), "fp32")
    ops.gather(
        backend.make_array(stored, "fp8"), out, slots=backend.make_array([9, -1], "int64"), scale=4
    )
    np.testing.assert_array_equal(
        backend.to_numpy(out), [stored[2, 1] / 4, np.full((2, 8), np.nan)]
    )
