"""Tests the behavior that the host and disk tiers have in common."""

import signal
import threading

import pytest

import kvkeep
from support.arrays import needs_gpu, torch
from support.daemon.process import replace_server
from support.oracle.small_models import WINDOWED
from support.prefixes import (
    PAGE_BYTES,
    PAGE_TOKENS,
    admit_and_write_prompt,
    assert_rows_match,
    count_hit_pages,
    evict_all_pages,
    get_tier_status,
    make_prompt,
    make_rows,
    store_prefix,
)
from support.waiting import wait_until


@pytest.fixture(params=["host", "disk"])
def tier_name(request):
    return request.param


@pytest.fixture
def make_tiered_pool(make_pool, tier_name, tmp_path):
    def create_pool(*config, tier_pages=256, pages=16, **options):
        options[f"{tier_name}_size"] = tier_pages * PAGE_BYTES
        if tier_name == "disk":
            options["disk_dir"] = tmp_path / "a" / "b"
        return make_pool(*config, pages=pages, **options)

    return create_pool


@pytest.mark.parametrize(
    "options",
    [{}, {"layout": "layer_major"}, {"layout": "page_major_hnd"}, {"shards": 2}],
    ids=str,
)
def test_evicted_prefixes_are_reloaded_bit_exactly(make_tiered_pool, tier_name, options):
    pool = make_tiered_pool(**options)
    for number in range(8):
        store_prefix(pool, make_prompt(number, 10))
    assert pool.match(make_prompt(0, 10), "s", resident_only=True) == 0
    assert pool.match(make_prompt(0, 10), "s") == 10 * PAGE_TOKENS
    assert pool.match(make_prompt(0, 10), "other") == 0
    assert count_hit_pages(pool, make_prompt(0, 10), resident_only=True) == 0

    assert [count_hit_pages(pool, make_prompt(number, 10)) for number in (3, 0, 7, 1, 3)] == [
        10
    ] * 5
    status = get_tier_status(pool, tier_name)
    assert (status.stored, status.saved, status.missed, status.failed) == (80, 80, 0, 0)
    assert status.loaded >= 40
    assert pool.stats().held == 0


@needs_gpu
@pytest.mark.parametrize("daemon", ["cuda:0"], indirect=True)
@pytest.mark.parametrize("size", ["7GiB", "9GiB"])
def test_layers_with_multi_gigabyte_stride_are_reloaded(make_pool, size):
    """The `size` values give layer strides below and above CUDA's 2 GiB limit on copy pitch."""
    shape = {"layers": 2, "kv_heads": 64, "head_dim": 256}
    options = {"layout": "layer_major", "host_size": "32MiB", "max_tokens": 1 << 17}
    pool = make_pool(shape=shape, size=size, **options)
    store_prefix(pool, make_prompt(1, 3))
    worker = pool.attach(max_step_tokens=pool.max_tokens, external_writes=True)
    filler = pool.admit([], "filler")
    step = pool.step([(filler, pool.stats().capacity * PAGE_TOKENS)])
    with worker.run(step):
        for layer in range(pool.num_layers):
            for part in worker.pages(layer):
                torch.from_dlpack(part).zero_()
    step.wait()
    filler.release()
    assert count_hit_pages(pool, make_prompt(1, 3)) == get_tier_status(pool, "host").loaded == 3


@pytest.mark.parametrize("model", WINDOWED)
def test_windowed_model_loads_only_pages_in_window(make_tiered_pool, tier_name, model):
    pool = make_tiered_pool(WINDOWED[model][0], pages=48, max_tokens=512)
    store_prefix(pool, make_prompt(1, 10))
    evict_all_pages(pool)
    assert count_hit_pages(pool, make_prompt(1, 10)) == 10
    assert 10 < get_tier_status(pool, tier_name).loaded < 10 * pool.info.groups


def test_only_missing_suffix_is_loaded(make_tiered_pool, tier_name):
    pool = make_tiered_pool(eviction="lru")
    store_prefix(pool, make_prompt(1, 10))
    store_prefix(pool, make_prompt(2, 9))
    assert pool.match(make_prompt(1, 10), "s", resident_only=True) == 6 * PAGE_TOKENS
    assert count_hit_pages(pool, make_prompt(1, 10)) == 10
    assert get_tier_status(pool, tier_name).loaded == 4


