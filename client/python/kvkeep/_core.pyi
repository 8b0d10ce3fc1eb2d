from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from os import PathLike
from types import EllipsisType, SimpleNamespace
from typing import (
    Any,
    Literal,
    Protocol,
    SupportsIndex,
    TypeAlias,
    TypedDict,
    overload,
    type_check_only,
)

from numpy.typing import DTypeLike, NDArray
from typing_extensions import Self, Unpack

from kvkeep.ops import _MlaOptions, _RopeOptions

@type_check_only
class Array(Protocol):
    """Any array that supports DLPack, such as a PyTorch, NumPy or CuPy array."""

    def __dlpack__(self, /) -> Any: ...

@type_check_only
class _TorchStream(Protocol):
    @property
    def cuda_stream(self) -> int: ...

@type_check_only
class _ProtocolStream(Protocol):
    def __cuda_stream__(self) -> tuple[int, int]: ...

Stream: TypeAlias = int | _TorchStream | _ProtocolStream
_Key: TypeAlias = SupportsIndex | slice | EllipsisType

class Error(Exception):
    """The base class of all errors that kvkeep raises."""

    code: str
    """The name of the gRPC status code, such as "INVALID_ARGUMENT"."""

class OutOfPages(Error):
    """The pool has too few free or evictable pages. The operation had no effect."""

    shortfall: int
    """The number of additional pages that the operation requires."""

class WrongType(Error, TypeError):
    """An argument is missing, unknown, or of the wrong type."""

class BadIndex(Error, IndexError):
    """An index is outside the bounds of a tensor."""

class BadExport(Error, BufferError):
    """A DLPack export requested a copy or a different device."""

class Tensor:
    """A strided view of memory. The memory stays allocated while the view exists.

    Any framework's `from_dlpack` imports it without a copy and without synchronizing a stream.
    """

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each dimension."""
    @property
    def strides(self) -> tuple[int, ...]:
        """The stride of each dimension, in elements."""
    @property
    def ndim(self) -> int:
        """The number of dimensions."""
    @property
    def dtype(self) -> str:
        """The element type: "fp16", "bf16", "fp32", "fp8", "int32", "int64" or "uint8"."""
    @property
    def device(self) -> str:
        """The device, such as "cpu" or "cuda:0"."""
    @property
    def data_ptr(self) -> int:
        """The address of the first element."""
    def numpy(self) -> NDArray[Any]:
        """Returns a NumPy view of a host tensor, or a float32 copy for bf16 and fp8."""
    def tolist(self) -> list[Any]:
        """Returns the elements of a host tensor as nested lists."""
    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        """Implements `numpy.asarray` for a host tensor."""
    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Returns a DLPack capsule. Raises `BadExport` if a copy would be required."""
    def __dlpack_device__(self) -> tuple[int, int]:
        """Returns the DLPack device type and the device index."""
    def __len__(self) -> int:
        """Returns the size of the first dimension."""
    def __getitem__(self, key: _Key | tuple[_Key, ...], /) -> Any:
        """Returns a view, or a number if `key` selects one element of a host tensor."""

def as_tensor(array: Array, dtype: str | None = None) -> Tensor:
    """Returns a view of `array` that keeps it alive.

    If `dtype` is given, integers of the same width are reinterpreted as that type, which allows
    NumPy arrays to pass bf16 and fp8 data.
    """

_Integers: TypeAlias = Iterable[int] | Array
_Ids: TypeAlias = dict[Sequence, _Integers | int] | _Integers | None
_Items: TypeAlias = Iterable[Sequence | tuple[Sequence, int]] | dict[Sequence, int]
_Media: TypeAlias = Iterable[tuple[int, int, bytes | str]]
_PageKey: TypeAlias = bytes | bytearray | memoryview | NDArray[Any]
_PageEntry: TypeAlias = (
    tuple[_PageKey, _PageKey | None, int]
    | tuple[_PageKey, _PageKey | None, int, _Integers | None]
    | tuple[_PageKey, _PageKey | None, int, _Integers | None, _Media | None]
)

