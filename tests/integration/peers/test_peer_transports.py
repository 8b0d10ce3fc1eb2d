"""Tests what each peer transport exposes, and its handling of corruption and version mismatch."""

import contextlib
import socket
import threading
from pathlib import Path

import grpc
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
from support.daemon.peers import start_peers
from support.procfs import LISTENING, list_tcp_sockets

TOKENS = list(range(1, 1000))
WHOLE_PAGE_TOKENS = 992


class Relay:
    """Forwards loopback connections to the sender daemon, and records the bytes that it sends.

    The relay flips one bit at the next occurrence of `pattern_to_damage`.
    """

    def __init__(self, sender_address):
        host, port = sender_address.rsplit(":", 1)
        self.sender_address, self.listener = (
            (host, int(port)),
            socket.create_server(("127.0.0.1", 0)),
        )
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"
        self.chunks, self.pattern_to_damage = [], None
        threading.Thread(target=self.accept_connections, daemon=True).start()

    def close(self):
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()

    def accept_connections(self):
        with contextlib.suppress(OSError):
            while True:
                receiver_socket, sender_socket = (
                    self.listener.accept()[0],
                    socket.create_connection(self.sender_address),
                )
                for arguments in (
                    (receiver_socket, sender_socket, False),
                    (sender_socket, receiver_socket, True),
                ):
                    threading.Thread(target=self.forward_bytes, args=arguments, daemon=True).start()

    def forward_bytes(self, source, destination, is_from_sender):
        with contextlib.suppress(OSError), source:
            while chunk := bytearray(source.recv(1 << 20)):
                if is_from_sender:
                    if (pattern := self.pattern_to_damage) and pattern in chunk:
                        chunk[chunk.index(pattern)] ^= 1
                        self.pattern_to_damage = None
                    self.chunks.append(chunk)
                destination.sendall(chunk)
            destination.shutdown(socket.SHUT_WR)


@contextlib.contextmanager
def start_relayed_peers(**options):
    with start_peers(**options) as pair, contextlib.closing(Relay(pair.address)) as relay:
        pair.receiver = pair.start_receiver(relay.address)
        yield pair, relay


def get_listening_ports(daemon):
    return set(list_tcp_sockets(daemon.pid, LISTENING).values())


def test_default_transport_encrypts_pages_and_opens_no_port():
    with start_relayed_peers(tls=True) as (pair, relay):
        daemons = pair.sender, pair.receiver
        sender_pool, receiver_pool = make_pools(pair)
        ports = [get_listening_ports(daemon) for daemon in daemons]
        original = prefill_sequence(sender_pool, TOKENS)
        fetched = receiver_pool.admit(TOKENS, scope="s", peer="a")
        assert fetched.cached_tokens == WHOLE_PAGE_TOKENS
        assert_same_rows(sender_pool, fetched, original)

        traffic = b"".join(relay.chunks)
        assert len(traffic) > WHOLE_PAGE_TOKENS * 256
        assert read_row_bytes(original, 0)[0][:16] not in traffic
        assert all(ports) and [get_listening_ports(daemon) for daemon in daemons] == ports
        for daemon in daemons:
            assert "libuc" not in Path(f"/proc/{daemon.pid}/maps").read_text()


def test_peer_interface_alone_does_not_select_ucx():
    with start_peers() as pair:
        pair.receiver = pair.start_receiver(flags=["--peer-interface", "lo"])
        sender_pool, receiver_pool = make_pools(pair)
        prefill_sequence(sender_pool, TOKENS)
        assert receiver_pool.admit(TOKENS, scope="s", peer="a").cached_tokens == WHOLE_PAGE_TOKENS
        assert "libuc" not in Path(f"/proc/{pair.receiver.pid}/maps").read_text()


@pytest.mark.parametrize("layout", ["page_major", "layer_major"], ids=["direct", "staged"])
def test_corrupt_page_is_miss_and_fails_sequence_transfer(layout):
    with start_relayed_peers() as (pair, relay):
        sender_pool, receiver_pool = make_pools(pair, shape=LARGE_SHAPE, layout=layout, pages=64)
        original = prefill_sequence(sender_pool, TOKENS)
        relay.pattern_to_damage = read_row_bytes(original, 2, 500)[0][64:80]
        partial = receiver_pool.admit(TOKENS, scope="s", peer="a")
        assert relay.pattern_to_damage is None
        assert 0 < partial.cached_tokens <= 500
        assert_same_rows(sender_pool, partial, original)
        pair.receiver.wait_for_log("checksum does not match")
        partial.release()

        relay.pattern_to_damage = read_row_bytes(original, 2, 995)[0][64:80]
        with pytest.raises(kvkeep.Error, match="checksum does not match"):
            receiver_pool.receive(TOKENS, scope="s", peer="a", ticket=original.ticket())
        received = receiver_pool.receive(TOKENS, scope="s", peer="a", ticket=original.ticket())
        assert_same_rows(sender_pool, received, original)
        assert_no_pages_held(sender_pool, receiver_pool)


@pytest.mark.parametrize(
    ("sender_transport", "receiver_transport"), [("grpc", "ucx"), ("ucx", "grpc")]
)
def test_transport_mismatch_is_logged_miss(sender_transport, receiver_transport):
    with start_peers(transport=sender_transport) as pair:
        pair.receiver = pair.start_receiver(transport=receiver_transport)
        sender_pool, receiver_pool = make_pools(pair)
        prefill_sequence(sender_pool, TOKENS)
        assert receiver_pool.admit(TOKENS, scope="s", peer="a").cached_tokens == 0
        expected = f"--peer-transport {sender_transport} and the receiver has {receiver_transport};"
        pair.receiver.wait_for_log(expected)


@pytest.mark.parametrize(
    ("method", "message", "error"),
    [
        ("Lend", b"\x0a\x02\x08\x01", "protocol version 2 and the receiver has version 1"),
        ("OpenLane", b"\x09" + bytes(range(8)), "expects a lane with id"),
    ],
    ids=["hello-of-version-1", "unknown-lane-id"],
)
def test_sender_rejects_invalid_first_message(method, message, error):
    no_proxy = [("grpc.enable_http_proxy", 0)]
    with start_peers() as pair, grpc.insecure_channel(pair.address, no_proxy) as channel:
        call = channel.stream_stream(f"/kvkeep.v1.PeerService/{method}")
        metadata = [("authorization", f"Bearer {pair.token_file.read_text()}")]
        with pytest.raises(grpc.RpcError, match=error):
            next(call(iter([message]), metadata=metadata, timeout=60))


@pytest.mark.parametrize("segment_size", ["8K", "2M"])
def test_ucx_segment_size_variables_do_not_abort_daemon(monkeypatch, segment_size):
    with start_peers(transport="ucx") as pair:
        for name in "UCX_TCP_TX_SEG_SIZE", "UCX_TCP_RX_SEG_SIZE":
            monkeypatch.setenv(name, segment_size)
        pair.receiver = pair.start_receiver()
        sender_pool, receiver_pool = make_pools(pair, shape=LARGE_SHAPE, pages=64)
        original = prefill_sequence(sender_pool, TOKENS)
        fetched = receiver_pool.admit(TOKENS, scope="s", peer="a")
        assert fetched.cached_tokens == WHOLE_PAGE_TOKENS
        assert_same_rows(sender_pool, fetched, original)
        assert [daemon.connect().status().restarts for daemon in (pair.sender, pair.receiver)] == [
            0,
            0,
        ]
