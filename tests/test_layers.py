"""Imports go one way through the layers, and the lowest layers import nothing that does I/O."""

import ast
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "nri_plugin"
PURE_LAYERS = "errors parsing topology placement wording allocation".split()
LAYERS = [
    *PURE_LAYERS,
    *"pacing protos config nri manifests host enforcement engine kube devices".split(),
    *"monitoring control daemon noise setup chart scheduler simulation cli __main__".split(),
]
HARMLESS = set(
    "__future__ bisect collections contextlib copy dataclasses datetime difflib enum fnmatch "
    "fractions functools heapq itertools math msgspec operator re struct traceback "
    "types typing".split()
)
MODULES = sorted(path for path in SOURCE.rglob("*.py") if path != SOURCE / "__init__.py")


def layer_of(path):
    return path.relative_to(SOURCE).parts[0].removesuffix(".py")


def imports(path):
    """The dotted names that it imports anywhere, in parts."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_each_layer_imports_only_those_below_it():
    assert set(map(layer_of, MODULES)) == set(LAYERS)
    upward = [
        f"{path.relative_to(SOURCE)} imports {rest[0]}"
        for path in MODULES
        for top, *rest in imports(path)
        if top == "nri_plugin" and rest[0] != "__version__"
        if LAYERS.index(rest[0]) > LAYERS.index(layer_of(path))
    ]
    assert upward == []


def test_the_architecture_page_lists_the_packages_in_their_order():
    page = (SOURCE.parent / "docs/architecture.md").read_text()
    packages = [layer for layer in LAYERS if (SOURCE / layer).is_dir()]
    assert [
        row[3:].partition("/")[0] for row in page.splitlines() if "/` |" in row[:18]
    ] == packages


def test_few_modules_stand_loose():
    assert len(list(SOURCE.glob("[!_]*.py"))) <= 5


PURE = [path for path in MODULES if layer_of(path) in PURE_LAYERS and path.name != "wording.py"]
PURE += [path for path in MODULES if layer_of(path) == "noise" and path.name != "reading.py"]


@pytest.mark.parametrize(
    "path", [*PURE, SOURCE / "nri/framing.py"], ids=lambda path: str(path.relative_to(SOURCE))
)
def test_the_core_does_no_io(path):
    assert {top for top, *_ in imports(path)} <= {*HARMLESS, "nri_plugin"}
    names = {node.id for node in ast.walk(ast.parse(path.read_text())) if hasattr(node, "id")}
    assert names.isdisjoint({"open", "print", "__import__"})
