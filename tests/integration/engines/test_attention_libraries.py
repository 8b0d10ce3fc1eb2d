"""Attention libraries accept `worker.pages` and `worker.plan` without conversion."""

import pytest

from support.arrays import needs_gpu

torch = pytest.importorskip("torch")

from support.oracle.dense_attention import GQA, MLA, DensePool, assert_attention_close  # noqa: E402

on_gpu = pytest.mark.parametrize("daemon", [pytest.param("cuda:0", marks=needs_gpu)], indirect=True)
PREFILL, MIXED, DECODE = (150, 16, 1), (1, 20, 33), (1, 1, 1)


def get_plan_tensors(plan, *names):
    return [torch.from_dlpack(getattr(plan, name)) for name in names]


@pytest.fixture
def workspace():
    return torch.zeros(128 << 20, dtype=torch.uint8, device="cuda")


@on_gpu
@pytest.mark.parametrize("host", [False, True])
def test_flashinfer_prefill_and_decode_accept_plan(make_pool, workspace, host):
    flashinfer = pytest.importorskip("flashinfer")
    dense = DensePool(make_pool(dtype="bf16", shape=GQA))
    prefill = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace)
    decode = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, use_tensor_cores=True)
    for counts in (PREFILL, DECODE, MIXED, DECODE):
        with dense.run_step(counts):
            plan = dense.worker.plan(host=host)
            starts, *csr = get_plan_tensors(
                plan, "query_starts", "indptr", "indices", "last_page_len"
            )
            if counts == DECODE:
                decode.plan(*csr, 8, 2, 128, 16, q_data_type=torch.bfloat16)
            else:
                prefill.plan(starts, *csr, 8, 2, 128, 16, causal=True, q_data_type=torch.bfloat16)
            for layer in range(2):
                q, pages = (
                    dense.append_random_rows(layer),
                    map(torch.from_dlpack, dense.worker.pages(layer)),
                )
                out = (decode if counts == DECODE else prefill).run(q, tuple(pages))
                assert_attention_close(out, dense.compute_attention(layer, q))


@on_gpu
def test_flashinfer_mla_accepts_plan(make_pool, workspace):
    mla = pytest.importorskip("flashinfer").mla
    dense = DensePool(make_pool(dtype="bf16", shape=MLA))
    wrapper = mla.BatchMLAPagedAttentionWrapper(workspace)
    for counts in (PREFILL, DECODE, MIXED):
        with dense.run_step(counts):
            csr = get_plan_tensors(
                dense.worker.plan(), "query_starts", "indptr", "indices", "kv_lengths"
            )
            wrapper.plan(
                metadata=mla.MLAPlanMetadata.csr(*csr),
                **{"num_heads": 16, "head_dim_ckv": 512, "head_dim_kpe": 64, "page_size": 64},
                **{"q_data_type": torch.bfloat16, "kv_data_type": torch.bfloat16},
                causal=True,
                sm_scale=dense.info.softmax_scale,
            )
            for layer in range(2):
                q, pages = (
                    dense.append_random_rows(layer),
                    torch.from_dlpack(dense.worker.pages(layer)),
                )
                assert_attention_close(
                    wrapper.run(query=q, kv_cache=pages), dense.compute_attention(layer, q)
                )


@pytest.mark.parametrize(
    ("options", "page"),
    [({"shape": GQA, "page_tokens": 256}, (256, 2, 128)), ({"shape": MLA}, (64, 1, 576))],
    ids=["flash-attention", "flash-mla"],
)
def test_page_table_meets_flash_kernel_requirements(make_pool, options, page):
    """Repeats the argument checks and the address computation of the flash kernels."""
    dense = DensePool(make_pool(dtype="bf16", **options))
    for counts in ((300, 64, 1), DECODE):
        with dense.run_step(counts):
            dense.append_random_rows(1)
            plan, pages = dense.worker.plan(1), dense.worker.pages(1)
            keys = torch.from_dlpack(pages)[:, :, None] if dense.info.mla else pages[0]
            keys = torch.from_dlpack(keys)
            table, lengths, starts = get_plan_tensors(
                plan, "page_table", "kv_lengths", "query_starts"
            )
            assert keys.shape == (dense.info.pages, *page)
            assert keys.stride(3) == 1
            assert all(x % 16 == 0 for x in (keys.data_ptr(), *(2 * s for s in keys.stride()[:3])))
            assert table.shape == (3, -(-plan.max_kv_length // page[0]))
            assert starts.tolist() == [0, *torch.tensor(counts).cumsum(0).tolist()]
            for array in (table, lengths, starts):
                assert (array.dtype, array.device, array.stride(-1)) == (
                    torch.int32,
                    keys.device,
                    1,
                )

            flat = table.as_strided((2 * table.stride(0) + table.shape[1],), (1,))
            for i, length in enumerate(lengths.tolist()):
                row = torch.arange(length, device=keys.device)
                gathered_rows = keys[flat[i * table.stride(0) + row // page[0]], row % page[0]]
                assert torch.equal(gathered_rows, torch.cat(dense.rows[1, i])[:, 0])
            # The kernels may load all of a partial last page and multiply its unused rows by zero.
            assert keys[table].isfinite().all()
