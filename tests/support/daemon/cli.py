"""Runs the CLI on a pseudo-terminal, and parses its JSON output."""

import json
import os
import pty
import subprocess
import termios

from support.paths import BIN


def parse_json_output(result):
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def run_cli_on_terminal(daemon, *arguments, prompt="[y/N] ", keys="", columns=0):
    """Runs the CLI and types `keys` after `prompt` appears. Returns (exit code, output)."""
    controller_fd, terminal_fd = pty.openpty()
    termios.tcsetwinsize(terminal_fd, (0, columns))
    command = [BIN / "kvkeep", *map(str, arguments)]
    output = b""
    with subprocess.Popen(
        command, env=daemon.env, stdin=terminal_fd, stdout=terminal_fd, stderr=terminal_fd
    ) as process:
        os.close(terminal_fd)
        with open(controller_fd, "r+b", buffering=0) as terminal:
            try:
                while text := terminal.read(65536):
                    output += text
                    if keys and prompt.encode() in output:
                        terminal.write(keys.encode())
                        keys = ""
            except OSError:  # The CLI has closed the terminal.
                pass
    return process.returncode, output.decode()
