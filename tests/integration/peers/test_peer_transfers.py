"""Tests prefix fetches and sequence transfers between two daemons on loopback."""

import os
import secrets
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import kvkeep
from support.arrays import DEVICES, create_backend
from support.daemon.credentials import create_certificate
from support.daemon.peer_pools import (
    LARGE_SHAPE,
    SMALL_SHAPE,
    assert_no_pages_held,
    assert_same_rows,
    make_pools,
    make_random_rows,
    prefill_sequence,
    read_row_bytes,
)
from support.daemon.peers import TRANSPORTS, start_peers
from support.daemon.process import Daemon, get_startup_error, replace_server, scrape_metrics
from support.oracle.small_models import MLA, WINDOWED
from support.waiting import wait_until

TOKENS = list(range(1, 1000))


@pytest.fixture(scope="module", params=TRANSPORTS)
def transport(request):
    return request.param


@pytest.fixture(scope="module", params=DEVICES)
def pair(request, transport):
    with start_peers(device=request.param, transport=transport) as running:
        yield running
        for daemon in running.sender, running.receiver:
            assert daemon.connect().status().restarts == 0, daemon.read_log()


POOLS = {
    "small": {},
    "large": {"shape": LARGE_SHAPE},
    "page-larger-than-batch": {
        "shape": {**LARGE_SHAPE, "layers": 5},
        "page_tokens": 256,
        "pages": 8,
    },
    "heads-first": {"layout": "page_major_hnd"},
    "layer-major-sender": {
        "shape": LARGE_SHAPE,
        "layout": "layer_major",
        "receiver_options": {"layout": None},
    },
    "layer-major-receiver": {"shape": LARGE_SHAPE, "receiver_options": {"layout": "layer_major"}},
    "shards": {"shards": 2},
    "fp8": {"dtype": "fp8"},
    "mla": {"shape": MLA, "pairing": "half"},
    "elastic": {"shape": LARGE_SHAPE, "max_pages": 256},
}


@pytest.mark.parametrize("options", POOLS.values(), ids=POOLS)
def test_prefix_and_sequence_transfers_are_bit_exact(pair, options):
    sender_pool, receiver_pool = make_pools(pair, **options)
    full_page_tokens = len(TOKENS) // sender_pool.page_tokens * sender_pool.page_tokens
    original = prefill_sequence(sender_pool, TOKENS)
    fetched = receiver_pool.admit(TOKENS, scope="s", peer="a")
    assert fetched.cached_tokens == receiver_pool.match(TOKENS, scope="s") == full_page_tokens
    assert_same_rows(sender_pool, fetched, original)

    receiver_pool.clear()
    received = receiver_pool.receive([*TOKENS, 7], scope="s", peer="a", ticket=original.ticket())
    assert received.length == received.cached_tokens == len(TOKENS)
    assert_same_rows(sender_pool, received, original)
    assert_no_pages_held(sender_pool, receiver_pool)
    for daemon in pair.sender, pair.receiver:
        daemon.connect().delete_pool(sender_pool.name, force=True)


def test_only_matching_prefix_is_fetched_and_only_on_request(pair):
    sender_pool, receiver_pool = make_pools(pair)
    original = prefill_sequence(sender_pool, TOKENS[:100])
    assert receiver_pool.admit(TOKENS, scope="s").cached_tokens == 0
    assert receiver_pool.admit(TOKENS, scope="other", peer="a").cached_tokens == 0
    assert (
        receiver_pool.admit([*TOKENS[:40], 0, *TOKENS[41:]], scope="s", peer="a").cached_tokens
        == 32
    )
    longer = receiver_pool.admit(TOKENS, scope="s", peer="a")
    assert (longer.cached_tokens, receiver_pool.stats().held) == (96, 6)
    metric_template = 'kvkeep_transfer_bytes_total{{pool="{}",path="peer",direction="{}"}}'
    assert (
        scrape_metrics(pair.receiver)[metric_template.format(receiver_pool.name, "in")] == 6 * 4096
    )
    wait_until(
        lambda: (
            scrape_metrics(pair.sender)[metric_template.format(sender_pool.name, "out")] == 6 * 4096
        )
    )
    assert_same_rows(sender_pool, longer, original)
    sender_pool.drop_scope("s")
    receiver_pool.clear()
    assert receiver_pool.admit(TOKENS, scope="s", peer="a").cached_tokens == 0


