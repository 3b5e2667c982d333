"""Collects the views and eager calls of one graph, and gives a view memory when eager needs to see it."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from torch_backend._ir.expr import Buffer
from torch_backend._ir.graph import EagerCall, Memory, Opaque, Operand
from torch_backend._ir.program import Define, Ref
from torch_backend._ir.view import Computed, Read, Reindexed, Stored, View
from torch_backend._lower.sizes import Sizes
from torch_backend._symbolic.index import dot
from torch_backend._symbolic.layout import Shape, dense_strides, is_dense, linear_form, same_strides, stride_order
from torch_backend.errors import Rejected


def base_of(view: View) -> View:
    while isinstance(view, Reindexed):
        view = view.source
    return view


def copy_of(view: View) -> Computed:
    return Computed(view.shape, view.dtype, view.__getitem__)


class Builder:
    """`examples` has the fake tensor that each view of an FX node was traced as. No name is also one of `outer`'s."""

    def __init__(self, outer: "Builder | None" = None) -> None:
        self.sizes = Sizes()
        self.items: list[View | EagerCall] = []
        self.memory_of: dict[View, Memory] = {}
        self.examples: dict[View, torch.Tensor] = {}
        self._copies: dict[tuple[View, Shape], View] = {}
        self._numbers: Iterator[int] = outer._numbers if outer else itertools.count(1)

    def name(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def existing(self, example: Any, name: str, strides: Shape | None = None) -> Any:
        """What stands for a value that Python holds in `name`."""
        if not isinstance(example, torch.Tensor):
            return Opaque(name)
        if example.layout != torch.strided or example.is_nested or example.is_quantized or example.is_mkldnn:
            return Opaque(name, "only dense tensors are supported")
        if example.is_neg() or example.is_conj() or example._is_zerotensor():
            return Opaque(name, "a negated or conjugated view is resolved by eager")
        if type(example).__name__ not in ("FakeTensor", "Tensor", "Parameter"):
            return Opaque(name, f"the tensor subclass {type(example).__name__} is not supported")
        try:
            shape, strides = self.sizes.shape(example.shape), strides or self.sizes.shape(example.stride())
        except Rejected as refusal:
            return Opaque(name, str(refusal))
        view = Stored(shape, example.dtype)
        self.memory_of[view] = Memory(Buffer(name, view.dtype, None), shape, strides, example.device)
        self.examples[view] = example
        self.items.append(view)
        return view

    def call(self, target: Any, args: Any, kwargs: Any, example: Any, strides: Any = None, **traits: Any) -> Any:
        """Add an eager call. Returns its value, shaped like `example`; `strides`, shaped alike, override the traced."""
        call = EagerCall(self.name("t"), target, tuple(args), kwargs, **traits)
        self.items.append(call)

        def unpack(example: Any, items: tuple[int, ...], strides: Any) -> Any:
            source, name = Ref(call.name, items), "_".join(map(str, (call.name, *items)))
            if isinstance(example, list | tuple):
                call.assumptions.append((Ref(call.name, items, "len"), len(example)))
                each = zip(example, strides or [None] * len(example), strict=True)
                return [unpack(e, (*items, n), s) for n, (e, s) in enumerate(each)]
            if isinstance(example, torch.Tensor) and example.layout == torch.strided and not example.is_nested:
                call.bindings += self.sizes.bind_tensor(example, source, as_traced=not strides)
            binding = self.sizes.bind(example, source)
            call.bindings += binding
            if isinstance(example, torch.SymInt) and not binding:
                call.assumptions.append((source, self.sizes.extent(example)))
            value = self.existing(example, name, strides)
            if isinstance(value, View):
                call.results.append((source, self.memory_of[value]))
            elif items:
                call.bindings.append(Define(name, source))
            return self.sizes.extent(example) if isinstance(example, torch.SymInt) else value

        return unpack(example, (), strides)

    def assign_buffer(self, view: View, strides: Shape, device: torch.device) -> Memory:
        """The view's memory, with these strides unless it has some already."""
        if view not in self.memory_of:
            self.memory_of[view] = Memory(Buffer(self.name("b"), view.dtype, None), view.shape, strides, device)
        return self.memory_of[view]

    def as_traced(self, view: View) -> Operand:
        """The view with the strides that eager gives it, sharing memory with its base as in eager."""
        example, base = self.examples[view], base_of(view)
        strides, base_strides = self.sizes.shape(example.stride()), self.sizes.shape(self.examples[base].stride())
        expanded = any(stride == 0 and n != 1 for n, stride in zip(base.shape, base_strides, strict=True))
        if expanded and not isinstance(base, Stored):  # Tracing says so of some results that are dense in eager.
            self.assign_buffer(base, dense_strides(base.shape), example.device)
            return self.as_strided(view) or self.with_strides(view, dense_strides(view.shape))
        if base not in self.memory_of or same_strides(base.shape, self.memory_of[base].strides, base_strides):
            memory = self.assign_buffer(base, base_strides, example.device)
            if view is base:
                return memory.seen_as(view.shape, strides, 0)
            offset = self.sizes.extent(example.storage_offset() - self.examples[base].storage_offset())
            return Operand(memory, (view.shape, strides, offset))
        return self.with_strides(
            view, strides if is_dense(view.shape, strides) else dense_strides(view.shape, stride_order(strides))
        )

    def as_strided(self, view: View) -> Operand | None:
        """The view as strides over its base, if that has memory and strides can express it."""
        read = view[view.own_indices]
        assert isinstance(read, Read)
        memory = self.memory_of.get(read.view)
        form = memory and linear_form(dot(read.indices, memory.strides), view.own_indices)
        return memory.seen_as(view.shape, *form) if memory and form else None

    def with_strides(self, view: View, strides: Shape) -> Operand:
        """The view with the given dense strides: in its base's memory if that has or can get them, or else a copy."""
        device, base = self.examples[view].device, base_of(view)
        found = self.as_strided(view)
        if found is None and base not in self.memory_of and base.numel == view.numel:
            self._choose_base_strides(view, strides, device)
            found = self.as_strided(view)
        if found and same_strides(view.shape, found.strides, strides):
            return found.memory.seen_as(view.shape, strides, found.offset)
        if (view, strides) not in self._copies:
            self.items.append(self._copies.setdefault((view, strides), copy_of(view)))
        return Operand(self.assign_buffer(self._copies[view, strides], strides, device))

    def laid_out(self, view: View, strides: Shape) -> View:
        """As `with_strides`, for a kernel to read."""
        self.with_strides(view, strides)
        return self._copies.get((view, strides), view)

    def _choose_base_strides(self, view: View, strides: Shape, device: torch.device) -> None:
        """Give the base a buffer in an order, if there is one, in which `view` has `strides`."""
        read: Any = view[view.own_indices]
        base, wanted = read.view, dot(view.own_indices, strides)
        steps = {index: stride for index, stride in zip(view.own_indices, strides, strict=True) if index != 0}
        permuted = [steps.get(index, 1) for index in read.indices]
        for order in (stride_order(permuted), range(base.rank)):
            if dot(read.indices, dense_strides(base.shape, order)) == wanted:
                self.assign_buffer(base, strides if base is view else dense_strides(base.shape, order), device)
                return
