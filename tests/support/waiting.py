"""Polling for state that another process changes asynchronously."""

import time

_POLL_INTERVAL_SECONDS = 0.005


def wait_until(condition, timeout_seconds=20):
    """Calls `condition` until it returns a true value, and returns that value."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{condition} is still false after {timeout_seconds} s"
        time.sleep(_POLL_INTERVAL_SECONDS)
    return result