class _PromptOptions(TypedDict, total=False):
    """The keywords that describe a prompt. They determine the keys of its pages."""

    max_tokens: int | None
    """The maximum sequence length, which is required if it selects the RoPE table."""
    media: _Media | None
    """A (begin, length, digest) tuple for each run of media placeholder tokens."""
    positions: _Integers | Iterable[_Integers] | None
    """The position of each token, or [3, tokens] for M-RoPE."""
    rope_mode: Literal["none", "normal", "inline"] | None
    """Where RoPE is applied: in kvkeep ("normal"), the engine ("none") or attention ("inline")."""
    window: int | None
    """The `tokens` argument of `Sequence.set_window`."""
    sink_tokens: int | None
    """The `sink_tokens` argument of `Sequence.set_window`."""
    relative_positions: bool | None
    """The `relative_positions` argument of `Sequence.set_window`."""

class Sequence:
    """A list of tokens and the pages that store their keys and values.

    A sequence exists until it is released, its `with` block ends, its client closes, or its last
    reference is dropped. A queued order and an uncommitted `Step` count as references, and so
    does a ticket for 60 seconds.
    """

    def __enter__(self) -> Self:
        """Returns the sequence."""
    def __exit__(self, *exception: object) -> None:
        """Releases the sequence if it still exists."""
    @property
    def id(self) -> int:
        """The id of the sequence. It does not keep the sequence alive."""
    @property
    def cached_tokens(self) -> int:
        """The number of prompt tokens that were found in the cache at admission.

        After `admit`, the count is a multiple of the page size, and less than the prompt's length.
        """
    @property
    def length(self) -> int:
        """The number of committed tokens."""
    @property
    def reserved(self) -> int:
        """The number of tokens, including those of uncommitted steps."""
    @property
    def failed(self) -> bool:
        """Whether a step of the sequence has failed. A failed sequence requires `truncate`."""
    def fork(self, at: int | None = None) -> Sequence:
        """Returns a new sequence that shares the first `at` tokens, or all tokens.

        Allocates no pages. All steps of this sequence must be committed or aborted.
        """
    def truncate(self, length: int) -> None:
        """Keeps the first `length` tokens, and clears `failed`."""
    def pop(self, tokens: int) -> None:
        """Removes the last `tokens` tokens."""
    def accept(self, leaf: int, ids: _Integers | None = None) -> None:
        """Keeps the committed token tree's path from a root to node `leaf`.

        A `leaf` of -1 discards the whole tree. `ids` has the token ids of the path.
        """
    def set_window(
        self, tokens: int, sink_tokens: int = 0, relative_positions: bool = False
    ) -> None:
        """Keeps only the first `sink_tokens` and the last `tokens - sink_tokens` tokens.

        The other pages are released as the sequence grows. With `relative_positions`, positions
        count only the kept tokens, which requires `rope_mode="inline"`.
        """
    def release(self, preempt: bool = False) -> None:
        """Releases the sequence. Its indexed pages stay cached.

        With `preempt`, the indexed pages are evicted later than other cached pages.
        """
    def read(
        self,
        layer: int,
        begin: int = 0,
        end: int | None = None,
        *,
        dtype: object = None,
        timeout: float = 30.0,
    ) -> Any:
        """Copies the keys and values of tokens `begin` to `end` of `layer` to the host.

        Args:
            dtype: The result's dtype. Defaults to the pool's, except that an fp8 pool is
                dequantized to fp32. "fp8" returns the stored bits, which `write` accepts.
            timeout: The maximum seconds to wait for the steps that write the rows.

        Returns:
            A pair of [tokens, kv_heads, head_dim] tensors, or one [tokens, head_dim] tensor for
            MLA. Tokens that have left a sliding window are omitted.
        """
    def write(
        self, keys: Array, values: Array | None = None, *, ids: _Integers | None = None
    ) -> None:
        """Appends and commits rows through gRPC, without a worker and without applying RoPE.

        `keys` and `values` are [layers, tokens, kv_heads, head_dim]; MLA has no `values`. `ids` has
        the ids of the tokens, where the prompt did not specify them.
        """
    def ticket(self) -> str:
        """Returns a ticket with which `Pool.receive` copies the committed tokens to a peer."""

