"""A common interface to NumPy and PyTorch, so that one test covers host and CUDA arrays.

Inputs and results are NumPy arrays. Dtypes use kvkeep's names, such as "fp16".
"""

import numpy as np
import pytest

import kvkeep
from support import reference

try:
    import torch
except ModuleNotFoundError:
    torch = None

HAS_GPU = torch is not None and torch.cuda.is_available()
needs_torch = pytest.mark.skipif(torch is None, reason="needs PyTorch")
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU and PyTorch")
DEVICES = ["cpu", pytest.param("cuda:0", marks=needs_gpu)]

_LIBRARY_DTYPE_NAMES = {
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "fp8": "float8_e4m3fn",
}


def _encode_fp8(values):
    codes = np.arange(127)
    code_values = np.where(codes < 8, codes * 2.0**-9, (8 + codes % 8) * 2.0 ** (codes // 8 - 10))
    return (np.searchsorted(code_values, np.abs(values)) + 128 * np.signbit(values)).astype(
        np.uint8
    )


class Backend:
    device: str

    def make_array(self, values, dtype):
        """Returns a new array of `values`, rounded to `dtype`."""
        if dtype in _LIBRARY_DTYPE_NAMES:
            return self._convert_from_numpy(
                reference.round_values_to_dtype(values, dtype).astype(np.float32), dtype
            )
        return self._convert_from_numpy(np.array(values, dtype), dtype)

    def make_nan_array(self, shape, dtype):
        return self.make_array(np.full(shape, np.nan), dtype)

    def to_numpy(self, array):
        """Synchronizes the device and copies `array` to NumPy, converting floats to float64."""
        values = self._convert_to_numpy(array)
        return values.astype(np.float64 if values.dtype.kind == "f" else values.dtype)


class NumPyBackend(Backend):
    """Represents bf16 and fp8, which NumPy does not support, as kvkeep.Tensor."""

    device = "cpu"

    def _convert_from_numpy(self, values, dtype):
        if dtype == "bf16":
            return kvkeep.as_tensor((values.view(np.uint32) >> 16).astype(np.uint16), dtype)
        if dtype == "fp8":
            return kvkeep.as_tensor(_encode_fp8(values), dtype)
        return values.astype(_LIBRARY_DTYPE_NAMES.get(dtype, dtype))

    def _convert_to_numpy(self, array):
        return np.asarray(array)

    def make_zero_array(self, shape):
        return np.zeros(shape, np.float32)

    def view_tensor(self, tensor):
        """Returns an array that shares the memory of a kvkeep.Tensor."""
        return tensor.numpy()


class TorchBackend(Backend):
    def __init__(self, device):
        self.device = device

    def _convert_from_numpy(self, values, dtype):
        tensor = torch.from_numpy(values).to(getattr(torch, _LIBRARY_DTYPE_NAMES.get(dtype, dtype)))
        return tensor.to(self.device)

    def _convert_to_numpy(self, array):
        tensor = torch.from_dlpack(array).cpu()
        return (tensor.float() if tensor.is_floating_point() else tensor).numpy()

    def make_zero_array(self, shape):
        return torch.zeros(shape, dtype=torch.float32, device=self.device)

    def view_tensor(self, tensor):
        """Returns an array that shares the memory of a kvkeep.Tensor."""
        return torch.from_dlpack(tensor)


def create_backend(device):
    return NumPyBackend() if device == "cpu" else TorchBackend(device)


# Parametrizes a test's `backend` argument over all available backends.
each_backend = pytest.mark.parametrize(
    "backend",
    [
        pytest.param(NumPyBackend(), id="numpy"),
        *([pytest.param(TorchBackend("cpu"), id="torch-cpu")] if torch else []),
        pytest.param(TorchBackend("cuda:0"), id="torch-cuda", marks=needs_gpu),
    ],
)
