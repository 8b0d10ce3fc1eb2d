"""The CPU backend, which gathers the pages of each sequence and computes in float32."""

import torch
from torch.utils.dlpack import from_dlpack

from kvkeep._core import Plan
from kvkeep.attention.backend import AttentionConfig

# The number of queries in a chunk, which bounds the size of the score matrix.
_CHUNK_QUERIES = 128


class CpuBackend:
    def __init__(self, config: AttentionConfig) -> None:
        self._config = config

    def plan_step(self, host_plan: Plan, device_plan: Plan) -> None:
        self._plan = host_plan

    def compute_attention(
        self, q: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, return_lse: bool
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        config, plan = self._config, self._plan
        out = q.new_empty(*q.shape[:2], config.value_dim)
        lse = torch.empty(q.shape[:2]) if return_lse else None
        query_starts = plan.query_starts.tolist()
        lengths, dropped_tokens = plan.kv_lengths.tolist(), plan.dropped_tokens.tolist()
        for i, table in enumerate(from_dlpack(plan.page_table)):
            row_count, end = lengths[i], query_starts[i + 1]
            pages = table[: -(-row_count // config.page_tokens)]
            k, v = (
                x[pages].flatten(0, 1)[:row_count].transpose(0, 1).float() for x in (keys, values)
            )
            index = torch.arange(row_count) + dropped_tokens[i]
            for begin in range(query_starts[i], end, _CHUNK_QUERIES):
                tokens = slice(begin, min(begin + _CHUNK_QUERIES, end))
                key_count = row_count - (end - tokens.stop)
                scores = self._compute_scores(q[tokens], k[:, :key_count], index[:key_count])
                weighted_values = scores.softmax(-1).flatten(1, 2) @ v[:, :key_count]
                out[tokens] = weighted_values.view(config.q_heads, -1, config.value_dim).transpose(
                    0, 1
                )
                if lse is not None:
                    lse[tokens] = scores.logsumexp(-1).flatten(0, 1).T
        return out, lse

    def _compute_scores(
        self, q: torch.Tensor, k: torch.Tensor, index: torch.Tensor
    ) -> torch.Tensor:
        """Returns [kv_heads, group size, queries, keys] scores. The queries are the last tokens."""
        config = self._config
        grouped = q.transpose(0, 1).float().reshape(config.kv_heads, -1, config.head_dim)
        scores = torch.unflatten(grouped * config.scale @ k.mT, 1, (-1, len(q)))
        if config.softcap:
            scores = (scores / config.softcap).tanh() * config.softcap
        query_index = index[-len(q) :, None]
        return scores.masked_fill_(
            (index > query_index) | (index < config.get_first_visible_index(query_index)),
            -torch.inf,
        )
