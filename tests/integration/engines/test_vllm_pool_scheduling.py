"""vLLM's real schedulers share a pool without reading a wrong byte, starving or leaking pages."""

import contextlib
import importlib
import importlib.util
import itertools
import random
from unittest import mock

import numpy as np
import pytest

from support.daemon.process import Daemon, replace_server, stop_server
from support.engines import vllm_engines
from support.engines.event_router import Router, make_stream_spec
from support.engines.vllm_engines import make_prompt
from support.waiting import wait_until

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")

_POOL_NUMBERS = itertools.count()


@pytest.fixture(scope="module")
def simulation():
    return importlib.import_module("support.engines.vllm_simulation")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    vllm_engines.make_text_config(architectures=["LlamaForCausalLM"]).save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def daemon():
    with Daemon() as started_instance:
        yield started_instance


@pytest.fixture
def start_engines(simulation, model, daemon):
    """A function that creates a pool, and returns it and `count` engines that use it."""
    with contextlib.ExitStack() as stack:

        def start(count=2, pages=64, pool_options=None, daemon=daemon, **arguments):
            pool = stack.enter_context(daemon.connect()).create_pool(
                f"pool-{next(_POOL_NUMBERS)}",
                page_bytes=simulation.PAGE_BYTES,
                page_tokens=simulation.BLOCK_TOKENS,
                pages=pages,
                **pool_options or {},
            )
            engines = [
                simulation.SimulatedEngine(model, daemon, pool.name, **arguments)
                for _ in range(count)
            ]
            for engine in engines:
                stack.callback(engine.close)
            return pool, *engines

        yield start


def list_pages(step):
    return {page for data in step.scheduled_new_reqs for ids in data.block_ids for page in ids}


MODEL_ARGUMENTS = {
    "full": {},
    "synchronous": {"async_scheduling": False},
    "priority": {"policy": "priority"},
    "sliding": {"groups": ("full", "sliding")},
    "dense_sliding": {"groups": ("sliding",), "retention_interval": None},
    "recurrent": {"groups": ("full", "recurrent")},
    "dense_recurrent": {"groups": ("full", "recurrent"), "retention_interval": None},
    "partial_hits": {"groups": ("full", "recurrent"), "hash_tokens": 4, "policy": "priority"},
    "speculation": {"async_scheduling": False, "draft_count": 3},
    "lookahead": {"lookahead_tokens": 1},
}


@pytest.mark.parametrize("kind", MODEL_ARGUMENTS)
def test_other_replica_hits_what_the_first_computed(start_engines, kind):
    _, first, second = start_engines(**MODEL_ARGUMENTS[kind])
    prompt = make_prompt(1, 202)
    assert first.generate(prompt, 3) == 0
    assert second.generate(prompt, 3) == (200 if kind == "partial_hits" else 192)
    assert second.generate(prompt, 3, cache_salt="other tenant") == 0


@pytest.mark.parametrize("kind", MODEL_ARGUMENTS)
def test_random_requests_in_a_small_pool_are_correct_and_leak_nothing(
    simulation, start_engines, kind
):
    seed = list(MODEL_ARGUMENTS).index(kind)
    print("seed", seed)
    rng = random.Random(seed)
    pool, *engines = start_engines(pages=28, **MODEL_ARGUMENTS[kind])
    expected = {}
    for _ in range(16):
        engine = rng.choice(engines)
        prompt = make_prompt(rng.randrange(3))[: rng.randrange(1, 120)]
        prompt += make_prompt(rng.randrange(3, 6), rng.choice([0, 30]))
        count = rng.randrange(1, 60)
        id = engine.add_request(prompt, count, priority=rng.randrange(3))
        expected[engine, id] = simulation.compute_answer(prompt, count)
        for _ in range(rng.randrange(20)):
            rng.choice(engines).run_step()
    simulation.run_engines(engines)
    assert {(engine, id): engine.answers[id] for engine, id in expected} == expected
    assert sum(engine.preemption_count for engine in engines) > 0
    assert [engine.lease.held_page_count for engine in engines] == [0, 0]
    assert [engine.scheduler.kv_cache_manager.usage for engine in engines] == [0, 0]
    for engine in engines:
        engine.lease.close()
    wait_until(lambda: (stats := pool.stats()).free + stats.cached == stats.capacity)


