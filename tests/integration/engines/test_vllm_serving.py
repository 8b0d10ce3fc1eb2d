"""A real vLLM engine returns the same completions with and without the connector."""

import importlib.util
import json
import os
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support.daemon.process import Daemon
from support.engines import vllm_engines
from support.engines.vllm_engines import (
    BLOCK_TOKENS,
    Engine,
    make_connector_config,
    make_prompt,
    save_adapter,
    save_model,
)
from support.engines.vllm_server import Server
from support.paths import ROOT
from support.waiting import wait_until

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")

slow_test = pytest.mark.skipif(
    not os.environ.get("KVKEEP_VLLM_LONG"), reason="needs KVKEEP_VLLM_LONG=1"
)

FULL_HIT_TOKENS = 150 // BLOCK_TOKENS * BLOCK_TOKENS
MULTIPROCESS_ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "1",
    "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
}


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


@pytest.fixture
def engine(model, daemon):
    """An engine with async scheduling and no prefix cache, so every hit comes from the pool."""
    arguments = {"enable_prefix_caching": False, "async_scheduling": True}
    with Engine(model, make_connector_config(daemon), **arguments) as started_instance:
        assert started_instance.call_function_in_process(get_max_steps_in_flight) == 2
        yield started_instance


def get_max_steps_in_flight(llm):
    return llm.llm_engine.vllm_config.max_concurrent_batches


def measure_hit(engine, reference, tokens, **keywords):
    """Asserts that the completion equals `reference`'s, and returns its number of cached tokens."""
    completion = engine.generate(tokens, **keywords)
    assert completion.is_close_to(reference.generate(tokens, **keywords))
    return completion.cached


def test_second_replica_and_restarted_engine_hit(model, reference, daemon, tmp_path):
    prompts = [
        make_prompt(1),
        make_prompt(2, 4 * BLOCK_TOKENS),
        make_prompt(1)[:70] + make_prompt(3, 300),
        make_prompt(4, 5),
    ]
    expected = reference.generate(*prompts)

    def measure_hits(engine):
        completions = engine.generate(*prompts)
        assert all(map(vllm_engines.Completion.is_close_to, completions, expected))
        return [completion.cached for completion in completions]

    with Engine(model, make_connector_config(daemon)) as first:
        assert measure_hit(first, reference, prompts[0]) == 0
        measure_hits(first)
        # The `second` engine reads the same weights from another directory.
        with Engine(
            shutil.copytree(model, tmp_path / "copy"), make_connector_config(daemon)
        ) as second:
            assert measure_hits(second) == [FULL_HIT_TOKENS, 3 * BLOCK_TOKENS, 11 * BLOCK_TOKENS, 0]
    with Engine(model, make_connector_config(daemon)) as restarted:
        # The second prompt hits its first blocks in vLLM's own cache, and later blocks in the pool.
        assert measure_hit(restarted, reference, prompts[0][:70]) == 2 * BLOCK_TOKENS
        assert measure_hit(restarted, reference, prompts[2]) == 11 * BLOCK_TOKENS
    pool = daemon.connect().pool("vllm")
    wait_until(lambda: (stats := pool.stats()).held + stats.quarantined + stats.leased_pages == 0)


def test_producer_only_saves_and_consumer_only_loads(model, reference, daemon):
    cases = [("kv_producer", [1, 1], [0, 0]), ("kv_consumer", [1, 2, 2], [FULL_HIT_TOKENS, 0, 0])]
    for role, seeds, hits in cases:
        config = {**make_connector_config(daemon), "kv_role": role}
        with Engine(model, config, enable_prefix_caching=False) as engine:
            assert [measure_hit(engine, reference, make_prompt(seed)) for seed in seeds] == hits


def test_next_turn_hits_generated_tokens(engine, reference):
    reply = engine.generate(make_prompt(1), count=75).tokens
    # The second request reuses the first request's blocks in the step that saves them.
    engine.generate(make_prompt(2))
    # The last token of the reply was never an input.
    assert measure_hit(engine, reference, make_prompt(1) + reply + make_prompt(3, 40)) == 150 + 74


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_preemption_with_undersized_pool_matches_reference(
    model, reference, daemon, async_scheduling
):
    prompts = [make_prompt(i % 3, 70) + make_prompt(10 + i, 10 * i + 5) for i in range(10)]
    expected = reference.generate(*prompts, count=70)
    limits = {"max_model_len": 256, "num_gpu_blocks_override": 14, "disable_log_stats": False}
    with Engine(
        model,
        make_connector_config(daemon, size="480KiB"),
        async_scheduling=async_scheduling,
        **limits,
    ) as engine:
        for _ in range(2):
            completions = engine.generate(*prompts, count=70)
            assert all(map(vllm_engines.Completion.is_close_to, completions, expected))
        counts = engine.call_function_in_process(read_counters)
    assert counts["vllm:num_preemptions"] > 0 and counts["vllm:external_prefix_cache_hits"] > 0
    assert daemon.connect().pool("vllm").stats().evicted_pages > 0


