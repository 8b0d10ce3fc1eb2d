"""A real vLLM engine whose KV cache is a pool returns the same completions as plain vLLM."""

import importlib.util
import os
import shutil
import signal

import numpy as np
import pytest

from support.daemon.process import Daemon, stop_server
from support.engines import vllm_engines
from support.engines.vllm_engines import BLOCK_TOKENS, Engine, make_prompt, save_adapter, save_model
from support.waiting import wait_until

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")

slow_test = pytest.mark.skipif(
    not os.environ.get("KVKEEP_VLLM_LONG"), reason="needs KVKEEP_VLLM_LONG=1"
)

FULL_HIT_TOKENS = 150 // BLOCK_TOKENS * BLOCK_TOKENS
# A block has 3 layers of K and V, each with 2 heads of 32 floats.
PAGE_BYTES = 3 * 2 * 2 * 32 * 4 * BLOCK_TOKENS
# vLLM's default: the engine core has its own process, so it publishes without checking its weights.
CORE_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def reference(model):
    with Engine(model, enable_prefix_caching=False) as engine:
        yield engine


@pytest.fixture
def daemon():
    with Daemon() as started_instance:
        yield started_instance


def start_engine(model, daemon, options=(), **arguments):
    settings = {"runtime_dir": str(daemon.runtime_dir), "timeout": 60, **dict(options)}
    return Engine(model, additional_config={"kvkeep": settings}, **arguments)


def get_only_pool(daemon):
    client = daemon.connect()
    (name,) = client.pools()
    return client.pool(name)


def measure_hit(engine, reference, prompt, **keywords):
    """Asserts that the completion equals `reference`'s, and returns its number of cached tokens."""
    completion = engine.generate(prompt, **keywords)
    assert completion.is_close_to(reference.generate(prompt, **keywords))
    return completion.cached


