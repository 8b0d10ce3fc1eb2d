"""Decodes the events of a pool with vLLM's own classes."""

import contextlib
import importlib.util
import signal
import socket
import time

import pytest

import kvkeep
from support.daemon.process import Daemon, replace_server
from support.engines.event_router import Router
from support.lease_engine import LeaseEngine
from support.oracle.small_models import WINDOWED
from support.page_contents import make_chain_keys
from support.prefixes import (
    PAGE_BYTES,
    PAGE_TOKENS,
    admit_and_write_prompt,
    count_hit_pages,
    evict_all_pages,
    make_prompt,
    make_rows,
    store_prefix,
)
from support.waiting import wait_until

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")


@pytest.fixture(scope="module")
def daemon():
    with Daemon() as started_daemon:
        yield started_daemon


@pytest.fixture
def create_router():
    routers = []
    yield lambda *spec, **keywords: routers.append(Router(*spec, **keywords)) or routers[-1]
    for subscriber in routers:
        subscriber.context.destroy()


@pytest.fixture
def spec(daemon):
    name = f"ipc://{daemon.directory}/{time.monotonic_ns()}"
    engine = {"engine": "pod-0", "model": "llama", "scope": "s"}
    return {"endpoint": f"{name}-live", "replay_endpoint": f"{name}-replay", **engine}


def remove_replay_endpoint(spec, **changes):
    return {key: value for key, value in (spec | changes).items() if key != "replay_endpoint"}


def find_free_endpoint():
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        return f"tcp://127.0.0.1:{reserved.getsockname()[1]}"


def test_router_tracks_stores_evictions_and_clear(make_pool, spec, create_router, rng):
    pool, early_router = make_pool(pages=32, events=spec), create_router(spec)
    prompts = [make_prompt(i % 3, i % 4)[:-1] + make_prompt(10 + i, 1 + i % 5) for i in range(20)]

    def matches_pool(subscriber):
        return all(
            subscriber.count_pages(tokens) * PAGE_TOKENS == pool.match(tokens, "s")
            for tokens in prompts
        )

    for i in rng.integers(0, len(prompts), 60):
        store_prefix(pool, prompts[i])
        store_prefix(pool, make_prompt(99, 1), scope="private")
        wait_until(lambda: matches_pool(early_router))
    assert pool.stats().evicted_pages > 32 and early_router.stored_blocks
    assert all(tokens[0] != 99_000 for tokens in early_router.prefixes.values())
    assert matches_pool(
        create_router(spec)
    )  # The new router receives all events from the replay endpoint.
    pool.clear()
    wait_until(lambda: matches_pool(early_router) and not early_router.stored_blocks)
    assert type(early_router.batches[-1].events[-1]).__name__ == "BlockRemoved"


def test_generated_pages_are_published_after_prompt(make_pool, spec, create_router):
    pool, subscriber, tokens = make_pool(events=spec), create_router(spec), make_prompt(1, 4)
    seq = admit_and_write_prompt(pool, tokens[:20])
    wait_until(lambda: subscriber.count_pages(tokens) == 1)
    seq.write(*make_rows(pool, tokens[20:]), ids=tokens[20:])
    wait_until(lambda: subscriber.count_pages(tokens) == 4)


def test_tiers_are_published_as_mediums_until_scope_is_dropped(
    make_pool, spec, create_router, tmp_path
):
    tiers = {"host_size": 64 * PAGE_BYTES, "disk_size": 64 * PAGE_BYTES, "disk_dir": tmp_path}
    pool, subscriber = make_pool(pages=16, events=spec, **tiers), create_router(spec)

    def count_pages_by_medium():
        return [
            subscriber.count_pages(make_prompt(1, 5), medium)
            for medium in ("GPU", "CPU", "STORAGE")
        ]

    store_prefix(pool, make_prompt(1, 5))
    wait_until(lambda: count_pages_by_medium() == [5, 5, 5])
    evict_all_pages(pool)
    wait_until(lambda: count_pages_by_medium() == [0, 5, 5])
    assert count_hit_pages(pool, make_prompt(1, 5)) == 5
    wait_until(lambda: count_pages_by_medium() == [5, 5, 5])
    pool.drop_scope("s")
    wait_until(lambda: count_pages_by_medium() == [0, 0, 0])


