"""Tests page leases in the CLI, the configuration file, the metrics and the credentials."""

import json

import pytest

import kvkeep
from support.daemon.cli import parse_json_output
from support.daemon.credentials import TOKENS
from support.daemon.process import Daemon, get_startup_error, replace_server, scrape_metrics
from support.errors import expect_error
from support.lease_engine import LeaseEngine
from support.page_contents import make_chain_keys
from support.waiting import wait_until

KEYS = make_chain_keys(1, 3)


@pytest.fixture(scope="module")
def daemon():
    with Daemon(metrics="127.0.0.1:0") as started_daemon:
        yield started_daemon


@pytest.fixture
def pool(daemon, client):
    yield client.create_pool("raw", page_bytes=80, page_tokens=4, pages=8)
    admin = daemon.connect()
    if "raw" in admin.pools():
        admin.delete_pool("raw", force=True)


def read_table_row(output, first_cell):
    """Returns {column: cell} for the table row in `output` that starts with `first_cell`."""
    for table in output.split("\n\n"):
        header, *rows = (
            [cell.strip() for cell in line.split("  ") if cell] for line in table.splitlines()
        )
        for row in rows:
            if row[0] == first_cell:
                return dict(zip(header, row, strict=True))
    raise AssertionError(f"no row starts with {first_cell}:\n{output}")


def test_pool_create_accepts_page_bytes(daemon):
    flags = ("--page-bytes", "64 KiB", "--size", "1MiB", "--devices", "cpu")
    created = daemon.run_cli("pool", "create", "cli", *flags)
    assert created.stdout == "Created pool cli: 15 opaque pages of 65536 bytes, 1 MiB on cpu.\n"
    daemon.wait_for_log("created pool cli: 15 opaque pages of 65536 bytes")
    described = parse_json_output(daemon.run_cli("pool", "describe", "cli", "--json"))
    assert (described["opaque"], described["page_bytes"]) == (True, 65536)
    assert daemon.run_cli("pool", "delete", "cli").returncode == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--page-bytes 10%", 'page_bytes must be a positive number of bytes, not "10%"'),
        ("--page-bytes 24", "page_bytes"),
        ("--page-bytes 2GiB", "page_bytes"),
        ("--page-bytes 16 --layers 2", "page_bytes or shape, not both"),
        ("--page-bytes 16 --dtype fp8", "dtype"),
        ("--page-bytes 16 --devices cpu,cpu", "2 names; expected one for each of the 1 shards"),
        ("--page-bytes 16 --devices cuda:7", '"cuda:7", but the daemon\'s devices are cpu'),
    ],
)
def test_invalid_opaque_pool_is_rejected(daemon, flags, message):
    result = daemon.run_cli("pool", "create", "invalid", "--pages", 4, *flags.split())
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr


def test_pool_commands_show_leased_pages(daemon, pool):
    pool.allocate_pages(3)
    listed = read_table_row(daemon.run_cli("pool", "list").stdout, "raw")
    assert (listed["DTYPE"], listed["HELD"], listed["LEASED"]) == ("opaque", "3", "3")
    assert read_table_row(daemon.run_cli("top", "--interval", 0.01).stdout, "raw")["LEASED"] == "3"
    (frame,) = parse_json_output(daemon.run_cli("top", "--interval", 0.01, "--json"))["pools"]
    assert frame["leased_pages"] == 3
    described = " ".join(daemon.run_cli("pool", "describe", "raw").stdout.split())
    assert "Page 80 bytes, counted as 4 tokens" in described
    assert "Leased 3 pages" in described
    assert "3 leased pages" in daemon.run_cli("doctor").stdout

    unconfirmed = daemon.run_cli("pool", "delete", "raw")
    assert (unconfirmed.returncode, "3 leased pages" in unconfirmed.stderr) == (1, True)
    with expect_error("clients lease 3 pages"):
        daemon.connect().delete_pool("raw")


def test_client_with_leased_pages_is_listed_first_and_released(daemon, pool):
    with daemon.connect() as other_client:
        other_pool = other_client.pool("raw")
        other_pool.reserve_pages(5)
        other_pool.allocate_pages(2)
        pool.allocate_pages(1)
        replace_server(daemon)
        first, second, *_ = parse_json_output(daemon.run_cli("client", "list", "--json"))
        assert (first["leased_pages"], second["leased_pages"]) == (2, 1)
        assert [(use["pool"], use["min_pages"]) for use in first["pools"]] == [("raw", 5)]
        name = first["name"]
        assert read_table_row(daemon.run_cli("client", "list").stdout, name)["LEASED"] == "2"
        described = daemon.run_cli("client", "describe", name).stdout
        assert "2 leased pages, a minimum of 5 pages" in described

        assert "2 leased pages" in daemon.run_cli("client", "release", name, "--yes").stdout
        assert len(pool.allocate_pages(8)) == 7


