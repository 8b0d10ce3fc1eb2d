"""Execution of external commands that must succeed."""

import subprocess


def run_command(*command, timeout=300, **options):
    """Runs `command`, asserts that it exits with code 0, and returns its standard output.

    `options` are passed to subprocess.run.
    """
    result = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