def test_windowed_model_publishes_one_block_per_page(make_pool, spec, create_router):
    pool, subscriber = make_pool(WINDOWED["gemma3"][0], events=spec), create_router(spec)
    store_prefix(pool, make_prompt(1, 6))
    wait_until(lambda: subscriber.count_pages(make_prompt(1, 6)) == 6)
    assert pool.info.groups > 1 and len(subscriber.stored_blocks) == 6


def test_lora_rank_and_media_fields_match_vllm_format(make_pool, spec, create_router):
    spec |= {"scope": "*", "lora_name": "sql", "data_parallel_rank": 3}
    pool, subscriber, tokens = make_pool(events=spec), create_router(spec), make_prompt(1, 4)
    seq = pool.admit(tokens, "any", media=[(20, 14, "cat"), (40, 4, b"\xff\x00")])
    seq.write(*make_rows(pool, tokens))
    wait_until(lambda: subscriber.count_pages(tokens) == 4)
    event = subscriber.list_stored_events()[-1]
    assert (event.lora_name, subscriber.batches[-1].data_parallel_rank) == ("sql", 3)
    third = ("sql", ["cat", -12], ["ff00", 8])
    assert event.extra_keys == [("sql",), ("sql", ["cat", 4]), third, ("sql",)]


def test_connector_publishes_tokens_and_media_of_saves_and_hits(daemon, spec, create_router):
    import torch

    from kvkeep._adapters.transfer_planner import SaveRequest
    from support.engines.vllm_caches import Replica, make_random_cache

    spec = remove_replay_endpoint(spec, scope="*")
    cache = make_random_cache("LBNHC", (1, 8, 1, PAGE_TOKENS, 8), torch.float16, "cpu")
    with contextlib.closing(Replica(daemon, "vllm", cache, pages=16, events=spec)) as replica:
        subscriber = create_router(spec)
        prompt = replica.make_prompt(1, 4, media=[(20, 14, "cat\ndigest")])
        tokens = [*prompt.tokens.tolist(), 0]

        def check_events():
            wait_until(lambda: subscriber.count_pages(tokens) == 4)
            extra_keys = subscriber.list_stored_events()[-1].extra_keys
            assert extra_keys == [None, (["cat", 4],), (["cat", -12],), None]

        replica.run_step(late_saves=[SaveRequest(prompt, [1, 2, 3, 4])])
        check_events()
        replace_server(daemon, signal.SIGKILL)
        wait_until(lambda: subscriber.count_pages(tokens) == 0)
        assert all(replica.planner.look_up_pages(prompt))
        check_events()
    daemon.connect().delete_pool("vllm", force=True)


@pytest.mark.parametrize("router_binds", [False, True])
def test_late_router_receives_snapshot_without_replay(make_pool, spec, create_router, router_binds):
    spec = remove_replay_endpoint(
        spec, endpoint=("" if router_binds else "@") + find_free_endpoint()
    )
    pool = make_pool(events=spec)
    store_prefix(pool, make_prompt(1, 5))
    for _ in range(2):
        subscriber = create_router(spec, bind=router_binds)
        wait_until(lambda subscriber=subscriber: subscriber.count_pages(make_prompt(1, 5)) == 5)
        subscriber.context.destroy()


def test_new_server_clears_and_republishes_pages_on_hit(daemon, make_pool, spec, create_router):
    spec = remove_replay_endpoint(spec)
    pool, subscriber = make_pool(events=spec), create_router(spec)
    store_prefix(pool, make_prompt(1, 5))
    for stop_signal in (signal.SIGKILL, signal.SIGHUP):
        wait_until(lambda: subscriber.count_pages(make_prompt(1, 5)) == 5)
        replace_server(daemon, stop_signal)
        wait_until(lambda: subscriber.count_pages(make_prompt(1, 5)) == 0)
        assert count_hit_pages(pool, make_prompt(1, 5)) == 5
    wait_until(lambda: subscriber.count_pages(make_prompt(1, 5)) == 5)


@pytest.fixture
def make_lease_engine(make_opaque_pool):
    return lambda **options: LeaseEngine(make_opaque_pool(page_tokens=PAGE_TOKENS, **options))


