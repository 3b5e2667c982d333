"""From a saved graph to compiled variants. `save` does this ahead of time, and `load` if a file has none that fit."""

import contextlib
import functools
import io
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
import torch.nn.functional as F
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.printers import PythonPrinter

from torch_backend._capture.autograd import DECOMPOSITIONS, traced_facts, tracing_as_eager_runs
from torch_backend._capture.bundle import HeldCode, bundling
from torch_backend._capture.retarget import retarget
from torch_backend._compile import generate_graph
from torch_backend._ir.names import register_our_ops
from torch_backend._lower.table import aten
from torch_backend._observe import progress
from torch_backend._ops.whole import MODES
from torch_backend._options import Options
from torch_backend._runtime import cpu
from torch_backend._runtime.build import compile_sources
from torch_backend._saved.compiled_variant import CompiledVariant
from torch_backend._saved.domain import dense_like, evaluate
from torch_backend._target import building_for, cpu_target
from torch_backend.errors import Rejected

Described = Mapping[str, Any]  # A part of the manifest.


@dataclass(frozen=True)
class Retraced:
    """A functional ATen graph. `weights` are numbers by position, and `changed` counts from the first weight."""

    module: fx.GraphModule
    conditions: tuple[str, ...]
    weights: dict[int, int]
    changed: frozenset[int]
    has_empty_inputs: bool


def read_graph(data: bytes) -> fx.GraphModule:
    """It takes the weights, and then the inputs."""
    register_our_ops()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Torch warns of its own read-only buffers.
        return torch.export.load(io.BytesIO(data)).graph_module


def python_text(expression: sympy.Basic) -> str:
    return PythonPrinter().doprint(expression)


def retrace(data: bytes, graph: Described, weights: Sequence[Described], hints: Mapping[str, int]) -> Retraced:
    """Trace for the symbols' values in `hints`. As in Dynamo, a 0 or a 1 is a constant, and the rest stay symbolic."""
    module, env = _as_dynamo_would_trace(read_graph(data), len(hints)), ShapeEnv()
    mode = FakeTensorMode(shape_env=env, allow_non_fake_inputs=True)
    symbols = {name: _symbol(env, name, hints[name], each["range"]) for name, each in graph["symbols"].items()}
    names = {x.node._expr: sympy.Symbol(name, integer=True) for name, x in symbols.items() if not isinstance(x, int)}
    for condition in graph["conditions"]:
        torch._check(evaluate(condition, symbols))
    with mode:
        inputs = [*symbols.values(), *(_fake(weights[n], weights[n]["shape"]) for n in graph["weights"])]
        inputs += [_fake(each, [evaluate(size, symbols) for size in each.get("sizes", ())]) for each in graph["inputs"]]
    module, facts = _functional(module, inputs, mode)
    if len(facts.input_info) != len(inputs) or facts.num_mutated_inp_runtime_indices or facts.tokens:
        raise Rejected("it changes the shape of an input, or has side effects")
    changed = frozenset(n - len(symbols) for n, info in enumerate(facts.input_info) if info.mutates_data)
    blocks = [weights[number]["block"] for number in graph["weights"]]
    if any(blocks.count(blocks[n]) > 1 for n in changed if n < len(blocks)):
        raise Rejected("it changes a buffer that shares memory with another")
    conditions = [f"{name} == {x}" if isinstance(x, int) else f"{name} >= 2" for name, x in symbols.items()]
    conditions += [python_text(guard.expr.xreplace(names)) for guard in env.guards]
    numbers = dict(enumerate(graph["weights"], len(symbols)))
    return Retraced(module, tuple(dict.fromkeys(conditions)), numbers, changed, bool(graph.get("zeros")))


def compile_variants(
    traces: Sequence[Retraced], weights: Sequence[Described], options: Options, target: str
) -> list[CompiledVariant]:
    """They share one build, which holds their kernels and no others."""

    def frozen(trace: Retraced) -> frozenset[int]:
        return frozenset(n for n, each in trace.weights.items() if options.freezing and not weights[each]["changes"])

    def options_for(trace: Retraced) -> Options:
        return replace(options, strict=False) if trace.has_empty_inputs else options  # There is nothing to fuse.

    with building_for(target), _plain_inference():
        made = [generate_graph(trace.module, options_for(trace), frozen(trace)) for trace in traces]
    sources = [*dict.fromkeys(code.source for each in made for code in each.codes.values())]
    progress.doing(f"building {len(sources)} kernels for {target}")
    built = compile_sources(cpu.recipe(cpu_target(target)), sources) if sources else []
    code = {source.name: binary for batch, binary in built for source in batch}
    return [CompiledVariant(t.conditions, replace(each.executable, code=code)) for t, each in zip(traces, made)]


@contextlib.contextmanager
def _plain_inference() -> Iterator[None]:
    with compile_lock, torch.no_grad(), torch._C._DisableAutocast():
        yield


def _functional(module: fx.GraphModule, inputs: Sequence[Any], mode: FakeTensorMode) -> tuple[fx.GraphModule, Any]:
    found = []

    def take(graph: fx.GraphModule, _: Any) -> HeldCode:
        found.append((graph, traced_facts()))
        return HeldCode(None, None)

    backend = aot_autograd(fw_compiler=take, decompositions=DECOMPOSITIONS, keep_inference_input_mutations=True)
    context = torch._guards.tracing(torch._guards.TracingContext(mode))
    with _plain_inference(), context, tracing_as_eager_runs(), bundling(None):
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
    if hint < 2:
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
