"""Starts daemons, and vLLM replicas with seeded random weights, on a GPU or on the CPU."""

import contextlib
import json
import os
import sys
import tempfile
from pathlib import Path

from support.daemon.process import Daemon
from support.engines import vllm_engines
from support.paths import ROOT
from support.serving import seeded_weights
from support.serving.replica import FORK_SERVER, Replica
from support.waiting import wait_until

_COMMON_ARGUMENTS = {"load_format": seeded_weights.LOAD_FORMAT, "skip_tokenizer_init": True}
_CPU_ARGUMENTS = vllm_engines.ENGINE_ARGUMENTS | {"async_scheduling": True}
_GPU_ARGUMENTS = {
    "max_model_len": 16384,
    "max_num_seqs": 256,
    # Engines have explicit cache sizes, so this only relaxes vLLM's check of free memory.
    "gpu_memory_utilization": 0.02,
    # Inductor otherwise chooses reduction kernels by timing, and two engines may round differently.
    "compilation_config": {"inductor_compile_config": {"deterministic": True}},
}
_GPU_ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    # tests/requirements-vllm.txt has neither of these libraries.
    "VLLM_USE_DEEP_GEMM": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}


def _declare_plugins(directory):
    """Writes entry points for the load format, and for kvkeep, whose build tree has none."""
    metadata_directory = directory / "replica_plugins-0.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text("Name: replica_plugins\nVersion: 0\n")
    (metadata_directory / "entry_points.txt").write_text(
        "[vllm.general_plugins]\n"
        "kvkeep = kvkeep.vllm.plugin:register_hooks\n"
        f"seeded_weights = {seeded_weights.__name__}:register_loader\n"
    )


class Launcher:
    """Configures this process's environment and fork server, so a process has only one Launcher.

    `device` is "cpu" or "cuda:0". Each process appends its output to a file in `log_directory`.
    """

    def __init__(self, device, log_directory):
        self.device, self.log_directory = device, log_directory
        log_directory.mkdir(parents=True, exist_ok=True)
        self._temporary_directory = tempfile.TemporaryDirectory(prefix="kvkeep-replicas-")
        self._directory = Path(self._temporary_directory.name)
        _declare_plugins(self._directory)
        sys.path.append(str(self._directory))  # A forked replica inherits this process's sys.path.
        if device == "cpu":
            os.environ |= vllm_engines.prepare_environment(self._directory)
            self._arguments = _COMMON_ARGUMENTS | _CPU_ARGUMENTS
            return
        paths = [str(self._directory), str(ROOT / "tests"), os.environ.get("PYTHONPATH")]
        os.environ |= _GPU_ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
        self._arguments = _COMMON_ARGUMENTS | _GPU_ARGUMENTS
        FORK_SERVER.set_forkserver_preload(["vllm.entrypoints.llm", "vllm.v1.engine.core"])

    def save_config(self, name, config):
        """Returns the directory of a model that has `config` and no weight files.

        The path does not vary between runs, because it is part of the key of vLLM's compile cache.
        """
        directory = self.log_directory / "models" / name
        directory.mkdir(parents=True, exist_ok=True)
        path, text = directory / "config.json", json.dumps(config)
        if not path.exists() or path.read_text() != text:  # An engine may be reading the file.
            path.write_text(text)
        return str(directory)

    @contextlib.contextmanager
    def start_daemon(self, name):
        with Daemon(self.device, detect_deadlocks=False) as daemon:
            try:
                yield daemon
            finally:
                (self.log_directory / f"{name}.daemon.log").write_text(daemon.read_log())

    def start_plain_replica(self, name, cache_bytes, environment=(), **arguments):
        """Starts vLLM with its own KV cache. If `cache_bytes` is None, vLLM chooses the size."""
        arguments = self._arguments | {"kv_cache_memory_bytes": cache_bytes} | arguments
        return Replica(arguments, dict(environment), self.log_directory / f"{name}.log")

    def start_pool_replica(
        self, name, daemon, cache_bytes, host_bytes=0, environment=(), **arguments
    ):
        """Starts vLLM on the pool of `daemon`. The first replica creates the pool."""
        options = {"weights": seeded_weights.LOAD_FORMAT}
        if host_bytes:
            options["pool_options"] = {"host_size": host_bytes}
        environment = dict(environment) | {"KVKEEP_RUNTIME_DIR": str(daemon.runtime_dir)}
        arguments["additional_config"] = {"kvkeep": options}
        return self.start_plain_replica(name, cache_bytes, environment, **arguments)

    def start_connector_replica(self, name, daemon, cache_bytes, **arguments):
        """Starts vLLM with its own KV cache, and with the copying connector to an equal pool."""
        arguments["kv_transfer_config"] = vllm_engines.make_connector_config(
            daemon, size=cache_bytes, weights=seeded_weights.LOAD_FORMAT
        )
        return self.start_plain_replica(name, cache_bytes, **arguments)


def get_pool(client):
    """Returns the daemon's only pool, whose name the replicas derive from their configuration."""
    (name,) = client.pools()
    return client.pool(name)


def wait_for_host_tier(pool):
    """Waits until the daemon has pinned the host tier of a GPU pool, which it does lazily."""

    def is_pinned():
        (tier,) = pool.describe().tiers
        return tier.pinned_bytes >= tier.capacity * tier.page_bytes

    wait_until(is_pinned, 120)