class Step:
    """A reservation of pages for one forward pass.

    Dropping a step does not abort it. An uncommitted step ends when its sequences are released.
    """

    @property
    def id(self) -> int:
        """The id of the step, which is unique within its pool."""
    @property
    def sequence_ids(self) -> list[int]:
        """The ids of the step's sequences, in batch order."""
    @property
    def counts(self) -> list[int]:
        """The number of tokens that the step appends to each sequence."""
    @property
    def lengths(self) -> list[int]:
        """The length of each sequence, including the step's tokens."""
    def commit(self, ids: _Ids = None) -> None:
        """Makes the step's tokens part of their sequences.

        Waits for the work that the workers have already enqueued. Raises `Error` with the code
        "ABORTED" and the cause if the step has failed.

        Args:
            ids: The ids of the step's input tokens (not the sampled ones), where the prompts did
                not specify them: `{sequence: ids}`, or one id for each token of the step. A token
                without an id, and all tokens after it, are never indexed.
        """
    def abort(self) -> None:
        """Rolls back the step, and later steps of its sequences."""
    def wait(self, timeout: float = 30.0) -> None:
        """Blocks until no worker runs the step, for at most `timeout` seconds.

        If the step failed, `Pool.take_failures` reports the failure afterwards.
        """

@type_check_only
class _Orders:
    """The methods that `Pool` and `Batch` share."""

    def admit(
        self,
        tokens: _Integers,
        scope: str,
        *,
        resident_only: bool = False,
        peer: str | None = None,
        **keywords: Unpack[_PromptOptions],
    ) -> Sequence:
        """Creates a sequence that starts with the longest cached prefix of `tokens`.

        In a `Batch`, later orders can use the sequence immediately, but it exists only after the
        batch has been sent.

        Args:
            scope: Identifies the weights, including any adapter and tenant. Pages are shared only
                within a scope.
            resident_only: Do not load pages from the pool's tiers.
            peer: The name of a peer daemon from which to fetch pages that the tiers lack.
            **keywords: `max_tokens`, `media`, `positions`, `rope_mode`, `window`, `sink_tokens`
                and `relative_positions`.
        """
    def step(
        self,
        items: _Items,
        workers: list[int] | None = None,
        *,
        lookahead: int | dict[Sequence, int] | None = None,
        trees: Mapping[Sequence, _Integers] | None = None,
        clip_to_prompt: bool = False,
    ) -> Step:
        """Atomically reserves the pages for one forward pass, or raises `OutOfPages`.

        A `Batch` first sends its queued orders, in the same message.

        Args:
            items: `(sequence, token_count)` pairs. A sequence without a count appends one token.
            workers: One worker id for each shard. Defaults to this client's newest workers.
            lookahead: The number of additional rows for which to allocate pages, either for all
                sequences or as `{sequence: row_count}`.
            trees: `{sequence: parents}`, with each token's parent node, or -1 for a root.
            clip_to_prompt: Treat counts above 1 as upper bounds that stop at the end of the
                prompt. Does not apply to trees.
        """
    def publish_pages(self, scope: str, entries: Iterable[_PageEntry], fence: int = 0) -> None:
        """Indexes allocated pages under the engine's keys, so that any client can acquire them.

        The client keeps its references, and must not write the pages after `fence`. If a key is
        already indexed, the existing page stays, and the new page is freed at its release.

        Args:
            entries: `(key, parent_key, page)` tuples, optionally followed by the page's tokens and
                media for KV events. A key has 1 to 256 bytes. A first page's `parent_key` is None.
            fence: The pages are indexed once every bound worker has signaled this fence. 0 means
                that their writes have already completed.
        """
    def release_pages(
        self, pages: _Integers, fence: int = 0, preempt: bool = False, evict_first: bool = False
    ) -> None:
        """Releases one reference to each of `pages`.

        Published pages stay cached, and are evicted in the order of `pages`.

        Args:
            fence: The pages are not reused until every bound worker has signaled this fence. 0
                means that all work on them has already completed.
            preempt: Evict the pages later than other cached pages.
            evict_first: Evict the pages before other cached pages.
        """
    def bind_workers(self, workers: Iterable[int]) -> None:
        """Names the workers that access this client's pages: one `Worker.id` for each shard.

        Fences wait for these workers, and a closed client's pages are not reused until they have
        detached or exited. The default is this client's newest workers at its first fence.
        """
    def reserve_pages(self, min_pages: int) -> None:
        """Guarantees that this client can lease `min_pages` pages in total; 0 ends the guarantee.

        Other clients cannot lease the pages that this client lacks, but those pages stay cached.
        """

class PendingPages:
    """The result of `Batch.allocate_pages` or `Batch.acquire_pages`.

    If the object is dropped before `take` has returned, its pages are released.
    """

    def take(self) -> list[int]:
        """Returns the pages, which the caller must release. Requires that the batch was sent."""

