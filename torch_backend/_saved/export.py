"""`torch_backend.save`."""

import functools
import gc
import inspect
import itertools
import os
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram

from torch_backend._ir import pickling
from torch_backend._ir.tiles import TILES
from torch_backend._observe import progress
from torch_backend._ops.overrides import overrides
from torch_backend._options import Options, parse
from torch_backend._platform import require_supported
from torch_backend._runtime.collector import collecting_seldom
from torch_backend._runtime.identity import kernel_interface, torch_build
from torch_backend._saved import archive
from torch_backend._saved.as_module import as_module, from_program
from torch_backend._saved.compiled_variant import CompiledVariant
from torch_backend._saved.exported import export_graphs
from torch_backend._saved.mappings import as_dicts
from torch_backend._saved.narrow_weights import Exported, narrowed
from torch_backend._saved.prepared_weights import prepare_weights
from torch_backend._saved.retrace import Retraced, compile_variants, example_sizes, retrace
from torch_backend._saved.saved_graph import read_graph
from torch_backend._saved.tracing_state import plain_inference
from torch_backend._saved.weight_table import WeightTable
from torch_backend._target import can_build, family_of_targets, preference, target_for, with_all_extensions
from torch_backend.errors import FallbackError, Rejected, RestrideError, warn

# The graphs to save, their members of the file, and by number the traces of those that can be compiled.
Traced = tuple[list[dict[str, Any]], dict[str, bytes], dict[int, Retraced]]


def save(
    model: Callable[..., Any] | ExportedProgram,
    example_args: Any = None,
    path: str | os.PathLike[str] | None = None,
    dynamic_shapes: Any = None,
    *,
    example_kwargs: Mapping[str, Any] | None = None,
    targets: Sequence[str] | None = None,
    options: Mapping[str, Any] | None = None,
) -> None:
    """Export `model` with `torch.export`, compile it, and write one file for `torch_backend.load`.

    `dynamic_shapes` is torch.export's. `targets` are the instruction sets to build for; by default, this machine's.
    An `ExportedProgram` brings its own example and shapes: `save(program, path)`.
    """
    require_supported("save a model")
    if path is None and isinstance(example_args, str | os.PathLike):
        example_args, path = None, example_args
    if path is None:
        raise TypeError("restride: save needs the path of the file to write")
    chosen, asked = parse(None, {"freezing": True, **(options or {})}), checked_targets(targets)
    if chosen.verify:
        raise ValueError("restride: a saved model cannot have the option 'verify'")
    if torch._C._is_any_autocast_enabled():
        raise RestrideError("restride: autocast around save would not be saved: put it inside the model's forward")
    if replaced := overrides():
        raise RestrideError(f"restride: {next(iter(replaced)).op} has a kernel or rule that a file would not hold")
    args = tuple(example_args) if isinstance(example_args, tuple | list) else (example_args,)
    example = () if example_args is None else args, dict(example_kwargs or {})
    if isinstance(model, ExportedProgram):
        module, example, shapes = from_program(model, example if any(example) else None)
        dynamic_shapes = dynamic_shapes or shapes
        # Its module lists the keywords in the example's order, which need not be that of the model's parameters.
        names = _positional_names(module, len(example[0]), {})
    else:
        module = as_module(model)
        names = _positional_names(module, len(example[0]), example[1])
    table = WeightTable()
    with archive.replacing(path) as file, progress.shown("exporting"), collecting_seldom():
        with torch.inference_mode(False), torch.no_grad(), as_dicts(module, example) as (args, kwargs):
            exported = [*export_graphs(module, names, args, kwargs, dynamic_shapes, table)]
        if chosen.precision == "float32":
            graphs, members, traces = _traced(exported, table, chosen)
        else:
            (graphs, members, traces), table = _narrowed_and_traced(exported, table, chosen)
        as_traced = replace(chosen, precision="float32")  # The graphs are narrow by now, as `load` will find them.
        build = functools.partial(compile_variants, [*traces.values()], table.described, as_traced)
        may_extend = targets is not None and any(map(_has_narrow_types, traces.values()))
        builds = _builds(asked, build, may_extend)
        features = {target: _features_used(variants, target) for target, variants in builds.items()}
        for target, variants in builds.items():
            members[f"builds/{target}"] = pickling.dumps(dict(zip(traces, variants, strict=True)))
        progress.doing("packing the weights")
        best = builds[max(features, key=lambda name: preference(features[name]))] if builds else []
        with plain_inference():
            prepared, packed = prepare_weights(zip((graphs[number] for number in traces), best, strict=False), table)
        members["prepared"] = pickling.dumps(prepared)
        manifest = {
            **{"arguments": names, "graphs": graphs, "weights": table.described},
            **{"packed": packed, "zeros": table.take_zeros()},
            "options": {"freezing": chosen.freezing, "winograd": chosen.winograd},
            **{"interface": kernel_interface(), "torch": torch_build(), "targets": [*features], "features": features},
            "calls_torch": any(variant.calls_torch for variants in builds.values() for variant in variants),
        }
        archive.write(file, manifest, {**members, **table.members})
    gc.collect()  # Tracing leaves cycles that refer to the model, and would keep it after the caller drops it.


