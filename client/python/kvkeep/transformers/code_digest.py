"""Describes the Python code that a model's modules run, for inclusion in the scope."""

import functools
import hashlib
import sys
from collections.abc import Iterable
from types import CodeType, FunctionType

from kvkeep.transformers.attention_functions import get_defining_module

SCALAR_TYPES = (str, int, float, type(None))


def describe_code(classes: Iterable[type], module_names: Iterable[str]) -> dict[str, object]:
    """Returns a JSON description of the functions in `classes` and in the modules `module_names`.

    Kernel and long-context libraries patch both methods and module-level functions.
    """
    descriptions: dict[str, object] = {}
    for module_class in classes:
        methods = {**vars(module_class), "forward": getattr(module_class, "forward", None)}
        descriptions[f"{module_class.__module__}:{module_class.__qualname__}"] = (
            _describe_functions(methods)
        )
    for name in module_names:
        if name in sys.modules:
            descriptions[name] = _describe_functions(vars(sys.modules[name]))
    return descriptions


def _describe_functions(namespace: dict[str, object]) -> dict[str, str]:
    descriptions = {}
    for name, value in namespace.items():
        if isinstance(value, FunctionType | functools.partial | staticmethod):
            descriptions[name] = _describe_value(value, depth=3)
    return descriptions


def _describe_value(value: object, depth: int) -> str:
    """Describes a function with its defaults and its closure, through `depth` nested wrappers."""
    if isinstance(value, SCALAR_TYPES):
        return repr(value)
    if depth == 0:
        return ""
    if isinstance(value, staticmethod):
        return _describe_value(value.__func__, depth)
    if isinstance(value, functools.partial):
        name, captured = "partial", [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, FunctionType):
        name = f"{get_defining_module(value)}:{_hash_code(value.__code__)}"
        captured = [*(value.__defaults__ or ()), *map(_read_cell, value.__closure__ or ())]
    else:
        return ""
    return f"{name}({','.join(_describe_value(x, depth - 1) for x in captured)})"


def _read_cell(cell: object) -> object:
    try:
        return cell.cell_contents  # type: ignore[attr-defined]
    except ValueError:  # The variable is unassigned.
        return None


@functools.lru_cache(maxsize=4096)
def _hash_code(code: CodeType) -> str:
    constants = [
        _hash_code(x) if isinstance(x, CodeType) else repr(x)
        for x in code.co_consts
        if not isinstance(x, frozenset)  # A frozenset's order differs between processes.
    ]
    return hashlib.sha256(repr((code.co_code, code.co_names, constants)).encode()).hexdigest()[:32]
