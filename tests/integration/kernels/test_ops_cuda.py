"""Tests that kvkeep.ops launches on the correct stream and supports CUDA graph capture."""

import numpy as np
import pytest

import kvkeep
from kvkeep import ops
from support import reference
from support.arrays import TorchBackend, needs_gpu, torch

pytestmark = needs_gpu

GPU = TorchBackend("cuda:0")
FREQUENCIES = reference.compute_inv_freq(64)
TABLE = reference.compute_cos_sin_table(32, FREQUENCIES)
Q = reference.generate_random_values(np.random.default_rng(1), (2, 4, 64), "fp16")
POSITIONS = [5, 31]
ROTATED = reference.apply_rope(Q, reference.compute_angles(POSITIONS, FREQUENCIES))


class ProtocolStream:
    def __init__(self, stream):
        self.handle = stream.cuda_stream

    def __cuda_stream__(self):
        return 0, self.handle


def make_delayed_arguments(stream):
    """Returns arguments whose q is NaN until a delay on `stream` ends, to expose a wrong stream."""
    q, values = GPU.make_nan_array(Q.shape, "fp16"), GPU.make_array(Q, "fp16")
    args = {
        "cos_sin": GPU.make_array(TABLE, "fp32"),
        "positions": GPU.make_array(POSITIONS, "int32"),
    }
    ops.rope_append(values.clone(), **args)  # Loading a kernel may synchronize.
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
        q.copy_(values)
    return {"q": q, **args}


def expect_rotated_rows(q):
    torch.cuda.synchronize()
    reference.assert_close(GPU.to_numpy(q), ROTATED, "fp16")


def test_launch_uses_current_stream_without_blocking():
    stream = torch.cuda.Stream()
    args = make_delayed_arguments(stream)
    with torch.cuda.stream(stream):
        ops.rope_append(**args)
    assert not stream.query()
    expect_rotated_rows(args["q"])


@pytest.mark.parametrize(
    "to_stream_argument", [lambda s: s, lambda s: s.cuda_stream, ProtocolStream]
)
def test_launch_uses_explicit_stream(to_stream_argument):
    stream = torch.cuda.Stream()
    args = make_delayed_arguments(stream)
    ops.rope_append(**args, stream=to_stream_argument(stream))
    expect_rotated_rows(args["q"])


def test_cupy_arrays_use_cupy_stream_when_torch_is_imported():
    cupy = pytest.importorskip("cupy")
    stream = cupy.cuda.Stream(non_blocking=True)
    args = make_delayed_arguments(torch.cuda.ExternalStream(stream.ptr))
    arrays = {name: cupy.asarray(tensor) for name, tensor in args.items()}
    result = torch.empty_like(args["q"])
    with stream:
        ops.rope_append(**arrays)
    assert torch.cuda.current_stream().query()
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
        result.copy_(args["q"])
    expect_rotated_rows(result)


def test_graph_replay_reads_current_tensor_contents():
    k, table = GPU.make_nan_array(Q.shape, "fp16"), GPU.make_array(TABLE, "fp32")
    positions, slots = GPU.make_array([0, 0], "int32"), GPU.make_array([-1, -1], "int32")
    cache, out = GPU.make_nan_array((3, 2, 4, 64), "fp16"), GPU.make_nan_array(Q.shape, "fp16")
    last_page = GPU.make_array([2], "int32")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ops.rope_append(k=k, key_cache=cache, cos_sin=table, positions=positions, slots=slots)
        ops.copy_blocks([cache], [1], [2])
        ops.gather(cache, out, page_table=last_page)
    k.copy_(GPU.make_array(Q, "fp16"))
    positions.copy_(GPU.make_array(POSITIONS, "int32"))
    slots.copy_(GPU.make_array([2, 3], "int32"))
    assert out.isnan().all()
    graph.replay()
    expect_rotated_rows(out)


@pytest.mark.parametrize("in_graph", [False, True])
def test_invalid_index_without_error_flag_is_raised_by_next_call(in_graph):
    cache, out = GPU.make_nan_array((3, 2, 4, 64), "fp16"), GPU.make_nan_array(Q.shape, "fp16")
    bad_slots, valid_slots = GPU.make_array([0, 6], "int32"), GPU.make_array([0, 5], "int32")

    def launch_gather_with_invalid_slot():
        if in_graph:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                ops.gather(cache, out, slots=bad_slots)
            graph.replay()
        else:
            ops.gather(cache, out, slots=bad_slots)
        torch.cuda.synchronize()

    for next_call in (lambda: ops.gather(cache, out, slots=valid_slots), ops.check_error_flag):
        launch_gather_with_invalid_slot()
        with pytest.raises(kvkeep.Error, match=r"earlier GPU launch.*1 has a slot outside"):
            next_call()
        next_call()  # The error is reported once.
