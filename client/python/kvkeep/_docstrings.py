"""Reads the docstrings of the extension module from its stubs, which are their only source."""

import ast
import itertools
from collections.abc import Iterator
from pathlib import Path

_NAME_PREFIXES = {"_core.pyi": "", "ops.pyi": "ops."}


def _iterate_docstrings(body: list[ast.stmt]) -> Iterator[tuple[str, str]]:
    """Yields the qualified name and docstring of each definition in a module or class body."""
    classes = {node.name: node for node in body if isinstance(node, ast.ClassDef)}
    for node in body:
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and (text := ast.get_docstring(node)):
            yield node.name, text
    for node, following in itertools.pairwise(body):
        match node, following:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                yield name, text
    for class_name, node in classes.items():
        base_names = [base.id for base in node.bases if isinstance(base, ast.Name)]
        for owner in (*(classes[name] for name in base_names if name in classes), node):
            for name, text in _iterate_docstrings(owner.body):
                yield f"{class_name}.{name}", text


def load_docstrings() -> dict[str, str]:
    """Returns docstrings keyed by names such as "Pool.admit". Skips stubs that are missing."""
    docstrings: dict[str, str] = {}
    for file_name, prefix in _NAME_PREFIXES.items():
        try:
            source = Path(__file__).with_name(file_name).read_text(encoding="utf-8")
        except OSError:
            continue
        for name, text in _iterate_docstrings(ast.parse(source).body):
            docstrings[prefix + name] = text
    return docstrings
