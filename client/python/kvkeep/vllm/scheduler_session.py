"""Keeps the scheduler's lease bound to the current workers of the ranks."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import kvkeep
from kvkeep._adapters.pool_settings import PoolSettings
from kvkeep._adapters.session import ReconnectingSession
from kvkeep._adapters.transfer_planner import TransferPlanner
from kvkeep.vllm.log import logger


class SchedulerSession:
    """Creates a `TransferPlanner` whenever every rank has reported a worker that is not yet bound.

    `worker_ids` arguments map each rank to its worker id, or to None if it is not attached.
    """

    def __init__(self, settings: PoolSettings, worker_ids: dict[int, int | None]) -> None:
        self._settings, self._worker_ids = settings, worker_ids
        self._bound_ids: Sequence[int] = ()
        # The workers of the last lease that has ended, which the ranks must replace.
        self.retired_worker_ids: Sequence[int] = ()
        self._session = ReconnectingSession(settings, self._create_planner, logger)

    def close(self) -> None:
        self._session.close()

    def lock_planner(self) -> AbstractContextManager[TransferPlanner | None]:
        """Returns a context manager that yields the planner, if there is one, and keeps it open."""
        return self._session.lock_session()

    def set_worker_ids(self, worker_ids: dict[int, int | None]) -> None:
        if worker_ids != self._worker_ids:
            self._worker_ids = worker_ids
            self._session.reconnect()

    def _create_planner(self, pool: kvkeep.Pool) -> TransferPlanner:
        self.retired_worker_ids = self._bound_ids
        reported_ids = map(self._worker_ids.get, range(len(self._settings.devices)))
        worker_ids = [x for x in reported_ids if x is not None and x not in self._bound_ids]
        if len(worker_ids) < len(self._settings.devices):
            raise ConnectionError("a rank has not yet reported a new worker")
        self._bound_ids = worker_ids
        return TransferPlanner(pool, worker_ids, self._settings.timeout_seconds)
