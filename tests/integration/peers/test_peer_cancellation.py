"""Tests that a peer transfer ends well before its timeouts when either side cancels it."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import kvkeep
from support.daemon.peer_pools import make_pools
from support.daemon.peers import TRANSPORTS, start_peers
from support.daemon.process import stop_server
from support.daemon.stalled_disk import StalledDisk
from support.prefixes import PAGE_BYTES, evict_all_pages, make_prompt, store_prefix
from support.waiting import wait_until

TOKENS = make_prompt(1, 8)
# The timeout is shorter than the disk's read timeout (5 s) and --peer-timeout (30 s).
CANCELLATION_TIMEOUT_SECONDS = 3


@pytest.fixture(params=TRANSPORTS)
def blocked_transfer(request, tmp_path):
    """Yields the daemons, the two pools and the admission, while the sender's disk read blocks."""
    disk = StalledDisk(tmp_path)
    with (
        mock.patch.dict(os.environ, disk.environment),
        start_peers(transport=request.param) as pair,
        ThreadPoolExecutor() as executor,
    ):
        disk_options = {"disk_dir": disk.directory, "disk_size": 64 * PAGE_BYTES}
        no_disk = {"disk_dir": None, "disk_size": None}
        sender, receiver = make_pools(pair, pages=16, receiver_options=no_disk, **disk_options)
        store_prefix(sender, TOKENS)
        evict_all_pages(sender)
        with disk.stall_operations("read"):
            admission = executor.submit(receiver.admit, TOKENS, scope="s", peer="a")
            wait_until(disk.has_blocked)
            yield pair, sender, receiver, admission


@pytest.mark.parametrize("cause", ["receiver_killed", "receiver_drops_scope"])
def test_sender_releases_pages_when_receiver_cancels(blocked_transfer, cause):
    pair, sender, receiver, _ = blocked_transfer
    assert sender.stats().held > 0
    if cause == "receiver_killed":
        pair.receiver.process.send_signal(signal.SIGSTOP)  # No new server resends the admission.
        os.kill(pair.receiver.pid, signal.SIGKILL)
    else:
        receiver.drop_scope("s")
    wait_until(lambda: sender.stats().held == 0, CANCELLATION_TIMEOUT_SECONDS)
    pair.receiver.process.send_signal(signal.SIGCONT)


def test_deleting_sender_pool_ends_transfer(blocked_transfer):
    pair, sender, _, admission = blocked_transfer
    pair.sender.connect().delete_pool(sender.name, force=True)
    assert admission.result(CANCELLATION_TIMEOUT_SECONDS).cached_tokens == 0


def test_deleting_receiver_pool_ends_transfer_from_stopped_sender():
    with start_peers() as pair, ThreadPoolExecutor() as executor:
        sender, receiver = make_pools(pair)
        store_prefix(sender, TOKENS)
        ticket = sender.admit(TOKENS, scope="s").ticket()
        with stop_server(pair.sender):
            transfer = executor.submit(receiver.receive, TOKENS, "s", peer="a", ticket=ticket)
            time.sleep(0.5)
            assert not transfer.done()
            pair.receiver.connect().delete_pool(receiver.name, force=True)
            assert isinstance(transfer.exception(CANCELLATION_TIMEOUT_SECONDS), kvkeep.Error)
