"""`options={"precision": ...}`: put ops that quantize and multiply in the place of linear layers and convolutions.

y = addmm(bias, x, t(w))  =>  y = narrow_product(*quantize_rows(x), *quantize_weight(w)) + bias

It takes an ATen graph, as AOTAutograd or `torch.export` gives it. Eager on the new graph is then the specification.
"""

import math
import operator
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from torch_backend._lower.library.freezing import constant_nodes
from torch_backend._lower.nodes import is_view, packet_of, unexpanded
from torch_backend._lower.table import aten
from torch_backend._ops.narrow import narrow_product, padded_depth, quantize_rows, quantize_weight
from torch_backend._options import Options

_LEAST_INPUTS = 16  # Of a pixel or a row. A first or a depthwise convolution has fewer.
_LEAST_DEPTH, _LEAST_OUTPUTS = 64, 32  # A smaller layer would spend more on quantizing than it saves.
_MOST_DEPTH = 1 << 17  # Terms that a 32-bit sum is sure to hold.
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_CONVOLUTIONS = (aten.conv1d, aten.conv2d, aten.conv3d, aten.convolution)
_MATRIX_PRODUCTS = (aten.mm, aten.bmm, aten.matmul)
_LAYERS = (*_CONVOLUTIONS, *_MATRIX_PRODUCTS, aten.linear, aten.addmm)
_VERDICT, _EXEMPT = "restride_verdict", "restride_exempt"  # In the `meta` of a layer, and of a weight.

NAMED = "keep_float32 names it"
TRAINED = "the graph needs gradients; call the model under torch.no_grad()"
NOT_ON_THE_CPU = "only the CPU has narrow kernels"


@dataclass(frozen=True)
class Verdict:
    """The type that a layer multiplies in, and the reason if that is not the one that was asked for."""

    precision: str
    reason: str
    is_narrowed: bool


@dataclass(frozen=True)
class _Layer:
    """The weight's dimensions in `order` are [output, *taps, input]. `window` is stride, padding and dilation."""

    x: fx.Node
    weight: fx.Node
    bias: fx.Node | None
    order: tuple[int, ...]
    window: tuple[list[Any], ...] = ([], [], [])
    groups: int = 1

    @property
    def shape(self) -> list[int]:
        return [self.weight.meta["val"].shape[dim] for dim in self.order]


def narrow(module: fx.GraphModule, weights: Collection[fx.Node], options: Options) -> None:
    """`weights` are the inputs that are frozen."""
    graph = module.graph
    chosen, rewriter = judge_layers(graph, weights, options), _Rewriter(graph)
    unused = {node for node in graph.nodes if not node.users}  # These are there for their effects.
    for node in [*graph.nodes]:
        if _written_by(node):
            rewriter.forget()
        elif node in chosen and (layer := _layer_of(node)):  # Read now, since its input may have been replaced.
            rewriter.replace(node, layer, node.meta[_VERDICT].precision)
    graph.eliminate_dead_code(lambda node: node in unused or node.is_impure())
    module.recompile()


def exempt(weights: Iterable[fx.Node], reason: str) -> None:
    """The layers that read these inputs of a graph will stay as they are."""
    for node in weights:
        node.meta[_EXEMPT] = reason


def verdicts(graph: fx.Graph) -> dict[fx.Node, Verdict]:
    """For each product of a graph that has been judged."""
    return {node: node.meta[_VERDICT] for node in graph.nodes if _VERDICT in node.meta}


def has_layers(graph: fx.Graph) -> bool:
    """Whether it has products that are large enough to narrow."""
    layers = (_layer_of(node) for node in graph.nodes if packet_of(node) in _LAYERS)
    return any(layer and not _fault_of_shape(layer) for layer in layers)


def judge_layers(graph: fx.Graph, weights: Collection[fx.Node], options: Options) -> set[fx.Node]:
    """Give each product a verdict. Returns those that are to be narrowed."""
    constants = constant_nodes([*graph.nodes], weights, overwritten(graph))
    products = {node: _layer_of(node) for node in graph.nodes if packet_of(node) in _LAYERS}
    inner = _sources([node for node, layer in products.items() if layer and layer.weight in constants])
    chosen = set()
    for node, layer in products.items():
        if layer is None:
            reason = "it is transposed, scaled or unbatched, or its padding is uneven or symbolic"
        elif layer.weight not in constants:
            reason = "its second operand is no parameter or buffer, or is one that changes"
        elif layer.x in constants:
            reason = "both of its operands are weights"
        else:
            reason = _exemption(layer) or _fault_of_shape(layer) or _fault_of_type(layer, options)
        if reason or layer is None:
            node.meta[_VERDICT] = Verdict(str(node.meta["val"].dtype).removeprefix("torch."), reason, False)
            continue
        chosen.add(node)
        precision = options.precision
        if precision == "int4" and (layer.window[0] or node not in inner):
            precision, reason = "int8", "four bits lose too much in a convolution, and in a graph's last layer"
        node.meta[_VERDICT] = Verdict(precision, reason, True)
    return chosen


