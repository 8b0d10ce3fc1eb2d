"""Paged attention in float64, computed only from a pool's pages and a plan, as a kernel does."""

from types import SimpleNamespace

import numpy as np

from support import reference

_SCALAR_FIELDS = ["sequences", "tokens", "max_query_length", "max_kv_length"]
_ARRAY_FIELDS = [
    *("query_starts", "lengths", "positions", "rope_offsets", "slots", "page_table", "kv_lengths"),
    *("sink_rows", "window_rows", "dropped_tokens", "tree_sizes", "tree_mask"),
    *("indptr", "indices", "last_page_len"),
]


def read_and_check_plan(worker, layer, arrays, info, cancelled):
    """Returns the plan as NumPy arrays, after comparing its host, device, padded and CSR forms."""
    host_plan, device_plan = worker.plan(layer, host=True), worker.plan(layer)
    padded_plan = worker.plan(layer, padded=True)
    plan = SimpleNamespace(**{name: getattr(device_plan, name) for name in _SCALAR_FIELDS})
    for name in _ARRAY_FIELDS:
        values = np.array(getattr(host_plan, name))
        setattr(plan, name, values)
        view, padded_values = getattr(device_plan, name), getattr(padded_plan, name)
        assert (view.shape, view.data_ptr) == (values.shape, padded_values.data_ptr), name
        padded_values = arrays.to_numpy(padded_values)
        used = tuple(map(slice, values.shape))
        assert (padded_values[used] == values).all(), name
        padding_value = {"slots": -1, "query_starts": plan.tokens, "indptr": values.max()}.get(
            name, 0
        )
        padded_values[used] = padding_value
        assert (
            padded_values[: plan.sequences if name == "page_table" else None] == padding_value
        ).all(), name

    page_tokens, counts = info.page_tokens, np.diff(plan.query_starts)
    assert (plan.sequences, plan.tokens) == (len(counts), counts.sum())
    assert (plan.max_query_length, plan.max_kv_length) == (counts.max(), plan.kv_lengths.max())
    assert (plan.kv_lengths + plan.dropped_tokens == plan.lengths).all()
    slots = []
    for i, (table, rows) in enumerate(zip(plan.page_table, plan.kv_lengths, strict=True)):
        pages = plan.indices[plan.indptr[i] : plan.indptr[i + 1]]
        assert pages.tolist() == table[: -(-rows // page_tokens)].tolist()
        assert (len(pages) - 1) * page_tokens + plan.last_page_len[i] == rows
        assert 0 not in pages
        slots += [
            table[row // page_tokens] * page_tokens + row % page_tokens
            for row in range(rows - counts[i], rows)
        ]
    assert len(set(slots)) == len(slots)
    assert plan.slots.tolist() == ([-1] * len(slots) if cancelled else slots)
    return plan


def compute_attention(q, keys, values, mask):
    """Applies `mask` by multiplication, so that a NaN in a masked row also reaches the output."""
    group_size = q.shape[1] // keys.shape[1]
    q, keys, values = (
        q.swapaxes(0, 1),
        *(x.repeat(group_size, 1).swapaxes(0, 1) for x in (keys, values)),
    )
    weights = np.exp(q @ keys.swapaxes(1, 2) / np.sqrt(q.shape[2])) * mask
    return weights @ values / weights.sum(axis=2, keepdims=True)


def make_table_rotation(table, info):
    """Returns a function that applies inline RoPE, given row indices into the cos/sin `table`."""
    rotate = reference.apply_rope_to_tail if info.mla else reference.apply_rope

    def rotate_rows(x, rows):
        cos, sin = np.split(table[rows], 2, axis=1)
        return rotate(x, np.arctan2(sin, cos), info.pairing == "interleaved")

    return rotate_rows


def compute_paged_attention(q, key_pages, value_pages, plan, index, layer, rotation, whole_pages):
    """Returns the attention output of the sequence at `index` in `plan`.

    `layer` is a LayerInfo. `rotation` applies inline RoPE, or is None. With `whole_pages`, the
    unused rows of the last page are read too.
    """
    tokens = slice(*plan.query_starts[index : index + 2])
    table, length = plan.page_table[index], plan.kv_lengths[index]
    keys, values = (
        pages[table[table != 0]].reshape(-1, *pages.shape[2:])[: None if whole_pages else length]
        for pages in (key_pages, value_pages)
    )
    row, query_rows = np.arange(len(keys)), np.arange(length - len(q), length)
    mask = row <= query_rows[:, None]
    if node_count := plan.tree_sizes[index]:
        node = np.arange(node_count)
        mask[:, length - node_count : length] = (
            plan.tree_mask[tokens][:, node // 32] >> node % 32 & 1
        )
    positions = np.atleast_2d(plan.positions)[0, tokens]
    if layer.window_tokens:
        distances = mask[:, ::-1].cumsum(axis=1)[:, ::-1] - 1
        max_distance = positions % layer.window_tokens if layer.chunked else layer.window_tokens - 1
        mask &= distances <= np.reshape(max_distance, (-1, 1))
    mask[:, plan.sink_rows[index] : plan.window_rows[index]] = False
    if rotation:
        key_positions = np.where(
            row < plan.sink_rows[index], row, row - query_rows[0] + positions[0]
        )
        keys = rotation(keys, key_positions * mask.any(axis=0) + plan.rope_offsets[index])
        q = rotation(q, positions + plan.rope_offsets[index])
    return compute_attention(q, keys, values, mask)
