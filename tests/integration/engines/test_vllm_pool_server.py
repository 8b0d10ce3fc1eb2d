"""`vllm serve` runs on a pool with the guide's option, also with data parallelism and KV events."""

import importlib.util
import json
import os
import re

import numpy as np
import pytest

from support.daemon.process import Daemon
from support.engines.event_router import Router, make_stream_spec
from support.engines.vllm_engines import BLOCK_TOKENS, make_prompt, save_model
from support.engines.vllm_server import Server
from support.paths import ROOT
from support.waiting import wait_until

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM"),
    pytest.mark.skipif(not os.environ.get("KVKEEP_VLLM_LONG"), reason="needs KVKEEP_VLLM_LONG=1"),
]

FULL_HIT_TOKENS = 150 // BLOCK_TOKENS * BLOCK_TOKENS


@pytest.fixture
def daemon():
    with Daemon() as started_instance:
        yield started_instance


def start_server(model, daemon, config, **arguments):
    environment = {
        "KVKEEP_RUNTIME_DIR": str(daemon.runtime_dir),
        "VLLM_ENABLE_V1_MULTIPROCESSING": "1",  # vLLM's default.
        "VLLM_CPU_SIM_MULTI_NUMA": "0",  # Any value lets replicas share a NUMA node.
    }
    return Server(model, environment, additional_config=config, api_server_count=1, **arguments)


def test_documented_server_hits_after_a_restart_with_two_replicas(daemon):
    model, prompt = "HuggingFaceTB/SmolLM2-135M-Instruct", make_prompt(1)
    guide = (ROOT / "docs/guides/vllm.md").read_text()
    config = json.loads(re.search(r"vllm serve \S+ --additional-config '(.*?)'", guide)[1])
    with start_server(model, daemon, config) as server:
        cold = server.generate(prompt)
        assert cold.cached == 0
        client = daemon.connect()
        (pool_name,) = client.pools()
        wait_until(lambda: client.pool(pool_name).stats().cached == FULL_HIT_TOKENS // BLOCK_TOKENS)
    with start_server(model, daemon, config, data_parallel_size=2) as server:
        for rank in range(2):
            warm = server.generate(prompt, rank=rank)
            assert warm.cached == FULL_HIT_TOKENS and warm.is_close_to(cold)
        assert client.pools() == [pool_name]


def test_expert_replicas_share_pages_publish_events_and_write_no_page_in_dummy_batches(
    daemon, tmp_path
):
    """While one replica serves a request, the other runs dummy batches for its experts."""
    model = save_model(tmp_path, family="mixtral", num_local_experts=4, num_experts_per_tok=2)
    arguments = {"data_parallel_size": 2, "skip_tokenizer_init": True, "async_scheduling": True}
    events = make_stream_spec(daemon.directory)
    config = {"kvkeep": {"timeout": 60, "pool_options": {"events": events}}}
    with (
        start_server(model, daemon, config, **arguments) as server,
        Router(events, page_tokens=BLOCK_TOKENS) as router,
    ):
        client = daemon.connect()
        (pool_name,) = client.pools()
        pool = client.pool(pool_name)
        memory = np.from_dlpack(pool.attach().get_page_buffer())
        assert not memory[1:].any()
        cold = [server.generate(make_prompt(rank), rank=rank) for rank in range(2)]
        # A page is indexed, or freed, only after the fence of its last step.
        wait_until(lambda: (x := pool.stats()).cached == 8 and x.quarantined == 0)
        assert np.count_nonzero(memory[1:].any(axis=1)) in (9, 10)  # 5 blocks for each request.
        for rank in range(2):
            warm = server.generate(make_prompt(rank), rank=1 - rank)
            assert (cold[rank].cached, warm.cached) == (0, FULL_HIT_TOKENS)
            assert warm.is_close_to(cold[rank])
        wait_until(lambda: [router.count_pages(make_prompt(rank)) for rank in range(2)] == [4, 4])