def _exemption(layer: _Layer) -> str:
    if not layer.x.meta["val"].is_cpu:
        return NOT_ON_THE_CPU
    return next((node.meta[_EXEMPT] for node in (layer.weight, *_sources([layer.weight])) if _EXEMPT in node.meta), "")


def _fault_of_shape(layer: _Layer) -> str:
    if layer.weight.meta["val"].dim() != len(layer.order) or not all(isinstance(n, int) for n in layer.shape):
        return "its weight is not one matrix of a fixed size"
    if free_unbacked_symbols(layer.x.meta["val"]):
        return "the size of its input depends on data"
    outputs, *taps, inputs = layer.shape
    depth = inputs * math.prod(taps)
    if inputs < _LEAST_INPUTS or depth < _LEAST_DEPTH or outputs // layer.groups < _LEAST_OUTPUTS:
        return "it has too few inputs or outputs to gain"
    return "its sums could overflow 32 bits" if depth > _MOST_DEPTH else ""


def _fault_of_type(layer: _Layer, options: Options) -> str:
    dtype = layer.x.meta["val"].dtype
    if dtype not in _FLOATS or dtype != layer.weight.meta["val"].dtype:
        return "its operands are not both float32, bfloat16 or float16"
    if options.precision != "bfloat16":
        return ""
    if options.winograd and layer.shape[1:-1] == [3, 3] and layer.window[0] == layer.window[2] == [1, 1]:
        return "Winograd's algorithm saves more than the shorter type does"
    return "" if dtype == torch.float32 else "it has 16 bits already"


def _layer_of(node: Any) -> _Layer | None:
    op, given = packet_of(node), {each.name: each.default_value for each in node.target._schema.arguments}
    args: Any = given | dict(zip(given, node.args, strict=False)) | dict(node.kwargs)
    if node.target._overloadname not in ("default", "padding"):
        return None
    if op is aten.linear:
        return _Layer(args["input"], args["weight"], args["bias"], (0, 1))
    if op is aten.addmm:
        return _Layer(args["mat1"], args["mat2"], args["self"], (1, 0)) if args["alpha"] == args["beta"] == 1 else None
    if op in _MATRIX_PRODUCTS:
        x, weight = args.values()
        return _Layer(x, unexpanded(weight) if op is aten.bmm else weight, None, (1, 0))
    rank = args["weight"].meta["val"].dim()
    window = _window(args, args["weight"].meta["val"].shape[2:])
    if window is None or args.get("transposed") or args["input"].meta["val"].dim() != rank:
        return None
    return _Layer(args["input"], args["weight"], args["bias"], (0, *range(2, rank), 1), window, args["groups"])