def test_scheduled_block_is_not_shared_before_it_is_computed(start_engines):
    _, first, second = start_engines()
    prompt = make_prompt(1, 100)
    with first.pause_stream():
        first.add_request(prompt, 5)
        first.schedule_step()
        first.schedule_step()
        first.wait_for_daemon()
        assert second.generate(prompt) == 0


def test_block_is_published_only_after_every_write_of_its_step(start_engines):
    """A step's output can arrive before a draft model or another rank has written the blocks."""
    _, first, second = start_engines(async_scheduling=False)
    prompt = make_prompt(1, 100)
    with first.delay_fences():
        first.generate(prompt)
        assert second.generate(prompt[:50]) == 0
    assert second.generate(prompt) == 96


def test_pages_of_a_step_in_flight_are_not_given_to_another_replica(simulation, start_engines):
    pool, first, second = start_engines(pages=24, timeout=0.2)
    prompt = make_prompt(1, 100)
    second.generate(prompt)
    with first.pause_stream():
        id = first.add_request([*prompt, *make_prompt(2, 60)], 5)
        pages_in_flight = list_pages(first.schedule_step())
        first.abort_requests(id)
        first.wait_for_daemon()
        assert not pages_in_flight & set(pool.allocate_pages(24))
    simulation.run_engines([first])
    wait_until(lambda: pages_in_flight & set(pool.allocate_pages(24)))


def test_request_that_is_preempted_in_its_own_step_publishes_no_block(start_engines):
    _, first, second = start_engines(policy="priority", async_scheduling=False)
    prompt = make_prompt(1, 31)
    victim = first.add_request(prompt, 5, priority=1)
    first.add_request(make_prompt(2, 20), 5, priority=0)
    first.run_step()
    # In the next step, the victim fills its second block before the other request runs out.
    first.scheduler.running.sort(reverse=True)
    manager = first.scheduler.kv_cache_manager
    results = [mock.DEFAULT, None, mock.DEFAULT]
    with mock.patch.object(
        manager, "allocate_slots", wraps=manager.allocate_slots, side_effect=results
    ):
        first.run_step()
    assert first.preemption_count == 1
    first.wait_for_daemon()
    assert second.generate([*prompt, *first.answers[victim], 0]) == 16


def test_source_of_a_copy_on_write_is_held_until_its_step_ends(simulation, start_engines):
    pool, first, second = start_engines(pages=40, **MODEL_ARGUMENTS["partial_hits"])
    prompt = make_prompt(1, 90)
    first.generate(prompt)
    with second.pause_stream():
        second.add_request(prompt)
        sources = {source for source, _ in second.schedule_step().kv_cache_block_copies}
        second.wait_for_daemon()
        assert not sources & set(pool.allocate_pages(40))
    simulation.run_engines([second])


@pytest.mark.parametrize("kind", ["full", "speculation", "dense_sliding", "dense_recurrent"])
def test_failover_recomputes_at_most_two_blocks(start_engines, kind):
    _, first, second = start_engines(**MODEL_ARGUMENTS[kind])
    prompt = make_prompt(1, 50)
    id = first.add_request(prompt, 500)
    first.run_until(lambda: len(first.answers[id]) >= 127)
    first.wait_for_daemon()
    resent_prompt = prompt + first.answers[id]
    assert len(resent_prompt) - second.generate(resent_prompt, 3) <= 32


@pytest.mark.parametrize("kind", ["sliding", "recurrent"])
def test_failover_with_default_retention_recomputes_the_answer(start_engines, kind):
    _, first, second = start_engines(**MODEL_ARGUMENTS[kind])
    prompt = make_prompt(1, 50)
    id = first.add_request(prompt, 500)
    first.run_until(lambda: len(first.answers[id]) >= 127)
    first.wait_for_daemon()
    assert second.generate(prompt + first.answers[id], 3) == 48


