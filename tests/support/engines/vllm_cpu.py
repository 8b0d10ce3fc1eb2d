"""A platform plugin that runs vLLM's PyPI wheel, which has only CUDA kernels, on a CPU.

The scheduler, executors, model runner, models and attention backend are vLLM's own. This module
replaces the C++ kernels that they call with PyTorch code, and supports only greedy sampling.
"""

import itertools
import os

import torch


def get_platform_name():
    return f"{__name__}.Platform"


def __getattr__(name):
    # The class is defined lazily, because vLLM cannot be imported while it loads plugins.
    if name != "Platform":
        raise AttributeError(name)
    from vllm.platforms.cpu import CpuArchEnum, CpuPlatform

    class Platform(CpuPlatform):
        @classmethod
        def get_cpu_architecture(cls):
            return CpuArchEnum.OTHER

        @classmethod
        def pre_register_and_update(cls, parser=None):
            from vllm.model_executor.models import registry

            # vLLM inspects each model class in a new interpreter, only to avoid initializing CUDA.
            registry._run_in_subprocess = lambda function: function()

        @classmethod
        def check_and_update_config(cls, config):
            # vLLM disables asynchronous scheduling on a CPU, but it is the default on a GPU.
            async_scheduling = config.scheduler_config.async_scheduling
            # vLLM also forces "spawn" on a CPU, which would make each process reimport vLLM.
            start_method = os.environ.get("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
            # It also disables prefix caching for MLA, which works if a hit leaves only one token.
            enable_prefix_caching = config.cache_config.enable_prefix_caching
            super().check_and_update_config(config)
            if config.model_config and config.model_config.use_mla:
                config.cache_config.enable_prefix_caching = enable_prefix_caching
            config.scheduler_config.async_scheduling = async_scheduling
            os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = start_method

        @classmethod
        def import_kernels(cls):
            torch.ops._C.init_cpu_memory_env = lambda nodes: None
            torch.ops._C.causal_conv1d_update_cpu_vec = update_convolution
            torch.ops._C.prepack_moe_weight = lambda weight, output, isa: output.copy_(weight)
            torch.ops._C.cpu_fused_moe = run_experts

        @classmethod
        def update_block_size_for_backend(cls, config):
            from vllm import _cpu_ops
            from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend
            from vllm.v1.kv_cache_layout import KVCacheLayout

            # Unlike vLLM's kernels, those below accept any block stride.
            if "KVKEEP_TEST_LAYER_MAJOR_ONLY" not in os.environ:
                layouts = (KVCacheLayout.LBHNC, KVCacheLayout.BLHNC)
                CPUAttentionBackend.supported_kv_cache_layouts = classmethod(lambda _: layouts)
            vars(_cpu_ops).update(_KERNELS)
            if config.model_config.use_mla:
                from vllm.v1.attention.backends.mla.cpu_mla import CPUMLAImpl

                CPUMLAImpl.do_kv_cache_update = store_latents
            if config.model_config.is_moe:
                from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

                CpuCommunicator.all_gatherv = gather_rows
                CpuCommunicator.reduce_scatterv = reduce_and_scatter_rows
            super().update_block_size_for_backend(config)

    return Platform


_KERNELS = {"cpu_attn_get_scheduler_metadata": lambda **keywords: None}


def register_kernel(function):
    _KERNELS[function.__name__] = function
    return function


def iterate_requests(requests, starts):
    """Yields (batch index, row of the request's state, slice of its tokens in the batch)."""
    bounds = itertools.pairwise(starts.tolist())
    for i, (row, (begin, end)) in enumerate(zip(requests.tolist(), bounds, strict=False)):
        yield i, row, slice(begin, end)


@register_kernel
def cpu_attn_reshape_and_cache(key, value, keys, values, slots, isa, **scales):
    # As in vLLM's kernels, a negative slot is padding, as are all slots of a dummy batch.
    key, value, slots = (x[slots >= 0] for x in (key, value, slots))
    blocks, rows = slots // keys.shape[2], slots % keys.shape[2]
    keys[blocks, :, rows], values[blocks, :, rows] = key, value


@register_kernel
def cpu_attention_with_kv_cache(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **options
):
    for i, length, span in iterate_requests(seq_lens, query_start_loc):
        blocks = block_table[i, : -(-length // key_cache.shape[2])]
        k, v = (
            x[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for x in (key_cache, value_cache)
        )
        columns = torch.arange(length)
        distance = columns[span.start - span.stop :, None] - columns
        window = options["sliding_window"] if options["sliding_window"] > 0 else length
        output[span] = torch.nn.functional.scaled_dot_product_attention(
            *(x[None] for x in (query[span].transpose(0, 1), k, v)),
            attn_mask=(distance >= 0) & (distance < window),
            scale=scale,
            enable_gqa=True,
        )[0].transpose(0, 1)


def store_latents(implementation, latents, rotated_keys, cache, slots, *options, **scales):
    if cache.numel():
        rows = torch.cat([latents, rotated_keys.squeeze(1)], -1)
        cache[slots // cache.shape[1], slots % cache.shape[1]] = rows


@register_kernel
def mla_decode_kvcache_cpu(out, query, cache, scale, block_tables, lengths):
    for i, length in enumerate(lengths.tolist()):
        rows = cache[block_tables[i, : -(-length // cache.shape[1])]].flatten(0, 1)[:length]
        out[i] = (query[i] @ rows.T * scale).softmax(-1) @ rows[:, : out.shape[-1]]


def update_convolution(x, states, weight, bias, activation, indices, *options):
    assert bias is None and activation is None
    inputs = torch.cat([states[indices], x[..., None]], -1)
    states[indices] = inputs[..., 1:]
    return (inputs * weight).sum(-1)


def run_experts(out, x, w13, w2, w13_bias, w2_bias, weights, ids, skip_weighted, activation, isa):
    assert (w13_bias, w2_bias, skip_weighted, activation) == (None, None, False, "silu")
    gate, up = torch.einsum("tkoi,ti->tko", w13[ids], x).chunk(2, -1)
    hidden = torch.nn.functional.silu(gate) * up
    out.copy_(torch.einsum("tkoi,tki,tk->to", w2[ids], hidden, weights))


def gather_rows(communicator, tensors, dim, sizes):
    assert dim == 0
    tensors_by_rank = [None] * len(sizes)
    torch.distributed.all_gather_object(tensors_by_rank, tensors, communicator.cpu_group)
    return [torch.cat(parts) for parts in zip(*tensors_by_rank, strict=True)]


def reduce_and_scatter_rows(communicator, tensor, dim, sizes):
    return communicator.all_reduce(tensor.clone()).split(sizes, dim)[communicator.rank_in_group]


@register_kernel
def gather_block_table_cpu(tables, out, requests, counts, rows):
    for i, row in enumerate(requests.tolist()):
        out[i, : counts[row]] = tables[row, : counts[row]]


@register_kernel
def compute_slot_mapping_cpu(tables, slots, requests, starts, positions, size, enabled, padding):
    slots.fill_(padding)
    for _, row, span in iterate_requests(requests, starts):
        slots[span] = tables[row, positions[span] // size] * size + positions[span] % size


@register_kernel
def prepare_prefill_inputs_cpu(ids, next_ids, requests, starts, tokens, prefill, computed):
    for _, row, span in iterate_requests(requests, starts):
        if computed[row] < prefill[row]:
            ids[span] = tokens[row, computed[row] : computed[row] + span.stop - span.start]


@register_kernel
def prepare_pos_seq_lens_cpu(requests, starts, computed, positions, lengths):
    lengths.zero_()
    for i, row, span in iterate_requests(requests, starts):
        lengths[i] = computed[row] + span.stop - span.start
        positions[span] = torch.arange(computed[row], lengths[i])


@register_kernel
def combine_sampled_and_draft_tokens_cpu(ids, requests, last, starts, lengths, prefill, *drafts):
    for i, row, span in iterate_requests(requests, starts):
        if lengths[i] > prefill[row]:
            ids[span.stop - 1] = last[row]
    return starts[1 : len(requests) + 1].long() - 1


@register_kernel
def gumbel_sample_cpu(logits, requests, temperatures, *options):
    assert not temperatures[requests].any()
    return logits.argmax(-1)


@register_kernel
def post_update_cpu(
    requests, computed, last, bins, sampled, counts, rejected, starts, tokens, total
):
    for i, row in enumerate(requests.tolist()):
        if row < 0:
            continue
        if counts[i]:
            last[row] = tokens[row, total[row]] = sampled[i, 0]
            total[row] += 1
        if starts is not None:
            computed[row] += starts[i + 1] - starts[i]
