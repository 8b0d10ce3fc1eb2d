"""`weights_digest` depends on every bit of the weights, and not on their memory layout."""

import pytest

import kvkeep
from support.arrays import needs_gpu

torch = pytest.importorskip("torch")

from kvkeep.scope import weights_digest  # noqa: E402

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


def compute_digest(*tensors):
    return weights_digest((str(i), tensor) for i, tensor in enumerate(tensors))


def test_digest_depends_on_every_bit(device):
    # On a GPU, `large` needs two levels of projection, each with remainder bytes.
    large = torch.randn(20_000_003 if device == "cuda" else 1001, device=device)
    tensors = [large, torch.ones(7, 3, device=device).bfloat16(), torch.tensor(5, device=device)]
    digests_seen = {compute_digest(*tensors)}
    for tensor in tensors:
        data = tensor.view(-1).view(torch.uint8)
        for offset in {0, 3, len(data) // 2, len(data) - 1}:
            for bit in (1, 128):
                data[offset] ^= bit
                assert compute_digest(*tensors) not in digests_seen
                digests_seen.add(compute_digest(*tensors))
                data[offset] ^= bit


def test_digest_depends_on_order_names_shapes_dtypes_and_settings(device):
    a, b = torch.randn(2, 512, 512, device=device)
    digests = [
        *(
            compute_digest(a, b),
            compute_digest(b, a),
            compute_digest(-a, b),
            compute_digest(a.roll(4, 0), b),
            compute_digest(a.T, b),
        ),
        *(compute_digest(a.view(-1), b), compute_digest(a.view(torch.int32), b)),
        *(weights_digest([("x", a), ("y", b)], settings) for settings in (None, {"theta": 1})),
    ]
    assert len(set(digests)) == len(digests)


def test_digest_is_independent_of_memory_layout(device):
    weight = torch.randn(600, 600, device=device)
    shifted = torch.empty(weight.numel() + 1, device=device)[1:].view_as(weight).copy_(weight)
    variants = [weight, shifted, weight.T.contiguous().T, torch.nn.Parameter(weight.clone())]
    assert len({compute_digest(variant, weight[:0], weight[:1, 0]) for variant in variants}) == 1


def test_meta_tensors_are_rejected(device):
    with pytest.raises(kvkeep.Error, match="bytes of 1, a Tensor on meta"):
        compute_digest(torch.ones(1, device=device), torch.ones(1, device="meta"))
