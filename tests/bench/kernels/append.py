"""Benchmarks rotate-and-append against other libraries and a bare copy, with and without a GEMM."""

import math
from dataclasses import replace

import torch

import implementations
import timing
from timing import DEVICE, IncorrectResultError
from workloads import Shape, Workload

TOKENS = (1, 16, 64, 256, 1024, 4096, 16384)
COMPILED_TOKENS = (1, 64, 4096)  # torch.compile takes several seconds for each size.

GQA = Shape("GQA 32/8 x 128", 32, 8, 128, 128)
MLA_16 = Shape("MLA 16 heads", 16, 1, 576, 64, interleaved=True, mla=True)
MLA_128 = replace(MLA_16, name="MLA 128 heads", q_heads=128)
MAIN_SHAPES = [
    variant
    for shape in (GQA, MLA_16, MLA_128)
    for variant in (shape, replace(shape, name=f"{shape.name}, fp8", fp8=True))
]
MODEL_SHAPES = [
    Shape("Falcon-7B 71/1 x 64", 71, 1, 64, 64),
    Shape("Phi-2 32/32 x 80, rotary 32", 32, 32, 80, 32),
    Shape("GPT-NeoX-20B 64/64 x 96, rotary 24", 64, 64, 96, 24),
    Shape("Phi-3-mini 32/32 x 96", 32, 32, 96, 96),
    Shape("Phi-4-mini 24/8 x 128, rotary 96", 24, 8, 128, 96),
    Shape("GLM-4-9B 32/2 x 128, rotary 64", 32, 2, 128, 64, interleaved=True),
    Shape("GPT-J-6B 16/16 x 256, rotary 64", 16, 16, 256, 64, interleaved=True),
    Shape("Gemma-2-9B 16/8 x 256", 16, 8, 256, 256),
]


def _get_other_implementations(shape):
    return {"FlashInfer": implementations.get_flashinfer_implementations(shape)} | (
        {"SGLang": [implementations.append_with_sglang]} if shape == GQA else {}
    )


def _select_correct_implementations(context, workload, other_implementations):
    """Returns {(label, variant index): implementation} for the implementations that are correct.

    A failure of a kvkeep implementation raises; a failure of another library is only recorded.
    """
    correct = {}
    for name, implementation in implementations.KVKEEP_IMPLEMENTATIONS.items():
        workload.check_implementation(implementation)
        correct[name, 0] = implementation
    for name, variants in other_implementations.items():
        failures = []
        for variant_index, implementation in enumerate(variants):
            try:
                workload.check_implementation(implementation)
                correct[name, variant_index] = implementation
            except Exception as error:
                failures.append(error)
        if len(failures) == len(variants):
            context.record_failure(name, workload.shape.name, failures[0])
    return correct


def _select_fastest_variants(times):
    best = {}
    for (name, _), time in times.items():
        best[name] = min(best.get(name, time), time, key=lambda summary: summary["us"])
    return best


def _measure_shape(context, shape, tokens, other_implementations, ragged=False):
    read_bytes, write_bytes = tokens * shape.read_bytes, tokens * shape.write_bytes
    count = timing.choose_chain_length(read_bytes + write_bytes)
    layers = min(count, 1 + math.ceil(timing.REUSE_DISTANCE_BYTES / read_bytes))
    workload = Workload(shape, tokens, layers, ragged)
    launches = {
        key: lambda i, implementation=implementation: implementation(
            workload, workload.layers[i % layers]
        )
        for key, implementation in _select_correct_implementations(
            context, workload, other_implementations
        ).items()
    }
    copies = torch.zeros(layers, write_bytes, dtype=torch.uint8, device=DEVICE).unbind()

    def launch_baseline_copy(i):
        context.baselines.launch_baseline_copy(
            copies[i % layers], workload.layers[i % layers].packed, read_bytes
        )

    launch_baseline_copy(0)
    source = workload.layers[0].packed.view(torch.uint8).flatten()[:read_bytes]
    if not shape.fp8 and not torch.equal(copies[0], source):
        raise IncorrectResultError(f"the bare copy of {read_bytes} bytes differs from its source")
    return _select_fastest_variants(
        timing.measure_launches(launches | {("bare copy", 0): launch_baseline_copy}, count)
    )


def benchmark_main_shapes(context):
    for shape in MAIN_SHAPES:
        columns = {}
        for tokens in TOKENS:
            other_implementations = _get_other_implementations(shape)
            if shape == GQA and tokens in COMPILED_TOKENS and context.torch_compile:
                other_implementations["torch.compile"] = [implementations.append_with_torch_compile]
            columns[tokens] = _measure_shape(context, shape, tokens, other_implementations)
        yield f"{shape.name}, by tokens", columns


def benchmark_model_shapes(context):
    for shape in MODEL_SHAPES:
        columns = {
            t: _measure_shape(context, shape, t, _get_other_implementations(shape), ragged=True)
            for t in TOKENS
        }
        yield f"{shape.name}, ragged, by tokens", columns


def _measure_after_gemm(context, shape, tokens, layers=32, hidden_size=4096):
    """Measures the time that each implementation adds to a chain of projections.

    As in a model, all projections write to the same output buffer.
    """
    workload = Workload(shape, tokens, layers, shares_input=True)
    options = {"dtype": torch.bfloat16, "device": DEVICE}
    x = torch.randn(layers, tokens, hidden_size, **options) / hidden_size**0.5
    weights = torch.randn(layers, sum(shape.widths), hidden_size, **options)

    def run_projection(i):
        torch.mm(x[i], weights[i].T, out=workload.layers[i].packed)

    expected = []
    for i in range(layers):
        run_projection(i)
        expected.append(workload.compute_expected_outputs(i))
    graphs = {}
    for key, implementation in _select_correct_implementations(
        context, workload, _get_other_implementations(shape)
    ).items():
        q_outputs = []

        def run_layer(i, implementation=implementation, q_outputs=q_outputs):
            run_projection(i)
            q_outputs.append(implementation(workload, workload.layers[i]))

        graphs[key] = timing.capture_graph(run_layer, layers)
        if key[0] in implementations.KVKEEP_IMPLEMENTATIONS:
            # A launch that reads the shared buffer at the wrong time gets another layer's values.
            workload.fill_outputs_with_nan()
            graphs[key].replay()
            for i in range(layers):
                workload.check_layer(i, expected[i], q_outputs[i] if i == layers - 1 else None)

    copies = torch.empty(layers, tokens * shape.write_bytes, dtype=torch.uint8, device=DEVICE)

    def launch_baseline_copy(i):
        run_projection(i)
        context.baselines.launch_baseline_copy(
            copies[i], workload.layers[i].packed, tokens * shape.read_bytes
        )

    graphs["bare copy", 0] = timing.capture_graph(launch_baseline_copy, layers)
    samples = timing.replay_graphs(
        graphs | {"gemm_only": timing.capture_graph(run_projection, layers)}, layers, replays=21
    )
    gemm_samples = samples.pop("gemm_only")
    added = _select_fastest_variants(
        {
            key: timing.summarize_samples(total_samples - gemm_samples)
            for key, total_samples in samples.items()
        }
    )
    return added | {"GEMM only": timing.summarize_samples(gemm_samples)}


def benchmark_after_gemm(context):
    for shape in MAIN_SHAPES[:3]:
        columns = {tokens: _measure_after_gemm(context, shape, tokens) for tokens in TOKENS[:5]}
        yield f"{shape.name}, time added after a cuBLAS GEMM, by tokens", columns