def test_prefix_loads_from_disk_after_daemon_restart(model, reference, daemon, tmp_path):
    config = make_connector_config(
        daemon, pool_options={"disk_size": "64MiB", "disk_dir": str(tmp_path)}
    )
    with Engine(model, config) as engine:
        engine.generate(make_prompt(1))
    daemon.connect().pool("vllm").sync()
    daemon.stop()
    daemon.start()
    with Engine(model, config) as engine:
        assert measure_hit(engine, reference, make_prompt(1)) == FULL_HIT_TOKENS


def read_counters(llm):
    return {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}


def wait_for_full_hit(engine, reference, tokens):
    return wait_until(lambda: measure_hit(engine, reference, tokens), 120) == FULL_HIT_TOKENS


def test_serving_survives_daemon_exit_and_reconnects(model, reference, daemon):
    daemon.stop()
    with Engine(model, make_connector_config(daemon), enable_prefix_caching=False) as engine:
        for stop_signal in (signal.SIGKILL, signal.SIGTERM):
            assert [measure_hit(engine, reference, make_prompt(1)) for _ in range(2)] == [0, 0]
            daemon.start()
            assert wait_for_full_hit(engine, reference, make_prompt(1))
            os.kill(daemon.pid, signal.SIGKILL)  # The keeper retains the pool.
            assert measure_hit(engine, reference, make_prompt(1)) == FULL_HIT_TOKENS
            server = daemon.pid
            daemon.stop(stop_signal)
            wait_until(lambda server=server: has_exited(server))
        assert measure_hit(engine, reference, make_prompt(1)) == 0


def has_exited(pid):
    import psutil

    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_serving_survives_hung_daemon(model, reference, daemon):
    with Engine(
        model, make_connector_config(daemon, timeout=1), enable_prefix_caching=False
    ) as engine:
        assert wait_for_full_hit(engine, reference, make_prompt(1))
        server = daemon.pid
        os.kill(server, signal.SIGSTOP)
        try:
            assert [measure_hit(engine, reference, make_prompt(1)) for _ in range(2)] == [0, 0]
        finally:
            os.kill(server, signal.SIGCONT)
        assert wait_for_full_hit(engine, reference, make_prompt(1))


def inject_action_before_hook(llm, hook, action, *arguments):
    """Calls `action` once, just before the connector's `hook`."""
    from kvkeep.vllm import KvkeepConnector

    original = getattr(KvkeepConnector, hook)

    def run_action_and_hook(*hook_arguments, **keywords):
        setattr(KvkeepConnector, hook, original)
        action(*arguments)
        return original(*hook_arguments, **keywords)

    setattr(KvkeepConnector, hook, run_action_and_hook)


def kill_daemon(keeper_pid, stop_signal):
    os.kill(keeper_pid, stop_signal)
    wait_until(lambda: has_exited(keeper_pid))


def test_serving_survives_daemon_exit_during_transfer(engine, reference, daemon):
    for hook in ("build_connector_meta", "start_load_kv", "wait_for_save"):
        for stop_signal in (signal.SIGKILL, signal.SIGTERM):
            assert wait_for_full_hit(engine, reference, make_prompt(1))
            engine.generate(make_prompt(2, 900), count=1)  # Overwrites all stale blocks.
            engine.call_function_in_process(
                inject_action_before_hook, hook, kill_daemon, daemon.process.pid, stop_signal
            )
            measure_hit(engine, reference, make_prompt(1) + make_prompt(3, 60))
            assert daemon.process.poll() is not None
            daemon.start()


def detach_rank():
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    get_kv_transfer_group()._worker._session.reconnect()


def fail_next_load(llm):
    """Makes the first rank detach its worker between the next lookup and its load."""
    llm.llm_engine.model_executor.collective_rpc(inject_detach)


def inject_detach(worker):
    if worker.rank == 0:
        inject_action_before_hook(None, "start_load_kv", detach_rank)


