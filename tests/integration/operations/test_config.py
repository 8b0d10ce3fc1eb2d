"""Tests the daemon's configuration file."""

import json
import os
import re
import signal
import socket
import subprocess

import pytest

from support.daemon.credentials import write_credentials
from support.daemon.process import Daemon, get_startup_error, replace_server, scrape_metrics
from support.model_configs import LLAMA
from support.paths import BIN, ROOT
from support.prefixes import count_hit_pages, make_prompt, store_prefix

SHAPE = "shape: {layers: 2, kv_heads: 2, head_dim: 16}, dtype: fp16"
ONE_POOL = f"pools:\n  a: {{{SHAPE}, pages: 8}}\n"


@pytest.fixture
def config_file(tmp_path):
    return tmp_path / "kvkeep.yaml"


def start_daemon(config_file, text, **options):
    config_file.write_text(text)
    return Daemon(arguments=["--config", config_file], **options)


def get_config_problems(daemon):
    return "\n".join(daemon.connect().status().config_problems)


def run_config_check(config_file):
    command = [BIN / "kvkeepd", "--config", config_file, "--check"]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def test_file_with_bom_and_crlf_declares_listeners_pools_and_tiers(config_file, tmp_path):
    write_credentials(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    text = """\ufeff# A comment.

Device: CUDA:7  # The --device flag overrides this.
metrics-address: 127.0.0.1:0
listen: 127.0.0.1:0
credentials: who
pools:

  Llama-3.1:
    config: .
    size: 12 mib
    max_size: 1%
    dtype: FP16
    layout: Page-Major-HND
    keep_context: Yes
    host_size: 8\u00a0MB
    disk_dir: disk
    disk_size: 16MiB
    events:
      - {endpoint: "tcp://127.0.0.1:*", scope: s, engine: e, model: m}
"""
    with start_daemon(config_file, text.replace("\n", "\r\n"), metrics=None) as daemon:
        status = daemon.connect().status()
        pool = daemon.connect().pool("Llama-3.1").describe()
        assert scrape_metrics(daemon)["kvkeep_config_problems"] == 0
    assert (status.devices[0].name, status.listen_address[:10]) == ("cpu", "127.0.0.1:")
    assert (pool.stats.capacity, pool.info.dtype, pool.info.layout) == (
        63,
        "fp16",
        "page-major-hnd",
    )
    assert pool.info.elastic
    assert pool.tiers[0].capacity == 8_000_000 // pool.info.page_bytes
    assert pool.tiers[1].folder.startswith(str(tmp_path / "disk"))


@pytest.mark.parametrize("text", ["", "# Nothing.\n", "---\npools:\nlisten: OFF\n---\n"])
def test_empty_file_is_valid(config_file, text):
    config_file.write_text(text)
    assert run_config_check(config_file).returncode == 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\nlisen: x", ':2: unknown key "lisen" in the file; expected one of: device, '),
        ("# Old Mac.\rlisen: x", ':2: unknown key "lisen"'),
        ("pools:\n a:\n  sise: 1G", ':3: unknown key "sise" in pool a'),
        ("pools: {a: {shape: {heads: 1}}}", 'unknown key "heads" in the shape of pool a'),
        ("pools: {a: {size: 8 gigs}}", 'pool a: "8 gigs" is not a size'),
        ("pools: {a: {size: 1G, pages: 2}}", "size or pages, not both"),
        ("pools: {a: {pages: 1.5}}", 'pages must be a 32-bit integer, not "1.5"'),
        ("pools: {a: {pages: 2}}", "pool a: a pool needs a config or a shape"),
        ("pools: {a: {config: lost, pages: 2}}", "pool a: cannot read /"),
        ("# Caf\xe9\npools: {a: {disk_dir: /caf\xe9}}", ":2: pool a: disk_dir must be UTF-8"),
        ("pools: {a: {size: 180%}}", 'size is "180%", but a percentage must be at most 100%'),
        ("pools: {a: {disk_dir: ~/kv}}", "only a shell expands"),
        (f"pools: {{a: {{{SHAPE}, size: 8}}}}", "too small"),
        (f"pools: {{a: {{{SHAPE}, size: 2GiB, max_size: 1GiB}}}}", "max"),
        (f"pools: {{a: {{{SHAPE}, size: 1%, host_size: 64}}}}", "which is 0 pages"),
        (f"pools: {{a: {{{SHAPE}, pages: 2, disk_dir: kv}}}}", "both disk_dir and disk_size"),
        (
            f"pools: {{a: {{{SHAPE}, pages: 2, events: {{endpoint: x}}}}}}",
            "events.engine must be the name",
        ),
        ("pools: {a: {}, a: {}}", "pool a is declared twice"),
        ("pools: {a b: {}}", '"a b" is not a pool name'),
        ("pools: {a: {<<: 1}}", "pool a must be a YAML mapping"),
        ("pools: {a: &a {<<: *a}}", "merge keys in pool a form a cycle"),
        ('pools: {a: {"<<": {}}}', 'unknown key "<<"'),
        ("pools: [a]", "pools must be a YAML mapping"),
        ("device: cpu\ndevice: cpu", ":2: key device appears twice in the file"),
        ("device: [cpu, tpu]", '"tpu"'),
        ("device=cpu", 'not "device=cpu"'),
        ("listen: 9478", ':1: listen: the address "9478" is not HOST:PORT'),
        ("credentials: who", "specify --listen too"),
        ("pools:\n  a: {\n", "invalid YAML"),
        ("device: cpu\n---\ndevice: cpu", ":3: expected one YAML document"),
        ("device: cpu".encode("utf-16").decode("latin-1"), "UTF-16"),
        pytest.param("[" * 100_000, "invalid YAML", id="deep"),
    ],
)
def test_invalid_file_reports_cause(config_file, text, message):
    config_file.write_bytes(text.encode("latin-1"))
    result = run_config_check(config_file)
    assert result.returncode == 1
    assert message in result.stderr