def test_prefetch_fetches_in_background(pair):
    sender_pool, receiver_pool = make_pools(pair)
    prefill_sequence(sender_pool, TOKENS[:100])
    assert receiver_pool.prefetch(TOKENS, scope="s", peer="a") == 0
    wait_until(lambda: receiver_pool.match(TOKENS, scope="s") == 96)
    assert_no_pages_held(sender_pool, receiver_pool)


def test_sender_serves_pages_from_its_tiers(pair):
    sender_pool, receiver_pool = make_pools(
        pair, pages=8, host_size="1MiB", receiver_options={"host_size": None}
    )
    original = prefill_sequence(sender_pool, TOKENS[:96])
    expected = read_row_bytes(original, 1)
    sender_pool.sync()
    original.release()
    prefill_sequence(sender_pool, TOKENS[500:628]).release()
    assert sender_pool.match(TOKENS, scope="s", resident_only=True) == 0
    assert read_row_bytes(receiver_pool.admit(TOKENS, scope="s", peer="a"), 1) == expected


def test_receiver_with_too_few_pages_fetches_partial_prefix(pair):
    sender_pool, receiver_pool = make_pools(pair, receiver_options={"pages": 4})
    original = prefill_sequence(sender_pool, TOKENS[:100])
    with pytest.raises(kvkeep.OutOfPages):
        receiver_pool.receive(TOKENS, scope="s", peer="a", ticket=original.ticket())
    assert receiver_pool.stats().sequences == 0
    assert receiver_pool.admit(TOKENS, scope="s", peer="a").cached_tokens == 64
    assert_no_pages_held(sender_pool, receiver_pool)


def test_concurrent_fetches_exceed_connection_count(pair):
    sender_pool, receiver_pool = make_pools(pair, pages=512)
    prompts = [list(range(first, first + 200)) for first in range(1, 25)]
    originals = [prefill_sequence(sender_pool, prompt) for prompt in prompts]

    def fetch_prefix(prompt):
        return pair.receiver.connect().pool(receiver_pool.name).admit(prompt, scope="s", peer="a")

    with ThreadPoolExecutor(len(prompts)) as executor:
        for copy, original in zip(executor.map(fetch_prefix, prompts), originals, strict=True):
            assert copy.cached_tokens == 192
            assert_same_rows(sender_pool, copy, original)


@pytest.mark.parametrize(
    "difference",
    [{"dtype": "bf16"}, {"page_tokens": 32}, {"layout": "page_major_hnd"}, {"shards": 2}],
    ids=str,
)
def test_incompatible_pools_share_nothing(pair, difference):
    sender_pool, receiver_pool = make_pools(pair, receiver_options=difference)
    original = prefill_sequence(sender_pool, TOKENS[:100])
    ticket = original.ticket()
    assert receiver_pool.admit(TOKENS, scope="s", peer="a").cached_tokens == 0
    pair.receiver.wait_for_log(f"pool {sender_pool.name} has different page identities")
    with pytest.raises(kvkeep.Error, match="differ in their model, dtype"):
        receiver_pool.receive(TOKENS, scope="s", peer="a", ticket=ticket)


@pytest.mark.parametrize("model", WINDOWED)
@pytest.mark.parametrize("length", [80, 81, 127])
def test_transfer_windowed_sequence(pair, model, length):
    config, windows, _ = WINDOWED[model]
    sender_pool, receiver_pool = make_pools(pair, config, max_tokens=512)
    original = prefill_sequence(sender_pool, TOKENS[:length])
    received = receiver_pool.receive(TOKENS[:length], scope="s", peer="a", ticket=original.ticket())
    assert received.length == length
    for layer, window in enumerate(windows):
        window_start = (
            length // window * window if model == "llama4" and window else length - window
        )
        begin = window_start + (model != "llama4") if window else 0
        assert read_row_bytes(received, layer, begin) == read_row_bytes(original, layer, begin)
        assert len(read_row_bytes(received, layer, begin)[0]) == (length - begin) * 64