def test_each_replica_can_use_nearly_the_whole_pool(start_engines):
    pool, first, second = start_engines(pages=64)
    assert first.generate(make_prompt(1, 59 * 16)) == 0
    assert second.generate(make_prompt(2, 59 * 16)) == 0
    assert first.generate(make_prompt(2, 59 * 16)) == 58 * 16
    assert first.preemption_count == second.preemption_count == 0
    wait_until(lambda: pool.stats().leased_pages <= 4)


def test_busy_replica_cannot_starve_another(simulation, start_engines):
    _, busy, starved = start_engines(pages=32)
    for seed in range(200):
        busy.add_request(make_prompt(seed, 40), 20 + seed % 7)
    busy.run_until(lambda: busy.answers["0"])
    id = starved.add_request(make_prompt(1000, 300), 4)
    simulation.run_engines([busy, starved], lambda: len(starved.answers[id]) == 4)
    assert not busy.answers["199"]


def test_request_that_cannot_fit_yet_evicts_no_cached_prefix(start_engines):
    _, engine = start_engines(1, pages=32)
    engine.generate(make_prompt(1, 100))
    running = engine.add_request(make_prompt(2, 200), 8)
    waiting = engine.add_request(make_prompt(3, 400))
    engine.run_until(lambda: len(engine.answers[running]) >= 5)
    engine.abort_requests(waiting)
    assert engine.generate(make_prompt(1, 100)) == 96


def test_request_that_exceeds_the_obtainable_pages_blocks_no_other(start_engines):
    pool, engine = start_engines(1, pages=48)
    engine.generate(make_prompt(1, 100))
    other_pages = pool.allocate_pages(24)
    large = engine.add_request(make_prompt(2, 600))
    small = engine.add_request(make_prompt(1, 100))
    engine.run_until(lambda: engine.answers[small])
    assert (engine.cached_tokens[small], engine.answers[large]) == (96, [])
    pool.release_pages(other_pages)
    engine.run_until(lambda: engine.answers[large])


def test_usage_counts_the_blocks_of_requests(start_engines):
    _, engine = start_engines(1, pages=40)
    id = engine.add_request(make_prompt(1, 150), 5)
    engine.run_until(lambda: engine.answers[id])
    assert engine.scheduler.kv_cache_manager.usage == 10 / 40


def test_cache_aware_admission_sees_the_pages_of_another_replica(start_engines):
    _, first, second = start_engines()
    first.generate(make_prompt(1))
    request = second.scheduler.requests[second.add_request(make_prompt(1))]
    assert second.scheduler.kv_cache_manager.get_num_cached_tokens(request) == 144
    assert second.lease.held_page_count == 0


def test_reset_succeeds_and_keeps_the_pages_of_other_replicas(simulation, start_engines):
    _, first, second = start_engines()
    prompt = make_prompt(1)
    first.generate(prompt)
    id = first.add_request(make_prompt(2), 40)
    first.run_until(lambda: first.answers[id])
    assert not first.scheduler.reset_prefix_cache()
    assert first.scheduler.reset_prefix_cache(reset_running_requests=True)
    assert first.lease.held_page_count == 0
    simulation.run_engines([first])
    assert first.answers[id] == simulation.compute_answer(make_prompt(2), 40)
    assert [first.generate(prompt), first.generate(prompt)] == [0, 144]
    assert second.generate(prompt) == 144


def test_blocks_from_changed_weights_reach_no_other_replica(start_engines):
    _, first, second = start_engines()
    first.weight_verifier.expose_weights()
    first.generate(make_prompt(1))
    with first.pause_stream():
        first.add_request(make_prompt(2, 100))
        first.schedule_step()
        first.model.weights = 1
    assert first.generate(make_prompt(1)) == 0
    assert [second.generate(make_prompt(1)), second.generate(make_prompt(2, 100))] == [144, 0]


