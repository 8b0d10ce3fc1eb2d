"""The FlashInfer backend, whose paged wrappers read a worker's pages and CSR tables in place."""

import importlib
import importlib.util
import math
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from kvkeep._core import Plan, Tensor
from kvkeep.attention.backend import AttentionConfig

WORKSPACE_BYTES = 256 << 20


def is_supported(config: AttentionConfig) -> bool:
    """Returns whether FlashInfer is installed and has a kernel for `config`."""
    if importlib.util.find_spec("flashinfer") is None or config.dtype == torch.float32:
        return False
    if config.is_mla:
        return (config.head_dim, config.value_dim, config.window, config.softcap) == (
            576,
            512,
            0,
            0,
        )
    return config.head_dim in (64, 128, 256) and not config.chunked


def _copy_to_pinned(array: Tensor, count: int) -> torch.Tensor:
    """Copies `array[:count]`, so that FlashInfer can upload it while the next step is planned."""
    return torch.empty(count, dtype=torch.int32, pin_memory=True).copy_(from_dlpack(array)[:count])


class FlashInferBackend:
    """Plans and runs FlashInfer's decode, prefill or MLA wrapper, depending on the step."""

    def __init__(self, config: AttentionConfig, workspace: torch.Tensor) -> None:
        self._library = importlib.import_module("flashinfer")
        self._config = config
        self._workspace = workspace
        self._wrappers: dict[bool, Any] = {}
        self._plan_uploaded = torch.cuda.Event()  # type: ignore[no-untyped-call]

    def plan_step(self, host_plan: Plan, device_plan: Plan) -> None:
        indices = from_dlpack(device_plan.indices)
        if self._config.is_mla:
            self._plan_mla(host_plan, indices)
        else:
            self._plan_sequences(
                host_plan, host_plan.sequences, indices, host_plan.max_query_length == 1
            )

    def compute_attention(
        self, q: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, return_lse: bool
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        if self._config.is_mla:
            result: tuple[torch.Tensor, torch.Tensor] = self._wrapper.run(
                query=q, kv_cache=keys[:, :, 0], return_lse=True, return_lse_base_on_e=True
            )
            return result
        out = torch.empty_like(q, memory_format=torch.contiguous_format)
        if not return_lse:
            return self._wrapper.run(q, (keys, values), out=out), None
        out, lse = self._wrapper.run(q, (keys, values), out=out, return_lse=True)
        return out, lse * math.log(2)

    def _make_wrapper(self, is_decode: bool, indices: torch.Tensor) -> Any:
        if self._config.is_mla:
            # "auto" selects FA3 on Hopper. On Blackwell, its kernels require contiguous pages.
            is_hopper = torch.cuda.get_device_capability(self._config.device)[0] == 9
            return self._library.mla.BatchMLAPagedAttentionWrapper(
                self._workspace, backend="auto" if is_hopper else "fa2"
            )
        if is_decode:
            return self._library.BatchDecodeWithPagedKVCacheWrapper(
                self._workspace, use_tensor_cores=True, backend="fa2"
            )
        return self._library.BatchPrefillWithPagedKVCacheWrapper(self._workspace)

    def _plan_wrapper(
        self, is_decode: bool, indices: torch.Tensor, *args: Any, **kwargs: Any
    ) -> None:
        if is_decode not in self._wrappers:
            # Buffers that are allocated in inference mode are writable only in that mode.
            with torch.inference_mode(False):
                self._wrappers[is_decode] = self._make_wrapper(is_decode, indices)
        self._wrapper = self._wrappers[is_decode]
        # FlashInfer's `plan` overwrites the pinned buffer that the previous upload may be reading.
        self._plan_uploaded.synchronize()
        self._wrapper.plan(
            *args, sm_scale=self._config.scale, q_data_type=self._config.dtype, **kwargs
        )
        self._plan_uploaded.record(torch.cuda.current_stream(self._config.device))

    def _plan_sequences(
        self, host_plan: Plan, count: int, indices: torch.Tensor, is_decode: bool
    ) -> None:
        query_starts = None if is_decode else _copy_to_pinned(host_plan.query_starts, count + 1)
        indptr, last_page_len = (
            _copy_to_pinned(host_plan.indptr, count + 1),
            _copy_to_pinned(host_plan.last_page_len, count),
        )
        self._plan_tables(query_starts, indptr, indices, last_page_len, is_decode)

    def _plan_tables(
        self,
        query_starts: torch.Tensor | None,
        indptr: torch.Tensor,
        indices: torch.Tensor,
        last_page_len: torch.Tensor,
        is_decode: bool,
    ) -> None:
        config = self._config
        tables = [indptr, indices, last_page_len]
        self._plan_wrapper(
            is_decode,
            indices,
            *(tables if is_decode else [query_starts, *tables]),
            *(config.q_heads, config.kv_heads, config.head_dim, config.page_tokens),
            window_left=config.window - 1,
            logits_soft_cap=config.softcap,
            **({} if is_decode else {"causal": True}),
        )

    def _plan_mla(self, host_plan: Plan, indices: torch.Tensor) -> None:
        config, count = self._config, host_plan.sequences
        query_starts, indptr = (
            _copy_to_pinned(x, count + 1) for x in (host_plan.query_starts, host_plan.indptr)
        )
        self._plan_wrapper(
            False,
            indices,
            metadata=self._library.mla.MLAPlanMetadata.csr(
                query_starts, indptr, indices, _copy_to_pinned(host_plan.kv_lengths, count)
            ),
            num_heads=config.q_heads,
            head_dim_ckv=config.value_dim,
            head_dim_kpe=config.head_dim - config.value_dim,
            page_size=config.page_tokens,
            causal=True,
            kv_data_type=config.dtype,
            lse_mode="basee",
        )


class GraphFlashInferBackend(FlashInferBackend):
    """The backend for CUDA graphs: padded plans give every step the same kernels and addresses."""

    def __init__(
        self, config: AttentionConfig, workspace: torch.Tensor, sequences: int, tokens: int
    ) -> None:
        super().__init__(config, workspace)
        self._max_sequences, self._max_tokens = sequences, tokens

    def plan_step(self, host_plan: Plan, device_plan: Plan) -> None:
        indices, is_decode = (
            from_dlpack(device_plan.indices),
            self._max_tokens == self._max_sequences,
        )
        if host_plan.sequences:
            self._plan_sequences(host_plan, self._max_sequences, indices, is_decode)
            return
        # In a dry run, plan the largest step over the page ids that remain in the table.
        query_starts = torch.arange(self._max_sequences + 1, dtype=torch.int32)
        query_starts[-1] = self._max_tokens
        last_page_len = torch.full(
            (self._max_sequences,), self._config.page_tokens, dtype=torch.int32
        )
        indptr = query_starts.clone()
        indptr[-1] = (
            self._max_sequences
            + (self._max_tokens - self._max_sequences) // self._config.page_tokens
        )
        self._plan_tables(query_starts, indptr, indices, last_page_len, is_decode)

    def _make_wrapper(self, is_decode: bool, indices: torch.Tensor) -> Any:
        query_starts, indptr, last_page_len = (
            indices.new_zeros(self._max_sequences + extra) for extra in (1, 1, 0)
        )
        # The wrappers read the page ids directly from the worker's `indices` array.
        if is_decode:
            return self._library.BatchDecodeWithPagedKVCacheWrapper(
                self._workspace,
                use_cuda_graph=True,
                use_tensor_cores=True,
                paged_kv_indptr_buffer=indptr,
                paged_kv_indices_buffer=indices,
                paged_kv_last_page_len_buffer=last_page_len,
                backend="fa2",
            )
        return self._library.BatchPrefillWithPagedKVCacheWrapper(
            self._workspace,
            use_cuda_graph=True,
            qo_indptr_buf=query_starts,
            paged_kv_indptr_buf=indptr,
            paged_kv_indices_buf=indices,
            paged_kv_last_page_len_buf=last_page_len,
            backend="fa2",  # FA2 splits a long context among the multiprocessors.
        )
