"""The public interface that attaches a model to a pool."""

import copy
from collections import Counter
from typing import Any

from kvkeep._core import Error, Pool, Worker, connect
from kvkeep._errors import make_error
from kvkeep.pools import open_pool
from kvkeep.transformers.attachment import Attachment
from kvkeep.transformers.cache import PoolCache
from kvkeep.transformers.compatibility import check_model
from kvkeep.transformers.wrappers import wrap_methods

# The RPC timeout. It is below the client's default, because a timeout only bypasses the pool.
_TIMEOUT_SECONDS = 10.0


class Adapter:
    """The handle of an attached model, returned by `attach`.

    Any thread may call the model. Its forward passes are serialized.
    """

    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment

    @property
    def model(self) -> Any:
        """The attached model. For a PEFT model, the property is the base model."""
        return self._attachment.runner.model

    @property
    def pool(self) -> Pool:
        """The pool in use. It changes when a model that was attached by name reconnects."""
        return self._attachment.connection.pool

    @property
    def worker(self) -> Worker:
        """The worker that runs the model's steps."""
        return self._attachment.connection.worker

    @property
    def misses(self) -> Counter[str]:
        """For each reason, the number of calls that could not reuse a prefix."""
        return Counter(self._attachment.connection.miss_log.counts)

    def cache(self) -> PoolCache:
        """Returns an empty cache to pass as `cache=` or `past_key_values=`.

        A cache is needed to call the model directly, or to continue in a later `generate` call.
        """
        return self._attachment.create_cache()

    def scope(self) -> str | None:
        """Returns the model's current scope, or None if the model cannot share prefixes.

        Each call reads all weights.
        """
        return self._attachment.runner.compute_fingerprint().scope

    def detach(self) -> None:
        """Detaches the worker and returns the model to transformers' own cache."""
        self._attachment.detach_model()


def attach(model: Any, pool: Pool | str, *, tenant: str = "", **options: object) -> Adapter:
    """Makes `model` store its keys and values in `pool` and reuse cached prefixes.

    Wraps `generate`, `generate_batch` and `forward` of the `model` instance, and gives `model` a
    private copy of its config. First compares the logits of 12 tokens with and without the pool.

    Args:
        model: A decoder-only transformers model or a PEFT model, with the pool's dtype and device.
        pool: A pool, or the name of a pool of the local daemon, which is created if it is missing.
        tenant: Prefixes are shared only between models that have the same tenant.
        **options: Keyword arguments of `Client.create_pool`, such as `size`. They require `pool` to
            be a name.

    Raises:
        kvkeep.Error: The model is unsupported, it does not match the pool, or the pool cannot be
            opened. The model is then unchanged. No other exception type is raised.
    """
    try:
        return Adapter(_attach_model(model, pool, tenant, options))
    except Error:
        raise
    except Exception as error:
        raise make_error(
            f"{type(model).__name__} cannot be attached: {type(error).__name__}: {error}",
            "UNIMPLEMENTED",
        ) from error


def _attach_model(
    model: Any, pool: Pool | str, tenant: str, options: dict[str, object]
) -> Attachment:
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    check_model(model)
    if not isinstance(pool, Pool | str):
        raise make_error(f"pool must be a kvkeep.Pool or a name, not {type(pool).__name__}")
    if options and not isinstance(pool, str):
        raise make_error(
            f"pool {pool.name} already exists, so these options do not apply: {', '.join(options)}"
        )

    def find_pool() -> Pool:
        if not isinstance(pool, str):
            return pool
        config = None if "shape" in options else model.config
        client = connect(timeout=_TIMEOUT_SECONDS)
        return open_pool(client, pool, config, **{"dtype": model.dtype, **options})

    is_wrapped = hasattr(model, "_kvkeep")
    if not is_wrapped:
        _copy_configs(model)
    attachment = Attachment(model, find_pool, tenant)
    if not is_wrapped:
        wrap_methods(model)
    model._kvkeep = attachment
    return attachment


def _copy_configs(model: Any) -> None:
    """Gives `model` private configs, because each step sets their attention implementation."""
    copies: dict[int, Any] = {}
    copy.deepcopy(model.config, copies)
    for module in model.modules():
        if id(vars(module).get("config")) in copies:
            module.config = copies[id(module.config)]