def test_blocks_computed_after_failed_load_are_not_saved(engine, reference):
    longer = make_prompt(1) + make_prompt(3, 60)
    engine.generate(make_prompt(1))
    engine.generate(make_prompt(2, 900), count=1)
    engine.call_function_in_process(fail_next_load)
    measure_hit(engine, reference, longer)
    wait_until(lambda: measure_hit(engine, reference, longer) == 6 * BLOCK_TOKENS, 120)


def test_different_weights_settings_and_salts_miss(daemon, tmp_path):
    def measure_hits(**arguments):
        with Engine(
            tmp_path, make_connector_config(daemon), enable_prefix_caching=False, **arguments
        ) as item:
            return [item.generate(make_prompt(1)).cached for _ in range(2)]

    save_model(tmp_path, seed=1)
    assert measure_hits(max_model_len=160) == [0, FULL_HIT_TOKENS]
    assert measure_hits() == [0, FULL_HIT_TOKENS]
    assert measure_hits(dtype="bfloat16") == [0, FULL_HIT_TOKENS]
    assert measure_hits(hf_overrides={"rms_norm_eps": 0.1}) == [0, FULL_HIT_TOKENS]
    assert measure_hits() == [FULL_HIT_TOKENS, FULL_HIT_TOKENS]
    save_model(tmp_path, seed=2)  # Changes the weights, but not the path or config.json.
    with Engine(tmp_path, make_connector_config(daemon), enable_prefix_caching=False) as engine:
        salts = [None, "a", "b", "a", None]
        prompts = [{"prompt_token_ids": make_prompt(1), "cache_salt": salt} for salt in salts]
        assert [engine.generate(item).cached for item in prompts] == [
            0,
            0,
            0,
            FULL_HIT_TOKENS,
            FULL_HIT_TOKENS,
        ]


def compute_layout_digests(llm):
    from vllm.config import set_current_vllm_config

    from kvkeep.vllm.scopes import compute_layout_digest

    config = llm.llm_engine.vllm_config
    name, layer = next(iter(config.compilation_config.static_forward_context.items()))
    layouts = []
    with set_current_vllm_config(config):
        for scale in (layer._k_scale, layer._v_scale, layer._q_scale):
            layouts.append(compute_layout_digest(config, {name: layer.kv_cache}))
            scale.fill_(2)
    return layouts


def test_scope_covers_fp8_scales(reference):
    assert len(set(reference.call_function_in_process(compute_layout_digests))) == 3


def change_weights(llm, variant, directory):
    from safetensors.torch import load_file

    tensors = load_file(directory / "model.safetensors")
    name = "model.embed_tokens.weight"
    if variant == "reload_weights":
        llm.collective_rpc(variant, kwargs={"weights_path": str(directory)})
    elif variant == "load_weights":
        llm.apply_model(lambda model: model.load_weights(tensors.items()))
    elif variant == "copy_":
        llm.apply_model(lambda model: model.get_parameter(name).copy_(tensors[name]))
    else:
        llm.apply_model(lambda model: model.get_parameter(name).data.copy_(tensors[name]))
        assert variant == "data" or llm.reset_prefix_cache(
            reset_connector=variant == "reset_connector"
        )


def test_replaced_weights_neither_hit_nor_corrupt_old_scope(model, reference, daemon, tmp_path):
    from safetensors.numpy import load_file, save_file

    tuned = shutil.copytree(model, tmp_path / "tuned")
    tensors = load_file(tuned / "model.safetensors")
    tensors["model.embed_tokens.weight"] = -tensors["model.embed_tokens.weight"]
    save_file(tensors, tuned / "model.safetensors")
    variants = ["reload_weights", "load_weights", "copy_", "data", "reset", "reset_connector"]
    arguments = {"enable_prefix_caching": False, "async_scheduling": True}
    with (
        Engine(model, make_connector_config(daemon), **arguments) as engine,
        Engine(tuned, **arguments) as tuned_engine,
    ):
        for i, variant in enumerate(variants):
            assert wait_for_full_hit(engine, tuned_engine if i % 2 else reference, make_prompt(1))
            engine.call_function_in_process(change_weights, variant, model if i % 2 else tuned)
            measure_hit(
                engine, reference if i % 2 else tuned_engine, make_prompt(1) + make_prompt(2, 60)
            )
    with Engine(model, make_connector_config(daemon)) as replica:
        assert (
            measure_hit(replica, reference, make_prompt(1) + make_prompt(2, 60)) == FULL_HIT_TOKENS
        )


