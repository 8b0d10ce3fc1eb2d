"""A pool with three sequences, and dense PyTorch copies of their keys and values."""

import contextlib
from collections import defaultdict

import torch

GQA = {"layers": 2, "q_heads": 8, "kv_heads": 2, "head_dim": 128, "rotary_dim": 128}
MLA = {**GQA, "q_heads": 16, "kv_heads": 1, "head_dim": 576, "rotary_dim": 64, "mla_rank": 512}


def assert_attention_close(actual, expected):
    """Asserts that every token and head of `actual` matches `expected` to bf16 precision."""
    assert actual.shape == expected.shape
    assert ((actual - expected).norm(dim=2) / expected.norm(dim=2)).max() < 0.02


class DensePool:
    def __init__(self, pool):
        self.pool, self.info = pool, pool.info
        self.worker = pool.attach(csr=True, external_writes=True)
        self.device = self.worker.device
        self.sequences = [pool.admit([], "s", rope_mode="none") for _ in range(3)]
        self.rows = defaultdict(list)
        torch.manual_seed(0)
        for layer in range(pool.num_layers):  # NaN exposes any read of a wrong page.
            pages = self.worker.pages(layer)
            for part in [pages] if self.info.mla else pages:
                torch.from_dlpack(part)[1:] = torch.nan

    def make_random_tensor(self, *shape):
        return torch.randn(shape, device=self.device).bfloat16()

    @contextlib.contextmanager
    def run_step(self, counts):
        self.counts = counts
        step = self.pool.step(
            [item for item in zip(self.sequences, counts, strict=True) if item[1]]
        )
        with self.worker.run(step):
            yield
        step.commit()

    def append_random_rows(self, layer):
        """Appends random keys and values to `layer`, and returns random queries."""
        info, token_count = self.info, sum(self.counts)
        rows = self.make_random_tensor(token_count, 2, info.kv_heads, info.head_dim)
        self.worker.append(layer, *([rows[:, 0, 0]] if info.mla else rows.unbind(1)))
        for i, part in enumerate(rows.split(self.counts)):
            self.rows[layer, i].append(part)
        return self.make_random_tensor(token_count, info.q_heads, info.head_dim)

    def compute_attention(self, layer, q, scale=None, softcap=None, sinks=None):
        info, results = self.info, []
        window, chunked = info.layers[layer].window_tokens, info.layers[layer].chunked
        for i, queries in enumerate(q.double().split(self.counts)):
            rows = torch.cat(self.rows[layer, i]).double()
            k, v = rows.repeat_interleave(info.q_heads // info.kv_heads, 2).unbind(1)
            v = k[..., : -info.rotary_dim] if info.mla else v
            scores = torch.einsum("qhd,khd->hqk", queries, k) * (scale or info.softmax_scale)
            weights = (softcap * (scores / softcap).tanh() if softcap else scores).exp()
            key = torch.arange(len(k), device=self.device)
            query = key[len(k) - len(queries) :, None]
            weights *= key <= query
            if window:
                weights *= key // window == query // window if chunked else query - key < window
            total = weights.sum(2, True) + (0 if sinks is None else sinks.exp()[:, None, None])
            results.append(torch.einsum("hqk,khd->qhd", weights / total, v))
        return torch.cat(results)
