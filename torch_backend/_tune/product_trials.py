"""Time a product in each form that lowering can give it, the library's included, on a graph of its own.

Where kernels stand before or after the product, a negation stands in for them. A generated product may absorb it.
"""

import functools
import operator
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from torch_backend._choices import Picks
from torch_backend._ir.view import Stored, View
from torch_backend._lower.builder import base_of
from torch_backend._lower.library.site import Site
from torch_backend._lower.products.attend import is_beside_softmax
from torch_backend._lower.table import aten
from torch_backend._observe import progress
from torch_backend._runtime.script import Run
from torch_backend._symbolic.index import hint
from torch_backend._symbolic.layout import dense_strides
from torch_backend._target import CpuTarget
from torch_backend._tune.operands import filled, in_turns, span
from torch_backend._tune.search import Timed, best_picks, runs_here, trial_key

Builder = Callable[[], Run]
# From a graph and its frozen inputs, a text that tells the generated code apart, and what builds it.
Compiler = Callable[[fx.GraphModule, frozenset[int]], tuple[str, Builder]]


def measured_form(compiler: Compiler, deadline: float, site: Site) -> Picks:
    if site.device.type != "cpu" or not runs_here(target := site.target) or is_beside_softmax(site.node):
        return {}
    if not all(isinstance(site.values[node], View) for node in site.node.all_input_nodes):
        return {}
    progress.doing(f"tuning {site.node.name}")
    return best_picks(_ProductTrial(compiler, site, target), deadline)


class _ProductTrial:
    margin = 0.93  # Its real neighbours may like another form less than the stand-ins do.

    def __init__(self, compiler: Compiler, site: Site, target: CpuTarget) -> None:
        self._compiler, self._site, self._target = compiler, site, target
        node = site.node
        self._layouts = {each: self._layout(each) for each in node.all_input_nodes}
        self._frozen = frozenset(n for n, each in enumerate(self._layouts) if site.freezer.holds(each))
        self._computed = [
            each
            for each in self._layouts
            if not site.freezer.holds(each) and not isinstance(base_of(site.values[each]), Stored)
        ]
        inputs = [site.values[each] for each in node.graph.find_nodes(op="placeholder")]
        self._graph_bytes = sum(hint(x.numel) * x.dtype.itemsize for x in inputs if isinstance(x, View))
        self.title = f"{node.target} of {[shape for shape, _, _ in self._layouts.values()]}"
        arguments = fx.node.map_arg((node.args, node.kwargs), lambda x: (self._layouts[x], x in self._computed))
        around = sorted(self._frozen), site.feeds_a_kernel, site.context.options.winograd, site.has_onednn, self._used()
        self.key = trial_key(target, node.target, arguments, around, self._graph_bytes.bit_length())

    def _layout(self, node: fx.Node) -> tuple[list[int], list[int], torch.dtype]:
        """Where a kernel is still to write a convolution's operand, it will do so channels last."""
        builder, view = self._site.builder, self._site.values[node]
        if operand := builder.as_strided(view):
            strides = operand.strides
        elif view.rank == 4 and self._site.node.target in (aten.convolution.default, aten.convolution_backward.default):
            strides = dense_strides(view.shape, (0, 2, 3, 1))
        else:
            strides = builder.sizes.shape(node.meta["val"].stride())
        return [*map(hint, view.shape)], [*map(hint, strides)], view.dtype

    def _used(self) -> list[Any]:
        """Which results are read, if there are several."""
        return [user.args[1] for user in self._site.node.users if user.target is operator.getitem and user.users]

    @functools.cached_property
    def _tensors(self) -> list[torch.Tensor]:
        layouts = self._layouts.values()
        return [filled(span(shape, strides), dtype).as_strided(shape, strides) for shape, strides, dtype in layouts]

    @functools.cached_property
    def _excerpt(self) -> fx.GraphModule:
        graph, node = fx.Graph(), self._site.node

        def call(target: Any, args: Any, kwargs: Any = {}) -> fx.Node:  # noqa: B006 - it is only read.
            new = graph.call_function(target, args, kwargs)
            args, kwargs = fx.node.map_arg((args, kwargs), lambda x: x.meta["val"])
            new.meta["val"] = target(*args, **kwargs)
            return new

        copies = {each: graph.placeholder(each.name) for each in self._layouts}
        for copy, tensor in zip(copies.values(), self._tensors, strict=True):
            copy.meta["val"] = tensor
        copies |= {each: call(aten.neg.default, (copies[each],)) for each in self._computed}
        result = call(node.target, *fx.node.map_arg((node.args, node.kwargs), copies.__getitem__))
        results = [call(operator.getitem, (result, n)) for n in self._used()] or [result]
        tensors = [x for x in results if isinstance(x.meta["val"], torch.Tensor)]
        graph.output([call(aten.neg.default, (x,)) if self._site.feeds_a_kernel else x for x in tensors])
        return fx.GraphModule({}, graph)

    @functools.cached_property
    def _turns(self) -> Any:
        far = [each not in self._computed for each in self._layouts]
        return in_turns(self._tensors, far, self._graph_bytes, self._target)

    def make(self) -> tuple[str, Builder]:
        return self._compiler(self._excerpt, self._frozen)

    def prepare(self, made: Sequence[Builder]) -> list[Timed]:
        runs = [build() for build in made]
        first = next(self._turns)
        while True:  # Each copy of a frozen weight is packed in its first run.
            tensors = next(self._turns)
            for run in runs:
                run(list(tensors))
            if tensors is first:
                return [functools.partial(self._time, run) for run in runs]

    def _time(self, run: Run) -> float:
        tensors = list(next(self._turns))
        start = time.perf_counter()
        run(tensors)
        return time.perf_counter() - start
