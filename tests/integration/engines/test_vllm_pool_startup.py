"""An engine finds, sizes and validates its pool, and checks the vLLM that it runs in."""

import dataclasses
import importlib.util

import pytest

from kvkeep.vllm.zero_copy.pool_selection import MemoryProfile, PageFormat, PoolSelector
from kvkeep.vllm.zero_copy.settings import Settings, extract_settings
from support.daemon.process import Daemon
from support.engines import vllm_engines

GIB = 1 << 30
FORMAT = PageFormat(page_bytes=4096, page_tokens=16, devices=("cpu",), description="bf16")


@pytest.fixture(scope="module")
def client():
    with Daemon() as daemon:
        yield daemon.connect()


@pytest.fixture(scope="module")
def vllm():
    if not importlib.util.find_spec("vllm"):
        pytest.skip("needs vLLM")
    return importlib.import_module("vllm")


@pytest.fixture(scope="module")
def model(vllm, tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    vllm_engines.make_text_config(architectures=["LlamaForCausalLM"]).save_pretrained(directory)
    return str(directory)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("yes", "must be true, false or a mapping"),
        ({"sise": 1}, "no option 'sise'"),
        ({"replicas": 0}, "replicas is 0"),
        ({"pool_options": {"shards": 2}}, "cannot have shards"),
        ({"size": 1, "pool_options": {"pages": 2}}, "cannot have size or pages"),
    ],
)
def test_invalid_setting_is_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        extract_settings({"kvkeep": options})


def test_default_pool_name_separates_page_formats():
    changes = [{}, {"page_bytes": 16}, {"devices": ("cpu", "cpu")}, {"description": "fp16"}]
    assert len({dataclasses.replace(FORMAT, **x).make_pool_name() for x in changes}) == 4


@pytest.mark.parametrize(
    ("replica_count", "missing_gib", "expected_gib"),
    [(1, -5, 55), (2, -5, 36), (3, -5, 17), (2, 12, 36), (1, 12, 42)],
)
def test_default_size_leaves_room_for_replicas_and_other_processes(
    replica_count, missing_gib, expected_gib
):
    profile = MemoryProfile(55 * GIB, engine_bytes=18 * GIB, missing_bytes=missing_gib * GIB)
    assert profile.compute_cache_bytes(replica_count) == expected_gib * GIB


def test_idle_pool_that_fills_the_device_is_named(client):
    pool = PoolSelector(client, Settings(pool="stale", size="1MiB"), FORMAT).create_pool()
    selector = PoolSelector(client, Settings(), FORMAT)
    profiles = [MemoryProfile(55 * GIB, engine_bytes=18 * GIB, missing_bytes=50 * GIB)]
    with pytest.raises(ValueError, match=r"50.0 GiB .* stale \(0.0 GiB\).*kvkeep pool delete"):
        selector.compute_pool_bytes(profiles)
    worker = pool.attach()
    assert selector.compute_pool_bytes(profiles) == [4 * GIB]
    worker.detach()


def test_pool_with_other_page_tokens_is_rejected(client):
    client.create_pool("operator", page_bytes=4096, pages=4)
    with pytest.raises(ValueError, match="has page_tokens 1, but this engine requires 16"):
        PoolSelector(client, Settings(pool="operator"), FORMAT).find_pool()
    client.delete_pool("operator")


def test_data_parallel_replica_has_its_own_pool_and_event_streams():
    streams = [{"endpoint": "first"}, {"endpoint": "second", "data_parallel_rank": 3}]
    settings = Settings(pool="named", pool_options={"events": streams}).select_replica(3, 1)
    assert (settings.pool, settings.create_options) == ("named-dp1", {"events": streams[1:]})


def test_rank_on_a_device_that_the_daemon_lacks_is_rejected(client):
    page_format = dataclasses.replace(FORMAT, devices=("cpu", "GPU-01"))
    with pytest.raises(ValueError, match="rank 1 is on GPU-01, but the daemon's devices are cpu"):
        PoolSelector(client, Settings(), page_format)


def create_config(vllm, model, **arguments):
    arguments = {**vllm_engines.ENGINE_ARGUMENTS, "skip_tokenizer_init": True, **arguments}
    return vllm.EngineArgs(model, **arguments).create_engine_config()


def test_option_does_not_change_the_key_of_the_compilation_cache(vllm, model):
    plain = create_config(vllm, model)
    pooled = create_config(vllm, model, additional_config={"kvkeep": {"size": "1GiB"}})
    assert pooled.parallel_config.worker_cls != plain.parallel_config.worker_cls
    assert pooled.compile_factors() == plain.compile_factors()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prefix_caching_hash_algo": "xxhash"}, "--prefix-caching-hash-algo xxhash"),
        ({"kv_offloading_size": 1}, "KV connectors, KV offloading"),
        ({"enable_extensible_kv_cache": True}, "--enable-extensible-kv-cache"),
    ],
)
def test_unsupported_feature_is_rejected(vllm, model, arguments, message):
    with pytest.raises(ValueError, match=f"kvkeep does not support {message}"):
        create_config(vllm, model, additional_config={"kvkeep": True}, **arguments)


def test_vllm_events_are_rejected_in_favor_of_the_daemons(vllm, model):
    events = vllm.config.KVEventsConfig(enable_kv_cache_events=True)
    with pytest.raises(ValueError, match="set events in pool_options"):
        create_config(vllm, model, additional_config={"kvkeep": True}, kv_events_config=events)


def test_other_vllm_release_is_rejected_only_with_the_option(vllm, model, monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.37.0")
    create_config(vllm, model, additional_config={"kvkeep": False})
    with pytest.raises(RuntimeError, match=r"supports vLLM 0\.36, but vLLM 0\.37\.0 is installed"):
        create_config(vllm, model, additional_config={"kvkeep": True})


def test_missing_or_changed_name_is_reported(vllm, monkeypatch):
    from vllm.v1.worker import utils

    from kvkeep.vllm.zero_copy.compatibility import check_names

    check_names()
    monkeypatch.setattr(utils, "_allocate_kv_cache_buffer", lambda shape: None)
    with pytest.raises(RuntimeError, match=r"_allocate_kv_cache_buffer.* parameters are \['shape'"):
        check_names()
    monkeypatch.delattr(utils, "_allocate_kv_cache_buffer")
    with pytest.raises(RuntimeError, match=r"_allocate_kv_cache_buffer.* does not exist"):
        check_names()