class Batch(_Orders):
    """A queue of orders that `send` or `step` transmits in one message."""

    def prefetch(
        self,
        tokens: _Integers | None = None,
        scope: str = ...,
        *,
        keys: Iterable[_PageKey] | None = None,
        peer: str | None = None,
        **keywords: Unpack[_PromptOptions],
    ) -> None:
        """Queues `Pool.prefetch`."""
    def allocate_pages(self, count: int) -> PendingPages:
        """Queues `Pool.allocate_pages`."""
    def acquire_pages(
        self,
        scope: str,
        keys: Iterable[_PageKey],
        resident_only: bool = False,
        peer: str | None = None,
        *,
        tokens: _Integers | None = None,
        media: _Media | None = None,
    ) -> PendingPages:
        """Queues `Pool.acquire_pages`."""
    def fork(self, sequence: Sequence, at: int | None = None) -> Sequence:
        """Queues `Sequence.fork`, and returns the new sequence."""
    def truncate(self, sequence: Sequence, length: int) -> None:
        """Queues `Sequence.truncate`."""
    def pop(self, sequence: Sequence, tokens: int) -> None:
        """Queues `Sequence.pop`."""
    def accept(self, sequence: Sequence, leaf: int, ids: _Integers | None = None) -> None:
        """Queues `Sequence.accept`."""
    def set_window(
        self,
        sequence: Sequence,
        tokens: int,
        sink_tokens: int = 0,
        relative_positions: bool = False,
    ) -> None:
        """Queues `Sequence.set_window`."""
    def release(self, sequence: Sequence, preempt: bool = False) -> None:
        """Queues `Sequence.release`."""
    def commit(self, step: Step, ids: _Ids = None) -> None:
        """Queues `Step.commit`. A queued commit never waits for the workers."""
    def abort(self, step: Step) -> None:
        """Queues `Step.abort`."""
    def send(self) -> None:
        """Applies the queued orders in sequence.

        If the daemon rejects an order, it is removed and its error is raised, and later orders stay
        in the batch. After any other error, the next `send` applies the remaining orders once.
        """
    def __len__(self) -> int:
        """Returns the number of orders that have not been applied."""

class Plan:
    """The description of a step that an attention kernel needs.

    All tensors are int32, and their addresses never change. B is the number of sequences in the
    step, and T is the number of tokens.
    """

    sequences: int
    """The number of sequences, B."""
    tokens: int
    """The number of tokens, T."""
    max_query_length: int
    """The largest number of tokens that one sequence appends."""
    max_kv_length: int
    """The largest entry of `kv_lengths`."""
    query_starts: Tensor
    """[B + 1] The index of each sequence's first token in the step, followed by T."""
    lengths: Tensor
    """[B] The length of each sequence, including the step's tokens and dropped tokens."""
    positions: Tensor
    """[T], or [3, T] for M-RoPE. The position of each token."""
    rope_offsets: Tensor
    """[B] The first row of each sequence's variant of the cos/sin table."""
    slots: Tensor
    """[T] The destination of each token, as page * page_tokens + row."""
    page_table: Tensor
    """[B, width] The pages that each sequence keeps, padded with page 0."""
    kv_lengths: Tensor
    """[B] The number of rows that are in use in each page table."""
    sink_rows: Tensor
    """[B] The first row of the range that attention must skip."""
    window_rows: Tensor
    """[B] The end of the range that attention must skip."""
    dropped_tokens: Tensor
    """[B] The difference between a token's index and its row, from `window_rows` on."""
    indptr: Tensor
    """[B + 1] The offset of each sequence's pages in `indices`. Requires `csr=True`."""
    indices: Tensor
    """[indptr[B]] The pages of all sequences, without lookahead. Requires `csr=True`."""
    last_page_len: Tensor
    """[B] The number of rows in use in each last page. Requires `csr=True`."""
    tree_sizes: Tensor
    """[B] The node count of each sequence's token tree, or 0 for causal attention."""
    tree_mask: Tensor
    """[T, 8] Bit n % 32 of word n // 32 is set if the token attends to tree node n."""

