"""Counts and logs the calls that cannot reuse a prefix."""

import logging
import threading
from collections import Counter

from kvkeep._core import Error

logger = logging.getLogger("kvkeep")

# No page is indexed under this scope, because its sequences have no token ids or run no step.
UNSHARED_SCOPE = "transformers@unshared"
POOL_UNAVAILABLE = "the pool is unavailable"
MODEL_CHANGED = "the model changed while its cache was in use"
# The messages of these errors contain sizes and ids, so they cannot serve as reasons.
_REASONS_BY_CODE = {
    "RESOURCE_EXHAUSTED": "the pool is full",
    "OUT_OF_RANGE": "the input exceeds a limit of the pool",
    "INVALID_ARGUMENT": "the pool does not accept the call's arguments",
}


class BypassError(Error):
    """Makes a forward pass fall back to a local cache, even if the caller passed the cache."""

    def __init__(self, message: str, code: str = "UNIMPLEMENTED") -> None:
        super().__init__(message)
        self.code = code


def get_miss_reason(error: Error) -> str:
    """Returns a reason that is equal for all errors with the same cause as `error`."""
    if isinstance(error, BypassError) or error.code == "UNIMPLEMENTED":
        return str(error)
    return _REASONS_BY_CODE.get(error.code, POOL_UNAVAILABLE)


class MissLog:
    """Counts misses by reason, and logs a warning once for each reason. Thread-safe."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._logged_reasons: set[str] = set()
        self._lock = threading.Lock()

    def record_miss(self, pool_name: str, reason: str, detail: str = "") -> None:
        with self._lock:
            self.counts[reason] += 1
            if reason in self._logged_reasons:
                return
            self._logged_reasons.add(reason)
        suffix = f": {detail}" if detail and detail != reason else ""
        logger.warning("kvkeep: no prefix reuse from pool %s: %s%s", pool_name, reason, suffix)

    def end_outage(self) -> None:
        """Enables the warning for the next miss with the reason `POOL_UNAVAILABLE`."""
        with self._lock:
            self._logged_reasons.discard(POOL_UNAVAILABLE)
