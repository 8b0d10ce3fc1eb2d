"""A daemon launch that runs long enough for a test to stop or kill the server during it."""

import numpy as np

TOKEN_COUNT = 2048
HEAD_DIM = 64
# The appends take about one second on either device.
APPEND_COUNT = 1000
_QUERY_HEAD_COUNTS = {"cpu": 1, "cuda:0": 2048}
_SHAPE = {"layers": 1, "kv_heads": 1, "head_dim": HEAD_DIM, "rotary_dim": HEAD_DIM}


def create_pool(client):
    return client.create_pool(
        "a", shape=_SHAPE, pairing="half", dtype="fp32", pages=256, max_tokens=2 * TOKEN_COUNT
    )


class LongLaunch:
    """A new pool with a daemon-mode worker, and one planned step of TOKEN_COUNT tokens.

    `arrays` is the backend of the daemon's device.
    """

    def __init__(self, client, arrays):
        self.pool = create_pool(client)
        self.tokens = list(range(TOKEN_COUNT + 1))
        self.sequence = self.pool.admit(self.tokens, "s")
        self.query_shape = (TOKEN_COUNT, _QUERY_HEAD_COUNTS[arrays.device], HEAD_DIM)
        self._arrays = arrays
        self._worker = self.pool.attach("daemon", max_step_tokens=TOKEN_COUNT)
        self._stored_values = self._worker.pages(0)[1]
        self.step = self.pool.step([(self.sequence, TOKEN_COUNT)])
        # This call also loads the kernels of has_started, so that later calls are fast.
        assert not self.has_started()

    def has_started(self):
        """Returns whether an append of run_step has stored its default `value`."""
        return (self._arrays.to_numpy(self._stored_values) == 1).any()

    def run_step(self, query, append_count=APPEND_COUNT, value=1):
        """Runs `step` as one launch, in which each append rotates `query` and stores `value`."""
        rows = self._arrays.make_array(np.full((TOKEN_COUNT, 1, HEAD_DIM), value), "fp32")
        with self._worker.run(self.step), self._worker.batch():
            for _ in range(append_count):
                self._worker.rope_append(0, query, rows, rows)
