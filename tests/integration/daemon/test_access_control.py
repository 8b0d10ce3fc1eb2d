"""Tests authentication and authorization of TCP clients on loopback."""

import signal
import subprocess
import time

import numpy as np
import pytest

import kvkeep
from support.daemon.cli import parse_json_output
from support.daemon.credentials import TOKENS, create_certificate, write_credentials
from support.daemon.process import Daemon, get_startup_error
from support.prefixes import admit_and_write_prompt, make_prompt, store_prefix
from support.waiting import wait_until


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (None, "requires --credentials"),
        ("x admin token=hunter2", "line 7: field 3: the token is weak"),
        (f"x admin token={TOKENS['ops']}", "ops already has this token"),
        (f"x {TOKENS['ops']}", "second field must be the role"),
        ("x admin subject=me", "requires --client-ca"),
    ],
    ids=range(5),
)
def test_invalid_credentials_file_prevents_startup(tmp_path, line, message):
    flags = write_credentials(tmp_path, line or "")[: 4 if line else 2]
    stderr = get_startup_error(flags)
    assert message in stderr
    assert TOKENS["ops"] not in stderr and "hunter2" not in stderr


def test_each_role_permits_only_its_operations(tcp_daemon):
    for token, message in [(None, "requires a token"), ("x" * 32, "not in the daemon's")]:
        with pytest.raises(kvkeep.Error, match=message):
            kvkeep.connect(address=tcp_daemon.address, token=token)
    assert tcp_daemon.connect_remote("viewer").pool("a").stats().capacity == 64
    with pytest.raises(kvkeep.Error, match="requires the role schedule"):
        tcp_daemon.connect_remote("viewer").pool("a").admit([1], scope="s")
    with pytest.raises(kvkeep.Error, match="requires the role admin"):
        tcp_daemon.connect_remote("engine").delete_pool("b")
    with pytest.raises(kvkeep.Error, match="connected by TCP"):
        tcp_daemon.connect_remote("ops").pool("a").attach()
    tcp_daemon.env["KVKEEP_TOKEN"] = TOKENS["ops"]
    assert (
        tcp_daemon.run_cli("pool", "delete", "b", "--address", tcp_daemon.address).returncode == 0
    )
    assert tcp_daemon.local_client.pools() == ["a"]


def test_restricted_credential_is_limited_to_its_pools_and_scopes(tcp_daemon):
    tenant = tcp_daemon.connect_remote("tenant")
    assert tenant.pools() == ["a"]
    with pytest.raises(kvkeep.Error, match="limited to the pools"):
        tenant.pool("b")
    pool = tenant.pool("a")
    seq = pool.admit([1], scope="mine/1")
    assert (pool.stats().sequences, tcp_daemon.pool_a.stats().sequences) == (0, 1)
    for operation in (lambda: pool.admit([1], scope="x"), lambda: pool.drop_scope("x")):
        with pytest.raises(kvkeep.Error, match="limited to the scopes"):
            operation()
    seq.release()


def test_remote_client_survives_server_crash_and_closes_immediately(tcp_daemon):
    client = tcp_daemon.connect_remote("engine", lease=1)
    seq = client.pool("a").admit(range(40), scope="s")
    rows = np.arange(640, dtype=np.float16).reshape(1, 40, 1, 16)
    seq.write(rows, rows)
    subprocess.run(["kill", "-KILL", str(tcp_daemon.pid)], check=True)
    assert client.status().listen_address == tcp_daemon.address
    time.sleep(2)  # The sleep exceeds the lease, so only heartbeats keep the client open.
    assert np.array_equal(np.from_dlpack(seq.fork().read(0)[0]), rows[0])
    client.close()
    assert tcp_daemon.pool_a.stats().sequences == 0


def test_lease_expiry_releases_sequences_of_stopped_client(tcp_daemon):
    source = """import kvkeep, sys
seq = kvkeep.connect(address=sys.argv[1], token=input(), lease=1).pool("a").admit([1], scope="s")
print(); input()"""
    with tcp_daemon.spawn_client(source, tcp_daemon.address) as process:
        print(TOKENS["engine"], file=process.stdin, flush=True)
        process.stdout.readline()
        try:
            assert tcp_daemon.pool_a.stats().sequences == 1
            process.send_signal(signal.SIGSTOP)
            wait_until(lambda: tcp_daemon.pool_a.stats().sequences == 0)
        finally:
            process.kill()


def test_restart_reloads_credentials_or_is_rejected(tcp_daemon, tmp_path):
    engine = tcp_daemon.connect_remote("engine")
    (tmp_path / "who").write_text("broken\n")
    with pytest.raises(kvkeep.Error, match="line 1"):
        tcp_daemon.local_client.restart()
    subprocess.run(["kill", "-KILL", str(tcp_daemon.pid)], check=True)
    assert engine.pools() == ["a", "b"]
    (tmp_path / "who").write_text(f"ops admin token={TOKENS['ops']}\n")
    tcp_daemon.connect_remote("ops").restart()
    with pytest.raises(kvkeep.Error, match="not in the daemon's"):
        engine.pools()