@pytest.mark.parametrize("kind", ["full", "recurrent"])
def test_request_after_a_weight_change_hits_no_block_of_a_running_request(start_engines, kind):
    _, engine = start_engines(1, async_scheduling=False, **MODEL_ARGUMENTS[kind])
    engine.weight_verifier.expose_weights()
    prompt = make_prompt(1, 200)
    engine.add_request(prompt, 100)
    engine.run_step()
    engine.model.weights = 1
    new_request = engine.add_request(prompt)
    step = engine.scheduler.schedule()
    assert [(x.req_id, x.num_computed_tokens) for x in step.scheduled_new_reqs] == [
        (new_request, 0)
    ]


def test_resident_prefix_needs_no_prefetch(start_engines):
    _, engine = start_engines(1, pool_options={"host_size": "1MiB"})
    engine.generate(make_prompt(1))
    engine.scheduler.kv_cache_manager.prefetch_blocks = mock.Mock(side_effect=AssertionError)
    assert engine.generate(make_prompt(1)) == 144


@pytest.mark.parametrize("kind", ["full", "sliding", "recurrent"])
def test_evicted_prefix_is_loaded_from_the_host_tier(start_engines, kind):
    options = {"host_size": "1MiB"}
    pool, engine = start_engines(1, pages=32, pool_options=options, **MODEL_ARGUMENTS[kind])
    for seed in range(5):
        assert engine.generate(make_prompt(seed, 200)) == 0
        pool.sync()
    assert engine.generate(make_prompt(0, 200)) == 192
    assert pool.describe().tiers[0].loaded >= 12


@pytest.mark.parametrize("cache_dtype", ["bfloat16", "fp8_ds_mla"])
def test_sparse_indexer_caches_are_shared_and_restored_from_the_host_tier(
    simulation, model, daemon, cache_dtype
):
    from support.engines import vllm_sparse_cache as sparse

    plan = sparse.CachePlan(
        simulation.create_config(model), daemon, cache_dtype, pool_options={"host_size": "32MiB"}
    )
    arguments = {"plan": plan, "hash_tokens": sparse.BLOCK_TOKENS}
    with (
        contextlib.closing(
            simulation.SimulatedEngine(model, daemon, plan.pool.name, **arguments)
        ) as first,
        contextlib.closing(
            simulation.SimulatedEngine(model, daemon, plan.pool.name, **arguments)
        ) as second,
    ):
        row_bytes = [sparse.INDEXER_ROW_BYTES, sparse.LATENT_ROW_BYTES[cache_dtype]]
        assert sorted(x.shape[2] for x in first.model.caches) == sorted(
            row_bytes * sparse.LAYER_COUNT
        )
        prompt = make_prompt(0, 200)
        assert [first.generate(prompt, 3), second.generate(prompt, 3)] == [0, 192]
        # A tier copies whole pages, so it restores a block only if one page has all of its rows.
        plan.pool.sync()
        evicted_pages = plan.pool.allocate_pages(plan.pool.info.pages)
        np.from_dlpack(plan.pool.attach().get_page_buffer())[evicted_pages] = 0xFF
        plan.pool.release_pages(evicted_pages)
        assert second.generate(prompt, 3) == 192
        assert plan.pool.describe().tiers[0].loaded == 3


def test_replica_of_a_mixture_of_experts_profiles_memory_although_its_pool_exists(
    simulation, model, daemon
):
    """Each forward pass of the profiling is a collective operation of all such replicas."""
    from support.engines.vllm_sparse_cache import CachePlan

    def is_profiled(replica_count):
        config = simulation.create_config(model)
        config.parallel_config.data_parallel_size = replica_count
        executor = CachePlan(config, daemon, "bfloat16", pool="experts", size="8MiB").executor
        return mock.call("profile_memory") in executor.collective_rpc.mock_calls

    assert [is_profiled(1), is_profiled(2)] == [False, True]