class Worker:
    """A mapping of one shard of a pool, which runs the steps assigned to it in order."""

    @property
    def id(self) -> int:
        """The id to pass in the `workers` argument of `Pool.step` and `Pool.bind_workers`."""
    @property
    def device(self) -> str:
        """The device that holds the shard, such as "cuda:0"."""
    @property
    def info(self) -> SimpleNamespace:
        """The fields of `WorkerInfo`, including the worker's shard and limits."""
    def get_page_buffer(self) -> Tensor:
        """Returns the shard as uint8 [pages, page_bytes], indexed by page id.

        Requires a page-major layout. In an opaque pool, page 0 is private to this worker and
        initially zero. The worker is not garbage-collected while a view of the buffer exists.
        """
    def signal_fence(self, fence: int, stream: Stream | None = None) -> None:
        """Makes `stream` report `fence` to the daemon after the work that is queued on it.

        Sends no message, and does not wait. `fence` must exceed this worker's previous fence.
        `stream` defaults to that of `Pool.attach`, and must not be capturing a CUDA graph.
        """
    def redirect_to_scratch(self) -> AbstractContextManager[None, None]:
        """Returns a context manager in which the page buffer maps private scratch memory.

        Addresses do not change, so warmup and graph capture cannot access shared pages. Entering
        and leaving wait for the device, and leaving zeroes page 0. Requires an opaque pool.
        """
    @overload
    def next_step(self, timeout: None = None) -> Step:
        """Returns the step that must run next, or None after `timeout` seconds.

        Waits indefinitely if `timeout` is None.
        """
    @overload
    def next_step(self, timeout: float) -> Step | None:
        """Returns the step that must run next, or None after `timeout` seconds.

        Waits indefinitely if `timeout` is None.
        """
    def run(self, step: Step | int) -> AbstractContextManager[Step | int, None]:
        """Returns a context manager in which to run the layers of `step`.

        An exception in the block fails the step, and so does a layer that was not written.
        """
    def dry_run(self) -> AbstractContextManager[None, None]:
        """Returns a context manager in which appends store nothing, for warmup."""
    def batch(self) -> AbstractContextManager[None, None]:
        """Returns a context manager that combines its appends in one RPC at the end of the block.

        Until the block ends, the appended tensors must not be modified, and are not rotated.
        `batch` has no effect unless the worker was attached with `launch="daemon"`.
        """
    def rope_append(
        self,
        layer: int,
        q: Array | None = None,
        k: Array | None = None,
        v: Array | None = None,
        **keywords: Unpack[_RopeOptions],
    ) -> None:
        """Applies RoPE to `q` in place, and stores the rotated `k` and the unmodified `v`.

        The tensors are [tokens, heads, head_dim] or [tokens, heads * head_dim], and may have more
        rows than the step has tokens. See `kvkeep.ops.rope_append` for the keywords.
        """
    def mla_rope_append(
        self, layer: int, q: Array | None, latent: Array, **keywords: Unpack[_MlaOptions]
    ) -> None:
        """Applies RoPE to the last elements of `q`'s heads and of `latent`, and stores `latent`.

        See `kvkeep.ops.mla_rope_append` for the shapes and keywords.
        """
    def append(self, layer: int, k: Array, v: Array | None = None) -> None:
        """Stores `k` and `v`, or an MLA pool's latent rows in `k`, without applying RoPE."""
    def pages(self, layer: int) -> Any:
        """Returns views of the keys and values of `layer`, with the strides of the pool's layout.

        Each view is [pages, page_tokens, kv_heads, head_dim]. An MLA pool returns one tensor,
        [pages, page_tokens, head_dim].
        """
    def cos_sin(self, layer: int) -> Tensor | None:
        """Returns the float32 [rows, rotary_dim] RoPE table of `layer`, or None without RoPE."""
    def plan(self, layer: int = 0, *, host: bool = False, padded: bool = False) -> Plan:
        """Returns the current step's plan for `layer`.

        Args:
            host: Return the host's copy of the arrays.
            padded: Return each array at its full capacity, for a CUDA graph. A padded plan is also
                available outside a step.
        """
    def detach(self) -> None:
        """Waits for the device, unmaps the shard, and fails the steps that have not ended.

        Do not access the pages afterwards. A worker also detaches when it is garbage-collected.
        """

class PagePrefetch:
    """A load from the pool's tiers, which `PageLease.prefetch_pages` has started."""

    def is_done(self) -> bool:
        """Returns whether the load has finished, or the lease has stopped waiting for it."""
    def wait(self, timeout: float | None = None) -> bool:
        """Blocks until `is_done` or for `timeout` seconds, and returns `is_done()`."""

