"""An attached model's connection to its pool."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvkeep._core import Error, Pool
from kvkeep.attention import PagedAttention
from kvkeep.transformers.backoff import Backoff
from kvkeep.transformers.compatibility import check_pool, get_model_windows
from kvkeep.transformers.layers import Attention, KeyValueWriter, LayerContext
from kvkeep.transformers.masks import MaskChecker
from kvkeep.transformers.misses import POOL_UNAVAILABLE, UNSHARED_SCOPE, BypassError, MissLog
from kvkeep.transformers.rope import RopeScaling


class PoolConnection:
    """Owns the worker and the paged attention, reconnects after an outage, and records misses."""

    def __init__(self, model: Any, rope: RopeScaling, find_pool: Callable[[], Pool]) -> None:
        self._model, self._rope, self._find_pool = model, rope, find_pool
        self._config = model.config.get_text_config(decoder=True)
        # For each layer, whether the model's own cache has a window.
        self.is_sliding = [bool(window.tokens) for window in get_model_windows(self._config)]
        self.backoff, self.miss_log = Backoff(), MissLog()
        self._open_pool()

    def is_connected_to(self, pool: Pool) -> bool:
        return pool is self.pool and hasattr(self, "attention")

    def reopen_pool(self) -> None:
        """Opens the pool again if it was deleted or its daemon has exited."""
        self.backoff.check_inactive()
        try:
            if self.is_connected_to(self.pool):
                self.pool.stats()
                return
        except Error as error:
            if error.code == "DEADLINE_EXCEEDED":
                raise
        # The mappings keep the old pool's memory allocated, and the new pool may need that memory.
        vars(self).pop("attention", None)
        vars(self).pop("worker", None)
        self._open_pool()

    def close(self) -> None:
        if self.is_connected_to(self.pool):
            self.worker.detach()

    def check_device_and_dtype(self) -> None:
        """Raises `BypassError` unless the model has the device and the dtype of the pool."""
        model, attention = self._model, self.attention
        if (model.device, model.dtype) != (attention.device, attention.dtype):
            raise BypassError(
                f"the model is {model.dtype} on {model.device}, but pool {self.pool.name} is "
                f"{attention.dtype} on {attention.device}",
                "FAILED_PRECONDITION",
            )

    def make_layer_context(
        self,
        writer: KeyValueWriter,
        attention: Attention,
        implementation: str | None,
        mask: NDArray[np.bool_],
        new_columns: int,
    ) -> LayerContext:
        """Returns the context of a pass over the last `new_columns` columns of `mask`."""
        self.check_device_and_dtype()
        past_columns = mask.shape[1] - new_columns
        return LayerContext(
            pool=self.pool,
            writer=writer,
            attention=attention,
            is_mla=self._is_mla,
            windows=self.windows,
            mask_checker=MaskChecker(mask, past_columns, self.attention.device),
            implementation=implementation,
            past_columns=past_columns,
        )

    def record_miss(self, reason: str, prompt_lengths: list[int], detail: str = "") -> None:
        """Logs `reason` once, and adds `prompt_lengths` to the pool's count of queried tokens."""
        self.miss_log.record_miss(self.pool.name, reason, detail)
        lengths = [min(length, self.pool.max_tokens) for length in prompt_lengths if length > 0]
        if not lengths or reason == POOL_UNAVAILABLE or self.backoff.is_active:
            return
        try:
            batch = self.pool.batch()
            admit = functools.partial(
                batch.admit, rope_mode="none", max_tokens=self.pool.max_tokens, resident_only=True
            )
            sequences = [admit(np.zeros(length, np.int32), UNSHARED_SCOPE) for length in lengths]
            for sequence in sequences:
                batch.release(sequence)
            batch.send()
        except Error as error:
            self.backoff.record_error(error)

    def record_success(self) -> None:
        """Records that the pool served a prompt, which ends any outage."""
        self.backoff.reset_interval()
        self.miss_log.end_outage()

    def _open_pool(self) -> None:
        pool = self._find_pool()
        self.windows, self._is_mla = check_pool(self._config, self._rope, pool), bool(pool.info.mla)
        self.worker = pool.attach(csr=True)
        self.attention = PagedAttention(pool, self.worker)
        self.pool = pool
        self.check_device_and_dtype()
