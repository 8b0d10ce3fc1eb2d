"""Tests that leased pages are fetched from a peer by key."""

import itertools

import numpy as np
import pytest

from support.arrays import DEVICES
from support.daemon.peers import start_peers
from support.errors import expect_error
from support.lease_engine import LeaseEngine
from support.page_contents import make_chain_keys
from support.prefixes import SHAPE
from support.waiting import wait_until

_POOL_NUMBERS = itertools.count()
KEYS = make_chain_keys(1, 6)


@pytest.fixture(scope="module", params=DEVICES)
def pair(request):
    with start_peers(device=request.param) as running:
        yield running


def make_engines(pair, receiver_options=None, **options):
    """Returns an engine on the sender and one on the receiver, whose pools have the same name."""
    name = f"pool-{next(_POOL_NUMBERS)}"
    options = {"pages": 8, **({} if "shape" in options else {"page_bytes": 80}), **options}
    return (
        LeaseEngine(daemon.connect().create_pool(name, **pool_options))
        for daemon, pool_options in (
            (pair.sender, options),
            (pair.receiver, options | (receiver_options or {})),
        )
    )


@pytest.mark.parametrize(
    "options",
    [
        {"page_bytes": 16},
        {"page_bytes": 4112, "page_tokens": 64, "shards": 3},
        {"page_bytes": (256 << 10) + 16, "page_tokens": 64},
        {"page_bytes": (2 << 20) + 16},
        {"shape": SHAPE},
    ],
    ids=str,
)
def test_pages_are_fetched_exactly(pair, options):
    sender, receiver = make_engines(pair, **options)
    sender.store_keys(KEYS)
    assert receiver.find_hit_keys(KEYS) == []
    assert receiver.find_hit_keys(KEYS, peer="a") == KEYS
    wait_until(lambda: sender.pool.stats().held == 0)


@pytest.mark.parametrize("sender_index", [0, 5])
def test_sender_with_fewer_keys_supplies_the_one_that_receiver_lacks(pair, sender_index):
    sender, receiver = make_engines(pair, page_tokens=4)
    sender.store_keys([KEYS[sender_index]])
    receiver.store_keys(KEYS[1:5])
    expected_keys = sorted([*KEYS[1:5], KEYS[sender_index]])
    assert receiver.find_hit_keys(KEYS, peer="a") == expected_keys


def test_last_key_and_repeated_keys_are_fetched(pair):
    sender, receiver = make_engines(pair)
    sender.store_keys(KEYS)
    assert receiver.find_hit_keys(KEYS[:1], peer="a") == KEYS[:1]
    assert receiver.find_hit_keys(3 * KEYS[1:3], peer="a") == 3 * KEYS[1:3]


def test_prefetch_fetches_from_the_senders_tier(pair):
    sender, receiver = make_engines(pair, host_size="4KiB")
    sender.store_keys(KEYS[::2])
    sender.evict_all_pages()
    receiver.pool.prefetch(keys=KEYS, scope="s", peer="a")
    wait_until(lambda: receiver.find_hit_keys(KEYS, resident_only=True) == KEYS[::2])


@pytest.mark.parametrize(
    "changes", [{"page_bytes": 96}, {"page_tokens": 2}, {"shards": 2}], ids=str
)
def test_different_geometry_is_a_logged_miss(pair, changes):
    sender, receiver = make_engines(pair, receiver_options=changes)
    sender.store_keys(KEYS)
    assert receiver.find_hit_keys(KEYS, peer="a") == []
    pair.receiver.wait_for_log(f"pool {receiver.pool.name} has different page identities")


def test_only_pages_allocated_after_receivers_drop_are_fetched(pair):
    sender, receiver = make_engines(pair)
    sender.store_keys(KEYS[:3])
    receiver.pool.drop_scope("s")
    sender.store_keys(KEYS[3:])
    assert receiver.find_hit_keys(KEYS, peer="a") == KEYS[3:]


def test_sequence_transfer_to_opaque_pool_is_rejected(pair):
    source = pair.sender.connect().create_pool("model", shape=SHAPE, dtype="fp16", pages=8)
    sequence = source.admit([1, 2], "s")
    sequence.write(*np.zeros((2, 2, 2, 2, 16), np.float16))
    pool = pair.receiver.connect().create_pool("model", page_bytes=80, pages=8)
    with expect_error("opaque"):
        pool.receive([1, 2], "s", peer="a", ticket=sequence.ticket())
