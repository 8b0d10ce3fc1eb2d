"""Causal attention over the pages of a pool. Requires PyTorch."""

from kvkeep.attention.paged import PagedAttention

__all__ = ["PagedAttention"]
