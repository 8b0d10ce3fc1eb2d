"""Tests the parts of the vLLM connector that do not import vLLM, on each device."""

import logging
import os
import subprocess
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import kvkeep  # noqa: E402
from kvkeep._adapters.devices import get_unique_name  # noqa: E402
from kvkeep._adapters.directory_digest import compute_directory_digest  # noqa: E402
from kvkeep._adapters.keyed_prompt import KeyedPrompt  # noqa: E402
from kvkeep._adapters.pool_settings import PoolSettings  # noqa: E402
from kvkeep._adapters.session import ReconnectingSession  # noqa: E402
from kvkeep._adapters.transfer_plan import NULL_BLOCK  # noqa: E402
from support.engines.vllm_caches import LAYOUTS, Replica, make_random_cache, view_as_bytes  # noqa: E402
from support.waiting import wait_until  # noqa: E402

SHAPES = {
    "gqa": ((3, 40, 8, 16, 256), torch.bfloat16),
    "fp8": ((5, 40, 3, 16, 160), torch.float8_e5m2),
    "mla": ((3, 40, 1, 64, 576), torch.float16),
    "mla-fp8": ((2, 40, 1, 64, 656), torch.uint8),
}


@pytest.fixture
def create_replica(daemon, client):
    """Returns a factory of replicas that share a pool."""
    replicas = []

    def create_from_layout(layout="LBNHC", shape="gqa", ranks=1, pool="vllm", **options):
        caches = [make_random_cache(layout, *SHAPES[shape], daemon.device) for _ in range(ranks)]
        replicas.append(Replica(daemon, pool, *caches, **options or {"pages": 32}))
        return replicas[-1]

    yield create_from_layout
    for replica in replicas:
        replica.close()
    if "vllm" in client.pools():
        client.delete_pool("vllm", force=True)


def check_round_trip(first, second):
    sources, targets = [7, 3, 39, 4, 20], [1, 39, 9, 2]
    first.run_step(late_saves=[first.make_save(1, sources), first.make_save(2, [8, 9])])
    assert second.count_cached_blocks(1, 5) == 5
    expected = [view_as_bytes(cache).clone() for cache in second.caches]
    for expected_bytes, cache in zip(expected, first.caches, strict=True):
        expected_bytes[:, [*targets, 30]] = view_as_bytes(cache)[:, [*sources[1:], 8]]
    second.run_step(loads=[second.make_load(1, targets, first_block=1), second.make_load(2, [30])])
    assert all(map(torch.equal, map(view_as_bytes, second.caches), expected))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", SHAPES)
def test_round_trip_is_bit_exact_and_preserves_other_blocks(create_replica, layout, shape):
    check_round_trip(create_replica(layout, shape), create_replica(layout, shape))


def test_each_rank_loads_its_own_shard(create_replica):
    check_round_trip(create_replica(ranks=2), create_replica(ranks=2))


@pytest.mark.parametrize("layout", ["page-major", "layer-major"])
def test_existing_pool_is_accepted_if_pages_are_large_enough(create_replica, make_pool, layout):
    def create_pool(layer_count):
        shape = {"layers": layer_count, "kv_heads": 7, "head_dim": 96}
        return make_pool(shape=shape, pairing=None, max_tokens=16384, layout=layout).name

    name = create_pool(5)
    check_round_trip(create_replica(pool=name), create_replica(pool=name))
    with pytest.raises(ValueError, match="172032 bytes per page, but this engine requires 196608"):
        create_replica(pool=create_pool(4))


def test_round_trip_after_pool_grows(create_replica):
    first, second = (create_replica(size="2MiB", max_size="256MiB") for _ in range(2))
    first.pool.resize("256MiB")
    wait_until(lambda: first.pool.stats().capacity > 1000)
    for seed in range(10, 40):
        assert (
            len(first.run_step(late_saves=[first.make_save(seed, range(1, 40))]).late_save.pages)
            == 39
        )
    check_round_trip(first, second)


def test_copies_and_fence_are_ordered_on_engine_stream(daemon, create_replica):
    if daemon.device == "cpu":
        pytest.skip("needs streams")
    replica = create_replica()
    replica.run_step(late_saves=[replica.make_save(2, [1])])
    view_as_bytes(replica.caches[0])[:, 1] = 6
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        plan = replica.plan_transfers(late_saves=[replica.make_save(1, [1])])
        torch.cuda._sleep(200_000_000)  # The delay simulates a slow forward pass.
        view_as_bytes(replica.caches[0])[:, 1] = 7
        replica.run_plan(plan)
        replica.publish_saves()
        assert replica.count_cached_blocks(1, 1) == 0 or torch.cuda.current_stream().query()
        wait_until(lambda: replica.count_cached_blocks(1, 1))
        replica.run_step(loads=[replica.make_load(1, [2])])
        assert (view_as_bytes(replica.caches[0])[:, 2] == 7).all()


