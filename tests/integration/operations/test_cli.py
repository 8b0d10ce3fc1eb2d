"""Tests the CLI's conventions, and its daemon, pool and model commands."""

import json
import os
import re
import shutil
import signal
import subprocess

import pytest

from support.arrays import HAS_GPU
from support.daemon.cli import parse_json_output, run_cli_on_terminal
from support.daemon.process import Daemon, replace_server, scrape_metrics
from support.model_configs import LLAMA
from support.paths import BIN
from support.prefixes import (
    PAGE_BYTES,
    admit_and_write_prompt,
    count_hit_pages,
    make_prompt,
    store_prefix,
)
from support.waiting import wait_until


@pytest.fixture(scope="module")
def stopped_daemon():
    with Daemon() as daemon:
        daemon.stop()
        yield daemon


@pytest.fixture
def model_directory(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    return tmp_path


def list_completions(daemon, *words):
    return daemon.run_cli("__complete", *words).stdout.split()


def test_status_reports_pid_and_device(daemon):
    assert f"pid {daemon.pid}" in daemon.run_cli("status").stdout
    for arguments in (["status", "--json"], ["--json", "status"]):
        status = parse_json_output(daemon.run_cli(*arguments))
        assert status["server_pid"] == daemon.pid
        assert status["devices"][0]["name"] == daemon.device


def test_pool_create_list_and_delete(daemon, client, model_directory):
    created = daemon.run_cli(
        "pool", "create", "cli", "--config", model_directory, "--size", "12 mib"
    )
    assert "63 pages of 16 tokens in bf16, 12 MiB" in created.stdout
    (listed,) = parse_json_output(daemon.run_cli("pool", "list", "--json"))
    assert (listed["name"], listed["page_bytes"], listed["stats"]["free"]) == ("cli", 196608, 63)
    assert daemon.run_cli("pool", "list").stdout.splitlines()[1].split()[:3] == ["cli", "12", "MiB"]

    with client.pool("cli").admit([1], scope="s"):
        in_use = daemon.run_cli("pool", "delete", "cli")
        assert in_use.returncode == 1
        assert re.search("1 sequence, .*; pass --yes", in_use.stderr)
        assert daemon.run_cli("pool", "delete", "cli", "--yes").returncode == 0
    assert parse_json_output(daemon.run_cli("pool", "list", "--json")) == []


def test_pool_create_accepts_shape_flags_without_config(daemon):
    flags = "--layers 2 --kv-heads 4 --head-dim 64 --rotary-dim 32 --pairing Interleaved --pages 5"
    flags += " --dtype fp8 --k-scales 0.5,2 --shards 2 --layout layer-major --max-tokens 100"
    pool = parse_json_output(daemon.run_cli("pool", "create", "manual", "--json", *flags.split()))
    assert daemon.run_cli("pool", "delete", "manual").returncode == 0
    assert [layer["k_scale"] for layer in pool["layers"]] == [0.5, 2]
    assert (pool["pairing"], pool["layout"]) == ("interleaved", "layer-major")
    assert (pool["shard_kv_heads"], pool["stats"]["capacity"]) == (2, 5)


def test_inspect_and_replay_need_no_daemon(stopped_daemon, model_directory):
    for arguments in (
        ["model", "inspect", model_directory, "--json"],
        ["--json", "model", "inspect", model_directory],
    ):
        assert parse_json_output(stopped_daemon.run_cli(*arguments))["num_kv_heads"] == 8
    request = {"timestamp": 0, "input_length": 1024, "output_length": 1, "hash_ids": [1, 2]}
    trace = model_directory / "trace.jsonl"
    trace.write_text(2 * (json.dumps(request | {"input_length": 1000}) + "\n"))
    flags = ["--capacity-tokens", 4096, "--page-tokens", 512, "--json"]
    assert (
        parse_json_output(stopped_daemon.run_cli("replay", trace, *flags))["hit_rate"] == 512 / 2000
    )


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["status"], 3, "kvkeep: no kvkeep daemon"),
        (["model", "inspect", "/no/such/file"], 4, "kvkeep: cannot read /no/such/file"),
        (["pool", "create", "a", "--layout", "round"], 2, "page-major"),
        (["pool", "create", "a", "--size", "1G", "--pages", "3"], 2, "size or pages, not both"),
        (["pool", "create", "a", "--events", "port=1"], 2, 'no key "port"'),
        (["pool", "create", "a", "--colour"], 2, "--colour"),
        (["pool", "resize", "a"], 2, "--size and --pages"),
        (["top", "--interval", "soon"], 2, '--interval is "soon"'),
        (["sequence", "list", "--limit", "-1"], 2, "--limit"),
        (["pool"], 2, "subcommand"),
        (["\x1b[2J"], 2, "\\x1b[2J"),
    ],
)
def test_failure_prints_message_and_sets_exit_code(stopped_daemon, arguments, code, message):
    result = stopped_daemon.run_cli(*arguments)
    assert result.returncode == code
    assert message in result.stderr
    assert result.stdout == ""


