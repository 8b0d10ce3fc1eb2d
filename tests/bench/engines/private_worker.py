"""Baseline workers, which own their pages and use FlashInfer's RoPE and append kernels.

They implement the part of kvkeep.Worker that the example engine uses, so both sides of a comparison
run the same engine, attention and graph code.
"""

import contextlib
from types import SimpleNamespace

import flashinfer
import numpy as np
import torch


class PrivateWorker:
    id = 0

    def __init__(self, info, cos_sin, max_sequences, pages=None):
        self.info = SimpleNamespace(max_sequences=max_sequences, skip_zeroing=True)
        self.cos_sin, self.page_tokens, self.device = cos_sin, info.page_tokens, cos_sin.device
        shape = (
            len(info.layers),
            pages or info.pages,
            2,
            self.page_tokens,
            info.kv_heads,
            info.head_dim,
        )
        self.pool = torch.zeros(shape, dtype=torch.bfloat16, device=self.device)
        # A table row keeps its pages once they are allocated. Page 0 receives the padding tokens.
        self.table = np.zeros((max_sequences, info.max_tokens // self.page_tokens), np.int32)
        self.next_page = 1
        # One upload in each step fills all arrays that the graphs read.
        self.graph_tokens = max(max_sequences, 64)
        self.array_sizes = [self.graph_tokens, self.graph_tokens, max_sequences + 2]
        self.arrays = torch.zeros(
            sum(self.array_sizes) + shape[1] + 1, dtype=torch.int32, device=self.device
        )
        self.unused_last_page_len = self.arrays.new_zeros(max_sequences + 1)

    def pages(self, layer):
        return self.pool[layer].unbind(1)

    def plan(self, layer=0, host=False, padded=False):
        return self.plans[host, padded]

    def rope_append(self, layer, q, k, v):
        positions, token_sequences = self.positions[: len(q)], self.token_sequences[: len(q)]
        flashinfer.apply_rope_with_cos_sin_cache_inplace(
            positions, q.flatten(1), k.flatten(1), q.shape[2], self.cos_sin
        )
        flashinfer.append_paged_kv_cache(
            k,
            v,
            token_sequences,
            positions,
            self.pool[layer],
            self.indices,
            self.indptr,
            self.unused_last_page_len,
        )

    def dry_run(self):
        return self.run(([], [], []))

    @contextlib.contextmanager
    def run(self, step):
        rows, lengths, counts = (np.array(x, np.int32) for x in step)
        page_counts = -(-lengths // self.page_tokens)
        table = self.table[rows, : page_counts.max(initial=0)]
        in_use = np.arange(table.shape[1]) < page_counts[:, None]
        missing = in_use & (table == 0)
        table[missing] = self.next_page + np.arange(missing.sum())
        self.next_page += missing.sum()
        assert self.next_page <= self.pool.shape[1], "the private pool is full"
        self.table[rows, : table.shape[1]] = table

        unused_rows = self.info.max_sequences - len(rows)
        starts, indptr = (
            np.pad(x, (1, unused_rows)).cumsum(dtype=np.int32) for x in (counts, page_counts)
        )
        token_sequences = np.repeat(np.arange(len(rows)), counts)
        positions = (
            np.arange(len(token_sequences)) + (lengths - starts[1 : len(rows) + 1])[token_sequences]
        )
        self._upload_plan(positions, token_sequences, len(rows), indptr, table[in_use])
        last_page_len = np.pad((lengths - 1) % self.page_tokens + 1, (0, unused_rows))
        plan = SimpleNamespace(
            sequences=len(rows),
            tokens=len(token_sequences),
            max_query_length=counts.max(initial=0),
            query_starts=torch.from_numpy(starts),
            indptr=torch.from_numpy(indptr),
            last_page_len=torch.from_numpy(last_page_len),
            indices=self.indices,
            **dict.fromkeys(("tree_sizes", "window_rows", "sink_rows"), torch.zeros(0)),
        )
        self.plans = {(host, padded): plan for host in (False, True) for padded in (False, True)}
        yield

    def _upload_plan(self, positions, token_sequences, sequences, indptr, indices):
        index_count = len(self.arrays) - sum(self.array_sizes)
        self.positions, self.token_sequences, self.indptr, self.indices = self.arrays.split(
            [*self.array_sizes, index_count]
        )
        padding = self.graph_tokens - len(token_sequences)
        if padding < 0:
            self.positions, self.token_sequences = self._copy_to_pinned(
                [positions, token_sequences]
            ).to(self.device, non_blocking=True)
            positions = token_sequences = np.zeros(self.graph_tokens)
        else:  # Padding tokens belong to an extra sequence, whose only page is page 0.
            positions = np.pad(positions, (0, padding))
            token_sequences = np.pad(token_sequences, (0, padding), constant_values=sequences)
        words = self._copy_to_pinned(
            np.concatenate([positions, token_sequences, indptr, indptr[-1:], indices, [0]])
        )
        self.arrays[: len(words)].copy_(words, non_blocking=True)

    def _copy_to_pinned(self, values):
        words = torch.from_numpy(np.array(values, np.int32))
        return words.pin_memory() if self.device.type == "cuda" else words


class ReloadingWorker(PrivateWorker):
    """An ideal offloading cache for one sequence at a time.

    It saves a finished prompt in pinned memory. A hit starts one copy for each layer directly into
    the pages, before any other work, and each layer waits only for its own copy.
    """

    def __init__(self, info, cos_sin, max_sequences, prompt_tokens):
        super().__init__(info, cos_sin, max_sequences, pages=prompt_tokens // info.page_tokens + 2)
        self.prompt_tokens, self.hit_tokens = (
            prompt_tokens,
            (prompt_tokens - 1) // self.page_tokens * self.page_tokens,
        )
        self.resident = self.pool[:, 1 : 1 + self.hit_tokens // self.page_tokens]
        self.saved = torch.empty(self.resident.shape, dtype=self.pool.dtype, pin_memory=True)
        self.copies = list(zip(self.resident, self.saved, strict=True))
        self.stream = torch.cuda.Stream()
        self.loaded = [torch.cuda.Event(external=True) for _ in self.pool]
        self._start_reload()
        self.stream.synchronize()

    def rope_append(self, layer, q, k, v):
        super().rope_append(layer, q, k, v)
        self.loaded[layer].wait()

    @contextlib.contextmanager
    def run(self, step):
        _, lengths, counts = step
        hit = lengths and lengths[0] - counts[0] == self.hit_tokens
        if hit:
            self._start_reload()
        with super().run(step):
            yield
        if lengths == [self.prompt_tokens]:
            if not hit:
                for resident, saved in self.copies:
                    saved.copy_(resident, non_blocking=True)
            self.resident.fill_(torch.nan)  # NaN exposes a layer that does not wait for its copy.

    def _start_reload(self):
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            for (resident, saved), loaded in zip(self.copies, self.loaded, strict=True):
                resident.copy_(saved, non_blocking=True)
                loaded.record()
