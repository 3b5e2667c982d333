"""From a saved model's file to a folder with a shared library, its header and its weights."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from torch_backend._compile import generate_graph
from torch_backend._emit.source import Source
from torch_backend._ir.executable import Executable
from torch_backend._observe import progress
from torch_backend._options import Options
from torch_backend._runtime import ninja, scratch
from torch_backend._runtime.build import Recipe, compile_sources, cpu_recipe
from torch_backend._runtime.collector import collecting_seldom
from torch_backend._saved.archive import replacing
from torch_backend._saved.export import checked_targets
from torch_backend._saved.model_file import ModelFile, open_model_file
from torch_backend._saved.retrace import Retraced, compilation, example_sizes, retrace
from torch_backend._saved.tracing_state import plain_inference
from torch_backend._standalone.c_header import header
from torch_backend._standalone.model_code import ModelCode, kernel_symbol
from torch_backend._standalone.own_outputs import with_own_outputs
from torch_backend._standalone.weights_file import WeightsFile
from torch_backend._target import cpu_target, preference, saved_target
from torch_backend.errors import Rejected, RestrideError

_DLPACK = Path(torch.__file__).parent / "include" / "ATen" / "dlpack.h"
_FUNCTIONS = ("load", "fresh", "fork", "run", "free", "target", "error")
# The library's files or functions would hide those that it and its callers need.
_TAKEN_NAMES = ("dlpack", "restride", "c", "m", "dl", "pthread", "gomp", "omp")
# The library must stay loaded, since OpenMP's threads outlive any call.
_LINKING = ("-Wl,--as-needed,-z,defs,-z,nodelete", "-l:libgomp.so.1", "-lm", "-ldl", "-pthread")


def make_library(
    model: str | os.PathLike[str], folder: Path, name: str | None = None, targets: Sequence[str] | None = None
) -> list[Path]:
    """Returns the files. `name` starts those and the C names. By default it is the model's, as are the `targets`."""
    name = _checked_name(name or _name_from(Path(model).stem))
    file = open_model_file(model)
    targets = sorted(checked_targets(targets or file.manifest["targets"] or None), key=preference, reverse=True)
    paths = [folder / each for each in (f"lib{name}.so", f"{name}.h", f"{name}.weights", _DLPACK.name)]
    with progress.shown("tracing"), plain_inference(), collecting_seldom(), _refusing(model):
        traces, outputs = _traced(file)
        builds = {target: _generated(file, traces, target) for target in targets}
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as files:  # None of them appears unless all are whole.
            library, declarations, weights, dlpack = (files.enter_context(replacing(path)) for path in paths)
            code = ModelCode(file.manifest["graphs"], file.weights, WeightsFile(weights, file.weights))
            for target, (executables, _) in builds.items():
                code.add_build(target, [(n, traces[n].conditions, each) for n, each in enumerate(executables)])
            if code.missing:
                raise Rejected(f"it needs torch for {', '.join(code.missing)}", "`torch_backend.explain` tells why")
            sources = {target: sources for target, (_, sources) in builds.items()}
            library.write(_linked(name, code.text(name, len(outputs)), sources))
            declarations.write(header(name, file.manifest["graphs"][0], outputs, targets).encode())
            dlpack.write(_DLPACK.read_bytes())
    return paths


def _name_from(stem: str) -> str:
    name = re.sub(r"\W+", "_", stem, flags=re.ASCII).strip("_")
    return name if name[:1].isalpha() and name.lower() not in _TAKEN_NAMES else f"model_{name}".rstrip("_")


def _checked_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) or name.lower() in _TAKEN_NAMES:
        raise RestrideError(f"restride: {name!r} cannot start the library's C names: choose another with --name")
    return name


@contextlib.contextmanager
def _refusing(model: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except Rejected as refusal:
        advice = f". {refusal.advice}" if refusal.advice else ""
        raise RestrideError(f"restride: {model} cannot become a library: {refusal}{advice}") from None


def _traced(file: ModelFile) -> tuple[list[Retraced], dict[str, torch.Tensor]]:
    """A trace of each graph, and the outputs of the first."""
    traces, all_outputs = [], []
    for number, graph in enumerate(file.manifest["graphs"]):
        saved, outputs = with_own_outputs(file.code.read(number), graph)
        traces.append(trace := retrace(saved, graph, file.weights.described, example_sizes(graph)))
        changed = [graph["weights"][n] for n in trace.effects.changed if n < len(graph["weights"])]
        if not all(file.weights.described[number]["changes"] for number in changed):
            raise Rejected("its file does not mark all of its state", "Save it again")
        all_outputs.append(outputs)
        if [*outputs] != [*all_outputs[0]]:
            raise Rejected("it has other results for a size of 0 or 1", "Give its Dims a `min` of 2")
    return traces, all_outputs[0]


def _generated(file: ModelFile, traces: Sequence[Retraced], target: str) -> tuple[list[Executable], list[Source]]:
    options, cpu = Options(**file.manifest["options"]), replace(saved_target(target), has_libraries=False)
    made = [generate_graph(*compilation(trace, file.weights.described, options, cpu)) for trace in traces]
    return [each.executable for each in made], [code.source for each in made for code in each.codes.values()]


def _linked(name: str, text: str, sources: Mapping[str, Sequence[Source]]) -> bytes:
    """`sources` are by target, fastest first."""
    by_set: dict[str, dict[Source, None]] = {}
    for target, own in reversed([*sources.items()]):  # Of a standard template, the linker keeps the first.
        renamed = (Source(x.name, x.text.replace(x.name, kernel_symbol(x.name, target))) for x in own)
        by_set.setdefault(target.partition("+")[0], {}).update(dict.fromkeys(renamed))
    objects = []
    for base, own_sources in by_set.items():
        progress.doing(f"building {len(own_sources)} kernels for {base}")
        # Each instruction set has its own forms of the functions in our headers, and so its own namespace.
        recipe = Recipe(
            (*cpu_recipe(cpu_target(base)).command, "-c", "-DRS_STANDALONE", f"-Drestride=restride_{base}"), ".cpp"
        )
        objects += [binary for _, binary in compile_sources(recipe, [*own_sources])] if own_sources else []
    progress.doing("linking")
    with scratch.build_folder() as folder:
        paths = [folder / f"{number}.o" for number in range(len(objects))]
        for path, binary in zip(paths, objects, strict=True):
            path.write_bytes(binary)
        exports = folder / "exports"
        exports.write_text(f"{{ global: {''.join(f'{name}_{each}; ' for each in _FUNCTIONS)}local: *; }};")
        command = (*cpu_recipe(cpu_target("generic")).command, "-DRS_STANDALONE", "-idirafter", str(_DLPACK.parent))
        linking = (*map(str, paths), "-Xlinker", f"--version-script={exports}", f"-Wl,-soname,lib{name}.so", *_LINKING)
        return ninja.compile_texts(command, [text], ".cpp", linking)[0]
