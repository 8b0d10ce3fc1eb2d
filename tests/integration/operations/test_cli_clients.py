"""Tests `kvkeep client`, `sequence` and `prefix`, and what each credential can access."""

import json
import os
import re

import pytest

import kvkeep
from support.daemon.cli import parse_json_output, run_cli_on_terminal
from support.daemon.credentials import SHAPE, TOKENS, write_credentials
from support.daemon.process import Daemon, replace_server
from support.prefixes import admit_and_write_prompt, count_hit_pages, make_prompt, store_prefix

ENGINE_SOURCE = r"""
import sys, kvkeep
open("/proc/self/comm", "wb").write(b"\x1b[2J\n\xff")
pool = kvkeep.connect().pool(sys.argv[1])
worker = pool.attach(external_writes=True)
seq = pool.admit(range(40), "s")
with worker.run(pool.step([(seq, 40)])):
    pass
print("ready")
input()
try:
    seq.fork()
except kvkeep.Error as error:
    print(error)
"""


def test_client_is_listed_with_escaped_name_and_released(daemon, make_pool):
    pool = make_pool()
    with daemon.spawn_client(ENGINE_SOURCE, pool.name) as engine:
        assert engine.stdout.readline() == "ready\n"
        first = parse_json_output(daemon.run_cli("client", "list", "--json"))[0]
        assert (first["pid"], first["sequences"], first["workers"]) == (engine.pid, 1, 1)
        replace_server(daemon)
        name = first["name"]
        assert parse_json_output(daemon.run_cli("client", "describe", name, "--json")) == first
        for arguments in (
            ["clients", "list"],
            ["client", "describe", name],
            ["top", "--interval", 0.01],
        ):
            text = daemon.run_cli(*arguments).stdout
            assert rf"pid {engine.pid} (\x1b[2J\n\xff)" in text
            assert "\x1b" not in text

        unconfirmed = daemon.run_cli("client", "release", name)
        assert (unconfirmed.returncode, "--yes" in unconfirmed.stderr, pool.stats().held) == (
            1,
            True,
            3,
        )
        assert daemon.run_cli("client", "release", name, "--yes").returncode == 0
        assert (pool.stats().held, pool.describe().workers) == (0, [])
        assert "released" in engine.communicate("\n")[0]
    assert daemon.run_cli("client", "describe", name).returncode == 4


def test_sequences_are_listed_filtered_and_released(daemon, make_pool):
    pool = make_pool()
    short, long = (
        admit_and_write_prompt(pool, make_prompt(1, 1), "a"),
        admit_and_write_prompt(pool, make_prompt(2, 5), "b"),
    )
    with daemon.connect() as other:
        parent = admit_and_write_prompt(other.pool(pool.name), make_prompt(2, 3), "b")
        fork = parent.fork()

        def list_sequence_ids(*flags):
            return [
                int(entry["id"])
                for entry in parse_json_output(daemon.run_cli("sequence", "list", "--json", *flags))
            ]

        assert (len(list_sequence_ids()), list_sequence_ids(pool.name, "--scope", "a")) == (
            4,
            [short.id],
        )
        limited = daemon.run_cli("sequence", "list", "--limit", 1)
        assert limited.stdout.splitlines()[1].split()[1] == str(long.id)
        assert "1 of 4" in limited.stderr
        entry = parse_json_output(
            daemon.run_cli("sequence", "describe", pool.name, fork.id, "--json")
        )
        assert (entry["length"], entry["pages"], entry["pool"]) == (49, 4, pool.name)

        release = ("sequence", "release", pool.name)
        for flags in (["-y"], ["--scope", "b", "--client", "", "-y"], ["first"]):
            assert daemon.run_cli(*release, *flags).returncode == 2
        assert daemon.run_cli(*release, short.id).returncode == 1
        assert parse_json_output(
            daemon.run_cli(*release, "--client", entry["client"], "-y", "--json")
        ) == {"released": 2}
        with pytest.raises(kvkeep.Error, match="no sequence"):
            fork.fork()
    assert run_cli_on_terminal(daemon, *release, short.id, keys="yes\n")[0] == 0
    assert daemon.run_cli(*release, short.id, "-y").returncode == 4
    replace_server(daemon)
    assert list_sequence_ids() == [long.id]
    assert count_hit_pages(pool, make_prompt(1, 1), "a") == 1


def test_prefix_pin_drop_and_flush(daemon, make_pool, tmp_path):
    pool = make_pool(pages=8)
    store_prefix(pool, make_prompt(1, 2), "a")
    store_prefix(pool, make_prompt(1, 3), "b")
    file = tmp_path / "tokens.json"
    file.write_bytes(
        ("\ufeff" + json.dumps([make_prompt(1, 2)], indent=1)).replace("\n", "\r\n").encode()
    )
    prefix_arguments = (pool.name, "--scope", "a", "--tokens-file", file)
    assert "32 of 33" in daemon.run_cli("prefix", "match", *prefix_arguments).stdout
    assert (
        "32 of 33 tokens for 48h"
        in daemon.run_cli("prefix", "pin", *prefix_arguments, "--for", "2d").stdout
    )
    (pin,) = parse_json_output(daemon.run_cli("prefix", "list", pool.name, "--json"))
    assert (pin["pages"], round(pin["seconds_left"] / 3600), pool.stats().held) == (2, 48, 2)
    assert (
        parse_json_output(daemon.run_cli("prefix", "list", pool.name, "--scope", "b", "--json"))
        == []
    )
    assert daemon.run_cli("prefix", "unpin", *prefix_arguments).returncode == 0
    assert pool.stats().held == 0

    for tokens, code in [("7,8 9", 4), ("1,-2", 2), ("[1],[2]", 2), ("", 2)]:
        assert (
            daemon.run_cli("prefix", "pin", *prefix_arguments[:3], "--tokens", tokens).returncode
            == code
        )
    for arguments in (["drop", *prefix_arguments[:3]], ["flush", pool.name]):
        assert (daemon.run_cli("prefix", *arguments).returncode, pool.stats().cached) == (1, 5)
    assert (
        parse_json_output(daemon.run_cli("prefix", "drop", *prefix_arguments[:3], "-y", "--json"))[
            "pages"
        ]
        == 2
    )
    seq = admit_and_write_prompt(pool, make_prompt(1, 3), "b")
    assert daemon.run_cli("prefix", "flush", pool.name, "--yes").returncode == 0
    assert (count_hit_pages(pool, make_prompt(1, 3), "b"), seq.fork().length) == (0, 49)


