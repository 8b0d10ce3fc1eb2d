"""Tests that sequences without pages cannot exhaust the server's memory."""

import numpy as np
import pytest

import kvkeep
from support.daemon.process import Daemon

SHAPE = {"layers": 1, "kv_heads": 1, "head_dim": 16}
DATA_LIMIT_BYTES = 512 << 20


@pytest.fixture
def limited_daemon():
    with Daemon(wrapper=["prlimit", f"--data={DATA_LIMIT_BYTES}", f"--stack={1 << 20}"]) as daemon:
        yield daemon
        assert daemon.connect().status().restarts == 0


def create_sequences_until_rejected(create_sequence):
    sequences = []
    with pytest.raises(kvkeep.Error, match=r"of server memory.*limit of 64 MiB") as raised:
        while len(sequences) < 10_000:
            sequences.append(create_sequence())
    assert raised.value.code == "RESOURCE_EXHAUSTED"
    assert not isinstance(raised.value, kvkeep.OutOfPages)
    return sequences


def test_prompt_memory_is_limited_per_client(limited_daemon):
    pool = limited_daemon.connect().create_pool("p", shape=SHAPE, pages=8, max_tokens=1 << 17)
    prompt = np.arange(1 << 17)
    sequences = create_sequences_until_rejected(lambda: pool.admit(prompt, "s"))
    assert 40 <= len(sequences) <= 42  # A client may use half of the limit, at 6 bytes a token.
    limited_daemon.connect().pool("p").admit(prompt, "s").release()
    sequences.pop().release()
    assert pool.admit(prompt, "s").length == 0


def test_forks_are_charged_for_prompt_of_released_parent(limited_daemon):
    pool = limited_daemon.connect().create_pool("p", shape=SHAPE, pages=8, max_tokens=1 << 17)

    def fork_and_release_parent():
        with pool.admit(np.arange(1 << 17), "s") as parent:
            return parent.fork()

    assert len(create_sequences_until_rejected(fork_and_release_parent)) <= 42
