"""Detects custom attention functions, which paged attention must not replace."""

import sys
from typing import Any

from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

# The functions in these modules compute standard attention under the mask that they receive.
_BUILT_IN_MODULES = (
    "transformers.integrations.sdpa_attention",
    "transformers.integrations.flash_attention",
    "transformers.integrations.flex_attention",
    "transformers.masking_utils",
)


def get_defining_module(function: object) -> str:
    """Returns the name of the module that defines `function`, skipping transformers' decorators.

    `__module__` is unsuitable, because `functools.wraps` copies it to a wrapper.
    """
    name = str(getattr(function, "__globals__", {}).get("__name__", ""))
    if name.startswith("transformers.utils.") and hasattr(function, "__wrapped__"):
        return get_defining_module(function.__wrapped__)
    return name


def find_custom_attention(implementation: str | None, module_names: set[str]) -> str | None:
    """Describes the function that `implementation` selects, or returns None if it is built in.

    `module_names` are the Python modules that define the model's classes.
    """
    name = implementation or "eager"
    if name != "eager":
        name = name if name in ALL_ATTENTION_FUNCTIONS else name.removeprefix("paged|")
    namespaces: list[dict[str, Any]] = [
        vars(sys.modules[module]) for module in module_names if module in sys.modules
    ]
    registries = [
        x["ALL_ATTENTION_FUNCTIONS"] for x in namespaces if "ALL_ATTENTION_FUNCTIONS" in x
    ]
    for registry in (ALL_ATTENTION_FUNCTIONS, *registries):
        if name in registry and get_defining_module(registry[name]) not in _BUILT_IN_MODULES:
            return f"the registered attention function {name!r}"
    if get_defining_module(ALL_MASK_ATTENTION_FUNCTIONS.get(name)) not in _BUILT_IN_MODULES:
        return f"the attention implementation {name!r}, without a mask function of transformers"
    if name == "eager":
        for namespace in namespaces:
            function = namespace.get("eager_attention_forward")
            origin = get_defining_module(function)
            is_built_in = origin == namespace["__name__"] or origin.startswith("transformers.")
            if function is not None and not is_built_in:
                return f"a replacement of {namespace['__name__']}.eager_attention_forward"
    return None
