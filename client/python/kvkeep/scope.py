"""Derives a scope from the contents of a model's weights. Requires PyTorch."""

import functools
import hashlib
import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import torch

from kvkeep._errors import make_error

# On a GPU, each row of _ROW_BYTES is projected onto _PROJECTION_COUNT pseudo-random vectors.
_ROW_BYTES = 8192
_PROJECTION_COUNT = 16
# The minimum row count that cuBLAS accepts in an integer matrix product.
_MIN_ROW_COUNT = 32


@torch.no_grad()
def weights_digest(tensors: Iterable[tuple[str, torch.Tensor]], settings: object = None) -> str:
    """Returns 64 hexadecimal digits that identify a model's weights, for use in a scope.

    Each call reads every byte, on the device that holds it. The same weights have different digests
    on a GPU and on the CPU. A GPU reduces the bytes by random projections before SHA-256, which
    detects any accidental difference but is not collision-resistant against an attacker.

    Args:
        tensors: `(name, tensor)` pairs. The digest covers each name, dtype, shape and byte.
        settings: Everything else that determines the keys and values, such as the model's config,
            as JSON types. It may be a function that returns them, which is called while the GPU
            reads the tensors.

    Raises:
        kvkeep.Error: A tensor is on the meta device, is sparse, or is a wrapper subclass.
    """
    digest = hashlib.sha256()
    host_tensors: list[torch.Tensor] = []
    gpu_projections: list[torch.Tensor] = []
    for name, tensor in tensors:
        if not has_plain_storage(tensor):
            raise make_error(
                f"the bytes of {name}, a {type(tensor).__name__} on {tensor.device}, cannot be "
                "read: a scope requires weights that are loaded, dense tensors"
            )
        digest.update(repr((name, tensor.dtype, *tensor.shape, tensor.is_cuda)).encode())
        if tensor.is_cuda:
            gpu_projections += _project_rows(tensor, 0)
        else:
            host_tensors.append(tensor)
    gpu_summary = _reduce_projections(gpu_projections) if gpu_projections else None
    settings = settings() if callable(settings) else settings
    digest.update(json.dumps(settings, sort_keys=True, default=str).encode())
    if gpu_summary is not None:
        digest.update(_hash_tensor(gpu_summary.cpu()))
    # Tied weights are the same object under several names, and are read only once.
    distinct_tensors = {id(tensor): tensor for tensor in host_tensors}
    with ThreadPoolExecutor(torch.get_num_threads()) as executor:
        hashes = executor.map(_hash_tensor, distinct_tensors.values())
        hashes_by_id = dict(zip(distinct_tensors, hashes, strict=True))
    for tensor in host_tensors:
        digest.update(hashes_by_id[id(tensor)])
    return digest.hexdigest()


def has_plain_storage(tensor: torch.Tensor) -> bool:
    """Returns whether `weights_digest` can read the bytes of `tensor`."""
    return not (tensor.is_meta or tensor.is_sparse or hasattr(tensor, "__tensor_flatten__"))


def _view_as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    # `view(-1)` would keep the arbitrary stride of a tensor that has one element.
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.int8)


def _hash_tensor(tensor: torch.Tensor) -> bytes:
    return hashlib.sha256(_view_as_bytes(tensor).numpy().data).digest()


def _reduce_projections(projections: list[torch.Tensor]) -> torch.Tensor:
    """Concatenates `projections` and projects the result again until it is at most 512 KiB."""
    level, device = 1, projections[0].device
    while True:
        data = torch.cat([x if x.device == device else x.to(device) for x in projections])
        if len(data) <= 2 * _MIN_ROW_COUNT * _ROW_BYTES:
            return data
        projections, level = _project_rows(data, level), level + 1


def _project_rows(tensor: torch.Tensor, level: int) -> list[torch.Tensor]:
    """Returns the projections of the complete rows of `tensor`, followed by the remaining bytes.

    The integer sums are exact, so each projection of two different rows is equal with a probability
    of at most 1/256.
    """
    total_bytes = tensor.nbytes
    projected_bytes = total_bytes - total_bytes % (_MIN_ROW_COUNT * _ROW_BYTES)
    if projected_bytes == 0:
        return [_view_as_bytes(tensor)]
    if tensor.data_ptr() % 16 or not tensor.is_contiguous():
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    # Dispatching the PyTorch operations below takes about as long as the GPU takes to read the
    # bytes, so the number of operations is minimized.
    row_elements = _ROW_BYTES // tensor.itemsize
    shape = projected_bytes // _ROW_BYTES, row_elements
    rows = tensor.as_strided(shape, (row_elements, 1)).view(torch.int8)
    sums = torch._int_mm(rows, _get_coefficients(level, tensor.device)).view(torch.int8).view(-1)
    if projected_bytes == total_bytes:
        return [sums]
    return [sums, _view_as_bytes(tensor)[projected_bytes:]]


@functools.cache
def _get_coefficients(level: int, device: torch.device) -> torch.Tensor:
    seed = hashlib.shake_256(f"kvkeep weights {level}".encode())
    data = bytearray(seed.digest(_PROJECTION_COUNT * _ROW_BYTES))
    return torch.frombuffer(data, dtype=torch.int8).view(_PROJECTION_COUNT, -1).to(device).T