def test_merge_keys_add_only_missing_keys(config_file):
    text = f"""pools:
  a: &a {{{SHAPE}, pages: 8, page_tokens: 32}}
  b: &b
    Pages: 4
    <<: *a
  c: {{<<: [*b, *a], page-tokens: 16}}
"""
    with start_daemon(config_file, text) as daemon:
        pools = [daemon.connect().pool(name) for name in "abc"]
        sizes = [(pool.stats().capacity, pool.info.page_tokens) for pool in pools]
    assert sizes == [(8, 32), (4, 32), (4, 16)]


def test_startup_fails_if_declared_pool_cannot_be_created(config_file):
    assert "cannot read" in get_startup_error(["--config", config_file])
    config_file.write_text(f"pools: {{a: {{{SHAPE}, size: 1000TB}}}}")
    assert "pool a: a size of" in get_startup_error(["--config", config_file])


def test_reload_adds_pools_and_modifies_none(config_file):
    with (
        start_daemon(config_file, ONE_POOL, metrics="127.0.0.1:0") as daemon,
        daemon.connect() as client,
    ):
        pool = client.pool("a")
        store_prefix(pool, make_prompt(1, 3))
        config_file.write_text(ONE_POOL + f"  b: {{{SHAPE}, pages: 8, max_pages: 16}}")
        replace_server(daemon, "restart")
        client.pool("b").resize(pages=12)

        client.create_pool("c", shape={"layers": 1, "kv_heads": 1, "head_dim": 8}, pages=2)
        config_file.write_text(
            config_file.read_text().replace("pages: 8", "pages: 4")
            + f"\n  c: {{{SHAPE}, pages: 8}}\n  huge: {{{SHAPE}, pages: 8, host_size: 100%}}"
        )
        restarted = daemon.run_cli("restart")
        assert restarted.returncode == 1
        assert "pool a: the pool was created with a different pages" in restarted.stderr
        assert re.findall(r"^pool (\w+):", get_config_problems(daemon), re.MULTILINE) == [
            "a",
            "c",
            "huge",
        ]
        assert scrape_metrics(daemon)["kvkeep_config_problems"] == 3
        assert daemon.run_cli("doctor").returncode == 1
        assert [client.pool(name).stats().capacity for name in "abc"] == [8, 12, 2]

        config_file.write_text("")
        replace_server(daemon, "restart")
        assert (client.pools(), count_hit_pages(pool, make_prompt(1, 3))) == (["a", "b", "c"], 3)


