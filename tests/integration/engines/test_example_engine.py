"""Compares the example engine, whose worker is another process, with transformers."""

import contextlib
import subprocess
import sys

import pytest

import kvkeep
from llama_engine.scheduler import Engine, Request
from support.engines.language_models import (
    create_small_model,
    download_smollm,
    load_smollm,
    make_random_tokens,
    torch,
)
from support.engines.transformers_adapter import on_cpu
from support.paths import ROOT
from support.waiting import wait_until

EXAMPLES = ROOT / "client" / "python" / "examples"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    model_directory, model = tmp_path_factory.mktemp("llama"), create_small_model()
    model.save_pretrained(model_directory)
    return model, model_directory


@pytest.fixture
def start_engine(daemon, monkeypatch):
    monkeypatch.setenv("KVKEEP_RUNTIME_DIR", str(daemon.runtime_dir))
    with contextlib.ExitStack() as stack:
        yield lambda *a, **k: stack.enter_context(contextlib.closing(Engine(*a, **k)))


def run_to_completion(engine):
    return [len(advanced) for advanced in engine.run()]


def assert_greedy_tokens(model, request, tolerance):
    """Asserts that each output token is within `tolerance` of transformers' largest logit."""
    assert request.done
    with torch.no_grad():
        logits = model(torch.tensor([request.prompt + request.output[:-1]])).logits[0]
    logits = logits[len(request.prompt) - 1 :]
    assert (logits.amax(1) - logits[range(len(logits)), request.output]).max() <= tolerance


@pytest.fixture
def precision(daemon):
    """(dtype, logit tolerance). A GPU uses bf16, which FlashInfer and the CUDA graphs require."""
    return ("fp32", 1e-4) if daemon.device == "cpu" else ("bf16", 0.2)


def test_batching_chunked_prefill_stop_tokens_and_preemption(
    make_pool, start_engine, llama, precision
):
    (model, model_directory), (dtype, tolerance) = llama, precision
    pool = make_pool(model_directory, dtype=dtype, pages=24)
    engine = start_engine(pool, model_directory, max_sequences=6, step_tokens=80)
    sizes = [(100, 60), (3, 1), (17, 90), (64, 40), (1, 70), (40, 50), (33, 5), (9, 30)]
    requests = [Request(make_random_tokens(n, n), new_tokens) for n, new_tokens in sizes]
    requests.append(Request(make_random_tokens(20), 99, stop_tokens=frozenset(range(0, 200, 7))))
    for request in requests[:4]:
        engine.submit(request)
    steps = engine.run()
    for _ in range(5):
        next(steps)
    for request in requests[4:]:
        engine.submit(request)
    assert max(map(len, steps)) >= 4
    for request in requests:
        assert_greedy_tokens(model, request, tolerance)
    assert [token % 7 for token in requests[-1].output].index(0) == len(requests[-1].output) - 1
    wait_until(lambda: pool.stats().held == 0)
    # Preempted requests were admitted more than once.
    assert pool.stats().queried_tokens > sum(len(request.prompt) for request in requests)

    for invalid_request in (Request([], 1), Request([1], 0), Request([200], 1), Request([1], 512)):
        with pytest.raises(ValueError, match="token"):
            engine.submit(invalid_request)
    engine.submit(Request(make_random_tokens(400), 1))
    with pytest.raises(kvkeep.OutOfPages):
        run_to_completion(engine)


def test_engines_share_system_prompt_that_survives_worker_crash(
    daemon, make_pool, start_engine, llama, precision
):
    (model, model_directory), (dtype, tolerance) = llama, precision
    pool, system_prompt = make_pool(model_directory, dtype=dtype), make_random_tokens(160)
    first, second = (
        start_engine(daemon.connect().pool(pool.name), model_directory, 4) for _ in range(2)
    )
    requests = [Request(system_prompt + make_random_tokens(4, seed), 12) for seed in (1, 2)]
    for engine, request in zip((first, second), requests, strict=True):
        engine.submit(request)
        steps = engine.run()
        next(steps), next(steps)
    assert [request.cached_tokens for request in requests] == [0, 160]
    assert pool.stats().held == 10 + 2

    run_to_completion(first)
    first.submit(Request(system_prompt, 99))
    next(first.run())
    first.process.kill()
    with pytest.raises((RuntimeError, OSError, kvkeep.Error)):
        run_to_completion(first)
    requests.append(second.submit(Request([*system_prompt, 7], 12)))
    run_to_completion(second)
    assert requests[2].cached_tokens == 160
    for request in requests:
        assert_greedy_tokens(model, request, tolerance)


@on_cpu
def test_command_matches_transformers_and_hits_on_second_run(daemon, client):
    model, tokenizer = load_smollm()
    prompts = ["The capital of France is", "One, two, three, four, five, six, seven, eight, nine,"]
    command = [
        sys.executable,
        "-m",
        "llama_engine",
        download_smollm(),
        *prompts,
        "--new-tokens",
        "10",
    ]
    command += ["--dtype", "fp32", "--size", "64MiB"]
    encoded = [tokenizer(prompt, return_tensors="pt") for prompt in prompts]
    completions = [
        model.generate(**inputs, max_new_tokens=10, do_sample=False)[0, len(inputs.input_ids[0]) :]
        for inputs in encoded
    ]
    for hits in ([0, 0], [0, 16]):
        result = subprocess.run(
            command, cwd=EXAMPLES, env=daemon.env, capture_output=True, text=True
        )
        assert result.stdout == "".join(
            f"[{hit} of {len(inputs.input_ids[0])} prompt tokens were cached]\n"
            f"{tokenizer.decode(completion, skip_special_tokens=True)}\n"
            for hit, inputs, completion in zip(hits, encoded, completions, strict=True)
        ), result.stderr
    (name,) = (name for name in client.pools() if name.startswith("llama-"))
    client.delete_pool(name, force=True)
