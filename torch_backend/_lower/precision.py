"""`options={"precision": ...}`: put ops that quantize and multiply in the place of linear layers and convolutions.

y = addmm(bias, x, t(w))  =>  y = narrow_product(*quantize_rows(x), *quantize_weight(w)) + bias

It takes an ATen graph, as AOTAutograd or `torch.export` gives it. Eager on the new graph is then the specification.
"""

import math
import operator
import re
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from torch_backend._lower.library.freezing import constant_nodes
from torch_backend._lower.nodes import is_view, packet_of
from torch_backend._lower.table import aten
from torch_backend._ops.narrow import narrow_product, padded_depth, quantize_rows, quantize_weight
from torch_backend._options import Options

_LEAST_INPUTS = 16  # Of a pixel or a row. A first or a depthwise convolution has fewer.
_LEAST_DEPTH, _LEAST_OUTPUTS = 64, 32  # A smaller layer would spend more on quantizing than it saves.
_MOST_DEPTH = 1 << 17  # Terms that a 32-bit sum is sure to hold.
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_CONVOLUTIONS = (aten.conv1d.default, aten.conv2d.default, aten.conv3d.default, aten.convolution.default)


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
    graph, constants = module.graph, constant_nodes([*module.graph.nodes], weights)
    layers = {node: layer for node in graph.nodes if (layer := _layer_of(node)) and layer.weight in constants}
    inner, rewriter = _feeding(layers), _Rewriter(graph)
    for node in [*graph.nodes]:
        if isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable:
            rewriter.forget()
        elif node in layers and _gains(layers[node], options) and not _is_kept(node, options.keep_float32):
            # Four bits lose too much in a convolution, and in a model's last layer.
            is_sensitive = bool(layers[node].window[0]) or node not in inner
            rewriter.replace(
                node, layers[node], "int8" if options.precision == "int4" and is_sensitive else options.precision
            )
    graph.eliminate_dead_code()
    module.recompile()


def module_path(node: fx.Node) -> str:
    """The innermost module that ran the node, as in `named_modules`, after any names that Dynamo gave its root."""
    path, *_ = [("",), *node.meta.get("nn_module_stack", {}).values()][-1]
    return ".".join(word for word in re.findall(r"\w+", path) if word != "_modules")


def _is_kept(node: fx.Node, names: Iterable[str]) -> bool:
    return any(f".{name}." in f".{module_path(node)}." for name in names)


def _layer_of(node: fx.Node) -> _Layer | None:
    if node.target not in (*_CONVOLUTIONS, aten.linear.default, aten.addmm.default, *_MATRIX_PRODUCTS):
        return None
    given = {each.name: each.default_value for each in node.target._schema.arguments}  # type: ignore[union-attr]
    args: Any = given | dict(zip(given, node.args, strict=False)) | dict(node.kwargs)
    if node.target is aten.linear.default:
        return _Layer(args["input"], args["weight"], args["bias"], (0, 1))
    if node.target is aten.addmm.default:
        return _Layer(args["mat1"], args["mat2"], args["self"], (1, 0)) if args["alpha"] == args["beta"] == 1 else None
    if node.target in _MATRIX_PRODUCTS:
        x, weight, *_ = args.values()
        return _Layer(x, _unexpanded(weight), None, (1, 0))
    rank = args["weight"].meta["val"].dim()
    window = tuple([*args[name]] * ((rank - 2) // len(args[name])) for name in ("stride", "padding", "dilation"))
    is_static = all(isinstance(n, int) for n in (args["groups"], *window[0], *window[1], *window[2]))
    if args.get("transposed") or not is_static or args["input"].meta["val"].dim() != rank:
        return None
    return _Layer(args["input"], args["weight"], args["bias"], (0, *range(2, rank), 1), window, args["groups"])


_MATRIX_PRODUCTS = (aten.mm.default, aten.bmm.default, aten.matmul.default)


def _unexpanded(weight: fx.Node) -> fx.Node:
    """Where a linear layer's input cannot be flattened, torch repeats the weight for each of its matrices."""
    node, matrix = weight, weight.meta["val"]
    while node.meta["val"].dim() > 2 and packet_of(node) in (aten.expand, aten.view, aten._unsafe_view):
        node = node.all_input_nodes[0]
    found = node.meta["val"]
    return node if found.dim() == 2 and [*map(str, found.shape)] == [*map(str, matrix.shape[-2:])] else weight


def _unflattened(x: fx.Node) -> fx.Node:
    """The tensor that torch made a matrix of. With its own rows, the norm before it fuses with its quantizing."""
    if x.target not in (aten.view.default, aten._unsafe_view.default) or x.meta["val"].dim() != 2:
        return x
    source = x.all_input_nodes[0]
    return source if [*map(str, source.meta["val"].shape[-1:])] == [str(x.meta["val"].shape[-1])] else x


def _gains(layer: _Layer, options: Options) -> bool:
    x, weight = layer.x.meta["val"], layer.weight.meta["val"]
    if weight.dim() != len(layer.order) or not (x.is_cpu and x.dtype == weight.dtype and x.dtype in _FLOATS):
        return False
    if not all(isinstance(n, int) for n in layer.shape):
        return False
    outputs, *taps, inputs = layer.shape
    if options.precision == "bfloat16":  # Winograd's algorithm saves more than the shorter type does.
        suits_winograd = options.winograd and taps == [3, 3] and layer.window[0] == layer.window[2] == [1, 1]
        if x.dtype != torch.float32 or suits_winograd:
            return False
    is_large = inputs >= _LEAST_INPUTS and outputs // layer.groups >= _LEAST_OUTPUTS
    return is_large and _LEAST_DEPTH <= inputs * math.prod(taps) <= _MOST_DEPTH


def _feeding(layers: Collection[fx.Node]) -> set[fx.Node]:
    """The nodes whose results reach another layer."""
    found: set[fx.Node] = set()
    stack = [*layers]
    while stack:
        new = [node for node in stack.pop().all_input_nodes if node not in found]
        found.update(new)
        stack += new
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
