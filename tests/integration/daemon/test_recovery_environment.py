"""Tests that recovery depends only on the keeper's state, not on files or ports."""

import json
import os
import shutil
import signal
import socket
import subprocess

import pytest

import kvkeep
from support.daemon.credentials import TOKENS, write_credentials
from support.daemon.keeper_state import KeeperConnection
from support.daemon.process import Daemon, install_program, replace_server, scrape_metrics
from support.model_configs import LLAMA
from support.paths import BIN
from support.prefixes import count_hit_pages, create_pool_with_prefix, make_prompt
from support.procfs import stop_process
from support.waiting import wait_until

RUNTIME_FILES = ["grpc.sock", "keeper.sock", "local.sock", "lock", "server.lock"]


def remove_runtime_files(daemon, name):
    path = daemon.runtime_dir / name
    shutil.rmtree(path) if path.is_dir() else path.unlink()


def wait_for_repair(daemon):
    wait_until(lambda: all((daemon.runtime_dir / name).exists() for name in RUNTIME_FILES))


@pytest.mark.parametrize("separate_roles", [False, True])
def test_removed_runtime_files_are_recreated(separate_roles):
    with Daemon(arguments=["--role", "keeper"] * separate_roles) as daemon:
        if separate_roles:
            daemon.start_server()
        pool, server_pid = create_pool_with_prefix(daemon), daemon.pid
        for name in ["local.sock", ""] if separate_roles else ["lock", "grpc.sock", "keeper.sock"]:
            remove_runtime_files(daemon, name)
            wait_for_repair(daemon)
            assert count_hit_pages(daemon.connect().pool("p"), make_prompt(1, 3)) == 3
        assert daemon.pid == server_pid
        replace_server(daemon)
        assert count_hit_pages(pool, make_prompt(1, 3)) == 3


@pytest.mark.parametrize("name", ["", "lock"])
def test_second_daemon_cannot_claim_directory_before_repair(name):
    with Daemon() as daemon:
        create_pool_with_prefix(daemon)
        stop_process(daemon.process.pid)
        remove_runtime_files(daemon, name)
        second = subprocess.run(daemon.command, env=daemon.env, capture_output=True, timeout=60)
        assert second.returncode == 1
        assert f"(pid {daemon.process.pid}) is already running" in second.stderr.decode()
        daemon.process.send_signal(signal.SIGCONT)
        daemon.wait_for_log("created again")
        assert count_hit_pages(daemon.connect().pool("p"), make_prompt(1, 3)) == 3


def test_server_recovers_while_directory_cannot_be_repaired():
    with Daemon() as daemon:
        create_pool_with_prefix(daemon)
        server_pid = daemon.pid
        stop_process(daemon.process.pid)
        shutil.rmtree(daemon.runtime_dir)
        daemon.runtime_dir.touch()
        os.kill(server_pid, signal.SIGKILL)
        daemon.process.send_signal(signal.SIGCONT)
        daemon.wait_for_log("recovered pool p")
        daemon.wait_for_log("cannot repair")
        assert daemon.read_log().count("cannot repair") == 1
        daemon.runtime_dir.unlink()
        daemon.wait_for_log("created again")
        assert count_hit_pages(daemon.connect().pool("p"), make_prompt(1, 3)) == 3


def test_idle_keeper_connection_does_not_block_next_server():
    with (
        Daemon() as daemon,
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as idle_connection,
    ):
        pool = create_pool_with_prefix(daemon)
        idle_connection.connect(str(daemon.runtime_dir / "keeper.sock"))
        replace_server(daemon)
        assert count_hit_pages(pool, make_prompt(1, 3)) == 3


def test_server_recovers_with_ports_in_use_and_retries_metrics(tmp_path):
    with Daemon(arguments=["--role", "keeper"]) as daemon:
        supervisor = daemon.start_server()
        pool = create_pool_with_prefix(daemon)
        supervisor.terminate()
        supervisor.wait(60)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            address = f"127.0.0.1:{listener.getsockname()[1]}"
            credentials = write_credentials(tmp_path)[2:]
            daemon.start_server("--metrics-address", address, "--listen", address, *credentials)
            assert count_hit_pages(pool, make_prompt(1, 3)) == 3
            assert [
                address in problem for problem in daemon.connect().status().config_problems
            ] == [1, 1]
        daemon.wait_for_log("metrics are on")
        assert scrape_metrics(daemon)["kvkeep_restarts_total"] == 1


@pytest.mark.parametrize("fault", ["removed", "blocking"])
def test_server_recovers_without_startup_files(tmp_path, fault):
    directory = tmp_path / "working_directory"
    directory.mkdir()
    write_credentials(directory)
    (directory / "config.json").write_text(json.dumps(LLAMA))
    (directory / "kvkeep.yaml").write_text(
        "listen: 127.0.0.1:0\ncredentials: who\npools: {llama: {config: ., pages: 2}}"
    )
    program = install_program(BIN / "kvkeepd", directory / "kvkeepd")
    with Daemon(program=program, arguments=["--config", "kvkeep.yaml"], cwd=directory) as daemon:
        create_pool_with_prefix(daemon)
        address = daemon.connect().status().listen_address
        if fault == "removed":
            shutil.rmtree(directory)
        else:
            (directory / "who").unlink()
            os.mkfifo(directory / "who", 0o600)
        replace_server(daemon)
        remote = kvkeep.connect(address=address, token=TOKENS["ops"])
        assert remote.pools() == ["llama", "p"]
        assert count_hit_pages(remote.pool("p"), make_prompt(1, 3)) == 3


@pytest.mark.parametrize("suffix", ["", "/shard/0", "/journal"])
def test_corrupt_entry_drops_only_its_pool(suffix):
    with Daemon(arguments=["--role", "keeper"]) as daemon:
        supervisor = daemon.start_server()
        damaged, intact = (
            create_pool_with_prefix(daemon, "damaged"),
            create_pool_with_prefix(daemon, "intact"),
        )
        name = f"pool/{damaged.info.id}{suffix}"
        supervisor.terminate()
        supervisor.wait(60)
        with KeeperConnection(daemon.runtime_dir) as keeper:
            value, descriptors = keeper.entries[name]
            index = max(value.find(b"damaged"), 2)
            value = value[:index] + bytes([value[index] ^ 1]) + value[index + 1 :]
            keeper.put_entry(name, value, descriptors)
        daemon.start_server()
        assert daemon.connect().pools() == ["intact"]
        daemon.wait_for_log(f"entry {name} fails its checksum")
        assert count_hit_pages(intact, make_prompt(1, 3)) == 3