def negate_embedding_elements(model):
    """Negates elements of one embedding row that parameter sampling does not read."""
    model.get_parameter("model.embed_tokens.weight").data[make_prompt(1)[0], 1:8].neg_()


def modify_weight_elements(llm, through_rpc):
    if through_rpc:
        llm.apply_model(negate_embedding_elements)
    else:
        negate_embedding_elements(llm.llm_engine.model_executor.driver_worker.get_model())


@pytest.mark.parametrize("is_multiprocess", [False, True])
def test_sparse_write_without_reset_shares_nothing(model, reference, daemon, is_multiprocess):
    environment = MULTIPROCESS_ENVIRONMENT if is_multiprocess else {}
    with Engine(
        model, make_connector_config(daemon), environment, enable_prefix_caching=False
    ) as engine:
        assert [measure_hit(engine, reference, make_prompt(1)) for _ in range(2)] == [
            0,
            FULL_HIT_TOKENS,
        ]
        engine.call_function_in_process(modify_weight_elements, is_multiprocess)
        # `short_prompt` is shorter than a block, so no copy runs until the weight is restored.
        short_prompt = [make_prompt(1)[0], *make_prompt(5, 9)]
        reply = engine.generate(short_prompt, count=40).tokens
        engine.call_function_in_process(modify_weight_elements, is_multiprocess)
        assert measure_hit(engine, reference, short_prompt + reply) == 0
        assert [measure_hit(engine, reference, make_prompt(1)) for _ in range(2)] == [
            0,
            FULL_HIT_TOKENS,
        ]
        expected = engine.generate(make_prompt(1))
        engine.call_function_in_process(modify_weight_elements, is_multiprocess)
        first, second = (engine.generate(make_prompt(1)) for _ in range(2))
        assert first.is_close_to(second) and not first.is_close_to(expected)


def modify_weights_from_thread(worker):
    """Makes another thread write the weights during the next step, after every earlier check."""

    def run_thread():
        with ThreadPoolExecutor() as executor:
            executor.submit(negate_embedding_elements, worker.get_model()).result()

    inject_action_before_hook(None, "handle_preemptions", run_thread)


def call_in_ranks(llm, function):
    llm.collective_rpc(function)


def test_blocks_computed_after_background_write_are_not_published(model, reference, daemon):
    with Engine(model, make_connector_config(daemon), MULTIPROCESS_ENVIRONMENT) as engine:
        engine.generate(make_prompt(2))
        engine.call_function_in_process(call_in_ranks, modify_weights_from_thread)
        assert not engine.generate(make_prompt(1)).is_close_to(reference.generate(make_prompt(1)))
        with Engine(model, make_connector_config(daemon)) as replica:
            hits = [measure_hit(replica, reference, make_prompt(seed)) for seed in (1, 2)]
    assert hits == [0, FULL_HIT_TOKENS]


def start_second_engine(llm, model, arguments):
    """Returns the cached tokens in a multiprocess engine that this connected process starts."""
    import vllm

    os.environ.update(MULTIPROCESS_ENVIRONMENT)
    second = vllm.LLM(model, skip_tokenizer_init=True, **arguments)
    (output,) = second.generate(
        {"prompt_token_ids": make_prompt(1)}, vllm.SamplingParams(temperature=0)
    )
    return output.num_cached_tokens


@slow_test
def test_connected_process_can_start_engine_core(model, daemon, engine):
    engine.generate(make_prompt(1))
    arguments = {
        **vllm_engines.ENGINE_ARGUMENTS,
        "kv_transfer_config": make_connector_config(daemon),
    }
    assert (
        engine.call_function_in_process(start_second_engine, str(model), arguments)
        == FULL_HIT_TOKENS
    )


def test_prefix_lm_neither_loads_nor_saves(daemon, tmp_path):
    vllm_engines.make_text_config(
        "hrm_text", H_cycles=1, L_cycles=1, architectures=["HrmTextForCausalLM"]
    ).save_pretrained(tmp_path)
    with Engine(
        tmp_path, make_connector_config(daemon, weights="random"), load_format="dummy"
    ) as engine:
        assert [engine.generate(make_prompt(1)).cached for _ in range(2)] == [0, 0]
    assert daemon.connect().pool("vllm").stats().cached == 0


