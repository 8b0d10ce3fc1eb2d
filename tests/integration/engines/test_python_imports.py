"""Checks the import graph of the kvkeep package, including deferred and typing-only imports."""

import ast
import graphlib

from support.paths import ROOT

SOURCE_DIRECTORY = ROOT / "client" / "python"


def list_imported_modules(path):
    """Yields the dotted name of every module or symbol that the file at `path` imports."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_modules_have_no_import_cycle():
    graph = {
        ".".join(path.relative_to(SOURCE_DIRECTORY).with_suffix("").parts): set(
            list_imported_modules(path)
        )
        for path in (SOURCE_DIRECTORY / "kvkeep").rglob("*.py")
    }
    # `static_order` raises `CycleError` if the graph has a cycle.
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("kvkeep.transformers.cache") < order.index("kvkeep.transformers.adapter")