def _window(args: Any, taps: Any) -> tuple[list[Any], ...] | None:
    """A convolution's stride, padding and dilation, with a number for each side."""
    padding = [0] if isinstance(args["padding"], str) else args["padding"]
    stride, padding, dilation = ([*x] * (len(taps) // len(x)) for x in (args["stride"], padding, args["dilation"]))
    if not all(isinstance(n, int) for n in (args["groups"], *stride, *padding, *dilation, *taps)):
        return None
    if args["padding"] != "same":
        return stride, padding, dilation
    spans = [gap * (n - 1) for gap, n in zip(dilation, taps, strict=True)]
    return None if any(span % 2 for span in spans) else (stride, [span // 2 for span in spans], dilation)


def _unflattened(x: fx.Node) -> fx.Node:
    """The tensor that torch made a matrix of. With its own rows, the norm before it fuses with its quantizing."""
    if x.target not in (aten.view.default, aten._unsafe_view.default) or x.meta["val"].dim() != 2:
        return x
    source = x.all_input_nodes[0]
    return source if [*map(str, source.meta["val"].shape[-1:])] == [str(x.meta["val"].shape[-1])] else x


def _sources(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    """The nodes whose results reach one of these."""
    found: set[fx.Node] = set()
    stack = [*nodes]
    while stack:
        new = [node for node in stack.pop().all_input_nodes if node not in found]
        found.update(new)
        stack += new
    return found


def _written_by(node: fx.Node) -> list[fx.Node]:
    """The operands that it may change. An exported graph has ops in place, also inside its nested graphs."""
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return node.all_input_nodes
    if not (isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable):
        return []
    parameters = node.target._schema.arguments
    given = dict(zip((each.name for each in parameters), node.args, strict=False)) | dict(node.kwargs)
    written = [given.get(each.name) for each in parameters if each.alias_info and each.alias_info.is_write]
    return [x for x in tree_leaves(written) if isinstance(x, fx.Node)]


def overwritten(graph: fx.Graph) -> set[fx.Node]:
    """The nodes whose memory may change after they are computed."""
    found = {operand for node in graph.nodes for operand in _written_by(node)}
    for node in reversed(graph.nodes):
        if node in found and (is_view(node) or node.target is operator.getitem):
            found.add(node.all_input_nodes[0])
    return found


class _Rewriter:
    """Layers that read one input share its codes, and layers that read one weight share those."""

    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        self._calls: dict[Hashable, fx.Node] = {}

    def forget(self) -> None:
        self._calls.clear()

    def replace(self, node: fx.Node, layer: _Layer, precision: str) -> None:
        self._origin, example = node, node.meta["val"]
        with self._graph.inserting_before(node):
            x = self._call(aten.permute.default, layer.x, layer.order) if layer.window[0] else _unflattened(layer.x)
            weight = self._call(aten.permute.default, layer.weight, layer.order)
            result = self._call(narrow_product, *self._operands(x, weight, layer, precision), *layer.window)
            result.meta[_VERDICT] = node.meta[_VERDICT]
            if result.meta["val"].dim() != example.dim():
                result = self._call(aten.view.default, result, [-1, layer.shape[0]])
            if layer.bias is not None:
                result = self._call(aten.add.Tensor, result, layer.bias)
            if layer.window[0]:
                result = self._call(aten.permute.default, result, [layer.order.index(n) for n in range(example.dim())])
            # A copy, so that the result has eager's type and strides. Fusion makes nothing of it.
            layout = torch._prims_common.suggest_memory_format(example) if layer.window[0] else torch.contiguous_format
            result = self._new(aten._to_copy.default, (result,), {"dtype": example.dtype, "memory_format": layout})
        result.meta["val"] = example
        node.replace_all_uses_with(result)
        self._graph.erase_node(node)

    def _operands(self, x: fx.Node, weight: fx.Node, layer: _Layer, precision: str) -> list[fx.Node | None]:
        if precision == "bfloat16":
            x, weight = (self._call(aten._to_copy.default, each, dtype=torch.bfloat16) for each in (x, weight))
            x = self._call(aten.unsqueeze.default, x, -2)
            if layer.groups > 1:
                rows = self._call(aten.split.Tensor, x, layer.shape[-1], -1)
                x = self._call(aten.cat.default, self._items(rows), -2)
            return [x, None, weight, None, None]
        bits = 4 if precision == "int4" else 8
        # The dot instructions multiply a signed byte by an unsigned one.
        depth, dtype = padded_depth(layer.shape[-1], bits), torch.int8 if bits == 4 else torch.uint8
        codes, scales, group_scales = self._items(self._call(quantize_weight, weight, bits))
        rows = self._call(quantize_rows, x, layer.groups, depth, dtype)
        return [*self._items(rows), codes, scales, group_scales if bits == 4 else None]

    def _items(self, node: fx.Node) -> list[fx.Node]:
        return [self._call(operator.getitem, node, n) for n in range(len(node.meta["val"]))]

    def _call(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        if (key := repr((target, fx.node.map_arg(args, _through_views), kwargs))) not in self._calls:
            self._calls[key] = self._new(target, args, kwargs)
        return self._calls[key]

    def _new(self, target: Any, args: Any, kwargs: Any) -> fx.Node:
        node = self._graph.call_function(target, args, kwargs)
        values = fx.node.map_arg(args, lambda arg: arg.meta["val"])
        with self._origin.meta["val"].fake_mode:
            value = target(*values, **kwargs)
        kept = ("stack_trace", "nn_module_stack", "source_fn_stack")
        node.meta = {name: self._origin.meta[name] for name in kept if name in self._origin.meta} | {"val": value}
        return node


def _through_views(node: fx.Node) -> Any:
    """Equal for equal views of one tensor."""
    return (node.target, fx.node.map_arg(node.args, _through_views), node.kwargs) if is_view(node) else node