def test_check_ignores_local_capacity(config_file):
    tiers = "host_size: 0.0001%, disk_dir: /dev/null/kv, disk_size: 200GB"
    config_file.write_text(f"pools: {{a: {{{SHAPE}, size: 200GB, max_size: 90%, {tiers}}}}}")
    assert run_config_check(config_file).stderr == ""


def test_equivalent_spelling_is_not_a_change(config_file, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    text = "pools: {a: {config: ., size: 8MiB, host_size: 1MiB, disk_dir: kv, disk_size: 2MiB}}"
    with start_daemon(config_file, text) as daemon:
        (tmp_path / "config.json").write_text(
            "\ufeff" + json.dumps(LLAMA, indent=1), newline="\r\n"
        )
        text = text.replace("8MiB", "8 mib, page_tokens: 16, layout: page-major")
        config_file.write_text(text.replace("1MiB", "1024KiB").replace("kv,", "./kv/,"))
        # The CLI prints a progress message if the restart is slow.
        warnings = daemon.run_cli("restart").stderr.removeprefix("Waiting for the new server\n")
        assert warnings == get_config_problems(daemon) == ""
        for old, new in [("1MiB", "2MiB"), ("kv,", "other,"), ("page-major", "layer-major")]:
            config_file.write_text(text.replace(old, new))
            assert "was created with a different" in daemon.run_cli("restart").stderr


def test_invalid_file_blocks_restart_but_not_recovery(config_file):
    with (
        start_daemon(config_file, ONE_POOL + f"  b: {{{SHAPE}, pages: 8}}") as daemon,
        daemon.connect() as client,
    ):
        pool = client.pool("a")
        store_prefix(pool, make_prompt(1, 3))
        pid = daemon.pid
        config_file.write_text("pols:")
        assert 'unknown key "pols"' in daemon.run_cli("restart").stderr
        os.kill(daemon.process.pid, signal.SIGHUP)
        daemon.wait_for_log("not restarting")
        assert daemon.pid == pid

        client.delete_pool("b")
        replace_server(daemon)
        assert 'unknown key "pols"' in get_config_problems(daemon)
        config_file.unlink()
        replace_server(daemon, signal.SIGTERM)
        assert "cannot read" in get_config_problems(daemon)
        assert (client.pools(), count_hit_pages(pool, make_prompt(1, 3))) == (["a", "b"], 3)


def test_crash_recovery_does_not_apply_file_edit(config_file):
    with start_daemon(
        config_file, ONE_POOL + "metrics_address: 127.0.0.1:0", metrics=None
    ) as daemon:
        config_file.write_text("metrics_address: off")
        replace_server(daemon)
        assert "has changed" in get_config_problems(daemon)
        assert scrape_metrics(daemon)["kvkeep_crashes_total"] == 1
        replace_server(daemon, "restart")
        assert daemon.connect().status().metrics_address == ""


def test_file_that_fails_startup_is_rolled_back(config_file):
    with (
        start_daemon(config_file, ONE_POOL + "metrics_address: off", metrics=None) as daemon,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        pool = daemon.connect().pool("a")
        store_prefix(pool, make_prompt(1, 3))
        config_file.write_text(ONE_POOL + f"metrics_address: 127.0.0.1:{listener.getsockname()[1]}")
        assert "failed to start with the file" in daemon.run_cli("restart").stderr
        assert count_hit_pages(pool, make_prompt(1, 3)) == 3
        listener.close()
        replace_server(daemon, "restart")
        assert scrape_metrics(daemon)["kvkeep_config_problems"] == 0


def test_disk_tier_is_reloaded_by_new_daemon(config_file):
    text = f"pools: {{a: {{{SHAPE}, pages: 8, disk_dir: disk, disk_size: 1MiB}}}}"
    with start_daemon(config_file, text) as daemon:
        store_prefix(daemon.connect().pool("a"), make_prompt(1, 3))
        daemon.stop()
        daemon.start()
        assert count_hit_pages(daemon.connect().pool("a"), make_prompt(1, 3)) == 3


def test_documented_example_is_valid(config_file, tmp_path):
    text = re.search(
        r"```yaml\n(.*?)```", (ROOT / "docs/reference/configuration.md").read_text(), re.DOTALL
    )[1]
    write_credentials(tmp_path)
    (tmp_path / "who").rename(tmp_path / "credentials")
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    config_file.write_text(text.replace("/models/Llama-3.1-8B", "."))
    assert run_config_check(config_file).stderr == ""
