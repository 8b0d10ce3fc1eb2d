"""ctypes bindings for the bare copy and the xLLM-style block copy in baselines.cu."""

import ctypes

import torch

_POINTER, _INT32, _INT64 = ctypes.c_void_p, ctypes.c_int32, ctypes.c_int64


def _check_cuda_error(code):
    if code != 0:
        raise RuntimeError(f"a baseline kernel launch failed with CUDA error {code}")


def _get_current_stream():
    return torch.cuda.current_stream().cuda_stream


class Baselines:
    def __init__(self, path):
        library = ctypes.CDLL(str(path))
        self._copy, self._block_copy = library.kvkeep_bare_copy, library.kvkeep_xllm_block_copy
        self._copy.argtypes = [_POINTER, _POINTER, _INT64, _INT64, _POINTER]
        self._block_copy.argtypes = [
            *(_POINTER, _POINTER, _INT32),
            *(_POINTER, _POINTER, _POINTER, _INT32, _INT32),
            *(_INT64, _POINTER),
        ]

    def launch_baseline_copy(self, destination, source, read_bytes):
        _check_cuda_error(
            self._copy(
                destination.data_ptr(),
                source.data_ptr(),
                read_bytes,
                destination.nbytes,
                _get_current_stream(),
            )
        )

    def launch_block_copy(self, addresses, page_bytes, sources, destinations, ends):
        """Launches the xLLM-style copy. `addresses` is an int64 [K/V, layer] tensor of pointers."""
        _check_cuda_error(
            self._block_copy(
                *(addresses[0].data_ptr(), addresses[1].data_ptr(), addresses.shape[1]),
                *(sources.data_ptr(), destinations.data_ptr(), ends.data_ptr()),
                *(len(sources), len(destinations), page_bytes, _get_current_stream()),
            )
        )