def test_listings_respect_credential_limits(tmp_path):
    tokens = {**TOKENS, "pool_admin": TOKENS["ops"][::-1]}
    flags = write_credentials(tmp_path, f"pool_admin admin pools=a token={tokens['pool_admin']}")
    with Daemon(arguments=flags) as daemon, daemon.connect() as local:
        address = local.status().listen_address
        a, b = (local.create_pool(name, shape=SHAPE, pages=8) for name in "ab")
        worker = a.attach()
        foreign_sequence, _sequence_in_b = a.admit([1], "theirs"), b.admit([1], "theirs")
        tenant = kvkeep.connect(address=address, token=tokens["tenant"], lease=60)
        tenant_sequence = tenant.pool("a").admit([1], "mine/1")

        def run_cli_with_credential(name, *arguments):
            daemon.env["KVKEEP_TOKEN"] = tokens[name]
            return daemon.run_cli(*arguments, "--json", "--address", address)

        def list_sequences(name):
            return {
                (entry["pool"], int(entry["id"]))
                for entry in parse_json_output(run_cli_with_credential(name, "sequence", "list"))
            }

        assert len(list_sequences("viewer")) == 3
        assert list_sequences("pool_admin") == {
            ("a", foreign_sequence.id),
            ("a", tenant_sequence.id),
        }
        assert list_sequences("tenant") == {("a", tenant_sequence.id)}
        clients = {
            entry["credential"]: entry
            for entry in parse_json_output(run_cli_with_credential("viewer", "client", "list"))
        }
        assert (clients[""]["pid"], clients["tenant"]["lease_seconds"]) == (os.getpid(), 60)
        assert [
            entry["credential"]
            for entry in parse_json_output(run_cli_with_credential("tenant", "client", "list"))
        ] == ["tenant"]
        assert parse_json_output(run_cli_with_credential("pool_admin", "client", "list")) == []
        (visible_pool,) = parse_json_output(
            run_cli_with_credential("tenant", "top", "--interval", 0.01)
        )["pools"]
        assert (visible_pool["name"], visible_pool["sequences"]) == ("a", 0)
        for arguments in (
            ["pool", "describe", "a"],
            ["client", "list"],
            ["top", "--interval", 0.01],
        ):
            assert not re.search(
                rf"\b{worker.id}\b",
                json.dumps(parse_json_output(run_cli_with_credential("viewer", *arguments))),
            )

        for name, code, *arguments in [
            ("tenant", 5, "prefix", "list", "a"),
            ("tenant", 5, "prefix", "list", "a", "--scope", "theirs"),
            ("tenant", 0, "prefix", "list", "a", "--scope", "mine/1"),
            ("tenant", 4, "sequence", "describe", "a", foreign_sequence.id),
            ("viewer", 5, "prefix", "flush", "a", "-y"),
            ("engine", 5, "sequence", "release", "a", foreign_sequence.id, "-y"),
            ("engine", 5, "client", "release", clients[""]["name"], "-y"),
            ("pool_admin", 5, "sequence", "release", "b", "--scope", "theirs", "-y"),
            ("pool_admin", 4, "client", "release", clients[""]["name"], "-y"),
            ("ops", 0, "client", "release", clients["tenant"]["name"], "-y"),
        ]:
            assert run_cli_with_credential(name, *arguments).returncode == code, (name, arguments)
        assert (a.stats().sequences, b.stats().sequences) == (1, 1)


@pytest.mark.parametrize("scope", ["acme/v1", "two words", "-", "a\\x41\\n", "é\x1b\n\0"], ids=repr)
def test_listed_scope_is_accepted_as_argument(daemon, make_pool, scope):
    pool = make_pool()
    sequence = admit_and_write_prompt(pool, make_prompt(1, 2), scope)
    pool.pin(make_prompt(1, 2), scope, 600)
    names = set()
    for command, column in (("prefix", 0), ("sequence", 3)):
        listing = (command, "list", pool.name)
        names.add(daemon.run_cli(*listing).stdout.splitlines()[1].split()[column])
        names.add(parse_json_output(daemon.run_cli(*listing, "--json"))[0]["scope"])
    for name in names:
        (found,) = parse_json_output(daemon.run_cli("sequence", "list", "--scope", name, "--json"))
        assert int(found["id"]) == sequence.id
    drop = ("prefix", "drop", pool.name, "--yes", "--scope")
    missing = daemon.run_cli(*drop, name + "2")
    assert (missing.returncode, "no page of scope" in missing.stderr) == (4, True)
    assert [daemon.run_cli(*drop, name).returncode for _ in range(2)] == [0, 4]
