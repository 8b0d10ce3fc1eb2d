"""A connection to a pool that a background thread opens, monitors and reopens."""

import logging
import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import closing, contextmanager, suppress
from typing import Generic, Protocol, TypeVar

import kvkeep
from kvkeep._adapters.pool_settings import PoolSettings

_POLL_INTERVAL_SECONDS = 1.0
# Creating a large pool takes longer than any other call.
_MIN_STARTUP_TIMEOUT_SECONDS = 30
_TRANSIENT_CODES = ("UNAVAILABLE", "DEADLINE_EXCEEDED", "NOT_FOUND")


class Session(Protocol):
    """State that is valid for the lifetime of one connection to a pool."""

    def check_connection(self) -> None:
        """Raises `TimeoutError` while the daemon is hung, and another error after an exit."""

    def close(self) -> None:
        """Releases the session's resources."""


SessionT = TypeVar("SessionT", bound=Session)


class ReconnectingSession(Generic[SessionT]):
    """Keeps a session open while the daemon is available.

    The constructor waits for the first connection attempt, and raises that attempt's error if it is
    permanent, such as a pool of the wrong shape. A `ConnectionError` is not permanent. Later errors
    are only logged.
    """

    def __init__(
        self,
        settings: PoolSettings,
        create_session: Callable[[kvkeep.Pool], SessionT],
        logger: logging.Logger,
    ) -> None:
        self._settings, self._create_session, self._logger = settings, create_session, logger
        self._session: SessionT | None = None
        self._session_lock = threading.RLock()
        self._wake_event = threading.Event()
        self._is_closed = False
        self._first_attempt: futures.Future[None] = futures.Future()
        self._last_warning = ""
        self._thread = threading.Thread(target=self._run_connect_loop, name="kvkeep", daemon=True)
        self._thread.start()
        timeout_seconds = max(settings.timeout_seconds, _MIN_STARTUP_TIMEOUT_SECONDS)
        if futures.wait([self._first_attempt], timeout_seconds).done:
            self._first_attempt.result()
        else:
            self._warn_once(f"connecting to the daemon timed out after {timeout_seconds} s")
            self._finish_first_attempt()

    @contextmanager
    def lock_session(self) -> Iterator[SessionT | None]:
        """Yields the session, if there is one, and keeps it open."""
        with self._session_lock:
            yield self._session

    def reconnect(self) -> None:
        """Ends the session, if there is one, and starts a connection attempt. Does not wait."""
        self._set_session(None)
        self._wake_event.set()

    def close(self) -> None:
        self._is_closed = True
        self.reconnect()
        self._thread.join(self._settings.timeout_seconds)

    def _run_connect_loop(self) -> None:
        while True:
            self._wake_event.clear()
            if self._is_closed:
                return
            try:
                with kvkeep.connect(self._settings.runtime_dir) as client:
                    pool = self._settings.open_pool(client)
                    with closing(self._create_session(pool)) as session:
                        self._monitor_session(session)
            except Exception as error:
                code = getattr(error, "code", None)
                is_transient = code in _TRANSIENT_CODES or isinstance(error, ConnectionError)
                if not (is_transient or self._first_attempt.done()):
                    self._first_attempt.set_exception(error)
                    return
                self._warn_once(str(error))
            self._finish_first_attempt()
            self._wake_event.wait(_POLL_INTERVAL_SECONDS)

    def _monitor_session(self, session: SessionT) -> None:
        self._set_session(session)
        self._logger.info("kvkeep: using pool %s", self._settings.name)
        self._finish_first_attempt()
        try:
            while not self._wake_event.wait(_POLL_INTERVAL_SECONDS):
                try:
                    session.check_connection()
                    self._last_warning = ""
                except TimeoutError as error:
                    self._warn_once(str(error))
        finally:
            self._set_session(None)

    def _set_session(self, session: SessionT | None) -> None:
        with self._session_lock:
            self._session = session

    def _finish_first_attempt(self) -> None:
        with suppress(futures.InvalidStateError):
            self._first_attempt.set_result(None)

    def _warn_once(self, cause: str) -> None:
        if cause != self._last_warning:
            self._logger.warning("kvkeep: serving without pool %s: %s", self._settings.name, cause)
        self._last_warning = cause
