"""Detects dense writes to weights that PyTorch's version counters miss. Requires PyTorch."""

from collections import defaultdict
from collections.abc import Iterable

import torch

from kvkeep.scope import has_plain_storage

_SAMPLE_ELEMENTS = 32
_INTEGER_TYPES = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class WeightSamples:
    """A snapshot of the address and of 32 elements of each tensor.

    The snapshot detects `tensor.data = other`, and any write that changes a sampled element. The
    comparison is fast enough for every step, but only `weights_digest` detects a sparse write. The
    samples are the first elements of each tensor.
    """

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._tensors = [tensor for tensor in tensors if _can_sample(tensor)]
        groups: dict[object, list[torch.Tensor]] = defaultdict(list)
        for tensor in self._tensors:
            groups[tensor.device, tensor.itemsize].append(_make_sample_view(tensor))
        self._addresses = self._get_addresses()
        self._samples = [(views, torch.cat(views)) for views in groups.values()]

    def have_changed(self) -> bool:
        """Compares the tensors with the snapshot. On a GPU, waits for the current stream."""
        return self._get_addresses() != self._addresses or not all(
            torch.equal(torch.cat(views), expected) for views, expected in self._samples
        )

    def _get_addresses(self) -> list[int]:
        return list(map(torch.Tensor.data_ptr, self._tensors))


def _can_sample(tensor: torch.Tensor) -> bool:
    return has_plain_storage(tensor) and tensor.numel() > 0 and tensor.itemsize in _INTEGER_TYPES


def _make_sample_view(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a flat view of the sampled elements as integers, so that a NaN equals itself."""
    span = 1 + sum((size - 1) * x for size, x in zip(tensor.shape, tensor.stride(), strict=True))
    count = min(span, _SAMPLE_ELEMENTS)
    return tensor.detach().as_strided((count,), (1,)).view(_INTEGER_TYPES[tensor.itemsize])
