"""The interface between `PagedAttention` and its backends."""

from typing import NamedTuple, Protocol

import torch

from kvkeep._core import Plan


class AttentionConfig(NamedTuple):
    """The parameters of a backend. Layers with equal parameters share a backend and its plan."""

    q_heads: int
    kv_heads: int
    head_dim: int
    value_dim: int  # Under MLA, the values are the first `value_dim` elements of the keys.
    page_tokens: int
    dtype: torch.dtype
    device: torch.device
    group: int  # The layer group, which selects the page table.
    window: int  # The window size in tokens, or 0 for full attention.
    chunked: bool
    scale: float
    softcap: float  # The bound of the attention scores, or 0 for no soft-capping.

    @property
    def is_mla(self) -> bool:
        return self.value_dim != self.head_dim

    def get_first_visible_index(self, index: torch.Tensor) -> torch.Tensor:
        """Returns the index of the first token that each token at `index` attends to."""
        if not self.window:
            return torch.zeros_like(index)
        if self.chunked:
            return index - index % self.window
        return (index - self.window + 1).clamp(min=0)


class AttentionBackend(Protocol):
    """Computes attention for the layers that have one `AttentionConfig`."""

    def plan_step(self, host_plan: Plan, device_plan: Plan) -> None:
        """Prepares the backend for a step. Must be called once per step, outside any CUDA graph."""

    def compute_attention(
        self, q: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, return_lse: bool
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Returns the [tokens, q_heads, value_dim] output and the scores' natural log-sum-exp.

        `keys` and `values` are [pages, page_tokens, kv_heads, dim]. The log-sum-exp may be None
        unless `return_lse` is set.
        """