def test_every_command_has_examples_and_json(stopped_daemon):
    leaf_commands = []
    for command in list_completions(stopped_daemon, ""):
        children = [] if command == "completion" else list_completions(stopped_daemon, command, "")
        leaf_commands += [[command, child] for child in children] or [[command]]
    assert ["prefix", "flush"] in leaf_commands
    for words in leaf_commands:
        text = stopped_daemon.run_cli(*words, "--help").stdout
        assert "--json" in text
        assert f"kvkeep {' '.join(words)}" in text.partition("Example")[2]


def test_bash_completes_commands_flags_and_pools(daemon, make_pool):
    name = make_pool().name

    def list_bash_completions(line):
        script = """source <(kvkeep completion bash)
            COMP_LINE=$1 COMP_POINT=${#1}; _kvkeep; echo "${COMPREPLY[*]}" """
        env = {**daemon.env, "PATH": f"{BIN}:{os.environ['PATH']}"}
        return subprocess.check_output(
            ["bash", "-c", script, "-", line], env=env, text=True
        ).split()

    assert list_bash_completions("kvkeep p") == ["pool", "prefix"]
    assert list_bash_completions("kvkeep --json pools re") == ["resize"]
    assert list_bash_completions("kvkeep pool resize ") == [name]
    assert list_bash_completions(f"kvkeep pool resize {name} --t") == ["--timeout", "--token-file"]
    assert list_bash_completions("kvkeep pool create a --dtype fp") == ["fp16", "fp32", "fp8"]
    assert list_bash_completions("kvkeep pool create a --config ") == []


def test_pool_delete_prompts_on_terminal(daemon, client, make_pool):
    pool = make_pool()
    store_prefix(pool, make_prompt(1, 3))
    code, output = run_cli_on_terminal(daemon, "pool", "delete", pool.name, keys="\n")
    assert (code, "3 cached pages" in output, count_hit_pages(pool, make_prompt(1, 3))) == (
        1,
        True,
        3,
    )
    with admit_and_write_prompt(pool, make_prompt(2, 1)):
        assert run_cli_on_terminal(daemon, "pool", "delete", pool.name, keys="Y\n")[0] == 0
    assert pool.name not in client.pools()
    assert daemon.run_cli("pool", "delete", pool.name).returncode == 4


def test_noninteractive_discard_of_cached_prefixes_requires_yes(daemon, client, make_pool):
    pool = make_pool(pages=16, max_pages=16)
    store_prefix(pool, make_prompt(1, 10))
    delete, shrink = ("pool", "delete", pool.name), ("pool", "resize", pool.name, "--pages", 4)
    for command in (delete, shrink):
        result = daemon.run_cli(*command)
        assert (result.returncode, "pass --yes" in result.stderr) == (1, True)
    assert (pool.stats().capacity, pool.stats().cached) == (16, 10)
    assert [daemon.run_cli(*command, "--yes").returncode for command in (shrink, delete)] == [0, 0]
    assert pool.name not in client.pools()


