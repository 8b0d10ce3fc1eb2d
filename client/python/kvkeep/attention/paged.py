"""Selects a backend for each kind of layer, and plans it once in each step."""

import copy
from typing import Literal

import torch
from torch.utils.dlpack import from_dlpack

from kvkeep._core import Pool, Worker
from kvkeep._errors import make_error
from kvkeep.attention import flashinfer
from kvkeep.attention.backend import AttentionBackend, AttentionConfig
from kvkeep.attention.cpu import CpuBackend


class PagedAttention:
    """Computes causal attention for the steps of a worker. On a GPU it reads the pages in place.

    Example:
        with worker.run(step):
            attention.plan()
            for layer in range(pool.num_layers):
                worker.rope_append(layer, q, k, v)
                out = attention(layer, q)

    The model's windows are applied. Token trees, per-sequence windows, inline RoPE and fp8 pools
    are not supported. An instance must be used on a single stream.

    Attributes:
        device: The device of the pages.
        dtype: The dtype of the pages, which the queries must also have.
    """

    def __init__(
        self, pool: Pool, worker: Worker, library: Literal["flashinfer", "flex"] | None = None
    ) -> None:
        """Creates the attention of `worker`, which must be attached to `pool` with `csr=True`.

        On a GPU, `library` selects the backend. The default is FlashInfer if it is installed and
        supports the shape, and otherwise `flex_attention`.

        Raises:
            kvkeep.Error: The pool is fp8 or uses inline RoPE, or `library` is unknown.
        """
        info = self._info = pool.info
        if info.dtype == "fp8" or info.rope_mode == "inline":
            raise make_error(
                f"pool {info.name} is {info.dtype} with RoPE mode {info.rope_mode}; "
                "PagedAttention supports neither fp8 nor inline RoPE"
            )
        if library not in (None, "flashinfer", "flex"):
            raise make_error(f'library is {library!r}; use "flashinfer", "flex" or None')
        self._worker, self._library = worker, library
        self._pages = [self._get_page_views(layer) for layer in range(pool.num_layers)]
        self.device, self.dtype = self._pages[0][0].device, self._pages[0][0].dtype
        # The workspace tensor, once allocated. The copies from `for_graph` share this list.
        self._workspaces: list[torch.Tensor] = []
        self._graph_size: tuple[int, int] | None = None  # (sequences, tokens)
        # Maps each config to its backend and to one of its layers.
        self._backends: dict[AttentionConfig, tuple[int, AttentionBackend]] = {}
        # Caches the backend for the arguments of `__call__`, to keep validation off the hot path.
        self._backends_by_call: dict[object, AttentionBackend] = {}
        self._token_count = 0

    @property
    def can_capture(self) -> bool:
        """Whether `for_graph` is supported, which requires FlashInfer and a model without MLA."""
        configs = (self._make_config(layer, 0, None, None) for layer in range(len(self._pages)))
        return all(self._uses_flashinfer(config) and not config.is_mla for config in configs)

    def for_graph(self, sequences: int, tokens: int) -> "PagedAttention":
        """Returns an instance for a CUDA graph of up to `sequences` sequences and `tokens` tokens.

        Its `q` always has `tokens` rows. Call the instance once inside `worker.dry_run()`, and then
        capture it. Before each replay, check `fits_step` and call `plan`.

        Raises:
            kvkeep.Error: `can_capture` is false, or `sequences` is out of range.
        """
        if not self.can_capture:
            raise make_error(
                f"attention on pool {self._info.name} cannot be captured: capture requires a GPU, "
                "FlashInfer, 16-bit heads of 64, 128 or 256 elements, and no MLA or chunked layers",
                "FAILED_PRECONDITION",
            )
        max_sequences = self._worker.info.max_sequences
        if not 0 < sequences <= min(tokens, max_sequences):
            raise make_error(
                f"sequences is {sequences}, but a graph of {tokens} tokens supports 1 to "
                f"{min(tokens, max_sequences)}"
            )
        captured = copy.copy(self)
        captured._graph_size, captured._token_count = (sequences, tokens), tokens
        captured._backends, captured._backends_by_call = {}, {}
        return captured

    def fits_step(self) -> bool:
        """Returns whether the running step fits this instance's graph. True without a graph."""
        if self._graph_size is None:
            return True
        plan, (sequences, tokens) = self._worker.plan(), self._graph_size
        return (
            plan.sequences <= sequences
            and plan.tokens <= tokens
            and plan.max_query_length <= tokens - sequences + 1
        )

    def plan(self) -> None:
        """Reads the plan of the running step. Call it first in every step, outside any graph."""
        if not self.fits_step():
            plan = self._worker.plan()
            raise make_error(
                f"a step of {plan.sequences} sequences and {plan.tokens} tokens does not fit "
                f"a graph of (sequences, tokens) = {self._graph_size}"
            )
        if self._graph_size is None:
            self._token_count = self._worker.plan().tokens
        for config, (layer, backend) in self._backends.items():
            self._plan_backend(config, layer, backend)

    def __call__(
        self,
        layer: int,
        q: torch.Tensor,
        *,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Returns the [tokens, heads, value_dim] attention output of `layer`.

        The step's own keys and values must already be appended.

        Args:
            layer: The index of the layer.
            q: The [tokens, heads, head_dim] queries, after RoPE. Under MLA they must be absorbed
                into the latent space, and the output is also in the latent space.
            scale: The softmax scale. The default is the pool's.
            softcap: Limits the scores to `softcap * tanh(score / softcap)`.
            sinks: One logit for each head, which is added to the softmax's denominator.

        Raises:
            kvkeep.Error: `plan` was not called in this step, or `q` does not match the step.
        """
        key = layer, q.shape[1:], q.dtype, q.device, scale, softcap
        backend = self._backends_by_call.get(key)
        if backend is None or q.shape[0] != self._token_count:
            backend = self._select_backend(layer, q, scale, softcap)
            if backend is None:
                return q.new_zeros(*q.shape[:2], self._pages[layer][1].shape[3])
            self._backends_by_call[key] = backend
        out, lse = backend.compute_attention(q, *self._pages[layer], sinks is not None)
        if sinks is None or lse is None:
            return out
        return out.mul_((lse - sinks).sigmoid()[..., None])

    def _select_backend(
        self, layer: int, q: torch.Tensor, scale: float | None, softcap: float | None
    ) -> AttentionBackend | None:
        """Returns a planned backend, or None in a dry run that is not for a graph."""
        config, tokens = self._make_config(layer, q.shape[1], scale, softcap), self._token_count
        if self._graph_size is None and tokens != self._worker.plan().tokens:
            raise make_error(
                f"layer {layer} was called before plan(); call plan() first in each step",
                "FAILED_PRECONDITION",
            )
        if (
            (q.dtype, q.device, q.shape[2:]) != (config.dtype, config.device, (config.head_dim,))
            or config.q_heads % config.kv_heads
            or (tokens and tokens != len(q))
        ):
            raise make_error(
                f"q is {q.dtype} {list(q.shape)} on {q.device}, but expected {config.dtype} "
                f"[{tokens}, a multiple of {config.kv_heads}, {config.head_dim}] on {config.device}"
            )
        if tokens == 0:
            return None
        if config not in self._backends:
            backend = self._create_backend(config, layer)
            self._plan_backend(config, layer, backend)
            self._backends[config] = layer, backend
        return self._backends[config][1]

    def _get_page_views(self, layer: int) -> tuple[torch.Tensor, torch.Tensor]:
        pages = self._worker.pages(layer)
        if not self._info.mla:
            return from_dlpack(pages[0]), from_dlpack(pages[1])
        latent = from_dlpack(pages).unsqueeze(2)
        return latent, latent[..., : self._info.head_dim - self._info.rotary_dim]

    def _make_config(
        self, layer: int, head_count: int, scale: float | None, softcap: float | None
    ) -> AttentionConfig:
        info, (keys, values) = self._info.layers[layer], self._pages[layer]
        _, page_tokens, kv_heads, head_dim = keys.shape
        return AttentionConfig(
            q_heads=head_count,
            kv_heads=kv_heads,
            head_dim=head_dim,
            value_dim=values.shape[3],
            page_tokens=page_tokens,
            dtype=self.dtype,
            device=self.device,
            group=info.group,
            window=info.window_tokens,
            chunked=info.chunked,
            scale=self._info.softmax_scale if scale is None else scale,
            softcap=softcap or 0.0,
        )

    def _uses_flashinfer(self, config: AttentionConfig) -> bool:
        return (
            self.device.type == "cuda"
            and self._library != "flex"
            and flashinfer.is_supported(config)
        )

    def _create_backend(self, config: AttentionConfig, layer: int) -> AttentionBackend:
        if self.device.type == "cpu":
            return CpuBackend(config)
        if self._uses_flashinfer(config):
            if not self._workspaces:
                size = flashinfer.WORKSPACE_BYTES
                self._workspaces.append(torch.zeros(size, dtype=torch.uint8, device=self.device))
            if self._graph_size:
                return flashinfer.GraphFlashInferBackend(
                    config, self._workspaces[0], *self._graph_size
                )
            return flashinfer.FlashInferBackend(config, self._workspaces[0])
        if self._library == "flashinfer":
            raise make_error(f"FlashInfer is not installed, or has no kernel for {config}")
        if self._worker.info.skip_zeroing:
            raise make_error(
                "flex_attention reads whole pages, so the worker requires zero_rows=True"
            )
        # Importing the flex backend takes about a second, so the import is deferred.
        from kvkeep.attention.flex import FlexBackend

        return FlexBackend(config, self._pages[layer][0])

    def _plan_backend(self, config: AttentionConfig, layer: int, backend: AttentionBackend) -> None:
        host_plan = self._worker.plan(layer, host=True)
        if host_plan.tree_sizes.numpy().any():
            raise make_error("PagedAttention does not support a step with `trees`", "UNIMPLEMENTED")
        if (
            not config.window
            and (host_plan.window_rows.numpy() > host_plan.sink_rows.numpy()).any()
        ):
            raise make_error(
                "PagedAttention does not support a sequence with `window` or set_window",
                "UNIMPLEMENTED",
            )
        if self._graph_size:
            backend.plan_step(
                *(self._worker.plan(layer, host=h, padded=True) for h in (True, False))
            )
        elif host_plan.sequences:
            backend.plan_step(host_plan, self._worker.plan(layer))
