"""The tensors of one benchmark case: a batch's plan, and many layers that all use it.

In a real model, the weights evict everything else from L2 between two layers. To match that, each
layer has its own inputs, caches and copy of the plan, and uses its own rows of the cos/sin table.
"""

import functools
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch

from kvkeep import ops
from timing import DEVICE, IncorrectResultError

THETA = 10000.0
MAX_PAST_TOKENS = 4096
TABLE_ROWS = 131072


@dataclass(frozen=True)
class Shape:
    name: str
    q_heads: int
    kv_heads: int
    head_dim: int  # An MLA head's size is the latent rank plus the rotary size.
    rotary_dim: int
    interleaved: bool = False
    mla: bool = False
    fp8: bool = False  # Whether the cache and the q output are fp8.

    @property
    def page_tokens(self):
        return 64 if self.mla else 16

    @property
    def q_dim(self):
        """The size of an input q head. With a 16-bit cache, MLA passes only the rotated part."""
        return self.rotary_dim if self.mla and not self.fp8 else self.head_dim

    @property
    def widths(self):
        """The widths of q and each cached input, which are adjacent in the projection output."""
        return [self.q_heads * self.q_dim] + [self.kv_heads * self.head_dim] * (2 - self.mla)

    @property
    def read_bytes(self):
        """The bytes read per token. An in-place rotation does not read the unrotated part of q."""
        q_dim = self.head_dim if self.fp8 else self.rotary_dim
        return 2 * (self.q_heads * q_dim + sum(self.widths[1:]))

    @property
    def write_bytes(self):
        return self.read_bytes // 2 if self.fp8 else self.read_bytes


def to_int32_tensor(values):
    return torch.tensor(np.asarray(values), dtype=torch.int32, device=DEVICE)


def fill_pages_with_nan(tensor):
    """Fills `tensor` with 0xFF bytes, which are NaN in every float type."""
    tensor.view(torch.uint8).fill_(0xFF)