class PageLease:
    """The pages, keys and fences of an engine that has its own block manager.

    A background thread sends the queued orders in batches. A method blocks only if its description
    says so, for at most the lease's `timeout`, and after one timeout no method blocks until the
    daemon responds again. An absent or hung daemon raises no error.
    """

    @property
    def state(
        self,
    ) -> Literal["connected", "unresponsive", "disconnected", "takeover", "worker_lost", "closed"]:
        """The lease's source of pages. Lookups miss in every state except "connected"."""
    @property
    def fence(self) -> int:
        """The latest result of `advance_fence`, or 0."""
    @property
    def spare_page_count(self) -> int:
        """The number of spare pages. Only `ensure_spare_pages` keeps them from being returned."""
    @property
    def held_page_count(self) -> int:
        """The number of distinct pages that the engine has taken or acquired, and not released."""
    @property
    def available_page_count(self) -> int:
        """The number of further pages that the lease could allocate, as of the last response."""
    def ensure_spare_pages(self, count: int) -> int:
        """Returns the spare page count, after blocking to allocate more if it is below `count`.

        Up to `count` of the pages stay spare until they are taken, or until the next
        `ensure_spare_pages`, `advance_fence` or `flush`.
        """
    def take_pages(self, count: int) -> list[int]:
        """Takes `count` spare pages, whose contents are undefined. Raises if there are too few."""
    def acquire_pages(
        self,
        scope: str,
        keys: Iterable[_PageKey],
        resident_only: bool = True,
        *,
        tokens: _Integers | None = None,
        media: _Media | None = None,
    ) -> list[int]:
        """Blocks to reference the page of each key, and returns it, or 0 for a miss.

        Unless `resident_only`, first waits for `prefetch_pages`, which has its own timeout.
        """
    def prefetch_pages(
        self,
        scope: str,
        keys: Iterable[_PageKey],
        *,
        tokens: _Integers | None = None,
        media: _Media | None = None,
    ) -> PagePrefetch:
        """Starts to load the pages of `keys` from the tiers.

        If the pool has tiers, blocks until the daemon has reported whether there is anything to
        load. `tokens` and `media` are as in `Pool.acquire_pages`.
        """
    def advance_fence(self) -> int:
        """Returns the next step's fence, which each worker must signal after that step's work."""
    def publish_pages(
        self, scope: str, entries: Iterable[_PageEntry], fence: int | None = None
    ) -> None:
        """Queues `Pool.publish_pages` for taken pages. `fence` defaults to the latest fence."""
    def release_pages(
        self,
        pages: _Integers,
        *,
        preempt: bool = False,
        evict_first: bool = False,
        fence: int | None = None,
    ) -> None:
        """Queues `Pool.release_pages`. `fence` defaults to the latest fence.

        A page that was never published becomes spare at once. Has no effect after `close`.
        """
    def set_minimum(self, page_count: int) -> None:
        """Queues `Pool.reserve_pages`."""
    def flush(self, wait: bool = False) -> None:
        """Sends the queued orders now, instead of with the next message or within 100 ms.

        If `wait` is set, blocks until the daemon has responded.
        """
    def close(self) -> None:
        """Releases all pages at the latest fence, and blocks until the daemon has responded."""
    def __enter__(self) -> Self:
        """Returns the lease."""
    def __exit__(self, *exception: object) -> None:
        """Closes the lease."""

