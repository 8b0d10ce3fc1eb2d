"""Benchmarks page copies against an xLLM-style kernel, in a layer-major pool of 2 MiB pages."""

import numpy as np
import torch

import timing
from kvkeep import ops
from timing import DEVICE, IncorrectResultError
from workloads import to_int32_tensor

LAYERS, PAGE_TOKENS, HEADS, DIM = 32, 16, 8, 128
PAGES = 4608


class Pool:
    def __init__(self, context):
        self._baselines = context.baselines
        self.layers = torch.empty(
            LAYERS, 2, PAGES, PAGE_TOKENS, HEADS, DIM, dtype=torch.bfloat16, device=DEVICE
        ).normal_()
        self.pages = self.layers.permute(2, 0, 1, 3, 4, 5)
        self._addresses = torch.tensor(
            [[layer[kv].data_ptr() for layer in self.layers] for kv in range(2)], device=DEVICE
        )

    def copy_with_xllm_kernel(self, lists):
        self._baselines.launch_block_copy(self._addresses, self.pages[0, 0, 0].nbytes, *lists)

    def check_copy(self, launch, lists, rows=PAGE_TOKENS, zeroed=False):
        sources, destinations, _ = lists
        self.pages[destinations] = torch.nan
        launch()
        copies = self.pages[destinations].unflatten(0, (len(sources), -1))
        if not (copies[..., :rows, :, :] == self.pages[sources][:, None, :, :, :rows]).all():
            raise IncorrectResultError(
                f"the first {rows} rows of a copied page differ from its source"
            )
        if zeroed and copies[..., rows + 1 :, :, :].any():
            raise IncorrectResultError(f"the rows after row {rows} of a copied page are not zero")


def _make_copy_lists(sources, fan_out, count):
    """Returns (sources, destinations, ends) for `count` launches that cycle through the pool."""
    size = sources * (1 + fan_out)
    order = np.random.default_rng(1).permutation(PAGES)[: PAGES // size * size].reshape(-1, size)
    ends = to_int32_tensor(fan_out * np.arange(1, sources + 1))
    distinct = [
        (pages[:sources], pages[sources:], ends) for pages in to_int32_tensor(order[:count])
    ]
    return [distinct[i % len(distinct)] for i in range(count)]


def _measure_copy(pool, sources, fan_out):
    count = timing.choose_chain_length(sources * (1 + fan_out) * pool.pages[0].nbytes)
    on_gpu = _make_copy_lists(sources, fan_out, count)
    on_host = [[tensor.cpu() for tensor in lists] for lists in on_gpu]

    def make_kvkeep_launch(lists):
        return lambda i: ops.copy_blocks(pool.pages, *lists[i][:2], ends=lists[i][2])

    launches = {
        "kvkeep, lists on the GPU": make_kvkeep_launch(on_gpu),
        "kvkeep, lists on the host": make_kvkeep_launch(on_host),
        "xLLM-style": lambda i: pool.copy_with_xllm_kernel(on_gpu[i]),
    }
    for launch in launches.values():
        pool.check_copy(lambda launch=launch: launch(0), on_gpu[0])
    return timing.measure_launches(launches, count)


def benchmark_copies(context):
    pool = Pool(context)
    yield (
        "Block copy, by sources x destinations of each",
        {f"{s}x{f}": _measure_copy(pool, s, f) for s in (1, 16, 128) for f in (1, 4, 16)},
    )


def benchmark_forks(context, parents=16, children=16):
    """Benchmarks fork copies. In launch i, the last page of each parent holds i + 1 rows."""
    pool, row_counts = Pool(context), range(1, PAGE_TOKENS)
    lists = _make_copy_lists(parents, children, len(row_counts))
    tokens = parents * children
    k, v = torch.randn(2, tokens, HEADS, DIM, dtype=torch.bfloat16, device=DEVICE)
    cos_sin = torch.from_dlpack(ops.rope_table(np.full(DIM // 2, 0.5), PAGE_TOKENS)).to(DEVICE)
    plans = []
    for rows, (sources, destinations, _) in zip(row_counts, lists, strict=True):
        row_count_tensor = to_int32_tensor([rows] * tokens)
        triples = torch.stack(
            [sources.repeat_interleave(children), destinations, row_count_tensor], 1
        )
        pairs = torch.stack([destinations, row_count_tensor + 1], 1)
        plans.append(
            (
                triples.flatten(),
                pairs.flatten(),
                row_count_tensor,
                destinations * PAGE_TOKENS + rows,
            )
        )

    def copy_rows(i):
        ops.copy_pages(pool.pages, plans[i][0])

    def copy_pages_and_zero_rows(i):
        copy_rows(i)
        ops.zero_rows(pool.pages, plans[i][1])

    def add_first_write(copy):
        def launch(i):
            copy(i)
            plan = {"cos_sin": cos_sin, "positions": plans[i][2], "slots": plans[i][3]}
            for keys, values in pool.layers:
                ops.rope_append(k=k, v=v, key_cache=keys, value_cache=values, settled=True, **plan)

        return launch

    launches = {
        "kvkeep, rows in use": copy_rows,
        "kvkeep, and zeroing": copy_pages_and_zero_rows,
        "xLLM-style, whole pages": lambda i: pool.copy_with_xllm_kernel(lists[i]),
    }
    launches_with_write = {name: add_first_write(copy) for name, copy in launches.items()}
    for name, launch in launches_with_write.items():
        zeroed = launches[name] is copy_pages_and_zero_rows
        pool.check_copy(lambda launch=launch: launch(6), lists[6], row_counts[6], zeroed)
        if not (pool.pages[lists[6][1], :, 1, row_counts[6]] == v[:, None]).all():
            raise IncorrectResultError(
                f"{name}: a child's first token is not in row {row_counts[6]} of its page"
            )
    yield (
        f"{parents} sequences forked {children} ways, mean over the last page's fill: "
        f"the copy, and with the children's first write of {LAYERS} layers",
        {
            "copy": timing.measure_launches(launches, len(row_counts)),
            "+ write": timing.measure_launches(launches_with_write, len(row_counts)),
        },
    )