def wait_until_unused(pool):
    """Waits until the engines hold only their spare pages, so their publications are applied."""
    wait_until(lambda: (x := pool.stats()).held + x.quarantined <= x.capacity // 16 and x.cached)


def has_zeroed_null_block(llm):
    return llm.collective_rpc(lambda w: not any(x[0].any() for x in w.model_runner.kv_caches))[0]


def test_restarted_engine_and_second_replica_hit(model, reference, daemon):
    prompts = [make_prompt(1), make_prompt(1)[:70] + make_prompt(3, 300), make_prompt(4, 5)]
    with start_engine(model, daemon, async_scheduling=True) as first:
        assert [measure_hit(first, reference, prompt) for prompt in prompts] == [0, 64, 0]
        pool = get_only_pool(daemon)
        assert (pool.info.page_bytes, pool.info.pages) == (PAGE_BYTES, (64 << 20) // PAGE_BYTES)
        wait_until_unused(pool)
    wait_until(lambda: pool.stats().held + pool.stats().quarantined == 0)
    cached_pages = pool.stats().cached
    # Later engines adopt the pool's size, and their warm-up must not change its pages.
    arguments = {
        "kv_cache_memory_bytes": 1 << 20,
        "worker_cls": "support.engines.vllm_workers.DraftingWorker",
    }
    with (
        start_engine(model, daemon, async_scheduling=False, **arguments) as second,
        start_engine(model, daemon, async_scheduling=True, **arguments) as third,
    ):
        assert second.call_function_in_process(has_zeroed_null_block)
        for engine in (second, third):
            hits = [measure_hit(engine, reference, prompt) for prompt in prompts]
            assert hits == [FULL_HIT_TOKENS, 11 * BLOCK_TOKENS, 0]
        wait_until(lambda: pool.stats().cached == cached_pages)


def generate_partially(llm, prompt, count):
    """Starts a long generation, and returns its first `count` tokens or a few more."""
    from vllm import SamplingParams

    parameters = SamplingParams(temperature=0, max_tokens=800, ignore_eos=True)
    llm.llm_engine.add_request("0", {"prompt_token_ids": prompt}, parameters)
    tokens = []
    while len(tokens) < count:
        for output in llm.llm_engine.step():
            tokens = list(output.outputs[0].token_ids)
    return tokens


def test_failover_recomputes_at_most_two_blocks(model, reference, daemon):
    arguments = {"environment": CORE_PROCESS, "async_scheduling": True}
    with start_engine(model, daemon) as survivor:
        with start_engine(model, daemon, **arguments) as killed:
            answer = killed.call_function_in_process(generate_partially, make_prompt(1), 120)
        resent_prompt = make_prompt(1) + answer
        assert len(resent_prompt) - measure_hit(survivor, reference, resent_prompt) <= 64


def count_preemptions(llm, prompts):
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    preempt_request, requests = scheduler._preempt_request, []
    scheduler._preempt_request = lambda *x, **y: requests.append(preempt_request(*x, **y))
    return vllm_engines.generate_completions(llm, prompts, count=70), len(requests)


def test_named_pool_with_preemption_and_a_hung_or_stopped_daemon(model, reference, daemon):
    pool = daemon.connect().create_pool(
        "named", page_bytes=PAGE_BYTES, page_tokens=BLOCK_TOKENS, pages=256
    )
    worker = pool.attach()
    memory = np.from_dlpack(worker.get_page_buffer())
    memory[1:] = 0xFF  # Another data type has left bytes that are NaN in this one.
    options = {"pool": "named", "timeout": 1}
    with start_engine(model, daemon, options, async_scheduling=True) as engine:
        measure_hit(engine, reference, make_prompt(0, 5))
        assert not any(0 < np.isnan(page.view(np.float32)).mean() < 1 for page in memory)
        del memory
        worker.detach()  # A takeover waits for every worker that has no lease.

        other_pages = pool.allocate_pages(240)
        prompts = [make_prompt(seed, 60) for seed in range(5)]
        completions, preemption_count = engine.call_function_in_process(count_preemptions, prompts)
        assert preemption_count > 0
        for completion, expected in zip(
            completions, reference.generate(*prompts, count=70), strict=True
        ):
            assert completion.is_close_to(expected)
        pool.release_pages(other_pages)
        measure_hit(engine, reference, make_prompt(9))

        with stop_server(daemon):
            for seed in range(10, 13):
                measure_hit(engine, reference, make_prompt(seed, 40))
        daemon.stop()
        assert measure_hit(engine, reference, make_prompt(1, 900)) == 0


def test_engine_without_a_daemon_serves_from_its_own_cache(model, reference, tmp_path):
    options = {"kvkeep": {"runtime_dir": str(tmp_path)}}
    with Engine(model, additional_config=options) as engine:
        hits = [measure_hit(engine, reference, make_prompt(1)) for _ in range(2)]
        assert hits == [0, FULL_HIT_TOKENS]


@pytest.mark.parametrize("kind", vllm_engines.MODEL_KINDS)
def test_model_kind_hits_from_a_new_engine(daemon, tmp_path, kind):
    model = save_model(tmp_path, **vllm_engines.MODEL_KINDS[kind])
    prompt = make_prompt(1, 129)
    with Engine(model) as plain:
        expected_cold, expected_warm = plain.generate(prompt), plain.generate(prompt)
    assert (expected_cold.cached, expected_warm.cached) == (0, 128)
    for expected in (expected_cold, expected_warm):
        with start_engine(model, daemon, async_scheduling=True) as engine:
            completion = engine.generate(prompt)
            assert completion.cached == expected.cached and completion.is_close_to(expected)
            wait_until_unused(get_only_pool(daemon))


def test_other_weights_and_adapters_share_the_pool_but_no_page(model, daemon, tmp_path):
    adapter = ("adapter", 1, save_adapter(tmp_path / "adapter", 1))
    arguments = {"enable_lora": True, "dtype": "float16"}

    def generate_twice(model):
        with start_engine(model, daemon, **arguments) as engine:
            completions = [engine.generate(make_prompt(1), lora=x) for x in (None, adapter)]
            wait_until_unused(get_only_pool(daemon))
        return completions

    base, adapted = generate_twice(model)
    assert (base.cached, adapted.cached) == (0, 0) and base.tokens != adapted.tokens
    hits = generate_twice(shutil.copytree(model, tmp_path / "copy"))
    assert [(x.cached, x.tokens) for x in hits] == [(128, base.tokens), (128, adapted.tokens)]
    # vLLM's hashes have only the adapter's name and path, which stay the same.
    save_adapter(tmp_path / "adapter", 2)
    assert [x.cached for x in generate_twice(model)] == [FULL_HIT_TOKENS, 0]
    assert [x.cached for x in generate_twice(save_model(tmp_path / "other", seed=1))] == [0, 0]


@slow_test
def test_images_are_identified_by_contents_despite_uuid(daemon, tmp_path):
    model = vllm_engines.save_image_model(tmp_path)

    def generate(seed):
        prompt = vllm_engines.make_image_prompt(seed, multi_modal_uuids={"image": ["photo"]})
        with start_engine(model, daemon, skip_tokenizer_init=False) as engine:
            completion = engine.generate(prompt)
            wait_until_unused(get_only_pool(daemon))
        return completion

    first, other, again = map(generate, (1, 2, 1))
    assert (first.cached, other.cached, again.cached) == (0, BLOCK_TOKENS, FULL_HIT_TOKENS)
    assert again.is_close_to(first) and not other.is_close_to(first)


def sleep_and_wake_up(llm):
    llm.sleep(level=1)
    llm.wake_up()


def scale_weights(llm):
    llm.apply_model(lambda model: [x.data.mul_(1.5) for x in model.parameters()] and None)


def test_weight_update_and_sleep_leave_the_shared_scope(model, reference, daemon):
    with start_engine(model, daemon) as changed, start_engine(model, daemon) as other:
        changed.generate(make_prompt(1))
        changed.call_function_in_process(scale_weights)
        assert [changed.generate(make_prompt(seed)).cached for seed in (1, 2)] == [0, 0]
        hits = [measure_hit(other, reference, make_prompt(seed)) for seed in (1, 2)]
        assert hits == [FULL_HIT_TOKENS, 0]
        other.call_function_in_process(sleep_and_wake_up)
        assert measure_hit(other, reference, make_prompt(1)) == 0


def get_process_ids(llm):
    return os.getpid(), llm.collective_rpc(lambda worker: os.getpid())


# The model's 3 layers give the pipeline stages different block sizes.
@pytest.mark.parametrize("kind", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_each_rank_has_one_shard(model, reference, daemon, kind):
    with start_engine(model, daemon, **{kind: 2}) as engine:
        assert measure_hit(engine, reference, make_prompt(1)) == 0
        pool = get_only_pool(daemon)
        assert pool.shards == 2
        wait_until_unused(pool)
        # A rank that outlives its scheduler can still write the scheduler's pages.
        scheduler_pid, rank_pids = engine.call_function_in_process(get_process_ids)
        os.kill(rank_pids[1], signal.SIGSTOP)
        try:
            os.kill(scheduler_pid, signal.SIGKILL)
            wait_until(lambda: pool.stats().held == 0)
            assert pool.stats().quarantined > 0
        finally:
            os.killpg(scheduler_pid, signal.SIGKILL)
    wait_until(lambda: pool.stats().quarantined == 0)
    with start_engine(model, daemon, async_scheduling=True, **{kind: 2}) as engine:
        assert measure_hit(engine, reference, make_prompt(1)) == FULL_HIT_TOKENS


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({"pool": "small"}, {}, f"has page_bytes 4096, but this engine requires {PAGE_BYTES}"),
        ({}, {"environment": {"KVKEEP_TEST_LAYER_MAJOR_ONLY": "1"}}, "supports only LBHNC"),
        ({}, {"load_format": "dummy"}, "cannot identify the weights"),
    ],
)
def test_unsupported_configuration_stops_with_the_cause(model, daemon, options, arguments, message):
    daemon.connect().create_pool("small", page_bytes=4096, pages=16)
    with pytest.raises(RuntimeError, match=message):
        start_engine(model, daemon, options, **arguments)