def test_pool_commands_show_tiers_and_events(daemon, client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = "--layers 2 --kv-heads 2 --head-dim 16 --dtype fp16 --pages 8 --max-pages 31"
    flags += " --host-size 1MiB --disk-dir disk --disk-size 2MiB"
    flags += f" --events endpoint=ipc://{daemon.directory}/events,scope=s,engine=e,model=m"
    created = daemon.run_cli("pool", "create", "tiered", *flags.split())
    assert "8 pages of 16 tokens in fp16, 36 KiB" in created.stdout, created.stderr
    seq = admit_and_write_prompt(client.pool("tiered"), make_prompt(1, 3))
    synced = parse_json_output(daemon.run_cli("pool", "sync", "tiered", "--json"))
    text = daemon.run_cli("pool", "describe", "tiered").stdout
    assert (daemon.directory / "events").is_socket()
    seq.release()
    assert (
        "12 KiB in its disk tier; pass --yes" in daemon.run_cli("pool", "delete", "tiered").stderr
    )
    assert daemon.run_cli("pool", "delete", "tiered", "-y").returncode == 0
    assert [(tier["name"], tier["stored"]) for tier in synced["tiers"]] == [
        ("host", 3),
        ("disk", 3),
    ]
    assert "elastic up to 128 KiB" in text
    assert re.search(f"Events +with prompts' tokens, at ipc://{daemon.directory}/events", text)
    assert synced["id"].isdigit()
    assert "8: 4 free, 4 held" in text
    assert re.search(f"Tier disk +12 KiB used of .*, in {tmp_path}/disk", text)


def test_event_stream_failure_after_restart_is_reported():
    with Daemon(metrics="127.0.0.1:0") as daemon:
        directory = daemon.directory / "events"
        directory.mkdir()
        events = {"endpoint": f"ipc://{directory}/a", "scope": "s", "engine": "e", "model": "m"}
        shape = {"layers": 1, "kv_heads": 1, "head_dim": 8}
        daemon.connect().create_pool("p", shape=shape, pages=2, events=events)
        for is_directory_removed in (True, False):
            if is_directory_removed:
                shutil.rmtree(directory)
            else:
                directory.mkdir()
            replace_server(daemon, "restart")
            assert scrape_metrics(daemon)['kvkeep_event_problems{pool="p"}'] == is_directory_removed
            for command in (["pool", "describe", "p"], ["doctor"]):
                assert (
                    "cannot publish events" in daemon.run_cli(*command).stdout
                ) == is_directory_removed


def test_resize_reports_pending_pages(daemon, make_pool):
    pool = make_pool(pages=8, max_pages=64)
    resize = ("pool", "resize", pool.name)
    assert "31 pages, 128 KiB" in daemon.run_cli(*resize, "--size", 32 * PAGE_BYTES).stdout
    seq = admit_and_write_prompt(pool, make_prompt(1, 20))
    timed_out = daemon.run_cli(*resize, "--pages", 4, "--timeout", "50ms")
    assert timed_out.returncode == 6
    assert "waits for 17 pages in use" in timed_out.stderr
    assert parse_json_output(daemon.run_cli(*resize, "--pages", 4, "--no-wait", "--json"))[
        "resize"
    ]["pending"]
    assert "17 pages in use" in daemon.run_cli("pool", "describe", pool.name).stdout

    command = [BIN / "kvkeep", *resize, "--pages", "4"]
    with subprocess.Popen(
        command, env=daemon.env, stderr=subprocess.PIPE, text=True
    ) as resize_process:
        assert any("17 pages in use" in line for line in resize_process.stderr)
        seq.release()
        assert resize_process.wait(60) == 0
    assert pool.stats().capacity == 4


def test_evicting_shrink_prompts_on_terminal(daemon, make_pool):
    pool = make_pool(pages=16, max_pages=16)
    store_prefix(pool, make_prompt(1, 10))
    code, output = run_cli_on_terminal(
        daemon, "pool", "resize", pool.name, "--pages", 4, keys="n\n"
    )
    assert (code, "evict 6 cached pages" in output, pool.stats().capacity) == (1, True, 16)
    assert run_cli_on_terminal(daemon, "pool", "resize", pool.name, "--pages", 10)[0] == 0


def test_model_fit_matches_real_pool(daemon, make_pool, model_directory):
    fit = parse_json_output(
        daemon.run_cli(
            "model", "fit", model_directory, "--size", "12 MiB", "--length", 100, "--json"
        )
    )
    pool = make_pool(model_directory, size="12MiB")
    assert fit["tokens"] == pool.stats().capacity * 16 == 1008
    assert fit["sequences"] == 63 // 7

    windowed = {"model_type": "gemma2", "num_hidden_layers": 2, "num_attention_heads": 1}
    windowed |= {"num_key_value_heads": 1, "head_dim": 16, "sliding_window": 40}
    (model_directory / "config.json").write_text(json.dumps(windowed))
    fit = parse_json_output(
        daemon.run_cli("model", "fit", model_directory, "--size", "1M", "--length", 100, "--json")
    )
    pool = make_pool(model_directory, size="1M")
    worker, seq, held_counts = pool.attach(external_writes=True), pool.admit([], "s"), []
    for _ in range(100):
        step = pool.step([seq])
        held_counts.append(pool.stats().held)
        with worker.run(step):
            pass
        step.commit()
    assert fit["sequence_pages"] == max(held_counts) < 14


def test_top_shows_rates_over_its_interval():
    with Daemon() as daemon, daemon.connect() as client:
        shape = {"layers": 2, "kv_heads": 2, "head_dim": 16}
        pool = client.create_pool("busy", shape=shape, pages=8, dtype="fp16")
        store_prefix(pool, make_prompt(1, 4))  # The miss precedes the first interval of `top`.
        worker = pool.attach(external_writes=True)
        command = [BIN / "kvkeep", "top", "--json", "--count", "0", "--interval", "20ms"]
        with subprocess.Popen(command, env=daemon.env, stdout=subprocess.PIPE) as top:
            (idle,) = json.loads(top.stdout.readline())["pools"]
            with worker.run(pool.step([pool.admit(make_prompt(1, 4), "s")])):
                pass
            frames = map(json.loads, top.stdout)
            sampled_frames = []
            while not any(frame["pools"][0]["step_p99_seconds"] for frame in sampled_frames):
                sampled_frames.append(next(frames))
            sampled_frames.append(next(frames))
            top.terminate()
            top.communicate()
        assert top.returncode == 0
        assert (idle["hit_rate"], idle["steps_per_second"], idle["cached"]) == (None, 0, 4)
        assert {frame["pools"][0]["hit_rate"] for frame in sampled_frames} == {None, 64 / 65}
        steps = sum(
            frame["pools"][0]["steps_per_second"] * frame["seconds"] for frame in sampled_frames
        )
        assert steps == pytest.approx(1)
        assert sampled_frames[-1]["clients"][0]["pid"] == os.getpid()

        assert re.search(r"busy .* 49.2%", daemon.run_cli("top", "--interval", "10ms").stdout)
        code, output = run_cli_on_terminal(daemon, "top", prompt="q quits", keys="q")
        assert (code, "busy" in output, output.endswith("\x1b[?1049l")) == (0, True, True)


@pytest.mark.parametrize("columns", [80, 40, 24])
def test_top_fits_terminal_width(daemon, make_pool, columns):
    pool = make_pool(host_size="1MiB")
    with admit_and_write_prompt(pool, make_prompt(1, 1)):
        command = ("top", "--count", 1, "--interval", "10ms")
        code, output = run_cli_on_terminal(daemon, *command, columns=columns)
    assert (code, max(map(len, output.splitlines())) <= columns) == (0, True)
    assert {"HELD", "P99", "REFUSE/S", "BACKLOG", "FROM", pool.name} <= set(output.split())


def parse_doctor_checks(result):
    return {entry["check"]: entry for entry in json.loads(result.stdout)["checks"]}


def test_doctor_verifies_data_round_trip(daemon):
    result = daemon.run_cli("doctor", "--json")
    assert result.returncode == 0, result.stdout
    checks = parse_doctor_checks(result)
    for check in ["shared memory"] + (["kernels", "CUDA IPC"] if daemon.device != "cpu" else []):
        assert "64 KiB copied and verified" in checks[check]["detail"]


def test_doctor_suggests_remedies():
    with Daemon() as daemon:
        daemon.runtime_dir.chmod(0o777)
        exposed = daemon.run_cli("doctor")
        assert exposed.returncode == 1
        assert re.search("FAIL +permissions .*\n.*chmod 700", exposed.stdout)
        daemon.runtime_dir.chmod(0o700)
        if os.geteuid() != 0:
            (daemon.runtime_dir / "grpc.sock").chmod(0)
            assert (
                "daemon's user"
                in parse_doctor_checks(daemon.run_cli("doctor", "--json"))["permissions"]["remedy"]
            )
        daemon.stop()
        checks = parse_doctor_checks(daemon.run_cli("doctor", "--json"))
        assert "start kvkeepd" in checks["sockets"]["remedy"]
        assert checks["driver"]["result"] == ("ok" if HAS_GPU else "fail")


def test_bench_deletes_its_pool(daemon, client):
    flags = ["--layers", "2", "--batch", "3", "--tokens", "40"]
    results = parse_json_output(daemon.run_cli("bench", *flags, "--time", "20ms", "--json"))[
        "results"
    ]
    names = [result["name"] for result in results]
    assert names == ["call", "write", "read", "admit", "step", "step+kernels"]
    assert all(0 < result["p50_seconds"] <= result["p99_seconds"] for result in results)
    assert client.pools() == []
    with subprocess.Popen(
        [BIN / "kvkeep", "bench", *flags, "--time", "1m"], env=daemon.env
    ) as bench_process:
        wait_until(client.pools)
        bench_process.send_signal(signal.SIGINT)
    assert (bench_process.returncode, client.pools()) == (1, [])