def test_leased_pages_are_published_at_their_fence_if_they_have_tokens(
    make_lease_engine, spec, create_router
):
    engine, subscriber = make_lease_engine(events=spec), create_router(spec)
    pool, tokens, pages = engine.pool, make_prompt(1, 2), engine.pool.allocate_pages(2)
    entries = [
        (b"second", b"first", pages[1], tokens[16:32], [(-4, 6, "cat")]),
        (b"first", None, pages[0], tokens[:16], [(12, 6, "cat")]),
    ]
    pool.publish_pages("s", entries, fence=1)
    engine.store_keys(make_chain_keys(2, 1))
    engine.store_keys(make_chain_keys(3, 1), "other", make_prompt(3, 1)[:-1])
    engine.store_keys(make_chain_keys(4, 1), "s", make_prompt(4, 1)[:-1])
    wait_until(lambda: subscriber.count_pages(make_prompt(4, 1)) == 1)
    assert len(subscriber.stored_blocks) == 1

    engine.workers[0].signal_fence(1)
    pool.release_pages(pages)
    wait_until(lambda: subscriber.count_pages(tokens) == 2)
    assert subscriber.list_stored_events()[-1].extra_keys == [(["cat", 12],), (["cat", -4],)]
    engine.evict_all_pages()
    wait_until(lambda: subscriber.count_pages(tokens) == 0 and not subscriber.stored_blocks)


def test_new_server_republishes_leased_pages_on_tier_load_and_on_hit(
    daemon, make_lease_engine, spec, create_router
):
    spec = remove_replay_endpoint(spec)
    engine, subscriber = make_lease_engine(events=spec, host_size="1MiB"), create_router(spec)
    keys, tokens = make_chain_keys(1, 5), make_prompt(1, 5)[:-1]

    def count_pages_by_medium():
        return [subscriber.count_pages([*tokens, 0], medium) for medium in ("GPU", "CPU")]

    engine.store_keys(keys, tokens=tokens)
    wait_until(lambda: count_pages_by_medium() == [5, 5])
    engine.evict_all_pages()
    wait_until(lambda: count_pages_by_medium() == [0, 5])
    for resident_only in (False, True):
        replace_server(daemon)
        wait_until(lambda: count_pages_by_medium() == [0, 0])
        assert engine.find_hit_keys(keys, tokens=tokens, resident_only=resident_only) == keys
        wait_until(lambda: count_pages_by_medium() == [5, 5])
    engine.pool.drop_scope("s")
    wait_until(lambda: count_pages_by_medium() == [0, 0])


def test_pool_deletion_clears_blocks_and_frees_endpoint(client, make_pool, spec, create_router):
    spec = remove_replay_endpoint(spec, endpoint="@" + find_free_endpoint())
    subscriber = create_router(spec)
    for _ in range(2):
        pool = make_pool(events=spec)
        store_prefix(pool, make_prompt(1, 5))
        wait_until(lambda: subscriber.count_pages(make_prompt(1, 5)) == 5)
        client.delete_pool(pool.name, force=True)
        wait_until(lambda: subscriber.count_pages(make_prompt(1, 5)) == 0)


def test_invalid_event_stream_fails_pool_creation(daemon, client, make_pool, spec):
    used_endpoint = "@" + find_free_endpoint()
    make_pool(events=remove_replay_endpoint(spec, endpoint=used_endpoint))
    own_socket = next(path for path in daemon.runtime_dir.iterdir() if path.is_socket())
    pools = client.pools()
    for change, cause in [
        ({"scope": ""}, "events.scope is required"),
        ({"engine": ""}, "events.engine must be the name"),
        ({"model": "a@b"}, "no @"),
        ({"data_parallel_rank": -1}, "must be at least 0"),
        ({"endpoint": "5557"}, "tcp://HOST:PORT"),
        ({"endpoint": "tcp://127.0.0.1"}, "127.0.0.1.*tcp://HOST:PORT"),
        ({"endpoint": "@tcp://127.0.0.1:99999"}, "up to 65535"),
        ({"endpoint": used_endpoint}, "in use"),
        ({"replay_endpoint": f"ipc://{own_socket}"}, "in use"),
        ({"replay_endpoint": spec["endpoint"]}, "in use"),
    ]:
        with pytest.raises(kvkeep.Error, match=cause):
            make_pool(events=spec | change)
    assert daemon.connect().pools() == pools
