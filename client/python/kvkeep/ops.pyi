from collections.abc import Iterable, Sequence
from typing import Literal, SupportsFloat, TypeAlias, TypedDict

from typing_extensions import Unpack

from kvkeep._core import Array, Stream, Tensor

_Scale: TypeAlias = float | Array
_Integers: TypeAlias = list[int] | tuple[int, ...] | Array

# The keywords that `rope_append` shares with `Worker.rope_append`.
class _RopeOptions(TypedDict, total=False):
    qkv: Array | None
    head_dim: int | None
    kv_heads: int | None
    q_out: Array | None
    k_out: Array | None
    v_out: Array | None
    k_in_place: bool | None
    q_scale: _Scale | None
    q_norm_weight: Array | None
    k_norm_weight: Array | None
    norm_epsilon: float | None
    norm_weight_offset: float | None

# The keywords that `mla_rope_append` shares with `Worker.mla_rope_append`.
class _MlaOptions(TypedDict, total=False):
    k_pe: Array | None
    fused_q: Array | None
    quantized_q: Array | None
    k_out: Array | None
    q_scale: _Scale | None
    cu_q_seqlens: Array | None
    cu_kv_seqlens: Array | None
    tile_counter: Array | None
    bmm1_scale: Array | None
    bmm2_scale: Array | None
    dequant_q: _Scale | None
    dequant_kv: _Scale | None
    out_scale: _Scale | None
    q_scaling: float | None
    qk_nope_head_dim: int | None

class _SharedKeywords(TypedDict, total=False):
    cos_sin: Array | None
    positions: Array | None
    mrope_axes: Iterable[int] | None
    cos: Array | None
    sin: Array | None
    rotary_dim: int | None
    pairing: Literal["half", "interleaved"] | None
    slots: Array | None
    page_table: Array | None
    query_starts: Array | None
    token_sequences: Array | None
    past_lengths: Array | None
    lengths: Array | None
    inactive: Array | None
    settled: bool | None
    error_flag: Array | None
    stream: Stream | None
    daemon: object

class _RopeKeywords(_RopeOptions, _SharedKeywords, total=False):
    key_cache: Array | None
    value_cache: Array | None
    k_scale: _Scale | None
    v_scale: _Scale | None

class _MlaKeywords(_MlaOptions, _SharedKeywords, total=False):
    cache: Array | None
    kv_scale: _Scale | None
    context_sequences: int | None

def rope_append(
    q: Array | None = None,
    k: Array | None = None,
    v: Array | None = None,
    **keywords: Unpack[_RopeKeywords],
) -> None:
    """Applies RoPE to `q` and `k`, and appends `k` and `v` to a paged cache, in one launch.

    `q`, `k` and `v` are [T, heads, dim] or [T, heads * dim], and each is optional. Without a
    cos/sin table nothing is rotated, and without a cache nothing is stored. `q` is rotated in place
    unless `q_out` is given, and so is `k` if there is neither `k_out` nor a cache.
    """

def mla_rope_append(q: Array | None, latent: Array, **keywords: Unpack[_MlaKeywords]) -> None:
    """Applies RoPE and appends to the cache for multi-head latent attention (MLA).

    For H heads, latent rank R and RoPE size P, `latent` is [T, R + P]. Its cache row has the R
    values followed by the P rotated values. `q` is [T, H, P], or has whole heads whose last P
    elements are rotated. It is rotated in place unless `fused_q` is given.
    """

def copy_blocks(
    pages: Array | Sequence[Array],
    sources: _Integers,
    destinations: _Integers,
    *,
    ends: _Integers | None = None,
    rows: _Integers | None = None,
    error_flag: Array | None = None,
    stream: Stream | None = None,
    daemon: object = None,
) -> None:
    """Copies pages to other pages, for all layers in one launch.

    `pages` is a pool tensor, or a list of each layer's key and value caches. `sources[i]` is copied
    to `destinations[ends[i - 1]:ends[i]]`, or to `destinations[i]` without `ends`. A destination
    must not repeat or be a source. Index lists on the host are validated before anything is
    copied. The kernel validates index lists on the GPU.
    """

def transfer_blocks(
    source: Array | Sequence[Array],
    destination: Array | Sequence[Array],
    source_blocks: Sequence[int],
    destination_blocks: Sequence[int],
    *,
    stream: Stream | None = None,
) -> None:
    """Copies whole blocks between two buffers of different layouts, for all layers in one launch.

    A buffer is a [blocks, ...] tensor of any dtype and strides, such as a worker's page buffer, or
    a list of them, such as an engine's per-layer caches. The bytes of a block are in address order
    within a tensor, and in list order between tensors. If the blocks of the two buffers differ in
    size, the leading bytes that fit in both are copied.

    `source_blocks[i]` is copied to `destination_blocks[i]`. A destination block must not repeat or
    overlap a source block. The lists are validated before anything is copied.
    """

def copy_pages(
    pool: Array, copies: Array, *, error_flag: Array | None = None, stream: Stream | None = None
) -> None:
    """Copies the first rows of pages.

    `copies` is a flat array of (source page, destination page, row count) triples. Unlike
    `copy_blocks`, this function does not check that no destination repeats or is a source.
    """

def move_rows(
    pool: Array,
    moves: Array,
    move_starts: Array,
    *,
    error_flag: Array | None = None,
    stream: Stream | None = None,
) -> None:
    """Moves rows within a pool, to compact the accepted paths of token trees.

    `moves` is a flat array of (source slot, destination slot) pairs. The moves from
    `move_starts[i]` up to `move_starts[i + 1]` form a group, and are applied in order. A group must
    not write a slot that another group reads or writes.
    """

def zero_rows(
    pool: Array, zeroes: Array, *, error_flag: Array | None = None, stream: Stream | None = None
) -> None:
    """Zeroes the last rows of pages. `zeroes` is a flat array of (page, first row) pairs."""

def gather(
    cache: Array,
    out: Array,
    *,
    slots: Array | None = None,
    page_table: Array | None = None,
    first_row: int = 0,
    scale: float = 1.0,
    error_flag: Array | None = None,
    stream: Stream | None = None,
) -> None:
    """Copies rows of one layer's cache to `out`, which is [T, heads, dim].

    The rows are either `slots`, or consecutive rows from `first_row` of the sequence whose pages
    are `page_table`. The values of an fp8 cache are divided by `scale` if `out` has another dtype.
    """

def rope_table(
    inv_freq: Iterable[SupportsFloat],
    rows: int,
    *,
    extension_factors: Iterable[SupportsFloat] | None = None,
    attention_factor: float = 1.0,
    first_position: int = 0,
) -> Tensor:
    """Returns a [rows, 2 * len(inv_freq)] cos/sin table on the host, computed in float64.

    Row 0 is for `first_position`. LongRoPE's `extension_factors` divide the frequencies, and
    `attention_factor` multiplies the entries.
    """

def check_error_flag(flag: Array | None = None) -> None:
    """Synchronizes the current stream, and raises the error that a kernel stored in `flag`.

    Without `flag`, raises the first error of the completed GPU launches that had no `error_flag`.
    The caller must synchronize first.
    """