class Pool(_Orders):
    """The KV cache of one model, or a pool of opaque pages.

    Each call sends one message, and has taken effect when it returns. A scheduler's loop should
    use `batch`, so that a step costs one message.
    """

    @property
    def name(self) -> str:
        """The name of the pool."""
    @property
    def num_layers(self) -> int:
        """The number of layers that the pool stores."""
    @property
    def kv_heads(self) -> int:
        """The number of KV heads, over all shards."""
    @property
    def head_dim(self) -> int:
        """The number of elements in one head."""
    @property
    def dtype(self) -> str:
        """The element type: "fp16", "bf16", "fp32" or "fp8"."""
    @property
    def page_tokens(self) -> int:
        """The number of tokens in one page."""
    @property
    def page_bytes(self) -> int:
        """The size of one page in each shard."""
    @property
    def opaque(self) -> bool:
        """Whether the pool was created with `page_bytes`, and so has no layers or sequences."""
    @property
    def max_tokens(self) -> int:
        """The maximum length of a sequence."""
    @property
    def shards(self) -> int:
        """The number of tensor-parallel shards."""
    @property
    def info(self) -> SimpleNamespace:
        """The fields of `PoolInfo`, which never change."""
    def stats(self) -> SimpleNamespace:
        """Returns the fields of `PoolStats`.

        They include the page counts `capacity`, `free`, `held`, `cached` and `quarantined`, the
        numbers of `sequences` and `leased_pages`, and cumulative counters.
        """
    def workers(self) -> list[SimpleNamespace]:
        """Returns the `WorkerInfo` fields of the workers of all clients."""
    def attach(
        self,
        launch: Literal["worker", "daemon"] = "worker",
        *,
        shard: int = 0,
        stream: Stream | None = None,
        max_sequences: int = 0,
        max_step_tokens: int = 0,
        max_table_pages: int = 0,
        csr: bool = False,
        zero_rows: bool = True,
        external_writes: bool = False,
    ) -> Worker:
        """Maps one shard into this process, and returns its worker.

        Args:
            launch: The process that launches the kernels: the caller ("worker") or the daemon.
            shard: The index of the shard.
            stream: The stream for all work. Defaults to the framework's current stream.
            max_sequences: The maximum number of sequences in a step, or 0 for the default.
            max_step_tokens: The maximum number of tokens in a step, or 0 for the default.
            max_table_pages: The maximum length of a page table, or 0 for the default.
            csr: Also maintain the plan's CSR page tables.
            zero_rows: Zero the unused rows of new pages. Disable `zero_rows` only if attention
                never reads unused rows.
            external_writes: Do not verify that each step's appends wrote every layer, because the
                engine writes pages with its own kernels.
        """
    def lease(
        self, workers: Iterable[int], *, spare_pages: int = 0, timeout: float = 2.0
    ) -> PageLease:
        """Binds `workers`, and returns a lease. A client can create one lease for each pool.

        Args:
            workers: One `Worker.id` for each shard. The workers can belong to other processes.
            spare_pages: The number of allocated pages to keep, so that a step needs no RPC.
            timeout: The limit of each wait, in seconds.
        """
    def batch(self) -> Batch:
        """Returns an empty batch of orders for this pool."""
    def allocate_pages(self, count: int) -> list[int]:
        """Returns up to `count` pages for this client's exclusive use, evicting cached pages.

        The contents of the pages are undefined.
        """
    def acquire_pages(
        self,
        scope: str,
        keys: Iterable[_PageKey],
        resident_only: bool = False,
        peer: str | None = None,
        *,
        tokens: _Integers | None = None,
        media: _Media | None = None,
    ) -> list[int]:
        """References the published page of each key, and returns it, or 0 where there is none.

        The pages are shared, and must not be written.

        Args:
            resident_only: Do not load pages from the pool's tiers.
            peer: The name of a peer daemon from which to fetch pages that the tiers lack.
            tokens: The tokens of all the keys' pages, for the KV events of loaded pages.
            media: The media spans in `tokens`.
        """
    def match(
        self,
        tokens: _Integers | None = None,
        scope: str = ...,
        *,
        keys: Iterable[_PageKey] | None = None,
        resident_only: bool = False,
        **keywords: Unpack[_PromptOptions],
    ) -> int:
        """Returns the number of tokens that `admit` would find cached. Has no side effects.

        `match`, `prefetch`, `pin` and `prioritize` accept the `keys` of published pages instead of
        `tokens`. Each key that is cached counts as `page_tokens` tokens.
        """
    def prefetch(
        self,
        tokens: _Integers | None = None,
        scope: str = ...,
        *,
        keys: Iterable[_PageKey] | None = None,
        peer: str | None = None,
        **keywords: Unpack[_PromptOptions],
    ) -> int:
        """Starts to load the prompt's cached pages from the tiers and `peer`, without waiting.

        Returns the result of `match`, which excludes the tokens that only `peer` has.
        """
    def receive(
        self,
        tokens: _Integers,
        scope: str,
        peer: str,
        ticket: str,
        **keywords: Unpack[_PromptOptions],
    ) -> Sequence:
        """Admits a prompt that begins with the tokens of `ticket`, and copies them from `peer`.

        The copied tokens count as `cached_tokens`. On error no sequence is created.
        """
    def sync(self) -> None:
        """Blocks until the tiers have written all pages that are currently cached."""
    def resize(
        self, size: str | int | None = None, *, pages: int = 0, timeout: float = 30.0
    ) -> bool:
        """Sets the capacity of an elastic pool to `size`, such as "8GiB", or to `pages`.

        Returns whether the resize completed within `timeout` seconds. After a timeout the resize
        continues, and `describe().resize` reports what blocks it.
        """
    def describe(self) -> SimpleNamespace:
        """Returns the fields of `PoolStatus`, such as `stats`, `workers`, `tiers` and `resize`."""
    def pin(
        self,
        tokens: _Integers | None = None,
        scope: str = ...,
        seconds: float = ...,
        *,
        keys: Iterable[_PageKey] | None = None,
        **keywords: Unpack[_PromptOptions],
    ) -> int:
        """Prevents the eviction of the prompt's cached pages for `seconds`; 0 removes the pin.

        Returns the number of cached tokens.
        """
    def prioritize(
        self,
        tokens: _Integers | None = None,
        scope: str = ...,
        priority: int = ...,
        *,
        keys: Iterable[_PageKey] | None = None,
        **keywords: Unpack[_PromptOptions],
    ) -> int:
        """Sets the eviction priority of the prompt's cached pages, and returns their token count.

        Lower priorities are evicted first. The default priority is 0.
        """
    def drop_scope(self, scope: str) -> int:
        """Invalidates all pages written under `scope`. Returns the count removed from the index."""
    def clear(self, keep_index: bool = False) -> None:
        """Releases this client's sequences and, unless `keep_index`, empties the prefix index."""
    def take_failures(self) -> dict[int, str]:
        """Returns `{step id: cause}` for this client's failures reported since the last call."""