def find_reason_with_model_hook(llm, disables_prefix_caching):
    from vllm.model_executor.models.config import VerifyAndUpdateConfig, register_model_config

    from kvkeep.vllm.prefix_caching import find_uncacheable_reason

    class Hook(VerifyAndUpdateConfig):
        @staticmethod
        def verify_and_update_config(config):
            config.cache_config.enable_prefix_caching &= not disables_prefix_caching

    config = llm.llm_engine.vllm_config
    register_model_config(config.model_config.architecture, Hook)
    cache = llm.llm_engine.engine_core.engine_core.scheduler.kv_cache_config
    reason = find_uncacheable_reason(config, cache, [])
    assert not config.cache_config.enable_prefix_caching
    return reason


def test_model_hook_that_disables_prefix_caching_is_detected(reference):
    assert reference.call_function_in_process(find_reason_with_model_hook, False) is None
    assert "turns prefix caching off for Llama" in reference.call_function_in_process(
        find_reason_with_model_hook, True
    )


def replace_adapters(llm, path_of_2, path_of_3):
    """Swaps the weights of adapters 2 and 3 in two ways, and preloads adapter 4."""
    from vllm.lora.request import LoRARequest

    # The frontend does not see these calls, so it still accepts requests with the old paths.
    engine = llm.llm_engine.engine_core
    assert engine.add_lora(LoRARequest("b", 2, path_of_3, load_inplace=True))
    engine.remove_lora(3)
    assert engine.add_lora(LoRARequest("copy", 3, path_of_2))
    assert engine.add_lora(LoRARequest("preloaded", 4, path_of_3))


def test_lora_adapters_are_identified_by_contents(model, daemon, tmp_path):
    a, b = save_adapter(tmp_path / "a", 1), save_adapter(tmp_path / "b", 2)
    copy_of_a = str(shutil.copytree(a, tmp_path / "copy"))
    arguments = {"enable_lora": True, "enable_prefix_caching": False, "dtype": "float16"}
    with Engine(model, make_connector_config(daemon), **arguments) as engine:
        loras = [None, ("a", 1, a), ("b", 2, b), ("copy", 3, copy_of_a)]
        base, with_a, with_b, again = (engine.generate(make_prompt(1), lora=lora) for lora in loras)
        assert [completion.cached for completion in (base, with_a, with_b, again)] == [
            0,
            0,
            0,
            FULL_HIT_TOKENS,
        ]
        assert base.tokens != with_a.tokens == again.tokens != with_b.tokens
        # vLLM keeps using the weights that it has loaded, which no longer match the files.
        save_adapter(tmp_path / "a", 3)
        assert [engine.generate(make_prompt(1), lora=loras[1]).cached for _ in range(2)] == [0, 0]
        # Each of these ids now has other weights than the path in its requests.
        engine.call_function_in_process(replace_adapters, b, copy_of_a)
        for seed, lora in enumerate([loras[2], loras[3], ("preloaded", 4, b)], start=2):
            assert engine.generate(make_prompt(1), lora=lora).cached == 0
            engine.generate(make_prompt(seed), lora=lora)
    with Engine(model, make_connector_config(daemon), **arguments) as engine:
        assert [engine.generate(make_prompt(1), lora=lora).cached for lora in loras[1:3]] == [
            0,
            FULL_HIT_TOKENS,
        ]
        for seed, lora in enumerate([loras[2], loras[3], loras[2]], start=2):
            assert engine.generate(make_prompt(seed), lora=lora).cached == 0


def make_image_prompt(seed, **fields):
    from PIL import Image

    pixels = np.random.default_rng(seed).integers(0, 256, (32, 32, 3), np.uint8)
    text = " ".join(map(str, [*make_prompt(1, 40), "<image>", *make_prompt(2, 46)]))
    return {"prompt": text, "multi_modal_data": {"image": Image.fromarray(pixels)}, **fields}


