"""The flex_attention backend, for the shapes and hosts that FlashInfer does not support.

flex_attention requires a single stride between keys, so the pool is viewed as one long sequence of
rows, in which the pages of a layer are interleaved with those of other layers. Each batch entry is
a tile of one sequence's queries, and its block mask lists the pages that the tile attends to. The
kernel has 32-bit offsets, so a large pool is read in slabs, whose results are merged.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.utils.dlpack import from_dlpack

from kvkeep._core import Plan
from kvkeep._errors import make_error
from kvkeep.attention.backend import AttentionConfig

_TILE_QUERIES = 32
_SLAB_ELEMENTS = (1 << 31) - 1
# The token index of pages that a sequence does not reference, which exceeds every query index.
_UNREFERENCED_INDEX = 1 << 30


def _view_as_rows(pages: Tensor) -> Tensor:
    """Returns a [1, heads, rows, dim] view of `pages`."""
    count, tokens, heads, dim = pages.shape
    page_stride, token_stride, head_stride, _ = pages.stride()
    rows = (count - 1) * (page_stride // token_stride) + tokens
    view = pages.as_strided((1, heads, rows, dim), (head_stride, head_stride, token_stride, 1))
    # DLPack resets the storage offset to 0. PyTorch would recompile for each distinct offset.
    return from_dlpack(view)


def _compute_attention(
    config: AttentionConfig,
    page_rows: int,
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    mask_tensors: tuple[Tensor, ...],
) -> tuple[Tensor, Tensor | None]:
    counts, blocks, page_starts, tile_sequences, query_indices, first_visible = mask_tensors

    def is_visible(tile: Tensor, head: Tensor, i: Tensor, row: Tensor) -> Tensor:
        offset = row % page_rows
        index = page_starts[tile_sequences[tile], row // page_rows] + offset
        return (
            (offset < config.page_tokens)
            & (index <= query_indices[tile, i])
            & (index >= first_visible[tile, i])
        )

    def apply_softcap(score: Tensor, tile: Tensor, head: Tensor, i: Tensor, row: Tensor) -> Tensor:
        return (score / config.softcap).tanh() * config.softcap

    mask = BlockMask.from_kv_blocks(
        counts,
        blocks,
        BLOCK_SIZE=(_TILE_QUERIES, config.page_tokens),
        mask_mod=is_visible,
        seq_lengths=(_TILE_QUERIES, keys.shape[2]),
        compute_q_blocks=False,
    )
    has_wide_heads = config.head_dim * config.dtype.itemsize > 512
    out, auxiliary = flex_attention(
        q,
        keys,
        values,
        apply_softcap if config.softcap else None,
        mask,
        scale=config.scale,
        enable_gqa=True,
        return_aux=AuxRequest(lse=True),
        kernel_options={
            "FORCE_USE_FLEX_ATTENTION": True,
            "USE_TMA": False,
            "BLOCK_M": 16 if has_wide_heads else _TILE_QUERIES,
            "BLOCK_N": 16,
            "num_stages": 1 if has_wide_heads else 3,
            "num_warps": 4,
        },
    )
    return out, auxiliary.lse


@functools.cache
def _get_compiled_attention() -> Callable[..., tuple[Tensor, Tensor]]:
    # Eager flex_attention would score the whole pool. Each pool shape is compiled separately.
    compiled = torch.compile(_compute_attention, fullgraph=True, dynamic=False)
    return torch._dynamo.config.patch(recompile_limit=256)(compiled)  # type: ignore[no-any-return]


def _mark_batch_dynamic(tensor: Tensor) -> Tensor:
    torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return tensor


class FlexBackend:
    """Computes attention with a compiled `flex_attention` and a block mask over the pages."""

    def __init__(self, config: AttentionConfig, pages: Tensor) -> None:
        if config.page_tokens % 16:
            raise make_error(
                f"flex_attention requires page_tokens % 16 == 0, but it is {config.page_tokens}"
            )
        self._config = config
        # `group`, `window` and `chunked` affect only the mask, so they need no separate kernel.
        self._compiled_config = config._replace(group=0, window=0, chunked=False)
        self._page_count, self._page_rows = len(pages), pages.stride(0) // pages.stride(1)
        self._slab_pages = min(self._page_count, _SLAB_ELEMENTS // pages.stride(0))
        self._slab_views: dict[tuple[int, int], Tensor] = {}

    def plan_step(self, host_plan: Plan, device_plan: Plan) -> None:
        page_tokens = self._config.page_tokens
        table, dropped_tokens = (
            from_dlpack(x) for x in (host_plan.page_table, host_plan.dropped_tokens)
        )
        tile_sequences, query_indices = self._split_into_tiles(host_plan)
        first_visible = self._config.get_first_visible_index(query_indices)
        starts = dropped_tokens[:, None] + torch.arange(table.shape[1]) * page_tokens
        pages = table[tile_sequences]
        is_visible = (starts[tile_sequences] <= query_indices[:, -1:]) & (
            starts[tile_sequences] + page_tokens > first_visible[:, :1]
        )
        queries = [self._upload_int32(x) for x in (tile_sequences, query_indices, first_visible)]
        # [sequences, pages of the pool]: the index of each page's first token in the sequence.
        page_starts = queries[0].new_full(
            (host_plan.sequences + 1, self._page_count), _UNREFERENCED_INDEX
        )
        page_starts.scatter_(1, self._upload_int32(table).long(), self._upload_int32(starts))

        self._slabs = []
        for slab in torch.unique(pages[is_visible] // self._slab_pages).tolist():
            is_in_slab = is_visible & (pages // self._slab_pages == slab)
            # The last slab overlaps the previous one, so that all slabs have the same size.
            begin = min(slab * self._slab_pages, self._page_count - self._slab_pages)
            order = is_in_slab.argsort(dim=1, descending=True, stable=True)
            blocks = ((pages - begin) * is_in_slab).gather(1, order) * (
                self._page_rows // page_tokens
            )
            blocks = self._upload_int32(torch.nn.functional.pad(blocks, (0, 1))[:, None, None])
            torch._dynamo.maybe_mark_dynamic(blocks, 3)
            slab_page_starts = page_starts[:, begin : begin + self._slab_pages].contiguous()
            slab_page_starts[:, : slab * self._slab_pages - begin] = _UNREFERENCED_INDEX
            mask_tensors = [
                self._upload_int32(is_in_slab.sum(1)[:, None, None]),
                blocks,
                slab_page_starts,
                *queries,
            ]
            self._slabs.append((begin, tuple(map(_mark_batch_dynamic, mask_tensors))))

    @torch.no_grad()
    def compute_attention(
        self, q: Tensor, keys: Tensor, values: Tensor, return_lse: bool
    ) -> tuple[Tensor, Tensor]:
        tiled = _mark_batch_dynamic(q[self._tile_tokens].transpose(1, 2).detach())
        parts = []
        for begin, mask_tensors in self._slabs:
            rows = (self._get_slab_view(pages, begin) for pages in (keys, values))
            results = _get_compiled_attention()(
                self._compiled_config, self._page_rows, tiled, *rows, mask_tensors
            )
            parts.append([x.transpose(1, 2).flatten(0, 1)[self._output_indices] for x in results])
        if len(parts) == 1:
            return parts[0][0], parts[0][1]
        outs, lses = (torch.stack(x) for x in zip(*parts, strict=True))
        return (outs * lses.softmax(0)[..., None]).sum(0).to(q.dtype), lses.logsumexp(0)

    def _split_into_tiles(self, host_plan: Plan) -> tuple[Tensor, Tensor]:
        """Returns the sequence of each tile, and the indices of its queries in that sequence.

        A partial tile is padded by repeating its last query.
        """
        starts, lengths = (
            from_dlpack(x).long() for x in (host_plan.query_starts, host_plan.lengths)
        )
        counts = -(-starts.diff() // _TILE_QUERIES)
        tile_sequences = torch.repeat_interleave(counts)
        tile_indices = (
            torch.arange(len(tile_sequences)) - (counts.cumsum(0) - counts)[tile_sequences]
        )
        if len(tile_sequences) == 1:  # PyTorch would recompile for a dimension of size 1.
            tile_sequences, tile_indices = tile_sequences.repeat(2), tile_indices.repeat(2)
        ends = starts[tile_sequences + 1, None]
        tokens = (starts[tile_sequences] + tile_indices * _TILE_QUERIES)[:, None] + torch.arange(
            _TILE_QUERIES
        )
        self._output_indices = self._upload_int32(
            (tokens < ends).flatten().nonzero()[: host_plan.tokens, 0]
        )
        tokens = tokens.minimum(ends - 1)
        self._tile_tokens = self._upload_int32(tokens)
        return tile_sequences, lengths[tile_sequences, None] - (ends - tokens)

    def _upload_int32(self, integers: Tensor) -> Tensor:
        on_device = torch.empty(integers.shape, dtype=torch.int32, device=self._config.device)
        return on_device.copy_(integers)

    def _get_slab_view(self, pages: Tensor, begin: int) -> Tensor:
        key = pages[begin].data_ptr(), pages.shape[3]
        if key not in self._slab_views:
            self._slab_views[key] = _view_as_rows(pages[begin : begin + self._slab_pages])
        return self._slab_views[key]