def test_tier_load_does_not_stall_running_requests(simulation, start_engines):
    _, engine = start_engines(1, pool_options={"host_size": "1MiB"})
    running = engine.add_request(make_prompt(1, 20), 100)
    engine.run_until(lambda: engine.answers[running])
    load = mock.Mock(spec=["is_done"], **{"is_done.return_value": False})
    engine.scheduler.kv_cache_manager.prefetch_blocks = lambda request: load
    loading = engine.add_request(make_prompt(2))
    engine.run_until(lambda: len(engine.answers[running]) >= 20)
    assert not engine.answers[loading]
    load.is_done.return_value = True
    engine.run_until(lambda: engine.answers[loading])


@pytest.mark.parametrize(("replica_count", "expected_wait_count"), [(1, 1), (2, 0)])
def test_idle_replica_of_a_mixture_of_experts_does_not_wait_for_a_load(
    start_engines, replica_count, expected_wait_count
):
    _, engine = start_engines(1, pool_options={"host_size": "1MiB"})
    engine.scheduler.parallel_config.data_parallel_size = replica_count
    load = mock.Mock(**{"is_done.return_value": False})
    engine.scheduler.kv_cache_manager.prefetch_blocks = lambda request: load
    engine.add_request(make_prompt(1))
    engine.schedule_step()
    assert load.wait.call_count == expected_wait_count


@pytest.mark.parametrize("kind", ["full", "sliding", "recurrent", "partial_hits", "lookahead"])
def test_events_announce_computed_blocks_and_hits_on_a_new_server(daemon, start_engines, kind):
    events = make_stream_spec(daemon.directory)
    _, first, second = start_engines(pool_options={"events": events}, **MODEL_ARGUMENTS[kind])
    prompt = make_prompt(1, 100)
    with Router(events) as router:
        id = first.add_request(prompt, 500)
        first.run_until(lambda: len(first.answers[id]) >= 40)
        first.wait_for_daemon()
        wait_until(lambda: router.count_pages(prompt + first.answers[id]) == 8)
        # `first` still holds the prefix that it hits, and `second` acquires it from the daemon.
        for seed, engine in enumerate((first, second), 2):
            replace_server(daemon)
            wait_until(lambda: router.count_pages(prompt) == 0)
            longer_prompt = prompt + make_prompt(seed, 50)
            longer_id = engine.add_request(longer_prompt)
            engine.run_until(lambda x=engine, id=longer_id: x.answers[id])
            assert engine.cached_tokens[longer_id] >= 96
            engine.wait_for_daemon()
            wait_until(lambda tokens=longer_prompt: router.count_pages(tokens) == 9)
    first.abort_requests(None)
    for engine in (first, second):
        engine.run_until(lambda x=engine: not x.is_busy)
        assert engine.lease.held_page_count == 0


def test_engine_keeps_its_hits_across_a_server_crash(daemon, start_engines):
    _, engine = start_engines(1)
    id = engine.add_request(make_prompt(1), 60)
    engine.run_until(lambda: len(engine.answers[id]) >= 20)
    replace_server(daemon)
    engine.run_until(lambda: len(engine.answers[id]) == 60)
    assert engine.generate(make_prompt(1) + engine.answers[id]) == 208


def test_engine_serves_requests_that_fit_its_pages_while_the_daemon_hangs(daemon, start_engines):
    _, engine = start_engines(1, spare_pages=12, timeout=0.2)
    with stop_server(daemon):
        long_request = engine.add_request(make_prompt(100, 600))
        for seed in range(6):
            id = engine.add_request(make_prompt(seed, 80), 20)
            engine.run_until(lambda id=id: len(engine.answers[id]) == 20)
        assert not engine.answers[long_request]
    engine.run_until(lambda: engine.answers[long_request])
    assert engine.generate(make_prompt(100, 600)) == 592


def test_replicas_serve_long_requests_after_the_daemon_has_exited(start_engines):
    with Daemon() as daemon:
        _, first, second = start_engines(daemon=daemon, timeout=0.5)
        first.generate(make_prompt(1))
        daemon.stop()
        for engine in (first, second, first):
            assert engine.generate(make_prompt(2, 400), 20) == 0