def test_transfer_windowed_sequence_with_duplicate_pages():
    with start_peers() as pair:
        sender_pool, receiver_pool = make_pools(
            pair, WINDOWED["gpt-oss"][0], max_tokens=512, pages=40
        )
        duplicate, original = (
            sender_pool.admit(TOKENS[:length], scope="s") for length in (33, 200)
        )
        duplicate.write(*make_random_rows(sender_pool, 33))
        original.write(*make_random_rows(sender_pool, 200))
        duplicate.release()
        available_pages = sender_pool.stats().capacity - sender_pool.stats().held
        prefill_sequence(sender_pool, TOKENS[500 : 500 + available_pages // 2 * 16])
        assert sender_pool.match(TOKENS[:200], scope="s") == 0
        received = receiver_pool.receive(
            TOKENS[:200], scope="s", peer="a", ticket=original.ticket()
        )
        assert read_row_bytes(received, 1) == read_row_bytes(original, 1)
        assert_same_rows(sender_pool, received, original, begin=184)
        replace_server(pair.sender)
        assert sender_pool.match(TOKENS[:200], scope="s") == 192


def test_transfer_windowed_sequence_to_small_pool_is_out_of_pages(pair):
    options = {"max_tokens": 512, "receiver_options": {"pages": 8}}
    sender_pool, receiver_pool = make_pools(pair, WINDOWED["gpt-oss"][0], **options)
    original = prefill_sequence(sender_pool, TOKENS[:200])
    with pytest.raises(kvkeep.OutOfPages):
        receiver_pool.receive(TOKENS[:200], scope="s", peer="a", ticket=original.ticket())
    assert receiver_pool.stats().held == 0


def test_transfer_fails_if_rows_have_left_window(pair):
    sender_pool, receiver_pool = make_pools(pair, WINDOWED["gpt-oss"][0], max_tokens=512, pages=32)
    original = sender_pool.admit(TOKENS[:200], scope="s")
    ticket = None
    for _ in range(10):
        original.write(*make_random_rows(sender_pool, 20))
        ticket = ticket or original.ticket()
    available_pages = sender_pool.stats().capacity - sender_pool.stats().held
    prefill_sequence(sender_pool, TOKENS[500 : 500 + available_pages // 2 * 16])
    with pytest.raises(kvkeep.Error, match="outside the sender's sliding window"):
        receiver_pool.receive(TOKENS[:20], scope="s", peer="a", ticket=ticket)
    assert receiver_pool.match(TOKENS[:20], scope="s") == 0


@pytest.mark.parametrize("layout", ["page_major", "page_major_hnd"])
def test_transferred_sequence_is_zero_padded_and_can_grow(pair, layout):
    sender_pool, receiver_pool = make_pools(pair, layout=layout, pages=8)
    receiver_pool.admit([], scope="filler").write(*np.ones((2, 2, 8 * 16, 2, 16), np.float16))
    receiver_pool.clear()
    original = prefill_sequence(sender_pool, TOKENS[:20])
    original.write(*make_random_rows(sender_pool, 3), ids=[50, 51, 52])
    ticket, tokens = original.ticket(), [*TOKENS[:20], 50, 51, 52]
    original.write(*make_random_rows(sender_pool, 5), ids=range(5))
    received = receiver_pool.receive(tokens, scope="s", peer="a", ticket=ticket)
    assert_same_rows(sender_pool, received, original)

    worker, arrays = receiver_pool.attach(), create_backend(pair.receiver.device)
    zeros = np.sum(arrays.to_numpy(worker.pages(1)[1])[1:] == 0)
    assert zeros - np.sum(np.asarray(received.read(1)[1]) == 0) == 9 * 2 * 16
    received.write(*make_random_rows(receiver_pool, 9), ids=range(9))
    assert receiver_pool.match([*tokens, *range(10)], scope="s") == 32


def test_transfer_waits_for_step_that_writes_its_rows():
    tokens = TOKENS[:200]  # Most of `tokens` lie outside the sliding window.
    with start_peers(timeout=2) as pair, ThreadPoolExecutor() as executor:
        sender_pool, receiver_pool = make_pools(
            pair, WINDOWED["gpt-oss"][0], max_tokens=512, rope_mode="none"
        )
        worker, batch = sender_pool.attach(), sender_pool.batch()
        original = sender_pool.admit(tokens, scope="s")
        step = sender_pool.step([(original, 200)])
        batch.commit(step)
        batch.send()
        received = executor.submit(
            receiver_pool.receive, tokens, "s", peer="a", ticket=original.ticket()
        )
        time.sleep(2.5)
        assert not received.done()
        with worker.run(step):
            for layer, (keys, values) in enumerate(
                make_random_rows(sender_pool, 200).swapaxes(0, 1)
            ):
                worker.append(layer, keys, values)
        assert received.result().length == 200
        assert_same_rows(sender_pool, received.result(), original, begin=184)
        assert read_row_bytes(received.result(), 1) == read_row_bytes(original, 1)


def test_transfer_is_rejected_before_accepted_tree_is_compacted(pair):
    sender_pool, receiver_pool = make_pools(pair)
    original, worker = (
        prefill_sequence(sender_pool, TOKENS[:20]),
        sender_pool.attach(external_writes=True),
    )
    step = sender_pool.step([(original, 3)], trees={original: [-1, 0, 0]})
    with worker.run(step):
        pass
    step.commit({original: [50, 51, 52]})
    original.accept(2)
    with pytest.raises(kvkeep.Error, match="accepted tree"):
        receiver_pool.receive([*TOKENS[:20], 50, 52], scope="s", peer="a", ticket=original.ticket())
    original.write(*make_random_rows(sender_pool, 1), ids=[53])
    received = receiver_pool.receive(
        [*TOKENS[:20], 50, 52, 53], "s", peer="a", ticket=original.ticket()
    )
    assert_same_rows(sender_pool, received, original)


def test_invalid_transfer_is_rejected_and_leaks_nothing(pair):
    sender_pool, receiver_pool = make_pools(pair)
    original = prefill_sequence(sender_pool, TOKENS[:40])
    valid_arguments = {"tokens": TOKENS, "scope": "s", "peer": "a", "ticket": original.ticket()}

    def expect_rejection(message, **overrides):
        with pytest.raises(kvkeep.Error, match=message):
            receiver_pool.receive(**{**valid_arguments, **overrides})
        assert (receiver_pool.stats().sequences, receiver_pool.stats().held) == (0, 0)

    expect_rejection("differ from the receiver's", tokens=[*TOKENS[:39], 0])
    expect_rejection("differ from the receiver's", media=[(34, 2, b"image")])
    expect_rejection("not in the requested scope", scope="other")
    expect_rejection("has 39 tokens, but the ticket is for 40", tokens=TOKENS[:39])
    expect_rejection("not a ticket", ticket="40")
    expect_rejection("no peer named", peer=pair.sender.connect().status().listen_address)
    expect_rejection("name a peer", peer="")
    original.truncate(35)
    original.write(*make_random_rows(sender_pool, 5), ids=range(5))
    expect_rejection("differ from the receiver's")
    original.release()
    expect_rejection(str(original.id))
    assert_no_pages_held(sender_pool)


def test_peer_credential_is_limited_to_its_pools_and_scopes():
    token = secrets.token_hex(16)
    tenant = f"tenant schedule scopes=mine/1 token={token}"
    with start_peers(permissions="peer pools=open scopes=mine/*", credentials=tenant) as pair:
        pools = {name: make_pools(pair, name=name) for name in ("open", "closed")}
        for name, scope, limit in [("closed", "mine/1", "pools"), ("open", "theirs", "scopes")]:
            sender_pool, receiver_pool = pools[name]
            original = prefill_sequence(sender_pool, TOKENS[:40], scope)
            ticket = original.ticket()
            assert receiver_pool.admit(TOKENS, scope=scope, peer="a").cached_tokens == 0
            with pytest.raises(kvkeep.Error, match=f"limited to the {limit}"):
                receiver_pool.receive(TOKENS, scope=scope, peer="a", ticket=ticket)

        address = pair.receiver.connect().status().listen_address
        remote = kvkeep.connect(address=address, token=token).pool("open")
        originals = {
            scope_name: prefill_sequence(sender_pool, TOKENS[:40], scope_name)
            for scope_name in ("mine/1", "mine/2")
        }
        ticket = originals["mine/1"].ticket()
        assert remote.receive(TOKENS, "mine/1", peer="a", ticket=ticket).length == 40
        for call in remote.admit, remote.prefetch:
            with pytest.raises(kvkeep.Error, match="limited to the scopes"):
                call(TOKENS, scope="mine/2", peer="a")
        with pytest.raises(kvkeep.Error, match="requires the role observe"):
            kvkeep.connect(address=address, token_file=pair.token_file)
        assert pair.token_file.read_text() not in pair.sender.read_log() + pair.receiver.read_log()


def test_transfer_requires_peer_role_and_token_file_is_reloaded():
    token = secrets.token_hex(16)
    with start_peers(permissions="admin", credentials=f"c peer token={token}") as pair:
        sender_pool, receiver_pool = make_pools(pair)
        original = prefill_sequence(sender_pool, TOKENS[:40])
        ticket = original.ticket()
        for next_token, message in [
            ("x" * 32, "requires the role peer"),
            (token, "not in the daem"),
        ]:
            with pytest.raises(kvkeep.Error, match=message):
                receiver_pool.receive(TOKENS, scope="s", peer="a", ticket=ticket)
            pair.token_file.write_text(next_token)
        assert receiver_pool.receive(TOKENS, scope="s", peer="a", ticket=ticket).length == 40


def test_client_certificate_replaces_token(tmp_path):
    cert, key = create_certificate(tmp_path, "peer").values()
    (tmp_path / "who").write_text('b peer subject="Ops Team"')
    (tmp_path / "sender.yaml").write_text(
        f"listen: 127.0.0.1:0\ncredentials: who\npeer_timeout: 30\n"
        f"tls_cert: {cert}\ntls_key: {key}\nclient_ca: {cert}"
    )
    with Daemon(arguments=["--config", tmp_path / "sender.yaml"]) as sender:
        (tmp_path / "receiver.yaml").write_text(
            f"peer:\n  - a={sender.connect().status().listen_address}\n"
            f"peer_timeout: 30\npeer_cert: {cert.name}\npeer_key: {key.name}\n"
            f"peer_ca: {cert.name}"
        )
        with Daemon(arguments=["--config", tmp_path / "receiver.yaml"]) as receiver:
            sender_pool, receiver_pool = make_pools(
                SimpleNamespace(sender=sender, receiver=receiver)
            )
            original = prefill_sequence(sender_pool, TOKENS)
            assert_same_rows(
                sender_pool, receiver_pool.admit(TOKENS, scope="s", peer="a"), original
            )


def test_stopped_peer_costs_one_timeout_and_restarted_peer_none():
    with start_peers(timeout=2) as pair:
        sender_pool, receiver_pool = make_pools(pair)
        original = prefill_sequence(sender_pool, TOKENS[:100])

        def try_fetch_prefix():
            receiver_pool.clear()
            return receiver_pool.admit(TOKENS, scope="s", peer="a").cached_tokens == 96

        assert try_fetch_prefix()
        pid = pair.sender.pid
        os.kill(pid, signal.SIGSTOP)
        try:
            assert not try_fetch_prefix()
            pair.receiver.wait_for_log("not responded for 2s")
            samples = scrape_metrics(pair.receiver)
            assert samples['kvkeep_peer_silent{peer="a"}'] == 1
            assert samples['kvkeep_peer_failures_total{peer="a"}'] == 1
            with pytest.raises(kvkeep.Error, match="skipped until it is reachable"):
                receiver_pool.receive(TOKENS, scope="s", peer="a", ticket=original.ticket())
        finally:
            os.kill(pid, signal.SIGCONT)
        wait_until(try_fetch_prefix)

        pair.sender.process.send_signal(signal.SIGHUP)
        wait_until(lambda: pair.sender.read_log().count("serving in") == 2)
        assert try_fetch_prefix()
        pair.token_file.unlink()
        with pytest.raises(kvkeep.Error, match="cannot read the token file"):
            pair.receiver.connect().restart()
        os.kill(pair.receiver.pid, signal.SIGKILL)
        assert receiver_pool.match(TOKENS, scope="s") == 96
        assert_no_pages_held(sender_pool, receiver_pool)


def test_daemon_has_no_peers_by_default():
    with Daemon() as daemon:
        pool = daemon.connect().create_pool(
            "p", shape=SMALL_SHAPE, pages=8, dtype="fp16", max_tokens=99
        )
        with pytest.raises(kvkeep.Error, match="no peers"):
            pool.admit([1], scope="s", peer="a")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--peer-transport rdma", "neither grpc nor ucx"),
        ("--peer-transport ucx", "needs --peer-interface"),
        ("--peer-transport ucx --peer-interface all", "must name each device"),
        ("--peer-timeout 2s", '"2s" is not a number'),
        ("--peer-transport ucx --peer-interface no-such-link", 'opening "no-such-link"'),
        ("--peer-timeout 0", "0.1 to 600 seconds, not 0"),
        ("--peer-lanes 17", "1 to 16, not 17"),
        ("--peer a=127.0.0.1:1", "needs --peer-token-file"),
        ("--peer-token-file none --peer 127.0.0.1:1", "NAME=HOST:PORT"),
        ("--peer-token-file none --peer a=127.0.0.1", "is not HOST:PORT"),
        ("--peer-token-file none --peer a=h:1,a=h:2", "earlier peer"),
        ("--peer-token-file none --peer a=127.0.0.1:1", "cannot read the tok"),
    ],
)
def test_invalid_peer_flags_are_reported(flags, message):
    assert message in get_startup_error(flags.split())
