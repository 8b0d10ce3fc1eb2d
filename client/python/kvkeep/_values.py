"""Argument conversions that the extension module calls outside the fast path of a step."""

import json
import os
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any


def _array_to_list(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"an option must be convertible to JSON, but has type {type(value).__name__}")


def to_json(value: object) -> str:
    """Serializes `value`, converting arrays to lists."""
    return json.dumps(value, default=_array_to_list)


def from_json(text: str) -> Any:
    """Parses `text`, converting each JSON object to a `SimpleNamespace`."""
    return json.loads(text, object_hook=lambda fields: SimpleNamespace(**fields))


def get_dtype_name(dtype: object) -> str:
    """Returns the name of `dtype`, which is a string, a NumPy dtype or a PyTorch dtype."""
    return str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")


def to_integers(values: Any, parameter_name: str) -> Any:
    """Returns `values` if it is a flat int32 or int64 array on the host, and otherwise a list."""
    if isinstance(values, str | bytes):
        raise TypeError(f"{parameter_name} must be integers, not {type(values).__name__}")
    if not hasattr(values, "tolist"):
        return list(values)
    if getattr(values, "ndim", 1) > 1:
        raise TypeError(f"{parameter_name} must be 1-D, but has shape {tuple(values.shape)}")
    is_readable_in_place = (
        getattr(values, "ndim", 0) == 1
        and str(getattr(values, "device", "")) == "cpu"
        and get_dtype_name(values.dtype) in ("int32", "int64")
        and min(getattr(values, "strides", [0])) >= 0
    )
    if is_readable_in_place:
        return values
    items = values.tolist()
    return items if isinstance(items, list) else [items]


def to_rows(values: Any) -> Any:
    """Returns the rows of the table `values`. A flat sequence is a table of one row."""
    is_nested = len(values) > 0 and getattr(values[0], "ndim", hasattr(values[0], "__len__"))
    return values if is_nested else [values]


def encode_config(config: Any) -> tuple[bytes, bool]:
    """Returns `(path, True)` for a path, or `(json, False)` for a mapping or a config object."""
    if isinstance(config, str | bytes | os.PathLike):
        return os.fsencode(config), True
    fields = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(fields, Mapping):
        raise TypeError(f"config must be a path or a mapping, not {type(config).__name__}")
    return json.dumps(dict(fields), default=str).encode(), False


def to_pool_spec_fields(options: dict[str, Any]) -> dict[str, Any]:
    """Converts the keyword arguments of `create_pool` to the fields of a `PoolSpec`."""
    fields = {name: value for name, value in options.items() if value is not None}
    for name in fields.keys() & {"size", "max_size", "host_size", "disk_size"}:
        fields[name] = str(fields[name])
    if "disk_dir" in fields:
        fields["disk_dir"] = os.path.abspath(os.path.expanduser(fields["disk_dir"]))
    if isinstance(fields.get("events"), Mapping):
        fields["events"] = [fields["events"]]
    if "dtype" in fields:
        fields["dtype"] = get_dtype_name(fields["dtype"])
    if isinstance(fields.get("settings"), Mapping):
        fields["settings"] = [f"{key}={to_json(x)}" for key, x in fields["settings"].items()]
    return fields
