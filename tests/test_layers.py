"""The core packages import nothing that does I/O, and data flows one way between them."""

import ast
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "nri_plugin"
HARMLESS = set(
    "__future__ bisect collections contextlib copy dataclasses datetime difflib enum fnmatch "
    "fractions functools heapq itertools math msgspec operator re struct types typing".split()
)
LAYERS = ["errors", "parsing", "topology", "placement", "allocation"]
PURE = [SOURCE / "errors.py", SOURCE / "parsing.py", SOURCE / "nri/framing.py"]
PURE += [path for layer in LAYERS for path in sorted((SOURCE / layer).glob("*.py"))]


@pytest.mark.parametrize("path", PURE, ids=lambda path: str(path.relative_to(SOURCE)))
def test_it_imports_only_pure_modules_from_its_own_layer_or_below(path):
    layer = path.parent.name
    below = LAYERS[: LAYERS.index(layer) + 1] if layer in LAYERS else ["errors"]
    for node in ast.walk(ast.parse(path.read_text())):
        assert not (isinstance(node, ast.Name) and node.id in ("open", "print", "__import__"))
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        names += [node.module or "."] if isinstance(node, ast.ImportFrom) else []
        for top, *rest in (name.split(".") for name in names):
            assert rest[0] in below if top == "nri_plugin" else top in HARMLESS, top