def make_plan(tokens, page_tokens, ragged):
    """Returns the page count, and the token locations in the formats of all implementations."""
    rng = np.random.default_rng(tokens)
    if ragged:
        boundaries = rng.choice(np.arange(1, tokens), int(tokens**0.5) - 1, replace=False)
        starts = np.array([0, *np.sort(boundaries), tokens])
    else:  # One token per sequence (decode), or prefill chunks of 1024 tokens.
        starts = np.arange(0, tokens + 1, 1 if tokens <= 256 else 1024)
    counts = np.diff(starts)
    past = rng.integers(MAX_PAST_TOKENS, size=len(counts))
    sequences = np.repeat(np.arange(len(counts)), counts)
    positions = past[sequences] + np.arange(tokens) - starts[sequences]

    # Only the pages that this step writes are allocated, at random in a pool of twice that size.
    table = np.zeros((len(counts), positions.max() // page_tokens + 1), np.int64)
    table[sequences, positions // page_tokens] = 1
    pages = 2 * int(table.sum())
    table[table == 1] = rng.permutation(pages)[: pages // 2]
    used = -(-(past + counts) // page_tokens)
    return pages, {
        "positions": positions,
        "slots": table[sequences, positions // page_tokens] * page_tokens + positions % page_tokens,
        "sequences": sequences,
        "page_table": table,
        "query_starts": starts,
        "past": past,
        "csr_pages": table[np.arange(table.shape[1]) < used[:, None]],
        "csr_starts": np.array([0, *used.cumsum()]),
        "last_page_lengths": (past + counts - 1) % page_tokens + 1,
    }


def _replicate_per_layer(values, layers):
    """Returns one copy of `values` for each layer, padded so that no two share a cache line."""
    padded = np.pad(values.ravel(), (0, -values.size % 32))
    return to_int32_tensor(padded).repeat(layers, 1)[:, : values.size].unflatten(1, values.shape)


def _compute_inv_freq(rotary_dim):
    return THETA ** (-np.arange(0, rotary_dim, 2) / rotary_dim)


@functools.cache
def _get_rope_table(rotary_dim):
    return torch.from_dlpack(ops.rope_table(_compute_inv_freq(rotary_dim), TABLE_ROWS)).to(DEVICE)


class Workload:
    """The inputs and outputs of all layers, and the check of an implementation's results.

    An implementation is a function of a workload and one of its layers that returns the rotated q.
    """

    def __init__(self, shape, tokens, layers, ragged=False, shares_input=False):
        self.shape, self.tokens = shape, tokens
        self.error_flag = to_int32_tensor([0])
        # The tokens whose values are checked.
        self._sample = torch.arange(tokens - 1, -1, -max(1, tokens // 199), device=DEVICE)

        pages, plan = make_plan(tokens, shape.page_tokens, ragged)
        rows = int(plan["positions"].max()) + 1
        self._layer_row_stride = (TABLE_ROWS - rows) // layers

        input_options = {"dtype": torch.bfloat16, "device": DEVICE}
        output_options = input_options | ({"dtype": torch.float8_e4m3fn} if shape.fp8 else {})
        packed = torch.randn(
            1 if shares_input else layers, tokens, sum(shape.widths), **input_options
        )
        packed = packed.expand(layers, -1, -1)
        q, *cached = packed.split(shape.widths, -1)
        page = (shape.page_tokens, shape.kv_heads, shape.head_dim)
        self.outputs = [
            torch.empty(layers, tokens, shape.q_heads, shape.head_dim, **output_options),
            *(torch.empty(layers, pages, *page, **output_options) for _ in cached),
        ]
        views = {
            "packed": packed,
            "q": q.unflatten(-1, (shape.q_heads, -1)),
            **{name: x.unflatten(-1, page[1:]) for name, x in zip("kv", cached, strict=False)},
            **dict(zip(("q_out", "keys", "values"), self.outputs, strict=False)),
            **{name: _replicate_per_layer(values, layers) for name, values in plan.items()},
            "cos_sin": _get_rope_table(shape.rotary_dim)
            .unfold(0, rows, self._layer_row_stride)
            .mT[:layers],
        }
        self.layers = [
            SimpleNamespace(**dict(zip(views, tensors, strict=True)))
            for tensors in zip(*(view.unbind() for view in views.values()), strict=True)
        ]

    def compute_expected_outputs(self, index):
        """Returns rotated q and each cache's rows, in float64, for the inputs of layer `index`."""
        shape, layer = self.shape, self.layers[index]
        positions = layer.positions[self._sample, None, None] + index * self._layer_row_stride
        angles = positions * torch.tensor(_compute_inv_freq(shape.rotary_dim), device=DEVICE)
        q, *cached = layer.packed[self._sample].double().split(shape.widths, -1)
        results = [q.unflatten(-1, (shape.q_heads, -1))]
        results += [row.unflatten(-1, (shape.kv_heads, -1)) for row in cached]
        for heads in results[:2]:
            pairs = heads[..., -shape.rotary_dim :] if shape.mla else heads[..., : shape.rotary_dim]
            x, y = (pairs[..., ::2], pairs[..., 1::2]) if shape.interleaved else pairs.chunk(2, -1)
            x[:], y[:] = x * angles.cos() - y * angles.sin(), y * angles.cos() + x * angles.sin()
        return results

    def fill_outputs_with_nan(self):
        for output in self.outputs:
            fill_pages_with_nan(output)

    def check_layer(self, index, expected, q=None):
        """Raises unless the caches of layer `index` hold the expected rows and no other rows."""
        slots = self.layers[index].slots[self._sample]
        pairs = [] if q is None else [(q[self._sample], expected[0])]
        for cache, rows in zip(self.outputs[1:], expected[1:], strict=True):
            by_slot = cache[index].flatten(0, 1)
            written = int((~by_slot[:, -1, -1].float().isnan()).sum())
            if written != self.tokens:
                raise IncorrectResultError(f"{written} rows were written for {self.tokens} tokens")
            pairs.append((by_slot[slots], rows))
        for actual, expected_rows in pairs:
            error_norms = (actual.double() - expected_rows).flatten(1).norm(dim=1)
            error = float((error_norms / expected_rows.flatten(1).norm(dim=1)).max())
            if not error < (2**-4 if self.shape.fp8 else 2**-8):
                raise IncorrectResultError(f"a token has a relative error of {error:.2g}")
        ops.check_error_flag(self.error_flag)

    def check_implementation(self, implementation):
        expected = self.compute_expected_outputs(0)
        for output in self.outputs:
            fill_pages_with_nan(output[0])
        self.check_layer(0, expected, implementation(self, self.layers[0]))
