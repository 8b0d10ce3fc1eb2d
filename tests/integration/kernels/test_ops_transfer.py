"""Tests `transfer_blocks` against NumPy indexing, on each device."""

import numpy as np
import pytest

import kvkeep
from kvkeep import ops
from support.arrays import each_backend, needs_gpu, torch


def make_random_bytes(seed, *shape):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def split_by_layer(memory, layout):
    """Returns each layer's [block, head, content] view of `memory`, whose axes are `layout`."""
    axes = [layout.index(axis) for axis in "LBHC"]
    return list(memory.transpose(axes) if isinstance(memory, np.ndarray) else memory.permute(axes))


@each_backend
@pytest.mark.parametrize("layout", ["LBHC", "LBCH", "BLHC", "BHLC", "LHBC", "HLBC"])
# The content sizes select the 16-byte, 4-byte and 1-byte kernels, each with a partial last tile.
@pytest.mark.parametrize("content_bytes", [8192 + 48, 2052, 515])
def test_save_and_load_copy_only_listed_blocks(backend, layout, content_bytes):
    sizes = {"L": 3, "B": 6, "H": 2, "C": content_bytes}
    block_bytes = 3 * 2 * content_bytes
    expected_memory = make_random_bytes(1, *(sizes[axis] for axis in layout))
    expected_pages = make_random_bytes(2, 4, block_bytes + 32)
    memory, pages = (backend.make_array(x, "uint8") for x in (expected_memory, expected_pages))
    layers, expected_layers = (split_by_layer(x, layout) for x in (memory, expected_memory))

    ops.transfer_blocks(layers, pages, [5, 0, 5], [1, 3, 2])
    order = "F" if layout.endswith("H") else "C"
    for block, page in [(5, 1), (0, 3), (5, 2)]:
        parts = [layer[block].ravel(order) for layer in expected_layers]
        expected_pages[page, :block_bytes] = np.concatenate(parts)
    np.testing.assert_array_equal(backend.to_numpy(pages), expected_pages)

    ops.transfer_blocks(pages, layers, [3, 1], [4, 1])
    for layer in expected_layers:
        layer[[4, 1]] = layer[[0, 5]]
    np.testing.assert_array_equal(backend.to_numpy(memory), expected_memory)


@each_backend
def test_tensors_of_different_types_and_sizes_are_concatenated(backend):
    # The largest tensor is many times the average, so a thread block copies several tiles.
    values = [np.arange(2 * count, dtype=np.int32).reshape(2, -1) for count in (4, 30_000, 8, 12)]
    source = [backend.make_array(x, "int32") for x in values]
    destination = [backend.make_array(np.zeros((3, n)), "uint8") for n in (32, 120_048, 16)]
    ops.transfer_blocks(source, destination, [1], [2])
    result = np.concatenate([backend.to_numpy(x) for x in destination], axis=1)
    np.testing.assert_array_equal(result[2].view(np.int32), np.concatenate(values, axis=1)[1])
    assert not result[:2].any()


@each_backend
def test_call_beyond_limits_of_one_launch_is_split(backend):
    values = make_random_bytes(1, 2100, 400, 2)
    source = backend.make_array(values, "uint8")[:, :, :1]
    destination = backend.make_array(np.zeros((2100, 400)), "uint8")
    blocks = np.random.default_rng(2).permutation(2100).tolist()
    ops.transfer_blocks(source, destination, blocks, range(2100))
    np.testing.assert_array_equal(backend.to_numpy(destination), values[blocks, :, 0])


@each_backend
def test_invalid_arguments_are_rejected_and_change_nothing(backend):
    source = backend.make_array(np.ones((4, 140_000)), "uint8")
    destination = backend.make_array(np.zeros((3, 8)), "uint8")
    for tensors, source_blocks, destination_blocks, message in [
        (source, [0, 4], [0, 1], "source_blocks has block 4, but source has 4 blocks"),
        (source, [0, 1], [0, -1], "destination_blocks has block -1, but destination has 3"),
        (source, [0, 1], [2, 2], "destination_blocks has block 2 twice"),
        (source, [0, 1], [2], "source_blocks has 2 entries and destination_blocks has 1"),
        ([], [0], [0], "source has no tensor"),
        ([source, source[:2]], [0], [0], r"source\[1\] is uint8\[2, 140000\].* of 4 blocks"),
        (source[:, :0], [0], [0], "expected a nonempty tensor"),
        (source[:, ::2], [0], [0], "70000 contiguous ranges; the limit is 65536"),
    ]:
        with pytest.raises(kvkeep.Error, match=message):
            ops.transfer_blocks(tensors, destination, source_blocks, destination_blocks)
    ops.transfer_blocks(source, destination, [], [])
    assert not backend.to_numpy(destination).any()


@needs_gpu
def test_offsets_beyond_4_gib_and_graph_capture():
    source = torch.empty(5, 1 << 30, dtype=torch.uint8, device="cuda")[:, :4096]
    destination = torch.zeros(2, 4096, dtype=torch.uint8, device="cuda")
    ops.transfer_blocks(destination, source, [0], [4])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ops.transfer_blocks(source, destination, [4], [1])
    assert not source[4].any()
    source[4] = 7
    graph.replay()
    assert destination.sum(1).tolist() == [0, 7 * 4096]