def test_nearly_full_pool_loads_partial_prefix(make_tiered_pool):
    pool = make_tiered_pool()
    store_prefix(pool, make_prompt(1, 10))
    evict_all_pages(pool)
    large_sequence = admit_and_write_prompt(pool, make_prompt(2, 11))
    assert count_hit_pages(pool, make_prompt(1, 10)) == 4
    assert_rows_match(pool, large_sequence, make_prompt(2, 11))


def test_load_reserves_page_for_sequence_of_other_client(daemon, make_tiered_pool):
    pool = make_tiered_pool()
    store_prefix(pool, make_prompt(1, 10))
    evict_all_pages(pool)
    with daemon.connect() as other:
        running = admit_and_write_prompt(other.pool(pool.name), make_prompt(2, 11))
        assert pool.pin(make_prompt(1, 10), "s", seconds=60) == 3 * PAGE_TOKENS
        admitted = pool.admit(make_prompt(1, 10), "s")
        assert admitted.cached_tokens == 3 * PAGE_TOKENS
        running.write(*make_rows(pool, range(PAGE_TOKENS)))


@pytest.mark.parametrize("eviction", ["lru", "default"])
@pytest.mark.parametrize("restart", [False, True])
def test_sync_writes_held_pages_that_tier_evicted(daemon, make_tiered_pool, eviction, restart):
    pool = make_tiered_pool(tier_pages=18, eviction=eviction)
    held = admit_and_write_prompt(pool, make_prompt(0, 4))
    for number in range(1, 15):
        admit_and_write_prompt(pool, make_prompt(number, 5)).release()
        wait_until(lambda: pool.describe().tiers[0].backlog == 0)
    if restart:
        replace_server(daemon)
    pool.sync()
    resident = [pool.match(make_prompt(number, 5), "s", resident_only=True) for number in range(15)]
    saved_count = pool.describe().tiers[0].saved
    pool.sync()
    assert pool.describe().tiers[0].saved == saved_count, "the second sync wrote pages"
    held.release()
    evict_all_pages(pool)
    for number, token_count in enumerate(resident):
        assert pool.match(make_prompt(number, 5), "s") >= token_count


def test_full_tier_evicts_suffix_of_least_recently_used_prefix(make_tiered_pool):
    pool = make_tiered_pool(tier_pages=25, eviction="lru")
    store_prefix(pool, make_prompt(1, 10))
    store_prefix(pool, make_prompt(2, 10))
    assert count_hit_pages(pool, make_prompt(1, 10)) == 10
    store_prefix(pool, make_prompt(3, 10))
    evict_all_pages(pool)
    assert [pool.match(make_prompt(number, 10), "s") // PAGE_TOKENS for number in (1, 2, 3)] == [
        10,
        5,
        10,
    ]


def test_prefetch_and_pin_load_without_admission(make_tiered_pool, tier_name):
    pool = make_tiered_pool()
    for number in (1, 2):
        store_prefix(pool, make_prompt(number, 6))
    evict_all_pages(pool)
    assert pool.prefetch(make_prompt(1, 6), "s") == 6 * PAGE_TOKENS
    wait_until(lambda: pool.match(make_prompt(1, 6), "s", resident_only=True) == 6 * PAGE_TOKENS)
    assert pool.pin(make_prompt(2, 6)[:-1], "s", seconds=60) == 6 * PAGE_TOKENS
    assert [
        count_hit_pages(pool, make_prompt(number, 6), resident_only=True) for number in (1, 2)
    ] == [6, 6]

    pool.pin(make_prompt(2, 6)[:-1], "s", seconds=0)
    wait_until(lambda: pool.stats().held == 0)
    evict_all_pages(pool)
    assert pool.pin(make_prompt(2, 6)[:-1], "s", seconds=0) == 0, "unpinning loaded pages"
    batch = pool.batch()
    batch.prefetch(make_prompt(1, 6), "s")
    seq = batch.admit(make_prompt(1, 6), "s")
    batch.send()
    assert seq.cached_tokens == 6 * PAGE_TOKENS
    assert get_tier_status(pool, tier_name).loaded == 18, (
        "the admission repeated the load of the prefetch"
    )