@slow_test
def test_images_are_identified_by_contents_despite_uuid(daemon, tmp_path):
    model = vllm_engines.save_image_model(tmp_path)
    arguments = {"skip_tokenizer_init": False, "enable_prefix_caching": False}
    uuid_fields = {
        "multi_modal_uuids": {"image": ["photo"]},
        "mm_processor_kwargs": {"do_resize": True},
    }
    with Engine(model, make_connector_config(daemon), **arguments) as engine:
        first, other, again = (engine.generate(make_image_prompt(seed)) for seed in (1, 2, 1))
        assert (first.cached, other.cached, again.cached) == (0, BLOCK_TOKENS, FULL_HIT_TOKENS)
        assert again.is_close_to(first) and not other.is_close_to(first)
        assert [engine.generate(make_image_prompt(3, **uuid_fields)).cached for _ in range(2)] == [
            BLOCK_TOKENS,
            FULL_HIT_TOKENS,
        ]
    with Engine(model, make_connector_config(daemon), **arguments) as engine:
        assert engine.generate(make_image_prompt(2, **uuid_fields)).is_close_to(other)
    # Without a processor cache, the scheduler hashes the new image but vLLM encodes the old one.
    arguments = {"skip_tokenizer_init": False, "mm_processor_cache_gb": 0}
    with Engine(model, make_connector_config(daemon), **arguments) as engine:
        assert engine.generate(make_image_prompt(1, **uuid_fields)).is_close_to(first)
        assert engine.generate(make_image_prompt(2, **uuid_fields)).is_close_to(first)
    with Engine(model, make_connector_config(daemon), **arguments) as engine:
        assert engine.generate(make_image_prompt(2, **uuid_fields)).is_close_to(other)


@slow_test
def test_sliding_window_model_saves_only_resident_blocks(daemon, tmp_path):
    model = save_model(tmp_path, family="mistral", sliding_window=40)
    arguments = {"enable_prefix_caching": False, "max_num_batched_tokens": 256}
    with (
        Engine(model, make_connector_config(daemon), **arguments) as engine,
        Engine(model) as reference,
    ):
        assert [measure_hit(engine, reference, make_prompt(1), count=80) for _ in range(2)] == [
            0,
            FULL_HIT_TOKENS,
        ]
        # Blocks that left the window before the prompt's last chunk cannot be saved.
        assert [measure_hit(engine, reference, make_prompt(2, 600)) for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("kind", ["tensor_parallel_size", "pipeline_parallel_size"])
@slow_test
def test_each_rank_has_one_shard(model, reference, daemon, kind):
    with Engine(
        model, make_connector_config(daemon), enable_prefix_caching=False, **{kind: 2}
    ) as engine:
        assert measure_hit(engine, reference, make_prompt(1)) == 0
        engine.generate(make_prompt(2, 900), count=1)
        assert measure_hit(engine, reference, make_prompt(1)) == FULL_HIT_TOKENS
        assert daemon.connect().pool("vllm").shards == 2
        engine.call_function_in_process(fail_next_load)
        longer = make_prompt(1) + make_prompt(3, 300)
        measure_hit(engine, reference, longer)
        wait_until(lambda: measure_hit(engine, reference, longer) == 14 * BLOCK_TOKENS, 120)


@slow_test
def test_startup_errors_name_their_cause(model, daemon):
    daemon.connect().create_pool("other", model / "config.json", size="1MiB")
    connector_list = {"connectors": [make_connector_config(daemon)]}
    multi_connector = {
        **make_connector_config(daemon),
        "kv_connector": "MultiConnector",
        "kv_connector_module_path": None,
    }
    for cause, config, arguments in [
        ("no option 'sise'", make_connector_config(daemon, sise="1GiB"), {}),
        (
            "16 tokens per page, but this engine requires 32",
            make_connector_config(daemon, pool="other"),
            {},
        ),
        ("lots", make_connector_config(daemon, size="lots"), {}),
        ("load format is dummy", make_connector_config(daemon), {"load_format": "dummy"}),
        ("pooling", make_connector_config(daemon), {"runner": "pooling", "convert": "embed"}),
        ("MultiConnector", {**multi_connector, "kv_connector_extra_config": connector_list}, {}),
    ]:
        with pytest.raises(RuntimeError, match=cause):
            Engine(model, config, **arguments).kill()


@slow_test
def test_documented_server_hits_prompt_of_killed_engine(daemon):
    name, prompt = "HuggingFaceTB/SmolLM2-135M-Instruct", make_prompt(1)
    manual = (ROOT / "docs/guides/vllm-connector.md").read_text()
    config = json.loads(re.search(r"--kv-transfer-config '(.*?)'", manual, re.DOTALL)[1])
    config["kv_connector_extra_config"] |= make_connector_config(daemon)[
        "kv_connector_extra_config"
    ]
    with Engine(name, config, skip_tokenizer_init=False) as engine:
        cold = engine.generate(prompt)
    with Server(name, kv_transfer_config=config) as server:
        warm = server.generate(prompt)
    assert (cold.cached, warm.cached) == (0, FULL_HIT_TOKENS) and warm.is_close_to(cold)
