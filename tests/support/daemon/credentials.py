"""Tokens and certificates for a daemon that listens on loopback."""

import secrets
import subprocess
import sys

PERMISSIONS = {
    "ops": "admin",
    "engine": "schedule",
    "viewer": "observe",
    "tenant": "schedule pools=a scopes=mine/*",
}
TOKENS = {name: secrets.token_hex(16) for name in PERMISSIONS}
SHAPE = {"layers": 1, "kv_heads": 1, "head_dim": 16}


def write_credentials(directory, extra_line=""):
    """Writes a credentials file with a BOM and CRLF line endings, and returns the daemon's flags.

    The file keeps the name "who", which the stored state of release 0.2 refers to.
    """
    lines = [
        f"{name} {permissions} token={TOKENS[name]}  # note"
        for name, permissions in PERMISSIONS.items()
    ]
    (directory / "who").write_bytes("\r\n".join(["\ufeff# who", "", *lines, extra_line]).encode())
    return ["--listen", "127.0.0.1:0", "--credentials", directory / "who"]


def create_certificate(directory, name):
    cert, key = directory / f"{name}.pem", directory / f"{name}.key"
    options = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256"
    command = ["openssl", *options.split(), "-addext", "subjectAltName=IP:127.0.0.1"]
    command += ["-subj", "/CN=Ops Team", "-out", cert, "-keyout", key]
    subprocess.run(command, check=True, stderr=sys.stderr)
    return {"cert": cert, "key": key}
