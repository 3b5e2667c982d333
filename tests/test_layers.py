"""Imports point only towards the start of LAYERS, so each stage can be read and tested without those after it."""

import ast
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).resolve().parents[1] / "torch_backend"
LAYERS = [
    {"errors", "options", "target"},
    {"ops"},
    {"symbolic"},
    {"ir"},
    {"schedule"},
    {"graph"},
    {"lower"},
    {"emit"},
    {"runtime"},
    {"observe"},
    {"compile"},
    {"capture"},
]
MODULES = sorted(path.relative_to(PACKAGE).as_posix() for path in PACKAGE.rglob("*.py"))


def layer(name):
    """What LAYERS does not name (the tools, the backend, the command line) comes last."""
    return next((number for number, names in enumerate(LAYERS) if name.removeprefix("_") in names), len(LAYERS))


def imports_in(text, package):
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def imports_against_the_order(module, text):
    path = Path(module).with_suffix("")
    names = imports_in(text, ".".join(("torch_backend", *path.parent.parts)))
    ours = [name for name in names if name.startswith("torch_backend.")]
    return [name for name in ours if layer(name.split(".")[1]) > layer(path.parts[0])]


def test_imports_point_towards_the_start():
    found = {module: imports_against_the_order(module, (PACKAGE / module).read_text()) for module in MODULES}
    assert {module: names for module, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "text",
    ["import torch_backend._emit.cpu", "from torch_backend import backend", "def f():\n from .._runtime import cpu"],
)
def test_a_wrong_import_is_seen(text):
    assert imports_against_the_order("_ir/example.py", text)


def test_importing_the_package_loads_no_stage():
    code = "import sys, torch_backend; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=PACKAGE.parent, text=True).split()
    assert [name for name in loaded if name.startswith("torch_backend.") and layer(name.split(".")[1]) > 1] == []
    assert not {"rich", "torch._inductor"} & set(loaded)


def test_only_the_documented_modules_are_public():
    names = {path.stem for path in PACKAGE.iterdir() if not path.name.startswith("_")}
    assert names - {"csrc"} == {"backend", "errors", "ops"}
