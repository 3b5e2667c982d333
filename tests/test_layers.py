"""Imports point only towards the start of LAYERS, so each stage can be read and tested without those after it."""

import ast
import graphlib
import importlib.util
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

PACKAGE = Path(__file__).resolve().parents[1] / "torch_backend"
LAYERS = """errors _platform _options _choices _target _context _ops _symbolic _ir _schedule _graph _lower _emit
_runtime _observe _tune _compile _capture _saved _standalone _inspect backend ops __init__ __main__""".split()
TEXTS = {path.relative_to(PACKAGE).as_posix(): path.read_text() for path in sorted(PACKAGE.rglob("*.py"))}


def imports_in(module, text):
    """The files of ours that a file imports, at its top, in a function or for type checking."""
    package = ".".join(("torch_backend", *Path(module).parent.parts))
    names = []
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{source}.{alias.name}" for alias in node.names]
    return {file_of(name.split(".")[1:]) for name in names if name.startswith("torch_backend.")}


def file_of(parts):
    candidates = "/".join(parts) + ".py", "/".join([*parts, "__init__.py"])
    return next((path for path in candidates if path in TEXTS), None) or file_of(parts[:-1])


def layer(module):
    return LAYERS.index(Path(module).parts[0].removesuffix(".py"))


def imports_against_the_order(module, text):
    return [other for other in imports_in(module, text) if layer(other) > layer(module)]


def cycle_in(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return []


def repeated(pairs):
    """From (name, file), the names that occur twice."""
    files = defaultdict(list)
    for name, module in pairs:
        files[name].append(module)
    return {name: modules for name, modules in files.items() if len(modules) > 1}


def test_imports_point_towards_the_start():
    found = {module: imports_against_the_order(module, text) for module, text in TEXTS.items()}
    assert {module: names for module, names in found.items() if names} == {}


def test_no_modules_import_each_other():
    assert cycle_in({module: imports_in(module, text) for module, text in TEXTS.items()}) == []


def test_no_folders_import_each_other():
    """A folder may use those inside it, and be used by them."""
    graph = defaultdict(set)
    for module, text in TEXTS.items():
        for other in imports_in(module, text):
            ours, theirs = Path(module).parent, Path(other).parent
            if not (ours.is_relative_to(theirs) or theirs.is_relative_to(ours)):
                graph[ours].add(theirs)
    assert cycle_in(graph) == []


def test_a_cycle_through_a_function_is_seen():
    texts = TEXTS | {"_symbolic/node.py": "def f():\n from torch_backend._symbolic import ranges"}
    assert "_symbolic/node.py" in cycle_in({module: imports_in(module, text) for module, text in texts.items()})


def test_no_two_classes_of_a_layer_share_a_name():
    nodes = ((node, module) for module, text in TEXTS.items() for node in ast.walk(ast.parse(text)))
    classes = (((layer(module), node.name), module) for node, module in nodes if isinstance(node, ast.ClassDef))
    assert repeated(classes) == {}


def test_no_two_files_share_a_name():
    """But for the `cpu` and `cuda` halves of a stage, and the files that those two both have."""
    mirrored = {module.replace("/cpu/", "/cuda/") for module in TEXTS if "/cpu/" in module}
    names = ((Path(module).stem, module) for module in TEXTS if module not in mirrored)
    assert repeated(pair for pair in names if pair[0] not in ("__init__", "cpu", "cuda")) == {}


@pytest.mark.parametrize(
    "text",
    ["import torch_backend._emit.cpu", "from torch_backend import backend", "def f():\n from .._runtime import cpu"],
)
def test_a_wrong_import_is_seen(text):
    assert imports_against_the_order("_ir/example.py", text)


def test_importing_the_package_loads_no_stage():
    code = "import sys, torch_backend; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=PACKAGE.parent, text=True).split()
    ours = [name.split(".")[1] for name in loaded if name.startswith("torch_backend.")]
    assert [name for name in ours if layer(name) > layer("_ops")] == []
    assert not {"rich", "torch._inductor"} & set(loaded)


def test_only_the_documented_modules_are_public():
    names = {path.name.removesuffix(".py") for path in PACKAGE.iterdir() if not path.name.startswith("_")}
    assert names - {"csrc", "py.typed"} == {"backend", "errors", "ops"}
