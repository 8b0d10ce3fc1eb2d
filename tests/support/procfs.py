"""Inspection and suspension of processes through /proc."""

import contextlib
import os
import signal
from pathlib import Path

from support.waiting import wait_until

ESTABLISHED, LISTENING = "01", "0A"  # Socket state codes in /proc/net/tcp.


def list_open_files(pid):
    """Returns {descriptor path: link target}, omitting descriptors that close during the scan."""
    files = {}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            files[link] = os.readlink(link)
    return files


def list_tcp_sockets(pid, state):
    """Returns {inode: hexadecimal local address} for the process's TCP sockets in `state`."""
    files = set(list_open_files(pid).values())
    tables = [Path(f"/proc/{pid}/net/{name}") for name in ("tcp", "tcp6")]
    rows = [
        line.split()
        for table in tables
        if table.exists()
        for line in table.read_text().splitlines()[1:]
    ]
    return {row[9]: row[1] for row in rows if row[3] == state and f"socket:[{row[9]}]" in files}


def has_ipv6_loopback():
    addresses = Path("/proc/net/if_inet6")
    return addresses.exists() and f"{1:032} " in addresses.read_text()


def get_process_state(pid):
    """Returns the state code that ps(1) shows, or "Z" if the process no longer exists."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rsplit(") ", 1)[1][0]
    return "Z"


def stop_process(pid):
    """Sends SIGSTOP to `pid`, and waits until all of its threads have stopped."""
    os.kill(pid, signal.SIGSTOP)
    tasks = Path(f"/proc/{pid}/task")
    wait_until(lambda: all(get_process_state(task.name) in "TZ" for task in tasks.iterdir()))
