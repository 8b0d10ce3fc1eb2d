"""Tests zero-copy tensor exchange between Python and C++, and errors for unsupported arrays."""

import gc
import os
import pickle
import subprocess
import sys
import weakref

import numpy as np
import pytest

import kvkeep
from support import reference
from support.arrays import each_backend, needs_torch, torch


class DlpackOnlyArray:
    """Exposes only the DLPack protocol of an array, which disables the faster import paths."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class LegacyDlpackArray(DlpackOnlyArray):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


@each_backend
@pytest.mark.parametrize("dtype", ["fp16", "bf16", "fp32", "fp8", "int32", "int64", "uint8"])
@pytest.mark.parametrize("wrap", [lambda array: array, DlpackOnlyArray, LegacyDlpackArray])
def test_strided_array_keeps_metadata_and_values(backend, dtype, wrap):
    values = np.arange(24).reshape(2, 3, 4) % 13
    tensor = kvkeep.as_tensor(wrap(backend.make_array(values, dtype)[:, 1:, ::2]))
    assert (tensor.shape, tensor.strides, tensor.ndim) == ((2, 2, 2), (12, 4, 2), 3)
    assert (tensor.dtype, tensor.device) == (dtype, backend.device)
    np.testing.assert_array_equal(backend.to_numpy(tensor), values[:, 1:, ::2])


@each_backend
def test_empty_array_round_trips(backend):
    tensor = kvkeep.as_tensor(backend.make_nan_array((0, 3, 8), "bf16"))
    assert len(tensor) == 0
    assert backend.to_numpy(tensor).shape == (0, 3, 8)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int32, np.int64])
@pytest.mark.parametrize("to_view", [np.from_dlpack, np.asarray, kvkeep.Tensor.numpy])
def test_numpy_view_is_writable(dtype, to_view):
    array = np.zeros((3, 4), dtype)
    tensor = kvkeep.as_tensor(array)
    to_view(tensor[1:, 2])[0] = 7
    assert tensor.data_ptr == array.ctypes.data
    assert np.argwhere(array == 7).tolist() == [[1, 2]]


def test_numpy_copies_on_request():
    array = np.ones(3, np.float16)
    tensor = kvkeep.as_tensor(array)
    assert not np.shares_memory(np.array(tensor), array)
    assert np.asarray(tensor, np.float64).dtype == np.float64


def test_read_only_array_stays_read_only():
    array = np.broadcast_to(np.float32(1), (2, 3))
    assert not kvkeep.as_tensor(array)[0].numpy().flags.writeable
    assert not kvkeep.as_tensor(DlpackOnlyArray(array)).numpy().flags.writeable


def test_integers_are_reinterpreted_as_float_bits():
    bf16 = np.array([0x3F80, 0xC040], np.uint16)
    assert kvkeep.as_tensor(bf16, dtype="bf16").tolist() == [1, -3]
    assert kvkeep.as_tensor(bf16.view(np.int16), "bfloat16").tolist() == [1, -3]
    fp8 = kvkeep.as_tensor(np.array([0x01, 0x38, 0x7E, 0xFE, 0x7F], np.uint8), "fp8")
    np.testing.assert_array_equal(fp8.numpy(), [2**-9, 1, 448, -448, np.nan])
    with pytest.raises(kvkeep.Error, match="float16; only 16-bit integers"):
        kvkeep.as_tensor(np.zeros(2, np.float16), "bf16")


@needs_torch
@pytest.mark.parametrize("dtype", ["bf16", "fp8"])
def test_reference_rounding_matches_torch(dtype):
    values = torch.randn(4096, generator=torch.manual_seed(1)) * torch.logspace(-3, 2, 4096)
    narrow = values.to(torch.bfloat16 if dtype == "bf16" else torch.float8_e4m3fn)
    np.testing.assert_array_equal(
        kvkeep.as_tensor(narrow), reference.round_values_to_dtype(values.numpy(), dtype)
    )


@pytest.mark.parametrize(
    "key",
    np.s_[1, -1, 1:, :, 5:, ::2, 2:1, (0, 1), (..., 1), (1, ..., np.int64(2)), (2, -1, 3), ()],
)
def test_indexing_matches_numpy(key):
    array = np.arange(60, dtype=np.int32).reshape(3, 4, 5)
    np.testing.assert_array_equal(kvkeep.as_tensor(array)[key], array[key])


def test_invalid_index_raises_index_error():
    tensor = kvkeep.as_tensor(np.arange(6, dtype=np.int32).reshape(2, 3))
    assert [row.tolist() for row in tensor] == [[0, 1, 2], [3, 4, 5]]
    for key, message in [
        (-3, "index -3 is out of range"),
        ((0, 0, 0), "3 indices for int32"),
    ]:
        with pytest.raises(IndexError, match=message) as caught:
            tensor[key]
        assert isinstance(caught.value, kvkeep.Error)
    for key in np.s_[::-1, ::0, "a", None, 1.0, "a":]:
        with pytest.raises(kvkeep.Error):
            tensor[key]


def test_memory_is_freed_with_last_view():
    array = np.ones(8, np.float32)
    weak_reference = weakref.ref(array)
    tensor = kvkeep.as_tensor(array)
    views = [np.from_dlpack(tensor[2:]), tensor.__dlpack__()]
    del array, tensor
    while views:
        gc.collect()
        assert weak_reference() is not None
        views.pop()
    assert weak_reference() is None


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros(2), "dtype float64"),
        (np.zeros(2, np.uint16), "dtype uint16"),
        (np.zeros(2, np.complex64), "dtype complex64"),
        (np.zeros(2, ">f4"), "byte order"),
        (np.zeros((2, 3), np.float32)[::-1], r"negative stride \(-3, 1\)"),
        (np.zeros(9, np.uint8)[1:].view(np.float32), "not aligned"),
        (np.zeros((1,) * 7, np.float32), "7 dimensions"),
        ([1.0], "array must be an array with DLPack, not list"),
    ],
)
def test_unsupported_array_is_rejected(array, message):
    with pytest.raises(kvkeep.Error, match=message) as caught:
        kvkeep.as_tensor(array)
    assert caught.value.code == "INVALID_ARGUMENT"


@needs_torch
def test_meta_and_sparse_torch_tensors_are_rejected():
    for tensor in torch.empty(3, device="meta"), torch.eye(3).to_sparse():
        with pytest.raises(kvkeep.Error, match="array"):
            kvkeep.as_tensor(tensor)


def test_signature_mismatch_is_kvkeep_error_and_type_error():
    tensor = kvkeep.as_tensor(np.zeros(1, np.int32))
    for call in kvkeep.as_tensor, lambda: kvkeep.as_tensor(tensor, 3), lambda: tensor.numpy(1):
        with pytest.raises(kvkeep.Error, match="incompatible function arguments") as caught:
            call()
        assert isinstance(caught.value, TypeError)


@pytest.mark.parametrize("request_options", [{"copy": True}, {"dl_device": (2, 0)}], ids=str)
def test_export_that_needs_copy_raises_buffer_error(request_options):
    with pytest.raises(BufferError, match="without a copy") as caught:
        kvkeep.as_tensor(np.zeros(2, np.float32)).__dlpack__(**request_options)
    assert isinstance(caught.value, kvkeep.Error)


def test_error_can_be_pickled():
    with pytest.raises(kvkeep.Error) as caught:
        kvkeep.as_tensor(np.zeros(1))
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy)) == (kvkeep.Error, str(caught.value))
    assert copy.code == "INVALID_ARGUMENT"


@pytest.mark.parametrize("order", ["kvkeep, {}", "{}, kvkeep"])
@pytest.mark.parametrize("library", ["grpc", pytest.param("torch", marks=needs_torch)])
def test_import_coexists_with_libraries_that_bundle_abseil(order, library):
    program = f"import {order.format(library)}; print(kvkeep.as_tensor(b'ab'))"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert output == "<kvkeep.Tensor uint8[2] on cpu>\n"