class Client:
    """A connection to a daemon.

    The daemon releases the client's sequences, steps and workers when the client is closed or its
    process exits. A process that was forked after connecting cannot use kvkeep.
    """

    def create_pool(self, name: str, config: object = None, **options: object) -> Pool:
        """Creates a pool.

        Args:
            config: The path of a config.json or a model directory, a mapping, or a transformers
                config. Omit it to specify `shape={...}`, or `page_bytes` for opaque pages.
            **options: The fields of `PoolSpec`, such as `size`, `page_tokens` and `dtype`.
        """
    def pool(self, name: str) -> Pool:
        """Opens an existing pool. Raises `Error` with the code "NOT_FOUND" if there is none."""
    def pools(self) -> list[str]:
        """Returns the names of all pools."""
    def delete_pool(self, name: str, force: bool = False) -> None:
        """Deletes a pool. Unless `force` is set, fails while it has workers or sequences."""
    def status(self) -> SimpleNamespace:
        """Returns the fields of `GetStatusResponse`, such as `version` and `devices`."""
    def restart(self) -> SimpleNamespace:
        """Replaces the server with the installed binary, keeping all state. Returns its status."""
    def buffer(self, shape: tuple[int, ...] | list[int], dtype: object) -> Tensor:
        """Allocates a zeroed tensor on the daemon's device, which its launches use in place."""
    def close(self) -> None:
        """Releases the client's sequences, pages and workers, and aborts its steps.

        Leased pages are not reused while a page buffer of their worker exists, unless it detaches.
        """
    def __enter__(self) -> Self:
        """Returns the client."""
    def __exit__(self, *exception: object) -> None:
        """Closes the client."""

def _has_process_connected() -> bool:
    """Returns whether this process has ever connected, so that a forked child cannot."""

def connect(
    runtime_dir: str | PathLike[str] | None = None,
    *,
    address: str | None = None,
    token: str | None = None,
    token_file: str | PathLike[str] | None = None,
    ca: str | PathLike[str] | None = None,
    cert: str | PathLike[str] | None = None,
    key: str | PathLike[str] | None = None,
    lease: float | None = None,
    timeout: float = 60.0,
) -> Client:
    """Connects to a daemon.

    Without `runtime_dir` or `address`, uses $KVKEEP_ADDRESS, then $KVKEEP_RUNTIME_DIR, then
    /tmp/kvkeep-UID.

    Args:
        runtime_dir: The directory that contains the daemon's Unix sockets.
        address: The "HOST:PORT" of the daemon's TCP listener. A TCP client cannot attach workers.
        token: The bearer token for TCP.
        token_file: A file that contains the bearer token.
        ca: The PEM file of the CA that signed the daemon's certificate.
        cert: The PEM file of a client certificate, as an alternative to a token.
        key: The PEM file of that certificate's private key.
        lease: The seconds without a heartbeat after which the daemon closes a TCP client. The
            default is 5.
        timeout: The seconds without a response after which a call raises "DEADLINE_EXCEEDED".
    """