def test_invalid_tls_files_are_reported(tmp_path):
    first, second = (create_certificate(tmp_path, name) for name in ("first", "second"))
    for flags, message in [
        (["--tls-cert", first["cert"]], "must be specified together"),
        (["--tls-cert", first["key"], "--tls-key", first["key"]], "no PEM certificate"),
        (
            ["--tls-cert", first["cert"], "--tls-key", second["key"]],
            "does not match the public key",
        ),
        (["--tls-cert", first["cert"], "--tls-key", tmp_path / "no"], "cannot read --tls-key"),
    ]:
        assert message in get_startup_error([*write_credentials(tmp_path), *flags])


def test_non_loopback_listener_requires_tls(tmp_path):
    # In a new network namespace, no other host can reach the daemon even if it starts.
    namespace_wrapper = ["unshare", "--map-root-user", "--net"]
    if subprocess.run([*namespace_wrapper, "true"], capture_output=True).returncode != 0:
        pytest.skip("needs a network namespace")
    flags = ["--listen", "0.0.0.0:0", *write_credentials(tmp_path)[2:]]
    assert "requires --tls-cert and --tls-key" in get_startup_error(flags, namespace_wrapper)


def test_remote_scheduler_uses_local_worker_whose_id_is_hidden_from_observers(tcp_daemon):
    worker = tcp_daemon.pool_a.attach()
    assert [entry.id for entry in tcp_daemon.connect_remote("viewer").pool("a").workers()] == [0]
    assert tcp_daemon.connect_remote("tenant").pool("a").workers() == []
    pool = tcp_daemon.connect_remote("engine").pool("a")
    seq = pool.admit(range(20), scope="s")
    step = pool.step([(seq, 20)], [pool.workers()[0].id])
    rows = np.full((20, 1, 16), 3, np.float16)
    with worker.run(worker.next_step()):
        worker.append(0, rows, rows)
    step.commit()
    assert np.array_equal(seq.read(0)[0], rows)


def test_tls_and_client_certificates(tmp_path):
    server, known, forged = (
        create_certificate(tmp_path, name) for name in ("server", "known", "forged")
    )
    flags = write_credentials(tmp_path, 'team observe subject="Ops Team"')
    flags += ["--tls-cert", server["cert"], "--tls-key", server["key"]]
    with Daemon(arguments=[*flags, "--client-ca", known["cert"]]) as daemon:
        connect_options = {
            "address": daemon.connect().status().listen_address,
            "ca": server["cert"],
        }
        assert kvkeep.connect(**connect_options, **known).status().listen_tls
        assert kvkeep.connect(**connect_options, token=TOKENS["ops"]).restart().restarts == 1
        for client_certificate in ({}, forged):
            with pytest.raises(kvkeep.Error, match=r"requires a token|cannot be reached"):
                kvkeep.connect(**connect_options, **client_certificate)


def test_scheduler_cannot_drop_other_scopes(tcp_daemon):
    for scope in ("mine/1", "theirs"):
        store_prefix(tcp_daemon.pool_a, make_prompt(1, 2), scope)
    engine, tenant, ops = (
        tcp_daemon.connect_remote(name).pool("a") for name in ("engine", "tenant", "ops")
    )
    for operation in (engine.clear, tenant.clear, lambda: engine.drop_scope("theirs")):
        with pytest.raises(kvkeep.Error, match="requires the role admin"):
            operation()
    engine.clear(keep_index=True)
    assert (tenant.drop_scope("mine/1"), tcp_daemon.pool_a.stats().cached) == (2, 2)
    ops.clear()
    assert tcp_daemon.pool_a.stats().cached == 0


@pytest.mark.parametrize(
    ("permissions", "expected"),
    [
        ("schedule", {("a", "x/1"), ("a", "y"), ("b", "x/1"), ("b", "y")}),
        ("schedule scopes=x/*", {("a", "x/1"), ("b", "x/1")}),
        ("schedule pools=b", {("b", "x/1"), ("b", "y")}),
        ("observe", set()),
        (None, set()),
    ],
    ids=["unchanged", "scopes", "pools", "role", "removed"],
)
def test_reducing_permissions_releases_sequences_and_pins(
    tcp_daemon, tmp_path, permissions, expected
):
    engine, sequences = tcp_daemon.connect_remote("engine", lease=600), []
    for pool in map(engine.pool, "ab"):
        for scope in ("x/1", "y"):
            sequences.append(admit_and_write_prompt(pool, make_prompt(1, 1), scope))
            pool.pin(make_prompt(1, 1), scope, 600)
    store_prefix(tcp_daemon.pool_a, make_prompt(2, 3), "y")
    tcp_daemon.pool_a.pin(make_prompt(2, 3), "y", 600)

    line = f"engine {permissions} token={TOKENS['engine']}" if permissions else ""
    (tmp_path / "who").write_text(f"ops admin token={TOKENS['ops']}\n{line}\n")
    tcp_daemon.local_client.restart()
    listed = parse_json_output(tcp_daemon.run_cli("sequence", "list", "--json"))
    assert {(entry["pool"], entry["scope"]) for entry in listed} == expected
    pins = {
        (name, pin["scope"], pin["pages"])
        for name in "ab"
        for pin in parse_json_output(tcp_daemon.run_cli("prefix", "list", name, "--json"))
    }
    assert pins == {("a", "y", 3), *((name, scope, 1) for name, scope in expected)}
    owners = {
        entry["credential"]
        for entry in parse_json_output(tcp_daemon.run_cli("client", "list", "--json"))
    }
    assert ("engine" in owners) == bool(expected)
