"""Tests that a scope that the receiver daemon has dropped is not fetched again from a peer."""

import signal

import pytest

import kvkeep
from support.daemon.peer_pools import SMALL_SHAPE, assert_same_rows, make_pools, prefill_sequence
from support.daemon.peers import start_peers
from support.daemon.process import replace_server

OLD_TOKENS, NEW_TOKENS = list(range(1, 41)), list(range(101, 141))


@pytest.fixture(scope="module")
def pair():
    with start_peers() as running:
        yield running


def count_fetched_tokens(pool, tokens, scope="s"):
    pool.clear()
    return pool.admit(tokens, scope=scope, peer="a").cached_tokens


def fetch_prefix_and_drop_scope(sender_pool, receiver_pool):
    prefill_sequence(sender_pool, OLD_TOKENS).release()
    assert count_fetched_tokens(receiver_pool, OLD_TOKENS) == 32
    receiver_pool.drop_scope("s")


def test_only_pages_computed_after_drop_are_served(pair):
    sender_pool, receiver_pool = make_pools(pair)
    prefill_sequence(sender_pool, OLD_TOKENS, scope="other")
    fetch_prefix_and_drop_scope(sender_pool, receiver_pool)
    prefill_sequence(sender_pool, NEW_TOKENS)
    assert (
        sender_pool.admit(OLD_TOKENS, scope="s").cached_tokens == 32
    )  # A hit does not recompute the page.
    assert count_fetched_tokens(receiver_pool, OLD_TOKENS) == 0
    assert count_fetched_tokens(receiver_pool, NEW_TOKENS) == 32
    assert count_fetched_tokens(receiver_pool, OLD_TOKENS, scope="other") == 32


def test_drop_survives_recreation_of_receiver_pool(pair):
    sender_pool, receiver_pool = make_pools(pair)
    fetch_prefix_and_drop_scope(sender_pool, receiver_pool)
    receiver_client = pair.receiver.connect()
    receiver_client.delete_pool(receiver_pool.name, force=True)
    receiver_pool = receiver_client.create_pool(
        sender_pool.name, shape=SMALL_SHAPE, dtype="fp16", pages=128, max_tokens=8192
    )
    prefill_sequence(sender_pool, NEW_TOKENS)
    assert count_fetched_tokens(receiver_pool, OLD_TOKENS) == 0
    assert count_fetched_tokens(receiver_pool, NEW_TOKENS) == 32


def test_clear_does_not_count_as_drop(pair):
    sender_pool, receiver_pool = make_pools(pair)
    prefill_sequence(sender_pool, OLD_TOKENS)
    assert [count_fetched_tokens(receiver_pool, OLD_TOKENS) for _ in range(2)] == [32, 32]


@pytest.mark.parametrize("sender_drops_later", [False, True])
def test_tier_pages_are_served_only_after_later_drop_at_sender(pair, sender_drops_later):
    sender_pool, receiver_pool = make_pools(
        pair, pages=8, host_size="1MiB", receiver_options={"host_size": None}
    )
    fetch_prefix_and_drop_scope(sender_pool, receiver_pool)
    if sender_drops_later:
        sender_pool.drop_scope("s")
        prefill_sequence(sender_pool, OLD_TOKENS).release()
    sender_pool.sync()
    prefill_sequence(sender_pool, list(range(500, 628)), scope="filler").release()
    assert sender_pool.match(OLD_TOKENS, scope="s", resident_only=True) == 0
    assert count_fetched_tokens(receiver_pool, OLD_TOKENS) == (32 if sender_drops_later else 0)


@pytest.mark.parametrize("length", [5, 40])
def test_sequence_admitted_before_drop_is_not_transferred(pair, length):
    sender_pool, receiver_pool = make_pools(pair)
    old = prefill_sequence(sender_pool, OLD_TOKENS[:length])
    prefill_sequence(receiver_pool, NEW_TOKENS).release()
    receiver_pool.drop_scope("s")
    with pytest.raises(kvkeep.Error, match="may predate that drop"):
        receiver_pool.receive(OLD_TOKENS[:length], "s", peer="a", ticket=old.ticket())
    assert receiver_pool.match(OLD_TOKENS, scope="s") == 0

    new = prefill_sequence(sender_pool, NEW_TOKENS[:length])
    received = receiver_pool.receive(NEW_TOKENS[:length], "s", peer="a", ticket=new.ticket())
    assert received.length == length
    assert_same_rows(sender_pool, received, new)


def test_drop_survives_crash_of_both_servers(pair):
    sender_pool, receiver_pool = make_pools(pair)
    fetch_prefix_and_drop_scope(sender_pool, receiver_pool)
    for daemon in pair.receiver, pair.sender:
        replace_server(daemon, signal.SIGKILL)
        assert count_fetched_tokens(receiver_pool, OLD_TOKENS) == 0
    prefill_sequence(sender_pool, NEW_TOKENS)
    assert count_fetched_tokens(receiver_pool, NEW_TOKENS) == 32
