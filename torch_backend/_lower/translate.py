"""From an ATen graph to views and eager calls, node by node: a node that no rule takes runs in eager."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx

import torch_backend._lower.rules  # noqa: F401 - fills the rule table.
from torch_backend._context import Context
from torch_backend._ir.dtypes import NAMES
from torch_backend._ir.expr import bitcast, iota
from torch_backend._ir.graph import Graph, GraphSignature, Opaque, Operand, leaves
from torch_backend._ir.program import Define, Ref
from torch_backend._ir.view import Assembled, Computed, HostScalar, Stored, View, shortened
from torch_backend._lower.builder import Builder, base_of, copy_of
from torch_backend._lower.complexes import Complexes, is_complex, real_example, touches_complex
from torch_backend._lower.formulas.complex_pairs import Complex, complex_view
from torch_backend._lower.library.forms import best_form
from torch_backend._lower.library.freezing import Freezer
from torch_backend._lower.library.site import Site
from torch_backend._lower.lone_ops import FasterInEager, check_lone_op
from torch_backend._lower.miniature import operand_format
from torch_backend._lower.nodes import (
    escaping_nodes,
    is_library,
    is_view,
    op_of,
    packet_of,
    reads_a_number,
    returns_fresh_memory,
    sees_storage,
)
from torch_backend._lower.products.generated import GENERATED, Forms, generated
from torch_backend._lower.refusals import check_dtypes
from torch_backend._lower.saved import Orders, natural_strides, only_saved, returned_count
from torch_backend._lower.table import COMPLEX_RULES, RULES, Spec, aten, rule_for
from torch_backend._ops.control import CONTROL_FLOW
from torch_backend._ops.helper_calls import scalar_bits
from torch_backend._ops.overrides import Override, may_reach, overrides
from torch_backend._symbolic.index import Size
from torch_backend._symbolic.layout import dense_strides, is_dense, same_strides, stride_order
from torch_backend.errors import Rejected

_MOST_RANK = 32
# For these ops and result types, a Python float acts exactly as a float64 tensor of rank 0 does.
_TAKE_FLOATS, _EXACT = (aten.add, aten.sub, aten.mul, aten.div), (torch.float32, torch.float64)


@dataclass(frozen=True)
class Refusal:
    node: fx.Node
    reason: str
    advice: str
    is_library: bool


@dataclass(frozen=True)
class Translation:
    """`values` has what each node became. `orders` are for the backward graph.

    The graphs of `bodies` are arguments of its branches and loops. Their refusals are listed here too.
    """

    graph: Graph
    values: dict[fx.Node, Any]
    refusals: list[Refusal]
    orders: Orders
    bodies: list["Translation"]

    @property
    def inputs(self) -> Sequence[str]:
        return self.graph.signature.inputs


def translate(
    module: fx.GraphModule,
    context: Context | None = None,
    frozen: frozenset[int] = frozenset(),
    saved: Orders | None = None,
    forms: Forms | None = None,
) -> Translation:
    """`frozen` are the positions of the inputs that `freezing` may treat as constants.

    A backward graph has `saved`: the `orders` of its forward graph. `forms` overrules the estimates for a product.
    """
    return _Translator(module, context or Context(), frozen, forms).run(saved)


class _Translator:
    def __init__(
        self,
        module: fx.GraphModule,
        context: Context,
        frozen: frozenset[int],
        forms: Forms | None,
        outer: "_Translator | None" = None,
    ) -> None:
        self.module, self.context, self.forms = module, context, forms
        self.builder: Builder = Builder(outer.builder if outer else None)
        self.complexes = Complexes(self.builder)
        self.bodies: list[Translation] = []
        self.nodes: list[fx.Node] = list(module.graph.nodes)
        self.placeholders = [node for node in self.nodes if node.op == "placeholder"]
        self.values: dict[fx.Node, Any] = {}
        self.constants: dict[str, Any] = outer.constants if outer else {}
        self.refusals: list[Refusal] = []
        self.overrides: frozenset[Override] = outer.overrides if outer else overrides()
        self.mutations: list[tuple[View, View]] = []
        self.sees_storage = any(map(sees_storage, self.nodes))
        self.escaping = escaping_nodes(self.nodes, {*self.nodes[-1].all_input_nodes} - {*only_saved(self.nodes[-1])})
        weights = [self.placeholders[n] for n in sorted(frozen)]
        self.freezer = Freezer(self.builder, self.nodes, weights, self.escaping, self.values)

    def run(self, saved: Orders | None) -> Translation:
        inputs = [self.builder.name("a") for _ in self.placeholders]
        bindings = self._inputs(dict(zip(self.placeholders, inputs, strict=True)), saved or {})
        memory_of = self.builder.memory_of
        # A hook on saved tensors may hand them back in any layout.
        unchecked = [] if saved is None else [*memory_of.values()]
        for node in self.nodes[:-1]:
            if node.op == "get_attr":
                name = self.builder.name("attribute")
                self.constants[name] = operator.attrgetter(str(node.target))(self.module)
                self.values[node] = self.builder.existing(self.constants[name], name)
            elif node.op != "placeholder":
                self.values[node] = self._node(node)
        moved = self._saved_in_other_layouts()
        outputs = [moved.get(result) or self._for_eager(result) for result in leaves(self.nodes[-1].args)]
        signature = GraphSignature(inputs, returned_count(self.nodes[-1]), bindings, unchecked, self.constants)
        graph = Graph(signature, self.builder.items, memory_of, self._write_backs(), outputs)
        orders = {node.name: stride_order(operand.strides) for node, operand in moved.items()}
        return Translation(graph, self.values, self.refusals, orders, self.bodies)

    def _inputs(self, names: dict[fx.Node, str], orders: Orders) -> list[Define]:
        """Returns the assignments that give sizes their values."""
        sizes = self.builder.sizes
        examples: dict[fx.Node, Any] = {node: node.meta.get("val") for node in names}
        bindings = [binding for node, name in names.items() for binding in sizes.bind(examples[node], Ref(name))]
        for node, example in examples.items():
            if isinstance(example, torch.Tensor) and example.layout == torch.strided and not example.is_nested:
                bindings += sizes.bind_tensor(example, Ref(names[node]), as_traced=node.name not in orders)
        sizes.unify()
        for node, example in examples.items():
            if isinstance(example, torch.SymInt):
                self.values[node] = sizes.extent(example)
            else:
                strides = dense_strides(sizes.shape(example.shape), orders[node.name]) if node.name in orders else None
                self.values[node] = self.builder.existing(example, names[node], strides)
        return bindings

    def _saved_in_other_layouts(self) -> dict[fx.Node, Operand]:
        """Give memory to the tensors for the backward pass that are better off without their traced strides."""
        builder, moved = self.builder, {}
        free = [node for node in only_saved(self.nodes[-1]) if node not in self.escaping]
        natural = natural_strides(builder) if free else {}
        for node in free:
            if isinstance(view := self.values[node], Computed | Stored) and is_dense(view.shape, natural[view]):
                example = builder.examples[view]
                if not same_strides(view.shape, natural[view], builder.sizes.shape(example.stride())):
                    moved[node] = Operand(builder.assign_buffer(view, natural[view], example.device))
        return moved

    def _node(self, node: fx.Node) -> Any:
        example: Any = node.meta.get("val")
        args: Any = node.args
        if node.target is operator.getitem and isinstance(items := self.values[args[0]], list | tuple):
            return items[args[1]]
        if node.target is aten.copy_.default:
            return self._mutation(node)
        if isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable:
            raise Rejected(f"{node.target} changes a tensor in a way that is not supported")
        if self.freezer.holds(node) and not is_view(node):
            return self.freezer.once(node.target, node.args, node.kwargs, example)
        is_replaced = may_reach(node.target, self.overrides)
        is_product = node.target in GENERATED and not touches_complex(node) and not is_replaced
        try:
            if isinstance(example, torch.SymInt) and not reads_a_number(node):
                return self.builder.sizes.extent(example)
            if isinstance(node.target, torch._ops.HigherOrderOperator) and node.target.name() in CONTROL_FLOW:
                return self._control_flow(node, example)
            if is_replaced:
                raise Rejected("it may run a kernel that was registered through torch.library")
            if is_product:
                return self._generated(node, example)
            return self._lowered(node, example)
        except Rejected as refusal:
            is_chosen = node.target in GENERATED or isinstance(refusal, FasterInEager)
            expected = is_library(op_of(node)) or isinstance(refusal, FasterInEager)
            if any(isinstance(leaf, torch.Tensor) for leaf in leaves(example)) and not is_view(node):
                reason = "no kernel is generated for it" if expected and not is_chosen else str(refusal)
                self.refusals.append(Refusal(node, reason, "" if expected else refusal.advice, expected))
        value = best_form(self._site(node)) if is_product else None
        if value is not None:
            return self._from_library(node, example, value)
        args, kwargs = self._for_eager(node.args), self._for_eager(node.kwargs)
        may_alias = not returns_fresh_memory(node.target)
        return self.builder.call(node.target, args, kwargs, example, may_alias=may_alias, as_in_eager=True)

    def _control_flow(self, node: Any, example: Any) -> Any:
        """A body checks its operands as a backward graph does, since each pass of a loop may leave other strides."""
        modules = {
            arg: self.constants[self.values[arg].name]
            for arg in node.args
            if getattr(arg, "op", "") == "get_attr" and isinstance(self.values[arg], Opaque)
        }
        if any(node.kwargs.values()) or any(
            each.target is aten.copy_.default for x in modules.values() for each in x.graph.nodes
        ):
            raise Rejected("its body changes an operand", "return the new value instead")
        bodies = {
            arg: _Translator(x, self.context, frozenset(), self.forms, self).run({}) for arg, x in modules.items()
        }
        self.bodies += bodies.values()
        self.refusals += [refusal for body in bodies.values() for refusal in body.refusals]
        args = [
            bodies[arg].graph if isinstance(arg, fx.Node) and arg in bodies else self._for_eager(arg)
            for arg in node.args
        ]
        return self.builder.call(CONTROL_FLOW[node.target.name()], args, {}, example)

    def _site(self, node: fx.Node, device: torch.device | None = None) -> Site:
        device = device or node.all_input_nodes[0].meta["val"].device
        return Site(node, self.builder, self.freezer, self.escaping, device, self.values, self.context)

    def _generated(self, node: fx.Node, example: Any) -> Any:
        for tensor in leaves(example):
            if isinstance(tensor, torch.Tensor):
                self._admit(node, tensor)
        if self.forms is None:  # Else both ways are timed.
            check_lone_op(self._site(node))
        value = generated(self._site(node), self.forms)
        if any(isinstance(leaf, Stored) for leaf in leaves(value)):
            self.refusals.append(Refusal(node, "the library should be faster for some of its results", "", True))
        return self._from_library(node, example, value)

    def _from_library(self, node: fx.Node, example: Any, value: Any) -> Any:
        """A result stays as the library laid it out, unless an output needs eager's strides."""
        if isinstance(value, list):
            return [self._from_library(node, *pair) for pair in zip(example, value, strict=True)]
        if isinstance(value, Stored):
            traced = self.builder.sizes.shape(example.stride())
            if node not in self.escaping or same_strides(value.shape, self.builder.memory_of[value].strides, traced):
                return value
        return self._results(node, example, value)

    def _lowered(self, node: fx.Node, example: Any) -> Any:
        rule = rule_for(node.target, COMPLEX_RULES if touches_complex(node) else RULES)
        tensors = [leaf for leaf in leaves(example) if isinstance(leaf, torch.Tensor)]
        if rule is None or not tensors:
            raise Rejected("there is no rule for this op", "write it with the ops in the table of supported ops")
        device = tensors[0].device
        target = self.context.target(device)
        for tensor in tensors:
            self._admit(node, real_example(tensor) if is_complex(tensor) and tensor.layout == torch.strided else tensor)
        if any(tensor.device != device for tensor in tensors):
            raise Rejected("its results are on several devices")
        if node.target is aten.view.dtype and (node in self.escaping or self.sees_storage):
            raise Rejected("its rule makes a copy")

        def spec(example: Any) -> Any:
            if isinstance(example, list | tuple):
                return tuple(map(spec, example))
            if example is None:
                return None
            return Spec(self.builder.sizes.shape(example.shape), example.dtype, device, target, operand_format(node))

        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda arg: self._for_rule(arg, node, device))
        view = rule(spec(example), *args, **kwargs)
        check_dtypes(node)
        check_lone_op(self._site(node, device), view)
        return self._results(node, example, view)

    def _admit(self, node: fx.Node, tensor: torch.Tensor) -> None:
        if tensor.dtype not in NAMES:
            raise Rejected(f"{str(tensor.dtype).removeprefix('torch.')} is not supported", "use a real type")
        if tensor.layout != torch.strided or tensor.is_nested or node.kwargs.get("pin_memory"):
            raise Rejected("only dense tensors in ordinary memory are supported")
        if tensor.dim() > _MOST_RANK:
            raise Rejected(f"a rank above {_MOST_RANK} is not supported", "merge some dimensions")
        sizes = self.builder.sizes
        shape, strides = sizes.shape(tensor.shape), sizes.shape(tensor.stride())
        if (
            self.sees_storage
            and not is_view(node)
            and not (is_dense(shape, strides) and sizes.extent(tensor.storage_offset()) == 0)
        ):
            raise Rejected("as_strided may look at the memory around this result")

    def _for_rule(self, node: fx.Node, user: fx.Node, device: torch.device) -> Any:
        value = self.values[node]
        is_float = isinstance(node.meta.get("val"), torch.SymFloat)
        if is_float and packet_of(user) in _TAKE_FLOATS and node in user.args[:2] and user.meta["val"].dtype in _EXACT:
            return self._by_value(value, torch.float64)
        example: Any = node.meta.get("val")
        if is_complex(example):
            if example.device != device:
                raise Rejected("it moves data between devices", "create the tensor on the device that uses it")
            return self.complexes.for_rule(value, example)
        if (
            isinstance(value, Opaque)
            and getattr(example, "is_neg", bool)()
            and not is_view(user)
            and example.device == device
        ):
            return self.complexes.negated(value, example)
        for leaf in leaves(value):
            if isinstance(leaf, Opaque):
                raise Rejected(leaf.reason)
            if isinstance(leaf, View) and leaf.dtype not in NAMES:
                raise Rejected(f"{str(leaf.dtype).removeprefix('torch.')} is not supported", "use a real type")
        if not isinstance(value, View) or self.builder.examples[value].device == device:
            return value
        if value.rank or self.builder.examples[value].device.type != "cpu":
            raise Rejected("it moves data between devices", "create the tensor on the device that uses it")
        return self._by_value(self.builder.as_traced(value), value.dtype)

    def _by_value(self, scalar: Any, dtype: torch.dtype) -> View:
        """A number known only at run time, passed to kernels as the bits of a size."""
        variable = self.builder.call(scalar_bits, [scalar], {}, 0, may_alias=False)
        bits = iota(Size(sympy.Symbol(variable.name, integer=True), None, 1024))
        value = (bitcast(bits, torch.float64) if dtype.is_floating_point else bits).to(dtype)
        return HostScalar((), dtype, lambda _: value)

    def _results(self, node: fx.Node, example: Any, view: Any) -> Any:
        """Tie what a rule returned to the traced tensors. Only a view op's result may share its operand's memory."""
        if not isinstance(example, list | tuple):
            return self._result(node, example, view, node in self.escaping)
        escaping = {user.args[1] for user in node.users if user in self.escaping}
        return [self._result(node, *pair, n in escaping) for n, pair in enumerate(zip(example, view, strict=True))]

    def _result(self, node: fx.Node, example: Any, view: Any, escapes: bool) -> Any:
        builder, shares = self.builder, is_view(node) and node.target is not aten.view.dtype
        if example is None or view is None:
            return None
        if isinstance(view, Complex):
            return Complex(self._result(node, real_example(example), view.pairs, escapes), view.conjugated)
        assert view.dtype == example.dtype and view.rank == example.dim(), f"the rule for {node.target} gave {view}"
        shape = builder.sizes.shape(example.shape)
        if shares:
            view = shortened(view.reindexed(shape, lambda i: i))
            assert base_of(view) in builder.examples, f"the rule for {node.target} did not give a view"
        elif view in builder.examples or not isinstance(view, Computed | Assembled) or view.shape != shape:
            view = Computed(shape, view.dtype, view.__getitem__)
        if isinstance(view, Computed) and 0 not in shape:
            assert view.element.dtype == view.dtype  # A refusal inside the rule comes now, not during fusion.
        builder.examples[view] = example
        if not shares:
            builder.items.append(view)
            if escapes:
                builder.as_traced(view)
        return view

    def _for_eager(self, tree: Any) -> Any:
        def operand(value: Any) -> Any:
            if isinstance(value, fx.Node):
                return operand(self.values[value])
            if isinstance(value, list | tuple):
                return (list if isinstance(value, list) else tuple)(map(operand, value))
            if isinstance(value, dict):
                return {key: operand(item) for key, item in value.items()}
            if isinstance(value, Complex):
                return self.complexes.for_eager(value)
            return self.builder.as_traced(value) if isinstance(value, View) else value

        return operand(tree)

    def _mutation(self, node: fx.Node) -> Any:
        """AOTAutograd ends a graph with one `copy_` for each input that it changes."""
        target, source = (self.values[arg] for arg in node.args[:2])  # type: ignore[index]
        builder = self.builder
        examples: list[Any] = [arg.meta.get("val") for arg in node.args[:2]]  # type: ignore[union-attr]
        if all(map(is_complex, examples)):
            old, new = map(self.complexes.for_rule, (target, source), examples)
            target, source = old.pairs, new.pairs
            if old.conjugated != new.conjugated:
                flipped = complex_view(new.shape, examples[1].dtype, Complex(source, True).__getitem__)
                source = self._result(node, examples[1], flipped, False).pairs
        elif is_complex(examples[0]):
            raise Rejected("it changes an input of a type that is not supported")
        elif isinstance(target, Opaque) or target.dtype not in NAMES:  # No kernel reads it, so eager may change it now.
            builder.call(node.target, self._for_eager(node.args), {}, None)
            return target
        if not (isinstance(source, View) and target in builder.memory_of):
            raise Rejected("it changes an input of a kind that is not supported")
        memory = builder.memory_of[target]
        if source.dtype != target.dtype or builder.examples[source].device != memory.device:
            raise Rejected("it changes an input of a type that is not supported")
        self.context.target(memory.device)  # Refuses a device that has none.
        strides = (
            memory.strides
            if is_dense(memory.shape, memory.strides)
            else dense_strides(memory.shape, stride_order(memory.strides))
        )
        if not isinstance(source, Computed | Assembled) or source.shape != target.shape:
            builder.items.append(source := copy_of(source.broadcast(target.shape)))
        builder.assign_buffer(source, strides, memory.device)  # All new values exist before any input changes.
        self.mutations.append((target, source))
        return self.values[node.args[0]]  # type: ignore[index]

    def _write_backs(self) -> list[View]:
        views: list[View] = []
        for target, source in self.mutations:
            views.append(copy_of(source))
            self.builder.memory_of[views[-1]] = self.builder.memory_of[target]
            self.builder.items.append(views[-1])
        return views
