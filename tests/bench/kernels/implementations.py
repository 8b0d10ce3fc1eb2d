"""The implementations of one layer's rotate-and-append in kvkeep and in the compared libraries."""

import functools
import importlib

import torch

from kvkeep import ops
from workloads import THETA


def _append_with_kvkeep(workload, layer, **keywords):
    shape = workload.shape
    keywords |= {"cos_sin": layer.cos_sin, "error_flag": workload.error_flag}
    keywords["pairing"] = "interleaved" if shape.interleaved else "half"
    if not shape.mla:
        keywords |= {"key_cache": layer.keys, "value_cache": layer.values}
        q_out = layer.q_out if shape.fp8 else None
        ops.rope_append(layer.q, layer.k, layer.v, q_out=q_out, **keywords)
        return layer.q_out if shape.fp8 else layer.q
    if shape.fp8:
        keywords |= {"fused_q": layer.q, "quantized_q": layer.q_out}
    else:
        keywords["fused_q"] = layer.q_out
    ops.mla_rope_append(layer.q[..., -shape.rotary_dim :], layer.k, cache=layer.keys, **keywords)
    return layer.q_out[..., -shape.q_dim :]


def append_by_slots(workload, layer, settled=False):
    return _append_with_kvkeep(
        workload, layer, positions=layer.positions, slots=layer.slots, settled=settled
    )


def append_by_plan(workload, layer):
    return append_by_slots(workload, layer, settled=True)


def append_by_page_table(workload, layer):
    return _append_with_kvkeep(
        workload,
        layer,
        page_table=layer.page_table,
        query_starts=layer.query_starts,
        token_sequences=layer.sequences,
        past_lengths=layer.past,
    )


@functools.cache
def _try_import_module(name):
    try:
        return importlib.import_module(name)
    except Exception as error:
        return error


def _import_library(name):
    """Returns module `name`, or re-raises the error from the only attempt to import it."""
    module = _try_import_module(name)
    if isinstance(module, Exception):
        raise module
    return module


def _split_latent(workload, heads):
    return heads.split(workload.shape.head_dim - workload.shape.rotary_dim, -1)


def _get_csr_page_table(layer):
    return layer.csr_pages, layer.csr_starts


def append_with_flashinfer(workload, layer, uses_table):
    """Rotates in place, with a cos/sin table if `uses_table`, and then appends, without PDL."""
    flashinfer, shape = _import_library("flashinfer"), workload.shape
    k = _split_latent(workload, layer.k)[1] if shape.mla else layer.k
    if uses_table:
        flashinfer.apply_rope_with_cos_sin_cache_inplace(
            *(layer.positions, layer.q.flatten(1), k.flatten(1), shape.q_dim, layer.cos_sin),
            is_neox=not shape.interleaved,
        )
    else:
        flashinfer.apply_rope_pos_ids_inplace(
            layer.q, k, layer.positions, shape.rotary_dim, shape.interleaved, rope_theta=THETA
        )
    if shape.mla:
        flashinfer.append_paged_mla_kv_cache(
            *(*_split_latent(workload, layer.k[:, 0]), layer.sequences, layer.positions),
            *(
                *_split_latent(workload, layer.keys[:, :, 0]),
                *_get_csr_page_table(layer),
                layer.last_page_lengths,
            ),
        )
        return layer.q
    tensors = layer.k, layer.v, layer.keys, layer.values
    if shape.head_dim % 64:  # FlashInfer rejects this head size, so view the data as heads of 64.
        tensors = (tensor.flatten(-2).unflatten(-1, (-1, 64)) for tensor in tensors)
    k, v, *caches = tensors
    flashinfer.append_paged_kv_cache(
        k,
        v,
        layer.sequences,
        layer.positions,
        tuple(caches),
        *_get_csr_page_table(layer),
        layer.last_page_lengths,
    )
    return layer.q


def append_with_flashinfer_fp8(workload, layer, pdl):
    shape = workload.shape
    if shape.mla:
        (q_nope, q), (k_nope, k), (q_nope_out, q_out), caches = (
            _split_latent(workload, x)
            for x in (layer.q, layer.k[:, 0], layer.q_out, layer.keys[:, :, 0])
        )
        inputs = q, k, q_nope, k_nope, None
    else:
        inputs = layer.q, layer.k, None, None, layer.v
        q_nope_out, q_out, caches = None, layer.q_out, (layer.keys, layer.values)
    _import_library("flashinfer.rope").rope_quantize_fp8_append_paged_kv_cache(
        *(*inputs, layer.cos_sin, layer.positions),
        *(caches, *_get_csr_page_table(layer), layer.sequences, layer.positions),
        is_neox=not shape.interleaved,
        page_size=shape.page_tokens,
        q_rope_out=q_out,
        q_nope_out=q_nope_out,
        enable_pdl=pdl,
    )
    return layer.q_out


def append_with_sglang(workload, layer):
    """Runs SGLang's fused kernel, which uses PDL and also writes rotated k back to its input."""
    caches = (cache.flatten(0, 1).flatten(1) for cache in (layer.keys, layer.values))
    _import_library("sglang.kernels.ops.attention.rope").apply_rope_inplace_with_kvcache(
        *(layer.q, layer.k, layer.v, *caches, layer.cos_sin, layer.positions, layer.slots),
        is_neox=not workload.shape.interleaved,
    )
    return layer.q


def _append_with_torch(packed, q_out, keys, values, cos_sin, positions, slots):
    heads = [q_out.shape[1], keys.shape[1], keys.shape[1]]
    q, k, v = packed.unflatten(-1, (sum(heads), -1)).split(heads, 1)
    cos, sin = cos_sin[positions, None].chunk(2, -1)

    def apply_rope(x):
        first, second = x.float().chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)

    q_out.copy_(apply_rope(q))
    keys[slots] = apply_rope(k)
    values[slots] = v


@functools.cache
def _compile_torch_append():
    return torch.compile(_append_with_torch, dynamic=False, fullgraph=True)


def append_with_torch_compile(_workload, layer):
    caches = (cache.flatten(0, 1) for cache in (layer.keys, layer.values))
    _compile_torch_append()(
        layer.packed, layer.q_out, *caches, layer.cos_sin, layer.positions, layer.slots
    )
    return layer.q_out


KVKEEP_IMPLEMENTATIONS = {
    "kvkeep, plan": append_by_plan,
    "kvkeep, slots": append_by_slots,
    "kvkeep, page table": append_by_page_table,
}


def get_flashinfer_implementations(shape):
    if shape.fp8:
        return [functools.partial(append_with_flashinfer_fp8, pdl=pdl) for pdl in (True, False)]
    return [
        functools.partial(append_with_flashinfer, uses_table=uses_table)
        for uses_table in (True, False)
    ]