def test_live_sequence_is_written_before_preemption(make_tiered_pool):
    pool = make_tiered_pool()
    seq = admit_and_write_prompt(pool, make_prompt(1, 15))
    pool.sync()
    seq.release(preempt=True)
    evict_all_pages(pool)
    assert count_hit_pages(pool, make_prompt(1, 15)) == 15


@pytest.mark.parametrize("trigger", [signal.SIGKILL, signal.SIGHUP], ids=str)
def test_tier_contents_and_drops_survive_server_replacement(
    daemon, make_tiered_pool, tier_name, trigger
):
    pool = make_tiered_pool()
    for scope in ("kept", "dropped"):
        store_prefix(pool, make_prompt(1, 7), scope)
    live = admit_and_write_prompt(pool, make_prompt(2, 1), "dropped")
    pool.drop_scope("dropped")
    live.release()
    pool.sync()
    evict_all_pages(pool)
    replace_server(daemon, trigger)
    assert get_tier_status(pool, tier_name).stored == 7
    assert [count_hit_pages(pool, make_prompt(1, 7), scope) for scope in ("kept", "dropped")] == [
        7,
        0,
    ]

    store_prefix(pool, make_prompt(1, 3), "dropped")
    evict_all_pages(pool)
    assert count_hit_pages(pool, make_prompt(1, 7), "dropped") == 3
    pool.clear()
    replace_server(daemon, trigger)
    assert get_tier_status(pool, tier_name).stored == 0
    assert count_hit_pages(pool, make_prompt(1, 7), "kept") == 0


def test_concurrent_writes_loads_and_drops_never_return_wrong_rows(
    daemon, make_tiered_pool, tier_name
):
    pool = make_tiered_pool(pages=24, tier_pages=40)
    errors = []

    def run_workload(seed):
        try:
            with daemon.connect() as client:
                client_pool = client.pool(pool.name)
                for iteration in range(150):
                    tokens = make_prompt((seed + iteration * iteration) % 11, 5)
                    client_pool.prefetch(make_prompt(iteration % 11, 2), "s")
                    count_hit_pages(client_pool, tokens)
                    admit_and_write_prompt(client_pool, tokens).release()
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=run_workload, args=(seed,)) for seed in range(2)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        admit_and_write_prompt(pool, make_prompt(1, 2), "dropped").release()
        pool.prefetch(make_prompt(1, 2), "dropped")
        pool.drop_scope("dropped")
        assert pool.match(make_prompt(1, 2), "dropped") == 0
    assert not errors
    assert get_tier_status(pool, tier_name).loaded > 0
    wait_until(lambda: pool.stats().held == 0)


def test_host_tier_is_searched_before_disk_tier(make_pool, tmp_path):
    pool = make_pool(
        pages=16, eviction="lru", host_size=10 * PAGE_BYTES, disk_dir=tmp_path, disk_size="1MiB"
    )
    store_prefix(pool, make_prompt(1, 6))
    store_prefix(pool, make_prompt(2, 6))
    evict_all_pages(pool)
    assert count_hit_pages(pool, make_prompt(1, 6)) == 6
    assert (get_tier_status(pool, "host").loaded, get_tier_status(pool, "disk").loaded) == (4, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"host_size": "lots"}, "host_size.*lots"),
        ({"host_size": "100"}, "host_size is 100 B, which is 0 pages"),
        ({"host_size": "900TiB"}, "more than the .* of host memory"),
        ({"host_size": "100%"}, "only .* of host memory is available"),
        ({"disk_size": "1GiB"}, "both disk_dir and disk_size"),
        ({"disk_dir": "/dev/null/x", "disk_size": "1MiB"}, "/dev/null/x: Not a directory"),
        ({"disk_dir": "/", "disk_size": "900TiB"}, "more than the .* of its file system"),
    ],
)
def test_invalid_tier_options_are_rejected(client, make_pool, options, message):
    with pytest.raises(kvkeep.Error, match=message):
        make_pool(**options)
    assert client.pools() == []
