"""What a kernel or a nest means, in numpy: the reference that passes and primitives are held to.

A loop whose iterations are independent is one dimension of the arrays. An access out of bounds raises IndexError.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from torch_backend._ir.dtypes import wide
from torch_backend._ir.expr import (
    Apply,
    Bucketed,
    Buffer,
    Cases,
    Check,
    Const,
    Iota,
    Load,
    Order,
    Reduce,
    Rotated,
    identity,
)
from torch_backend._ir.kernel import Kernel, Store
from torch_backend._ir.loops import (
    Allocate,
    Assign,
    Barrier,
    Block,
    For,
    If,
    Kind,
    Microkernel,
    Statement,
    nest_of,
    stores_in,
)
from torch_backend._ir.products import Dot
from torch_backend._ops.narrow import rotated
from torch_backend._symbolic.index import Axis, Div, Lookup, Pick, Size, Sum
from torch_backend._symbolic.node import find

_ALIASES = {"sub": "subtract", "mul": "multiply", "div": "divide", "neg": "negative", "round": "rint", "pow": "power"}
_ALIASES |= {"min": "minimum", "max": "maximum", "eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal"}
_ALIASES |= {"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "not": "invert", "rem": "fmod"}
_ALIASES |= {"shl": "left_shift", "shr": "right_shift"}
_ALIASES |= {name: f"arc{name[1:]}" for name in "asin acos atan atan2 asinh acosh atanh".split()}
_UNSET = 77  # In a local buffer, so that a read before the first store shows.
_OTHERS: dict[str, Any] = {
    "fma": lambda a, b, c: np.longdouble(a) * b + c,
    "quot": lambda a, b: (a - np.fmod(a, b)) // b,
    **{name: lambda a, name=name: getattr(torch.tensor(a), name)().numpy() for name in ("erf", "erfc", "lgamma")},
}


def interpret(code: Kernel | Statement, buffers: Mapping[Buffer, np.ndarray], sizes: Mapping[Size, int]) -> None:
    """Run it on flat arrays, as `to_array` makes them, changing those that it stores to."""
    with np.errstate(all="ignore"):
        _Scope(dict(buffers), dict(sizes), (), np.True_).run(nest_of(code) if isinstance(code, Kernel) else code)


def evaluate(index: Any, axes: Sequence[Axis], sizes: Mapping[Size, int]) -> np.ndarray:
    """An index at every point of `axes`, with a dimension for each."""
    scope = _Scope({}, dict(sizes), (), np.True_).over(axes)
    return np.broadcast_to(scope[index], scope.shape).T


def to_array(tensor: torch.Tensor) -> np.ndarray:
    """A copy with narrow types widened, as kernels hold them."""
    return tensor.to(wide(tensor.dtype), copy=True).numpy()


def _converted(values: Any, dtype: torch.dtype) -> np.ndarray:
    return to_array(torch.from_numpy(np.array(values)).to(dtype))


def _function(op: str) -> Any:
    return _OTHERS.get(op) or getattr(np, _ALIASES.get(op, op))


class _Scope:
    """Values at all the points of some loops, of which those in `used` matter. Inner loops come first in `shape`,
    so that outer values broadcast. A local buffer's first dimension is its index, and the rest are the outer axes."""

    def __init__(self, memory: dict[Buffer, Any], bound: dict[Any, Any], shape: tuple[int, ...], used: Any) -> None:
        self.outer: tuple[_Scope, Sequence[Axis]] | None = None  # With the axes that a reduction adds to it.
        self.memory, self.bound, self.shape, self.used = memory, bound, shape, np.broadcast_to(used, shape)
        self.known = dict(bound)

    def over(self, axes: Sequence[Axis]) -> _Scope:
        bound, shape = dict(self.bound), self.shape
        for axis in axes:
            bound[axis] = np.arange(self[axis.start], self[axis.stop]).reshape(-1, *[1] * len(shape))
            shape = (len(bound[axis]), *shape)
        inner = _Scope(self.memory, bound, shape, self.used)
        inner.outer = self, axes
        return inner

    def where(self, condition: Any) -> _Scope:
        return _Scope(self.memory, self.bound, self.shape, self.used & condition)

    def __getitem__(self, x: Any) -> Any:
        if isinstance(x, int):
            return x
        if x not in self.known:
            self.known[x] = self._compute(x)
        return self.known[x]

    def _compute(self, x: Any) -> Any:
        match x:
            case Sum():
                return sum(factor * math.prod(self[atom] for atom in atoms) for atoms, factor in x.terms)
            case Div():
                return self[x.dividend] // max(self[x.divisor], 1)
            case Pick():
                return np.where(self[x.condition] >= 0, self[x.then], self[x.otherwise])[()]
            case Lookup():
                return self[x.value].astype(np.int64)
            case Const():
                return to_array(torch.tensor(x.value, dtype=x.dtype))
            case Iota():
                return _converted(self[x.index], x.dtype)
            case Load():
                values = np.zeros(self.shape, self.memory[x.buffer].dtype)
                values[self.used] = self.memory[x.buffer][self._places(x.buffer, x.index)]
                return values
            case Cases():
                holds = np.asarray(self[x.condition] >= 0)
                return np.where(holds, self.where(holds)[x.then], self.where(~holds)[x.otherwise])
            case Check():
                if (bad := self.used & ~self[x.ok]).any():
                    details = (np.broadcast_to(self[detail], self.shape)[bad][0] for detail in x.details)
                    raise x.failure.kind(x.failure.message.format(*details))
                return self[x.value]
            case Dot():
                return self[x.meaning]
            case Reduce() if self.outer and x.axes.isdisjoint(self.outer[1]) and self.used.size:
                return self.outer[0][x]  # Or a row's mean would be found again for each of its elements.
            case Order():
                inner = self.over(x.over)
                order = np.broadcast_to(inner[x.value], inner.shape).argsort(0, kind="stable")
                places = np.broadcast_to(self[x.upto], self.shape)[None].clip(0, len(order) - 1)
                return np.take_along_axis(order, places, 0)[0].astype(self[identity("add", x.dtype)].dtype)
            case Bucketed():
                inner, first = self.over(x.over), int(x.op) + 1
                keys = np.broadcast_to(inner[x.value], inner.shape)
                starts = np.stack([first + (keys < key).sum(0) for key in range(first)])
                row = np.concatenate([starts, keys.argsort(0, kind="stable")]).astype(keys.dtype)
                places = np.broadcast_to(self[x.upto], self.shape)[None].clip(0, len(row) - 1)
                return np.take_along_axis(row, places, 0)[0]
            case Rotated():
                inner = self.over(x.over)
                rows = torch.from_numpy(np.array(np.broadcast_to(inner[x.value], inner.shape))).movedim(0, -1)
                places = np.broadcast_to(self[x.upto], self.shape)[..., None].clip(0, rows.shape[-1] - 1)
                return np.take_along_axis(rotated(rows, int(x.op)).numpy(), places, -1)[..., 0]
            case Reduce():
                return self._reduce(x)
        assert isinstance(x, Apply), f"{x} has no value here"
        args, kind = [self[arg] for arg in x.args], to_array(torch.empty(0, dtype=x.dtype)).dtype
        if x.op == "cast":
            return _converted(args[0], x.dtype)
        return args[0].view(kind) if x.op == "bitcast" else np.asarray(_function(x.op)(*args)).astype(kind)

    def _reduce(self, x: Reduce) -> Any:
        inner = self.over(x.over)
        if x.upto is not None:
            inner = inner.where(inner[x.over[0]] <= self[x.upto])
        start = self[identity(x.op, x.dtype)]
        values = np.where(inner.used, inner[x.value], start)
        return _function(x.op).reduce(values, tuple(range(len(x.over))), values.dtype, initial=start)

    def _places(self, buffer: Buffer, index: Any) -> tuple[np.ndarray, ...]:
        array = self.memory[buffer]
        coordinates = (self[index], *np.indices(array.shape[1:], sparse=True))
        places = tuple(np.broadcast_to(coordinate, self.shape)[self.used] for coordinate in coordinates)
        if ((places[0] < 0) | (places[0] >= len(array))).any():
            raise IndexError(f"{buffer}[{index}] is out of bounds")
        return places

    def run(self, statement: Statement) -> None:
        match statement:
            case _ if not self.used.any():
                return
            case Block(parts):
                for part in parts:
                    self.run(part)
            case Microkernel(body=body):
                self.run(body)
            case For():
                self._loop(statement)
            case If(condition, then, otherwise):
                value = np.asarray(self.where(True)[condition])
                holds = value if value.dtype == np.bool_ else value >= 0
                self.where(holds).run(then)
                self.where(~holds).run(otherwise)
            case Allocate(buffer, _, body):
                unset = to_array(torch.tensor(_UNSET).to(buffer.dtype))
                memory = self.memory | {buffer: np.full((self[buffer.length], *self.shape), unset)}
                _Scope(memory, self.bound, self.shape, self.used).run(body)
            case Assign(stores):
                now = self.where(True)  # Knows no value from before the last store.
                for store, places, values in [(s, now._places(s.buffer, s.index), now[s.value]) for s in stores]:
                    self._store(store, places, np.broadcast_to(values, self.shape)[self.used])

    def _loop(self, loop: For) -> None:
        start, stop = self[loop.start], self[loop.stop]
        count = max(int(np.broadcast_to(stop - start, self.shape)[self.used].max()), 0)
        assert count <= self[loop.longest] or not count, f"the loop over {loop.axis} is longer than it says"
        lockstep = loop.kind is Kind.GPU_THREAD and find(Barrier, loop)  # Only then do threads meet at each barrier.
        at_once = lockstep or (loop.kind is not Kind.ROUND and _is_independent(loop))
        shape = (count, *self.shape) if at_once else self.shape
        for step in [np.arange(count).reshape(-1, *[1] * len(self.shape))] if at_once else range(count):
            bound = self.bound | {loop.axis: start + step}
            _Scope(self.memory, bound, shape, self.used & (start + step < stop)).run(loop.body)

    def _store(self, store: Store, places: tuple[np.ndarray, ...], values: np.ndarray) -> None:
        array = self.memory[store.buffer]
        if store.combine is None:
            array[places] = values
        else:
            precise = array.astype(np.float64) if store.buffer.dtype.is_floating_point else array
            _function(store.combine).at(precise, places, values)
            array[...] = precise


def _is_independent(loop: For) -> bool:
    """Whether no iteration can read what another stores, nor choose by data to store where another does."""
    stores = stores_in(loop)
    own = {allocation.buffer for allocation in find(Allocate, loop)}
    carried = {store.buffer for store in stores if store.buffer.length is not None} - own
    scatters = any(not isinstance(store.index, int) and store.index.reads for store in stores)
    return not scatters and carried.isdisjoint(load.buffer for load in find(Load, loop))