def test_freed_block_is_saved_before_load_overwrites_it(create_replica):
    replica = create_replica()
    before = view_as_bytes(replica.caches[0]).clone()
    replica.run_step(late_saves=[replica.make_save(1, [1])])
    replica.run_step(early_saves=[replica.make_save(2, [2])], loads=[replica.make_load(1, [2])])
    replica.run_step(loads=[replica.make_load(2, [1])])
    assert torch.equal(view_as_bytes(replica.caches[0])[:, [1, 2]], before[:, [2, 1]])


def test_full_pool_truncates_saves_and_keeps_loads(create_replica):
    replica = create_replica(pages=9)
    replica.run_step(late_saves=[replica.make_save(1, [1, 2])])
    replica.run_step(
        early_saves=[replica.make_save(2, range(10, 30)), replica.make_save(3, [5])],
        loads=[replica.make_load(1, [3, 4])],
    )
    cache = view_as_bytes(replica.caches[0])
    assert torch.equal(cache[:, [1, 2]], cache[:, [3, 4]])
    assert replica.count_cached_blocks(2, 20) == replica.pool.stats().capacity - 2
    assert replica.count_cached_blocks(3, 1) == 0
    assert replica.planner.look_up_pages(replica.make_prompt(4, 2)) == [0, 0]


def test_many_requests_are_saved_in_one_step(create_replica):
    replica = create_replica(shape="fp8", pages=160)
    replica.run_step(late_saves=[replica.make_save(seed, [1 + seed % 39]) for seed in range(150)])
    assert all(replica.count_cached_blocks(seed, 1) for seed in range(150))


def test_block_is_copied_once_and_null_blocks_are_skipped(create_replica):
    replica = create_replica()
    saves = [replica.make_save(1, [1, 2]), replica.make_save(1, [3, 4, 5])]
    assert replica.run_step(late_saves=saves).late_save.blocks == [1, 2, 5]
    assert replica.run_step(late_saves=saves) is None
    save = replica.make_save(1, [NULL_BLOCK, 7, 8, 9, NULL_BLOCK, 10])
    assert replica.run_step(late_saves=[save]).late_save.blocks == [9]
    assert replica.run_step(loads=[replica.make_load(1, [NULL_BLOCK, 11])]).load.blocks == [11]


def test_page_is_indexed_only_if_every_rank_saved_it(create_replica):
    replica = create_replica(ranks=2)
    plan = replica.plan_transfers(late_saves=[replica.make_save(1, [1])])
    replica.run_plan(plan, ranks=[0])
    replica.publish_saves()
    assert replica.count_cached_blocks(1, 1) == 0
    replica.run_plan(plan, ranks=[1])
    wait_until(lambda: replica.count_cached_blocks(1, 1))

    replica.run_plan(replica.plan_transfers(late_saves=[replica.make_save(2, [1])]), ranks=[0])
    replica.publish_saves()
    for session in (*replica.copiers, replica.planner):
        session.close()
    wait_until(lambda: (stats := replica.pool.stats()).held + stats.quarantined == 0)
    assert replica.count_cached_blocks(2, 1) == 0


def test_save_is_invisible_until_published_and_can_be_discarded(create_replica):
    replica = create_replica()
    for seed in (1, 2):
        replica.run_plan(replica.plan_transfers(late_saves=[replica.make_save(seed, [1, 2])]))
    replica.planner.publish_saves(last_step=1, wait=True)
    wait_until(lambda: replica.count_cached_blocks(1, 2) == 2)
    replica.planner.discard_saves()
    replica.publish_saves()
    assert replica.count_cached_blocks(2, 2) == 0
    assert replica.run_step(late_saves=[replica.make_save(2, [1, 2])]).late_save.blocks == [1, 2]
    replica.run_step(late_saves=[replace(replica.make_save(3, [1]), has_valid_scope=lambda: False)])
    assert replica.count_cached_blocks(3, 1) == 0
    wait_until(lambda: replica.pool.stats().held == 0)


def test_key_depends_on_all_earlier_tokens_and_media():
    def count_equal_keys(first_token=0, media=((6, 4, "cat"),)):
        prompts = [
            KeyedPrompt("model", np.array([token, *range(16)], np.int32), 4, spans)
            for token, spans in ((0, [(6, 4, "cat")]), (first_token, media))
        ]
        return len(set(prompts[0].keys) & set(prompts[1].keys))

    assert (count_equal_keys(), count_equal_keys(first_token=1)) == (4, 0)
    for media in ([], [(6, 4, "dog")], [(7, 4, "cat")], [(6, 5, "cat")]):
        assert count_equal_keys(media=media) == 1
    assert count_equal_keys(media=[(6, 4, "cat"), (12, 1, "dog")]) == 3


class FakeSession:
    def __init__(self, pool):
        self.error, self.is_closed = None, False

    def check_connection(self):
        if self.error:
            raise self.error

    def close(self):
        self.is_closed = True


