"""Fixtures that all Python tests share.

A test that uses `daemon`, `client`, `make_pool` or `arrays` runs once on each device.
"""

import functools
import itertools
import os

import numpy as np
import pytest

import kvkeep
from support.arrays import DEVICES, create_backend
from support.daemon.credentials import SHAPE, TOKENS, write_credentials
from support.daemon.process import Daemon

_POOL_NUMBERS = itertools.count()
_SLOWEST_FILES = [
    "test_packages.py",
    "test_transformers.py",
    "test_tier_stalls.py",
    "test_peer_link_failures.py",
    "test_transformers_fallback.py",
    "test_transformers_fidelity.py",
    "test_tvm_scenarios.py",
    "test_hangs.py",
    "test_soak.py",
]

# Model hub mirrors set a timeout of years, and httpcore2 2.19 overflows above 24 days.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", "0")) > 86_400:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"


def pytest_configure(config):
    # By default pytest-xdist sorts files by test count, which would undo the slowest-first order.
    config.option.loadscopereorder = False


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Schedules `_SLOWEST_FILES` first, so that parallel workers finish at about the same time."""
    ranks = {name: rank for rank, name in enumerate(_SLOWEST_FILES)}
    items.sort(key=lambda item: ranks.get(item.path.name, len(ranks)))


@pytest.fixture(scope="module", params=DEVICES)
def daemon(request):
    """A daemon that the tests of one file share, so that files can run in any order."""
    with Daemon(request.param) as started_daemon:
        yield started_daemon
        assert started_daemon.process.poll() is None, started_daemon.read_log()


@pytest.fixture
def isolated_daemon():
    """A daemon on the cpu device that the test may stop or whose state it may corrupt."""
    with Daemon() as started_daemon:
        yield started_daemon


@pytest.fixture
def tcp_daemon(tmp_path):
    """A daemon that also listens on loopback TCP, with the pools "a" and "b"."""
    with Daemon(arguments=write_credentials(tmp_path)) as daemon:
        daemon.local_client = daemon.connect()
        daemon.address = daemon.local_client.status().listen_address
        daemon.pool_a, _ = (
            daemon.local_client.create_pool(
                name, shape=SHAPE, pages=64, dtype="fp16", max_tokens=999
            )
            for name in "ab"
        )
        daemon.connect_remote = lambda name, **options: kvkeep.connect(
            address=daemon.address, token=TOKENS[name], **options
        )
        yield daemon
        assert not any(token in daemon.read_log() for token in TOKENS.values())


@pytest.fixture
def arrays(daemon):
    return create_backend(daemon.device)


@pytest.fixture
def client(daemon):
    with daemon.connect() as connected_client:
        yield connected_client


@pytest.fixture
def create_temporary_pool(daemon, client):
    """Returns a function like create_pool, without the name, whose pools end with the test."""
    names = []

    def create_pool(config=None, **options):
        name = f"pool-{next(_POOL_NUMBERS)}"
        pool = client.create_pool(name, config, **options)
        names.append(name)
        return pool

    yield create_pool
    admin = daemon.connect()
    for name in set(names) & set(admin.pools()):
        admin.delete_pool(name, force=True)


@pytest.fixture
def make_pool(create_temporary_pool):
    """Returns a factory of temporary pools, whose default shape is a small GQA model."""

    def create_pool(config=None, **options):
        if config is None:
            shape = {"layers": 2, "kv_heads": 2, "head_dim": 16, "rotary_dim": 16}
            options = {"shape": shape, "pairing": "half", "max_tokens": 4096, **options}
        if "size" not in options:
            options.setdefault("pages", 64)
        options.setdefault("dtype", "fp16")
        return create_temporary_pool(config, **options)

    return create_pool


@pytest.fixture
def make_opaque_pool(create_temporary_pool):
    """Returns a factory of temporary pools of opaque pages."""
    return functools.partial(create_temporary_pool, page_bytes=4096, pages=16)


@pytest.fixture
def rng():
    return np.random.default_rng(7)
