"""Tests failures in the middle of a transfer between network namespaces on a slow link."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvkeep
from support.daemon.peer_pools import (
    LARGE_SHAPE,
    assert_no_pages_held,
    assert_same_rows,
    make_pools,
    prefill_sequence,
    read_row_bytes,
)
from support.daemon.peers import (
    TRANSPORTS,
    NamespacesUnavailableError,
    create_namespaces,
    start_peers,
)
from support.waiting import wait_until

PAGE_COUNT = 128  # The transfer size is 32 MiB.
TOKENS = list(range(1, PAGE_COUNT * 16 - 2))
FULL_PAGE_TOKENS = len(TOKENS) // 16 * 16


@pytest.fixture
def hosts():
    try:
        with create_namespaces() as namespace_hosts:
            yield namespace_hosts
    except NamespacesUnavailableError as error:
        pytest.skip(str(error))


@pytest.fixture
def lanes():
    return None


@pytest.fixture(params=TRANSPORTS)
def pair(request, hosts, lanes):
    with (
        start_peers(hosts, timeout=2, lanes=lanes, transport=request.param) as running,
        ThreadPoolExecutor() as executor,
    ):

        def interrupt_transfer(transfer, fault):
            """Runs `transfer`, calls `fault` after a third of the bytes, and returns the result."""
            hosts[0].limit_send_rate("100mbit")
            initial_bytes = hosts[1].get_received_bytes()
            result = executor.submit(transfer)
            wait_until(lambda: hosts[1].get_received_bytes() > initial_bytes + (11 << 20))
            fault()
            result.exception(60)
            hosts[0].limit_send_rate(None)
            return result.result()

        running.interrupt_transfer = interrupt_transfer
        yield running


def wait_for_recovery(pair):
    sender_pool, receiver_pool = make_pools(pair)
    prefill_sequence(sender_pool, TOKENS[:17])
    wait_until(lambda: receiver_pool.admit(TOKENS, scope="s", peer="a").cached_tokens, 60)


@pytest.mark.parametrize(
    ("layout", "lanes"), [("page_major", 4), ("layer_major", 1)], ids=["direct", "staged"]
)
def test_link_failure_keeps_partial_prefix_and_late_bytes_are_discarded(hosts, pair, layout, lanes):
    sender_pool, receiver_pool = make_pools(
        pair, shape=LARGE_SHAPE, pages=PAGE_COUNT, layout=layout
    )
    original = prefill_sequence(sender_pool, TOKENS)
    partial = pair.interrupt_transfer(
        lambda: receiver_pool.admit(TOKENS, scope="s", peer="a"),
        lambda: hosts[0].set_link_state("down"),
    )
    assert partial.cached_tokens < FULL_PAGE_TOKENS
    if partial.cached_tokens or lanes == 1:  # With several lanes, the first page may be missing.
        assert_same_rows(sender_pool, partial, original)
    assert_no_pages_held(sender_pool, receiver_pool)

    # The sender's kernel still has unsent bytes, and every receiver page is now reused.
    other = prefill_sequence(receiver_pool, TOKENS[::-1])
    expected = [read_row_bytes(other, layer) for layer in range(receiver_pool.num_layers)]
    hosts[0].set_link_state("up")
    wait_for_recovery(pair)
    unchanged = [
        read_row_bytes(other, layer) for layer in range(receiver_pool.num_layers)
    ] == expected
    assert unchanged
    other.release()
    fetched = receiver_pool.admit(TOKENS, scope="s", peer="a")
    assert fetched.cached_tokens == FULL_PAGE_TOKENS
    assert_same_rows(sender_pool, fetched, sender_pool.admit(TOKENS, scope="s"))
    assert all(
        "starting another" not in daemon.read_log() for daemon in (pair.sender, pair.receiver)
    )


def test_transfer_fails_when_sender_is_killed_and_can_be_retried(pair):
    sender_pool, receiver_pool = make_pools(pair, shape=LARGE_SHAPE, pages=PAGE_COUNT)
    original, pid = prefill_sequence(sender_pool, TOKENS), pair.sender.pid
    ticket = original.ticket()

    def kill_server():
        pair.sender.process.send_signal(
            signal.SIGSTOP
        )  # Prevents the keeper from starting a new server.
        os.kill(pid, signal.SIGKILL)

    try:
        with pytest.raises(kvkeep.Error, match=r"peer a at 10\.0\.0\.1"):
            pair.interrupt_transfer(
                lambda: receiver_pool.receive(TOKENS, "s", peer="a", ticket=ticket), kill_server
            )
    finally:
        pair.sender.process.send_signal(signal.SIGCONT)
    assert (receiver_pool.stats().sequences, receiver_pool.stats().held) == (0, 0)
    wait_for_recovery(pair)
    received = receiver_pool.receive(TOKENS, "s", peer="a", ticket=ticket)
    assert received.length == len(TOKENS)
    assert_same_rows(sender_pool, received, original)
    assert_no_pages_held(sender_pool, receiver_pool)
    assert "starting another" not in pair.receiver.read_log()


@pytest.mark.parametrize("lanes", [1])
def test_permanent_sender_failure_gives_partial_hit(pair):
    sender_pool, receiver_pool = make_pools(pair, shape=LARGE_SHAPE, pages=PAGE_COUNT)
    original, pid = prefill_sequence(sender_pool, TOKENS), pair.sender.pid
    expected = read_row_bytes(original, 3)

    def kill_keeper_and_server():
        pair.sender.process.send_signal(signal.SIGSTOP)
        os.kill(pid, signal.SIGKILL)
        pair.sender.stop(signal.SIGKILL)

    partial = pair.interrupt_transfer(
        lambda: receiver_pool.admit(TOKENS, scope="s", peer="a"), kill_keeper_and_server
    )
    assert 0 < partial.cached_tokens < FULL_PAGE_TOKENS
    prefix_matches = [
        actual_bytes == expected_bytes[: len(actual_bytes)]
        for expected_bytes, actual_bytes in zip(expected, read_row_bytes(partial, 3), strict=True)
    ]
    assert prefix_matches == [True, True]
    assert receiver_pool.admit(TOKENS, scope="s", peer="a").cached_tokens == partial.cached_tokens
    assert_no_pages_held(receiver_pool)


def test_killed_receiver_leaks_no_pages(pair):
    sender_pool, receiver_pool = make_pools(pair, shape=LARGE_SHAPE, pages=PAGE_COUNT)
    original, pid = prefill_sequence(sender_pool, TOKENS), pair.receiver.pid
    # The client retries the request on the replacement server.
    fetched = pair.interrupt_transfer(
        lambda: receiver_pool.admit(TOKENS, scope="s", peer="a"),
        lambda: os.kill(pid, signal.SIGKILL),
    )
    assert fetched.cached_tokens == FULL_PAGE_TOKENS
    assert_same_rows(sender_pool, fetched, original)
    assert_no_pages_held(sender_pool, receiver_pool)
    assert "starting another" not in pair.sender.read_log()
