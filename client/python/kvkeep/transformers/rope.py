"""The RoPE variants whose frequencies depend on the sequence length."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class RopeScaling:
    """Describes how transformers selects frequencies from the largest position of a pass."""

    kind: Literal["fixed", "longrope", "dynamic"] = "fixed"
    # The sequence length beyond which the original frequencies no longer apply.
    switch_length: int = 0

    @classmethod
    def from_config(cls, config: Any) -> "RopeScaling":
        parameters = getattr(config, "rope_parameters", None) or {}
        # A config has one set of parameters, or one set for each layer type.
        for candidate in [parameters, *parameters.values()]:
            rope_type = candidate.get("rope_type", "") if isinstance(candidate, dict) else ""
            if rope_type == "longrope":
                return cls("longrope", candidate["original_max_position_embeddings"])
            if "dynamic" in rope_type:
                return cls("dynamic", config.max_position_embeddings)
        return cls()

    def is_derived_buffer(self, name: str) -> bool:
        """Returns whether forward passes recompute the buffer `name` from the sequence length."""
        return self.kind != "fixed" and name.endswith("inv_freq") and "original" not in name

    def get_short_table_length(self, length: int) -> int | None:
        """Returns the length of LongRoPE's short table if it covers `length`, or else None."""
        is_short = self.kind == "longrope" and length <= self.switch_length
        return self.switch_length if is_short else None

    def is_deterministic(self, length: int) -> bool:
        """Returns False where dynamic NTK's frequencies depend on the model's earlier calls."""
        return self.kind != "dynamic" or length < self.switch_length


@contextlib.contextmanager
def preserve_rope_state(model: Any) -> Iterator[None]:
    """Restores dynamic NTK's frequencies after forward passes that the caller did not request."""
    snapshots = [
        (fields, dict(fields))
        for module in model.modules()
        if hasattr(module, "max_seq_len_cached")
        for fields in (vars(module), module._buffers)
    ]
    try:
        yield
    finally:
        for fields, snapshot in snapshots:
            fields.update(snapshot)
            for name in fields.keys() - snapshot.keys():
                del fields[name]
