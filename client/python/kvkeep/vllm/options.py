"""Validates the options that a user passes to kvkeep in vLLM's configuration."""

from collections.abc import Mapping
from typing import Any

# The key of vLLM's `additional_config` that selects a pool as the KV cache.
OPTION_NAME = "kvkeep"

_OPTION_TYPES: dict[str, tuple[type, ...]] = {
    "pool": (str,),
    "size": (str, int),
    "pool_options": (dict,),
    "runtime_dir": (str,),
    "timeout": (int, float),
    "weights": (str,),
}


def check_options(
    options: Mapping[str, Any], extra_types: Mapping[str, tuple[type, ...]] = {}
) -> Mapping[str, Any]:
    """Returns `options`, or raises `ValueError`. `extra_types` has the types of further options."""
    option_types = {**_OPTION_TYPES, **extra_types}
    for name, value in options.items():
        if name not in option_types:
            raise ValueError(
                f"kvkeep has no option {name!r}; the options are {', '.join(option_types)}"
            )
        if type(value) not in option_types[name]:
            raise ValueError(
                f"kvkeep's {name} is {value!r}, not a {option_types[name][-1].__name__}"
            )
    if not 0 < options.get("timeout", 1) <= 3600:
        raise ValueError(
            f"kvkeep's timeout is {options['timeout']}, but must be in (0, 3600] seconds"
        )
    return options
