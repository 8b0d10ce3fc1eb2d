"""Compares PagedAttention with float64 attention on dense keys and values."""

import pytest

import kvkeep
from support.arrays import needs_gpu

torch = pytest.importorskip("torch")

from kvkeep.attention import PagedAttention  # noqa: E402
from support.oracle.dense_attention import GQA, MLA, DensePool, assert_attention_close  # noqa: E402
from support.oracle.small_models import WINDOWED  # noqa: E402

for_each_library = pytest.mark.parametrize(
    ("daemon", "library"),
    [("cpu", None), *(pytest.param("cuda:0", x, marks=needs_gpu) for x in ("flashinfer", "flex"))],
    indirect=["daemon"],
)
# The new token counts of three sequences per step: prefill, decode, mixed, and single sequences.
STEPS = [(150, 16, 1), (1, 1, 1), (1, 70, 33), (0, 1, 0), (5, 0, 0)]


def create_attention(dense, library):
    if library == "flashinfer":
        pytest.importorskip("flashinfer")
    return PagedAttention(dense.pool, dense.worker, library)


def check_steps(dense, attention, steps=STEPS, **options):
    for counts in steps:
        with dense.run_step(counts):
            attention.plan()
            for layer in range(dense.pool.num_layers):
                q = dense.append_random_rows(layer)
                assert_attention_close(
                    attention(layer, q, **options), dense.compute_attention(layer, q, **options)
                )


@for_each_library
@pytest.mark.parametrize(
    "options",
    [
        {"shape": GQA},
        {"shape": GQA, "layout": "page-major-hnd", "page_tokens": 32},
        {"shape": GQA, "layout": "layer-major"},
        {"shape": {**GQA, "window": 40}},
        {"shape": MLA},
    ],
    ids=["gqa", "hnd", "layer-major", "window", "mla"],
)
def test_prefill_and_decode_match_dense_attention(make_pool, library, options):
    dense = DensePool(make_pool(dtype="bf16", **options))
    check_steps(dense, create_attention(dense, library))


@for_each_library
def test_scale_softcap_and_sinks_match_dense_attention(make_pool, library):
    dense = DensePool(make_pool(dtype="bf16", shape={**GQA, "window": 40}))
    sinks = torch.linspace(-1, 6, GQA["q_heads"], device=dense.device)
    options = {"scale": 0.2, "softcap": 2.0, "sinks": sinks}
    check_steps(dense, create_attention(dense, library), [(60, 16, 1), (1, 1, 1)], **options)


def test_chunked_and_full_layers_match_dense_attention(make_pool):
    dense = DensePool(make_pool(WINDOWED["llama4"][0], dtype="bf16"))
    check_steps(dense, PagedAttention(dense.pool, dense.worker))


@needs_gpu
@pytest.mark.parametrize("daemon", ["cuda:0"], indirect=True)
@pytest.mark.parametrize("library", ["flashinfer", "flex"])
def test_pages_beyond_32_bit_offsets_are_read_in_place(make_pool, library):
    pool = make_pool(dtype="bf16", shape={**GQA, "layers": 128}, size="9GiB", max_tokens=1 << 17)
    dense = DensePool(pool)
    attention = create_attention(dense, library)
    # The `filler` step makes the first sequence's pages span both ends of the pool.
    for counts in [(150, 16, 1), None, (70, 1, 20), (1, 1, 1)]:
        if counts is None:
            filler = pool.step([(pool.admit([], "filler"), (pool.stats().free - 16) * 16)])
            with dense.worker.run(filler):
                continue
        with dense.run_step(counts):
            attention.plan()
            q = dense.append_random_rows(127)
            before = torch.cuda.memory_allocated()
            torch.cuda.reset_peak_memory_stats()
            out = attention(127, q)
            assert counts[0] > 1 or torch.cuda.max_memory_allocated() - before < 16 << 20
            assert_attention_close(out, dense.compute_attention(127, q))
            max_page_id = max(dense.worker.plan(host=True).indices.tolist())
    assert max_page_id * dense.worker.pages(0)[0].strides[0] > 1 << 32


@needs_gpu
@pytest.mark.parametrize("daemon", ["cuda:0"], indirect=True)
@pytest.mark.parametrize(
    ("size", "steps", "oversized_counts"),
    [
        ((4, 4), [(1, 1, 1), (0, 1, 0), (1, 0, 1)], (2, 0, 0)),
        ((2, 40), [(39, 1, 0), (0, 0, 7), (1, 1, 0), (20, 0, 20)], (1, 1, 1)),
    ],
)
def test_cuda_graph_serves_every_step_that_fits(make_pool, size, steps, oversized_counts):
    dense = DensePool(make_pool(dtype="bf16", shape=GQA))
    eager = create_attention(dense, "flashinfer")
    attention, graph = eager.for_graph(*size), torch.cuda.CUDAGraph()
    q = dense.make_random_tensor(size[1], GQA["q_heads"], GQA["head_dim"])
    with dense.worker.dry_run():
        attention(0, q)
    with torch.cuda.graph(graph):
        out = attention(0, q)
    check_steps(dense, eager, [(300, 16, 1)])
    for counts in steps:
        with dense.run_step(counts):
            q[: sum(counts)] = dense.append_random_rows(0)
            attention.plan()
            graph.replay()
            assert_attention_close(out[: sum(counts)], dense.compute_attention(0, q[: sum(counts)]))
    with dense.run_step(oversized_counts), pytest.raises(kvkeep.Error, match="does not fit"):
        attention.plan()


def test_unsupported_pools_and_steps_are_rejected(make_pool):
    fp8 = make_pool(dtype="fp8")
    with pytest.raises(kvkeep.Error, match="fp8"):
        PagedAttention(fp8, fp8.attach(csr=True))
    dense = DensePool(make_pool(dtype="bf16", shape=GQA))
    pool, worker = dense.pool, dense.worker
    attention, q = PagedAttention(pool, worker), dense.make_random_tensor(3, 8, 128)
    with dense.run_step((3, 0, 0)):
        with pytest.raises(kvkeep.Error, match=r"plan\(\) first"):
            attention(0, q)
        attention.plan()
        for invalid_q in (q[:2], q[:, :3], q[..., :64], q.float()):
            with pytest.raises(
                kvkeep.Error, match=r"expected torch.bfloat16 \[3, a multiple of 2, 128"
            ):
                attention(0, invalid_q)
    tree = pool.admit([], "s")
    step = pool.step([(tree, 3)], trees={tree: [-1, 0, 0]})
    with worker.run(step), pytest.raises(kvkeep.Error, match="trees"):
        attention(0, q)
    windowed = pool.admit([], "s", window=20, sink_tokens=4)
    for count in (40, 3):
        step = pool.step([(windowed, count)])
        with worker.run(step):
            if count == 3:
                with pytest.raises(kvkeep.Error, match="sequence with `window`"):
                    attention(0, q)
        step.commit()
