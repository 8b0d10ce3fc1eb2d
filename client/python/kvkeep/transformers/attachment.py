"""The state that an attached model keeps in its `_kvkeep` attribute."""

import threading
from collections.abc import Callable
from typing import Any

from kvkeep._core import Error, Pool
from kvkeep.transformers.cache import PoolCache
from kvkeep.transformers.connection import PoolConnection
from kvkeep.transformers.fingerprint import ModelFingerprint
from kvkeep.transformers.misses import BypassError
from kvkeep.transformers.probe import probe_model
from kvkeep.transformers.rope import preserve_rope_state
from kvkeep.transformers.runner import ModelRunner


class Attachment:
    """Pairs a model with a pool, and verifies that the pool's attention can replace the model's."""

    def __init__(self, model: Any, find_pool: Callable[[], Pool], tenant: str) -> None:
        self.runner = ModelRunner(model, tenant)
        # Every forward pass holds `lock`, because a pass sets the attention in the model's config.
        self.lock = threading.RLock()
        # Whether the model's default positions differ from the column indices, as in RoBERTa.
        self.needs_position_ids = False
        # Maps (code digest, attention implementation) to the probe's result or its error message.
        self._probe_results: dict[tuple[str, str | None], bool | str] = {}
        fingerprint = self.runner.compute_fingerprint()
        self.runner.check_attention_function(fingerprint)
        self.connection = PoolConnection(model, self.runner.rope, find_pool)
        try:
            if fingerprint.scope is not None:
                self.verify_model(fingerprint)
        except BaseException:
            self.connection.close()
            raise

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """Serializes as None, so that a copy or a pickle of the model is not attached."""
        return type(None), ()

    def create_cache(self) -> PoolCache:
        return PoolCache(self.connection)

    def verify_model(self, fingerprint: ModelFingerprint) -> None:
        """Raises `BypassError` unless the probe passes. The probe runs once per code digest."""
        key = fingerprint.code_digest, self.runner.get_implementation()
        self.connection.check_device_and_dtype()
        if key not in self._probe_results:
            try:
                with preserve_rope_state(self.runner.model):
                    self._probe_results[key] = probe_model(self.runner, self.connection)
            except Error as error:
                self._probe_results[key] = str(error)
                raise BypassError(str(error), error.code) from error
        if isinstance(result := self._probe_results[key], str):
            raise BypassError(result)
        self.needs_position_ids = result

    def detach_model(self) -> None:
        with self.lock:
            if self.runner.model._kvkeep is self:
                self.runner.model._kvkeep = None
            self.connection.close()