def test_prefix_commands_accept_keys(daemon, pool, tmp_path):
    engine = LeaseEngine(pool)
    engine.store_keys(KEYS[1:])
    (tmp_path / "keys.json").write_text(json.dumps([key.hex().upper() for key in KEYS]))
    arguments = ("raw", "--scope", "s", "--keys-file", tmp_path / "keys.json")
    assert "8 of 12 tokens" in daemon.run_cli("prefix", "match", *arguments).stdout
    assert "Pinned 8 of 12 tokens" in daemon.run_cli("prefix", "pin", *arguments).stdout
    (pin,) = parse_json_output(daemon.run_cli("prefix", "list", "raw", "--json"))
    assert (pin["scope"], pin["pages"], pool.stats().held) == ("s", 2, 2)
    assert daemon.run_cli("prefix", "unpin", *arguments).returncode == 0
    assert pool.stats().held == 0

    for flags, code in [
        (["--keys", KEYS[1].hex()], 0),
        (["--keys", KEYS[0].hex()], 4),
        (["--keys", "abc"], 2),
        (["--keys", "zz"], 2),
        (["--keys", ""], 2),
        (["--keys", "ab", "--tokens", "1"], 2),
    ]:
        assert daemon.run_cli("prefix", "unpin", *arguments[:3], *flags).returncode == code, flags
    assert "2 pages" in daemon.run_cli("prefix", "drop", *arguments[:3], "--yes").stdout
    assert engine.find_hit_keys(KEYS) == []


def test_metrics_count_leases_hits_latency_and_rejections(daemon, pool):
    pages = pool.allocate_pages(9)
    pool.publish_pages("s", [(KEYS[0], None, pages[0])])
    pool.acquire_pages("s", KEYS)
    pool.release_pages(pages[5:])
    with pytest.raises(kvkeep.Error):
        pool.release_pages(pages[5:])
    expected = {
        'kvkeep_leased_pages{pool="raw"}': 5,
        'kvkeep_queried_tokens_total{pool="raw"}': 12,
        'kvkeep_hit_tokens_total{pool="raw"}': 4,
        'kvkeep_page_lease_seconds_count{pool="raw"}': 4,
        'kvkeep_step_seconds_count{pool="raw"}': 0,
        'kvkeep_refusals_total{pool="raw",reason="out_of_pages"}': 1,
        'kvkeep_refusals_total{pool="raw",reason="invalid"}': 1,
    }
    metrics = scrape_metrics(daemon)
    assert {name: metrics[name] for name in expected} == expected


def test_declared_opaque_pool_is_created_and_compared(tmp_path):
    config_file = tmp_path / "kvkeep.yaml"

    def declare_pool(page_bytes):
        config_file.write_text(f"pools:\n  raw: {{page_bytes: {page_bytes}, size: 1MiB}}\n")

    declare_pool("many")
    assert "kvkeep.yaml:2: pool raw: page_bytes must be" in get_startup_error(
        ["--config", config_file]
    )
    declare_pool("64KiB")
    with Daemon(arguments=["--config", config_file]) as daemon:
        client = daemon.connect()
        engine = LeaseEngine(client.pool("raw"))
        engine.store_keys(KEYS)
        declare_pool(65536)
        assert daemon.run_cli("restart").returncode == 0
        declare_pool(4096)
        assert "different page_bytes" in daemon.run_cli("restart").stderr
        assert (engine.pool.info.page_bytes, engine.find_hit_keys(KEYS)) == (65536, KEYS)


def test_scoped_credential_leases_only_in_its_scopes_and_sees_no_other_lease(tcp_daemon):
    LeaseEngine(tcp_daemon.pool_a).publish_keys(KEYS, "theirs")
    tenant_pool = tcp_daemon.connect_remote("tenant").pool("a")
    (page,) = tenant_pool.allocate_pages(1)
    with expect_error("limited to the scopes"):
        tenant_pool.acquire_pages("theirs", KEYS)
    with expect_error("limited to the scopes"):
        tenant_pool.publish_pages("theirs", [(b"key", None, page)])
    tenant_pool.publish_pages("mine/1", [(b"key", None, page)])
    assert tenant_pool.acquire_pages("mine/1", [b"key", *KEYS]) == [page, 0, 0, 0]
    assert (tenant_pool.stats().held, tenant_pool.stats().leased_pages) == (4, 0)

    tcp_daemon.env["KVKEEP_TOKEN"] = TOKENS["tenant"]
    listed = tcp_daemon.run_cli("client", "list", "--json", "--address", tcp_daemon.address)
    assert [entry["leased_pages"] for entry in parse_json_output(listed)] == [1]


@pytest.mark.parametrize(
    ("restriction", "is_closed"),
    [("pools=a scopes=mine/1", False), ("scopes=mine/2", True), ("pools=b", True)],
)
def test_new_restriction_closes_client_that_leases_outside_it(
    tcp_daemon, tmp_path, restriction, is_closed
):
    pool = tcp_daemon.connect_remote("tenant", lease=600).pool("a")
    pool.publish_pages("mine/1", [(b"key", None, pool.allocate_pages(2)[0])])
    (tmp_path / "who").write_text(f"tenant schedule {restriction} token={TOKENS['tenant']}\n")
    tcp_daemon.local_client.restart()
    wait_until(lambda: tcp_daemon.pool_a.stats().held == (0 if is_closed else 2))
    assert tcp_daemon.local_client.status().clients == (1 if is_closed else 2)