def checked_targets(targets: Sequence[str] | None) -> list[str]:
    if targets is None:
        targets = target_for(torch.device("cpu")).name
    names = [targets] if isinstance(targets, str) else [*dict.fromkeys(targets)]
    if unknown := [name for name in names if not (isinstance(name, str) and can_build(name))]:
        known = ", ".join(dict.fromkeys((*family_of_targets(), *map(with_all_extensions, family_of_targets()))))
        raise ValueError(f"restride: this machine cannot build for the target {unknown[0]!r}; choose from {known}")
    return names


def _builds(
    targets: Sequence[str], build: Callable[[str], list[CompiledVariant]], may_extend: bool
) -> dict[str, list[CompiledVariant]]:
    """If it `may_extend`, a plain instruction set also gets builds with the extensions that its kernels would use."""
    builds = {target: build(target) for target in targets}
    for base in (target for target in targets if may_extend and "+" not in target):
        target = with_all_extensions(base)
        while target != base:
            variants = builds[target] if target in builds else build(target)
            if (used := _features_used(variants, target)) == base:
                break
            builds.setdefault(used, variants)
            target = used.rpartition("+")[0]  # A processor may lack the last, which is the newest.
    return builds


def _has_narrow_types(trace: Retraced) -> bool:
    """Whether it has tensors of a type that some extension multiplies."""
    types = {dtype for tile in TILES if tile.needs for dtype in tile.types}
    return any(getattr(node.meta.get("val"), "dtype", None) in types for node in trace.module.graph.nodes)


def _features_used(variants: Sequence[CompiledVariant], target: str) -> str:
    base, *extensions = target.split("+")
    return "+".join([base, *(name for name in extensions if any(name in each.extensions for each in variants))])


def _positional_names(module: torch.nn.Module, count: int, kwargs: Mapping[str, Any]) -> list[str]:
    """Those of the example's arguments, and of the keywords that could follow them by position."""
    parameters = inspect.signature(module.forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names += [f"argument {n}" for n in range(len(names), count)]
    return [*names[:count], *itertools.takewhile(kwargs.__contains__, names[count:])]


def _narrowed_and_traced(
    exported: Sequence[Exported], table: WeightTable, options: Options
) -> tuple[Traced, WeightTable]:
    """Only tracing tells which weights change. Seldom is one of them narrowed, and then it is all done again."""
    while True:
        narrow = narrowed(exported, table, options)
        graphs, _, traces = traced = _traced(narrow.graphs, narrow.table, options)
        if len(traces) < len(graphs):
            warn("'precision' is not applied, since a graph that runs in eager may change any weight")
            return _traced(exported, table, options), table
        changing = {
            table.block_of(x) for x, each in zip(narrow.table.tensors, narrow.table.described) if each["changes"]
        }
        if changing.isdisjoint(narrow.blocks):
            if narrow.notice:
                warn(narrow.notice)
            return traced, narrow.table
        for weight in table.described:
            weight["changes"] |= weight["block"] in changing


def _traced(exported: Sequence[Exported], table: WeightTable, options: Options) -> Traced:
    """It marks the weights in `table` that change."""
    graphs: list[dict[str, Any]] = []
    members, traces = {}, {}
    for graph, data in exported:
        try:
            traces[len(graphs)] = retrace(read_graph(data, graph), graph, table.described, example_sizes(graph))
        except Rejected as refusal:
            if graph["zeros"] and 0 in traces:  # With an untraced graph no weight is frozen: too costly for a 0.
                continue
            if options.strict:
                message = f"restride: strict is set, and the model would run in eager: {refusal}"
                raise FallbackError(message) from refusal
            warn(f"the saved model will run in eager: {refusal}")
        members[member := f"graphs/{len(graphs)}.pt2"] = data
        graphs.append(graph | {"member": member, "crc32": zlib.crc32(data)})
    _mark_changed_weights(graphs, traces, table)
    return graphs, members, traces


def _mark_changed_weights(graphs: Sequence[dict[str, Any]], traces: Mapping[int, Retraced], table: WeightTable) -> None:
    """And the changed inputs. The caller may change a weight that is returned, and an untraced graph anything."""
    blocks = set()
    for number, graph in enumerate(graphs):
        count, trace = len(graph["weights"]), traces.get(number)
        changed = trace.effects.changed if trace else range(count + len(graph["inputs"]))
        unsettled = trace.effects.unsettled if trace else changed
        layout_bound = trace.effects.layout_bound if trace else changed
        graph["changed_inputs"] = sorted(n - count for n in changed if n >= count)
        graph["layout_bound_inputs"] = sorted(n - count for n in layout_bound if n >= count)
        blocks |= {table.described[graph["weights"][n]]["block"] for n in unsettled if n < count}
    for weight in table.described:
        weight["changes"] = weight["block"] in blocks
