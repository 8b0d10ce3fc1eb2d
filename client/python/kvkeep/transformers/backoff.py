"""Exponential backoff after a call to the daemon times out."""

import time

from kvkeep._core import Error
from kvkeep._errors import make_error

_MIN_INTERVAL_SECONDS = 5.0
_MAX_INTERVAL_SECONDS = 300.0


class Backoff:
    """Suspends calls to the daemon after a timeout, because each call would time out again.

    The interval doubles with each timeout until `reset_interval` is called.
    """

    def __init__(self) -> None:
        self._interval_seconds = 0.0
        self._retry_time = 0.0

    @property
    def is_active(self) -> bool:
        return time.monotonic() < self._retry_time

    def record_error(self, error: BaseException) -> None:
        """Starts the next interval if `error` is a timeout."""
        if isinstance(error, Error) and error.code == "DEADLINE_EXCEEDED" and not self.is_active:
            doubled = min(2 * self._interval_seconds, _MAX_INTERVAL_SECONDS)
            self._interval_seconds = max(doubled, _MIN_INTERVAL_SECONDS)
            self._retry_time = time.monotonic() + self._interval_seconds

    def check_inactive(self) -> None:
        if self.is_active:
            raise make_error(
                f"a call to the daemon timed out less than {self._interval_seconds:g} s ago",
                "UNAVAILABLE",
            )

    def reset_interval(self) -> None:
        self._interval_seconds = self._retry_time = 0.0
