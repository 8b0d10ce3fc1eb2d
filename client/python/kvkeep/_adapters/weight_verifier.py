"""Decides, in an engine's scheduler, when the ranks check their weights.

A check reads every parameter, and takes about as long as a decode step. None is needed until the
weights are *exposed*: the user's code has run in a rank's process, or another process maps them.
That code can start a thread or export a handle, so the weights can then change at any time. From
then on:

- a check precedes the first step of each request, so that a request that was sent after a write
  gets no hit from the old weights;
- a block is published only after a check that follows its step, so that no other engine gets a
  block from the new weights.
"""

import math
import time
from collections.abc import Callable

# The time between periodic checks, as a multiple of the duration of a check.
_CHECK_INTERVAL_FACTOR = 200


class WeightVerifier:
    """Numbers the engine's steps, and tracks the last one that a weight check has followed.

    Args:
        detect_change: Checks the weights of every rank after all steps that were sent to it, and
            returns whether they have changed since the previous check.
        on_change: Switches to a private scope, and discards the blocks that await publication.
        get_time: A monotonic clock, in seconds.
    """

    def __init__(
        self,
        detect_change: Callable[[], bool],
        on_change: Callable[[], None],
        get_time: Callable[[], float] = time.monotonic,
    ) -> None:
        self._detect_change, self._on_change, self._get_time = detect_change, on_change, get_time
        self._is_exposed = self._needs_check = False
        self._step = self._verified_step = 0
        self._check_seconds = math.inf
        self._next_check_time = 0.0

    def expose_weights(self) -> None:
        """Records that the user's code is about to get access to the weights."""
        # Blocks of steps that are still running may have been published without a check.
        if not self._is_exposed and self._step:
            self._check_weights(self._step)
        self._is_exposed = self._needs_check = True

    def record_request(self) -> None:
        """Records the arrival of a request."""
        self._needs_check = self._is_exposed

    def begin_step(self) -> int:
        """Returns the number of the step that is about to be scheduled, starting at 1."""
        if self._needs_check:
            self._needs_check = False
            self._check_weights(self._step)
        self._step += 1
        return self._step

    def verify_steps(self, step: int, force: bool = False) -> int:
        """Returns the last step up to `step` whose blocks can be published.

        All work of `step` must have been sent to the ranks. The call checks the weights if a
        periodic check is due. With `force`, it checks them unless the result is `step` anyway.
        """
        if not self._is_exposed:
            return step
        if self._verified_step < step and (force or self._get_time() >= self._next_check_time):
            self._check_weights(step)
        return min(self._verified_step, step)

    def _check_weights(self, step: int) -> None:
        start_time = self._get_time()
        has_changed = self._detect_change()
        end_time = self._get_time()
        # A check can also wait for a running step, so the shortest one is the best estimate.
        self._check_seconds = min(self._check_seconds, end_time - start_time)
        self._next_check_time = end_time + _CHECK_INTERVAL_FACTOR * self._check_seconds
        self._verified_step = step
        if has_changed:
            self._on_change()
