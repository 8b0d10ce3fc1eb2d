"""Starts two peer daemons, on loopback or in network namespaces joined by a veth pair."""

import contextlib
import json
import secrets
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

from support.daemon.process import Daemon
from support.waiting import wait_until

TRANSPORTS = ("grpc", "ucx")
SENDER_ADDRESS, RECEIVER_ADDRESS = "10.0.0.1", "10.0.0.2"


def run_checked_command(*command):
    """Returns the standard output of `command`, or raises CalledProcessError."""
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


class LoopbackHost:
    """The address, interface and command prefix of a daemon that runs on loopback."""

    address, interface, prefix = "127.0.0.1", "lo", ()


class NamespaceHost:
    """The address, interface and command prefix of a daemon in a network namespace."""

    interface = "link0"

    def __init__(self, address):
        self.address, self.name = address, f"kvkeep-{secrets.token_hex(4)}"
        self.prefix = ("ip", "netns", "exec", self.name)

    def run_ip_command(self, *arguments):
        return run_checked_command("ip", "-n", self.name, *arguments)

    def set_link_state(self, state):
        self.run_ip_command("link", "set", self.interface, state)

    def is_up(self):
        (link,) = json.loads(self.run_ip_command("-j", "link", "show", self.interface))
        return link["operstate"] == "UP"

    def get_received_bytes(self):
        (link,) = json.loads(self.run_ip_command("-j", "-s", "link", "show", self.interface))
        return link["stats64"]["rx"]["bytes"]

    def limit_send_rate(self, rate):
        qdisc = ["tbf", "rate", rate, "burst", "1mb", "latency", "20ms"] if rate else ["pfifo"]
        run_checked_command(
            "tc", "-n", self.name, "qdisc", "replace", "dev", self.interface, "root", *qdisc
        )


class NamespacesUnavailableError(Exception):
    """This process cannot create network namespaces."""


@contextlib.contextmanager
def create_namespaces():
    """Yields the hosts of the sender daemon and the receiver daemon."""
    sender_host, receiver_host = hosts = (
        NamespaceHost(SENDER_ADDRESS),
        NamespaceHost(RECEIVER_ADDRESS),
    )
    with contextlib.ExitStack() as stack:
        try:
            for host in hosts:
                run_checked_command("ip", "netns", "add", host.name)
                stack.callback(run_checked_command, "ip", "netns", "delete", host.name)
            peer_arguments = ["peer", "name", receiver_host.interface, "netns", receiver_host.name]
            sender_host.run_ip_command(
                "link", "add", sender_host.interface, "type", "veth", *peer_arguments
            )
            sender_host.limit_send_rate("1tbit")
            sender_host.limit_send_rate(None)
            run_checked_command(*sender_host.prefix, "true")
        except (OSError, subprocess.CalledProcessError) as error:
            cause = getattr(error, "stderr", None) or error
            raise NamespacesUnavailableError(
                f"network namespaces need root and iproute2: {cause}"
            ) from None
        for host in hosts:
            host.run_ip_command("address", "add", f"{host.address}/24", "dev", host.interface)
            host.set_link_state("up")
        wait_until(lambda: sender_host.is_up() and receiver_host.is_up())
        yield hosts


class PeerDaemon(Daemon):
    def __init__(self, host, device, arguments, transport, **options):
        self.host = host
        if transport == "ucx":
            arguments = ["--peer-interface", host.interface, *arguments]
        if transport:
            arguments = ["--peer-transport", transport, *arguments]
        metrics = "127.0.0.1:0" if host is LoopbackHost else "off"
        super().__init__(device, metrics, arguments=arguments, **options)

    def start(self):
        if self.command[0] not in self.host.prefix:
            self.command[:0] = self.host.prefix
        super().start()


@contextlib.contextmanager
def start_peers(
    hosts=(LoopbackHost,) * 2,
    device="cpu",
    permissions="peer",
    credentials="",
    timeout=30,
    lanes=None,
    transport=None,
    tls=None,
    detect_deadlocks=True,
):
    """Yields a `sender` daemon, and a `receiver` daemon that fetches pages from it as peer "a".

    TLS is enabled if `tls` is true or the hosts are namespaces. `lanes` applies only to the
    receiver. `start_receiver` starts another receiver, optionally with another sender address.
    """
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        token_file, credentials_file, cert, key = (
            Path(name) / file for file in ("token", "credentials", "cert", "key")
        )
        token_file.write_text(secrets.token_hex(16))
        credentials_file.write_text(
            f"b {permissions} token={token_file.read_text()}\n{credentials}"
        )
        common_flags = ["--peer-timeout", str(timeout), "--credentials", credentials_file]
        receiver_flags = ["--peer-token-file", token_file]
        if lanes:
            receiver_flags += ["--peer-lanes", str(lanes)]
        if tls or hosts[0] is not LoopbackHost:
            request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=a"
            names = f"subjectAltName=IP:{hosts[0].address}"
            run_checked_command(
                "openssl", *request.split(), "-addext", names, "-out", cert, "-keyout", key
            )
            common_flags += ["--tls-cert", cert, "--tls-key", key]
            receiver_flags += ["--peer-ca", cert]

        def start_daemon(host, flags, transport):
            port = 0 if host is LoopbackHost else 9478
            flags = [*common_flags, "--listen", f"{host.address}:{port}", *flags]
            daemon = PeerDaemon(host, device, flags, transport, detect_deadlocks=detect_deadlocks)
            return stack.enter_context(daemon)

        sender = start_daemon(hosts[0], [], transport)
        address = sender.connect().status().listen_address

        def start_receiver(address=address, transport=transport, flags=()):
            return start_daemon(
                hosts[1], [*receiver_flags, "--peer", f"a={address}", *flags], transport
            )

        yield SimpleNamespace(
            sender=sender,
            receiver=start_receiver(),
            start_receiver=start_receiver,
            address=address,
            token_file=token_file,
        )
