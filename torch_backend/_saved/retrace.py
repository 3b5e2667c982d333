"""From a saved graph to compiled variants. `save` does this ahead of time, and `load` if a file has none that fit."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any
from unittest.mock import patch

import sympy
import torch
import torch.nn.functional as F
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.printers import PythonPrinter

from torch_backend._capture.autograd import DECOMPOSITIONS, traced_facts, tracing_as_eager_runs
from torch_backend._capture.bundle import HeldCode, bundling
from torch_backend._capture.overlap import spans_meet
from torch_backend._capture.retarget import retarget
from torch_backend._compile import Generated, generate_graph
from torch_backend._context import Context
from torch_backend._ir.loops import Microkernel
from torch_backend._ir.program import variables_read
from torch_backend._ir.tiles import Tile
from torch_backend._lower.table import aten
from torch_backend._observe import progress
from torch_backend._ops.whole import MODES
from torch_backend._options import Options
from torch_backend._runtime import cpu
from torch_backend._runtime.build import compile_sources, cpu_recipe
from torch_backend._saved.compiled_variant import CompiledVariant, Effects
from torch_backend._saved.domain import LEAST_TRACED, dense_like, evaluate
from torch_backend._saved.find_aliases import drop_views, find_aliases
from torch_backend._saved.returned_views import UNKNOWN, ReturnedView
from torch_backend._saved.saved_graph import SavedGraph
from torch_backend._saved.tracing_state import plain_inference
from torch_backend._symbolic.node import find
from torch_backend._target import Target, cpu_target, saved_target
from torch_backend.errors import Rejected

Described = Mapping[str, Any]  # A part of the manifest.


@dataclass(frozen=True)
class Retraced:
    """A functional ATen graph. `weights` are numbers by position. The other positions count from the first weight."""

    module: fx.GraphModule
    conditions: tuple[str, ...]
    weights: dict[int, int]
    effects: Effects
    has_empty_inputs: bool


def python_text(expression: sympy.Basic) -> str:
    return PythonPrinter().doprint(expression)


def retrace(saved: SavedGraph, graph: Described, weights: Sequence[Described], hints: Mapping[str, int]) -> Retraced:
    """Trace for the symbols' values in `hints`. As in Dynamo, a 0 or a 1 is a constant, and the rest stay symbolic.

    It uses up `saved`.
    """
    with plain_inference():
        return _retrace(saved, graph, weights, hints)


@contextlib.contextmanager
def _one_convolution_backend(env: ShapeEnv) -> Iterator[None]:
    """Torch chooses a convolution's backend by conditions such as a batch of under 16, and tracing would record those.

    The choice decides only the result's strides, so the example's holds for all sizes.
    """
    with patch.object(torch._C, "_select_conv_backend", env.suppress_guards()(torch._C._select_conv_backend)):
        yield


def example_sizes(graph: Described) -> dict[str, int]:
    """A dynamic int may be 0 or 1 in the example. Those values have their own graphs, and this one is for the rest."""
    hints = {name: symbol["hint"] for name, symbol in graph["symbols"].items()}
    for name, symbol in graph["symbols"].items():
        larger, most = hints | {name: LEAST_TRACED}, symbol["range"][1]
        if hints[name] in (0, 1) and (most is None or most >= LEAST_TRACED):
            if all(evaluate(condition, larger) for condition in graph["conditions"]):
                hints = larger
    return hints


def _retrace(saved: SavedGraph, graph: Described, weights: Sequence[Described], hints: Mapping[str, int]) -> Retraced:
    module, env = _as_dynamo_would_trace(saved.module, len(hints)), ShapeEnv()
    mode = FakeTensorMode(shape_env=env, allow_non_fake_inputs=True)
    symbols = {name: _symbol(env, name, hints[name], each["range"]) for name, each in graph["symbols"].items()}
    names = {x.node._expr: sympy.Symbol(name, integer=True) for name, x in symbols.items() if not isinstance(x, int)}
    for condition in graph["conditions"]:
        torch._check(evaluate(condition, symbols))

    def fakes() -> list[Any]:
        with mode:
            inputs = [*symbols.values(), *(_fake(weights[n], weights[n]["shape"]) for n in graph["weights"])]
            return inputs + [_fake(x, [evaluate(n, symbols) for n in x.get("sizes", ())]) for x in graph["inputs"]]

    def text(size: Any) -> int | str:
        if isinstance(size, int):
            return size
        expression = size.node.expr
        return python_text(expression.xreplace(names)) if expression.free_symbols <= names.keys() else UNKNOWN

    with _one_convolution_backend(env):
        functional, facts = _functional(module, inputs := fakes(), mode)
    if len(facts.input_info) != len(inputs) or facts.num_mutated_inp_runtime_indices or facts.tokens:
        raise Rejected("it changes the shape of an input, or has side effects")
    changed = frozenset(n - len(symbols) for n, info in enumerate(facts.input_info) if info.mutates_data)
    if _changes_shared_memory([weights[number] for number in graph["weights"]], changed):
        raise Rejected("it changes a buffer that overlaps one of another type, or one that it assigns to")
    views: dict[int, ReturnedView] = {}
    layout_bound: frozenset[int] = frozenset()
    if changed or any(info.output_type.name in ("alias_of_input", "is_input") for info in facts.output_info):
        with mode, _one_convolution_backend(env):
            views, layout_bound = find_aliases(module, fakes(), len(symbols), changed, text)
        drop_views(functional, views)
    conditions = [f"{name} == {x}" if isinstance(x, int) else f"{name} >= 2" for name, x in symbols.items()]
    conditions += [python_text(guard.expr.xreplace(names)) for guard in env.guards]
    numbers = dict(enumerate(graph["weights"], len(symbols)))
    effects = Effects(changed, views, saved.assigned, layout_bound)
    return Retraced(functional, (*dict.fromkeys(conditions),), numbers, effects, bool(graph.get("zeros")))


def _changes_shared_memory(weights: Sequence[Described], changed: Collection[int]) -> bool:
    spans = defaultdict(list)
    for n, x in enumerate(weights):
        itemsize = getattr(torch, x["dtype"]).itemsize
        reach = 1 + sum((size - 1) * stride for size, stride in zip(x["shape"], x["strides"], strict=True))
        # An address of 0 would stand for no memory.
        spans[x["block"]].append((1 + x["offset"] * itemsize, reach * itemsize if all(x["shape"]) else 0, n in changed))
    return any(map(spans_meet, spans.values()))


def compilation(
    trace: Retraced, weights: Sequence[Described], options: Options, target: Target
) -> tuple[fx.GraphModule, Context, frozenset[int]]:
    """The arguments of `generate_graph`."""
    numbers = [*trace.weights.values()]  # An older file marks neither returned nor assigned weights as changing.
    unsettled = {weights[numbers[n]]["block"] for n in trace.effects.unsettled if n < len(numbers)}
    settled = [n for n, x in trace.weights.items() if not (weights[x]["changes"] or weights[x]["block"] in unsettled)]
    lenient = replace(options, strict=False) if trace.has_empty_inputs else options  # There is nothing to fuse.
    context = Context(lenient, {torch.device("cpu"): target}, owns_weights=True)
    return trace.module, context, frozenset(settled if options.freezing else ())


def compile_variants(
    traces: Sequence[Retraced], weights: Sequence[Described], options: Options, target: str
) -> list[CompiledVariant]:
    """They share one build, which holds their kernels and no others."""
    with plain_inference():
        made = [generate_graph(*compilation(trace, weights, options, saved_target(target))) for trace in traces]
    sources = [*dict.fromkeys(code.source for each in made for code in each.codes.values())]
    progress.doing(f"building {len(sources)} kernels for {target}")
    built = compile_sources(cpu_recipe(cpu_target(target)), sources) if sources else []
    code = cpu.with_runtime({source.name: binary for batch, binary in built for source in batch})
    return [
        CompiledVariant(
            trace.conditions, replace(each.executable, code=code), trace.effects, _extensions(each), _read(trace, each)
        )
        for trace, each in zip(traces, made, strict=True)
    ]


def _read(trace: Retraced, made: Generated) -> frozenset[int]:
    read = variables_read((made.program.steps, made.program.outputs))
    return frozenset(n for n, position in enumerate(trace.weights) if made.program.inputs[position] in read)


def _extensions(made: Generated) -> frozenset[str]:
    nests = [variant.nest for code in made.codes.values() for variant in code.schedule.variants]
    return frozenset(x.needs for each in find(Microkernel, *nests) for x in each.parameters if isinstance(x, Tile))


def _functional(module: fx.GraphModule, inputs: Sequence[Any], mode: FakeTensorMode) -> tuple[fx.GraphModule, Any]:
    found = []

    def take(graph: fx.GraphModule, _: Any) -> HeldCode:
        found.append((graph, traced_facts()))
        return HeldCode(None, None)

    backend = aot_autograd(fw_compiler=take, decompositions=DECOMPOSITIONS, keep_inference_input_mutations=True)
    context = torch._guards.tracing(torch._guards.TracingContext(mode))
    with context, tracing_as_eager_runs(), bundling(None):
        module = retarget(module)
        for part in _parts(module):
            for node in part.graph.nodes:
                node.meta = {}  # Its values have the symbols of another trace.
        try:
            backend(module, inputs)
        except Exception as error:
            raise Rejected(f"AOTAutograd cannot trace it: {error}".splitlines()[0]) from error
    return found[0]


def _symbol(env: ShapeEnv, name: str, hint: int, ends: Sequence[int | None]) -> Any:
    if hint < LEAST_TRACED:
        return hint
    symbol = env.create_symbol(hint, ConstantSource(name), DimDynamic.DYNAMIC)
    size: Any = env.create_symintnode(symbol, hint=hint, source=ConstantSource(name))
    torch._check(size >= (ends[0] or 0))
    if ends[1] is not None:
        torch._check(size <= ends[1])
    return size


def _fake(described: Described, sizes: Sequence[Any]) -> Any:
    if "dtype" not in described:
        return sizes[0] if sizes else None  # The graph has a constant's value in it.
    strides = described["strides"] if "strides" in described else dense_like(sizes, described["order"])
    return torch.empty_strided(sizes, strides, dtype=getattr(torch, described["dtype"]), device="cpu")


def _parts(module: fx.GraphModule) -> list[fx.GraphModule]:
    return [part for part in module.modules() if isinstance(part, fx.GraphModule)]


def _as_dynamo_would_trace(module: fx.GraphModule, symbols: int) -> fx.GraphModule:
    """With an input for each symbol, and the calls that `retarget` knows in place of ATen's."""
    with module.graph.inserting_before(next(iter(module.graph.nodes))):
        for n in range(symbols):
            module.graph.placeholder(f"restride_symbol{n}")
    for part in _parts(module):
        for node in list(part.graph.nodes):
            node.meta["example_value"] = node.meta.get("val")
            if node.target is aten._assert_tensor_metadata.default:  # It restates the inputs' types.
                part.graph.erase_node(node)
            elif node.target in _CALLS:
                node.target, node.args, node.kwargs = _CALLS[node.target](*node.args, **node.kwargs)
        part.recompile()
    return module


def _resize(mode: str, antialias: bool, x: Any, size: Any, *rest: Any) -> Any:
    return F.interpolate, (x, size, rest[-1], mode, *rest[:-1]), {"antialias": antialias}


def _same(function: Any, count: int | None = None) -> Callable[..., Any]:
    return lambda *args, **kwargs: (function, args[:count], {k: v for k, v in kwargs.items() if k != "cudnn_enabled"})


_RESIZES = {f"{name}{rank}d": (mode, False) for mode, name in MODES.items() for rank in (1, 2, 3)}
_RESIZES |= {f"_{MODES[mode]}2d_aa": (mode, True) for mode in ("bilinear", "bicubic")}
_CALLS: dict[Any, Callable[..., Any]] = {
    **{getattr(aten, op).vec: functools.partial(_resize, *how) for op, how in _RESIZES.items() if hasattr(aten, op)},
    aten.pad.default: _same(F.pad),
    aten.roll.default: _same(torch.roll),
    aten.group_norm.default: _same(F.group_norm, 5),
    aten.channel_shuffle.default: _same(torch.channel_shuffle),
    aten.max_pool1d.default: _same(torch.max_pool1d),
}