def test_session_reconnects_after_error_but_not_after_timeout(daemon, make_opaque_pool, caplog):
    devices = (get_unique_name(torch.device(daemon.device)),)
    settings = PoolSettings(
        make_opaque_pool().name, 1, 16, devices, 16, {}, str(daemon.runtime_dir)
    )
    sessions = ReconnectingSession(settings, FakeSession, logging.getLogger(__name__))

    def get_session():
        with sessions.lock_session() as session:
            return session

    first = get_session()
    first.error = TimeoutError("the daemon is hung")
    wait_until(lambda: "the daemon is hung" in caplog.text)
    assert get_session() is first
    first.error = ConnectionError("the daemon has exited")
    wait_until(lambda: first.is_closed)
    second = wait_until(get_session)
    sessions.reconnect()
    third = wait_until(get_session)
    sessions.close()
    assert len({first, second, third}) == 3 and second.is_closed
    wait_until(lambda: third.is_closed)


def test_device_that_daemon_or_pool_lacks_fails_startup(daemon, make_opaque_pool):
    settings = PoolSettings(
        make_opaque_pool().name, 1, 16, ("GPU-1",), 16, {}, str(daemon.runtime_dir)
    )
    with pytest.raises(ValueError, match="rank 0 is on GPU-1, but the daemon's devices are"):
        ReconnectingSession(settings, FakeSession, logging.getLogger(__name__))
    client = TwoGpuClient()
    PoolSettings("vllm", 16, 16, ("GPU-0",), 16, {"pages": 8}).open_pool(client)
    with pytest.raises(ValueError, match=r"has \['cuda:0'\] as its devices, but .* \['cuda:1'\]"):
        PoolSettings("vllm", 16, 16, ("GPU-1",), 16).open_pool(client)


class TwoGpuClient:
    """A fake client of a daemon that has two GPUs."""

    def __init__(self):
        self.created_pools = {}
        self.pools, self.pool = self.created_pools.keys, self.created_pools.get

    def status(self):
        devices = [SimpleNamespace(name=f"cuda:{i}", unique_name=f"GPU-{i}") for i in range(2)]
        return SimpleNamespace(devices=devices)

    def create_pool(self, name, config, **options):
        info = SimpleNamespace(opaque=True, layers=[], **options)
        self.created_pools[name] = SimpleNamespace(info=info, shards=info.shards)
        return self.created_pools[name]


def test_data_parallel_replicas_have_pools_on_their_own_gpus():
    client, streams = TwoGpuClient(), [{"data_parallel_rank": rank} for rank in range(4)]
    for index in range(2):
        settings = PoolSettings(
            "vllm", 16, 16, (f"GPU-{index}",), 16, {"pages": 8, "events": streams}
        )
        settings.select_replica(rank=2 + index, local_rank=index).open_pool(client)
    assert {name: (x.info.devices, x.info.events) for name, x in client.created_pools.items()} == {
        "vllm": (["cuda:0"], [streams[2]]),
        "vllm-dp1": (["cuda:1"], [streams[3]]),
    }


def get_boundary_timestamp():
    """Returns a timestamp between the mtimes of past and future writes, even on a coarse clock."""
    time.sleep(0.02)
    now = time.time_ns()
    time.sleep(0.02)
    return now


def test_directory_digest_covers_every_byte_and_detects_modification(tmp_path):
    def write_checkpoint(name, last_byte):
        (tmp_path / name).mkdir(exist_ok=True)
        with (tmp_path / name / "model.safetensors").open("wb") as file:
            file.seek(40 << 20)
            file.write(last_byte)
        return tmp_path / name

    a, copy_of_a, b = (
        write_checkpoint("a", b"a"),
        write_checkpoint("same", b"a"),
        write_checkpoint("b", b"b"),
    )
    (copy_of_a / "README.md").write_text("Not weights.")
    current = tmp_path / "current"
    current.symlink_to(a)
    start_time = get_boundary_timestamp()
    digests = [
        compute_directory_digest(directory, start_time) for directory in (a, copy_of_a, current, b)
    ]
    assert digests[0] == digests[1] == digests[2] != digests[3] and all(digests)

    current.unlink()
    current.symlink_to(b)
    times = (a / "model.safetensors").stat()
    os.utime(
        write_checkpoint("a", b"c") / "model.safetensors", ns=(times.st_atime_ns, times.st_mtime_ns)
    )
    for directory in (a, current, tmp_path / "missing"):
        assert compute_directory_digest(directory, start_time) is None


def test_pool_options_cannot_set_geometry_or_create_pool_without_size(daemon, client):
    devices = (get_unique_name(torch.device(daemon.device)),)
    with pytest.raises(ValueError, match="cannot have dtype, max_tokens"):
        PoolSettings("absent", 16, 16, devices, 16, {"max_tokens": 4096, "dtype": "fp8"})
    with pytest.raises(kvkeep.Error, match="no pool named"):
        PoolSettings("absent", 16, 16, devices, 16, {"host_size": "1MiB"}).open_pool(client)


def test_vllm_spawns_its_processes_only_after_a_connection(daemon):
    script = """
import os, kvkeep
from kvkeep.vllm.start_method import prevent_fork_after_connect
for action in (lambda: None, kvkeep.connect):
    action()
    prevent_fork_after_connect()
    print(os.environ["VLLM_WORKER_MULTIPROC_METHOD"])
"""
    environment = daemon.env | {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, timeout=120)
    assert output.split() == [b"fork", b"spawn"]
