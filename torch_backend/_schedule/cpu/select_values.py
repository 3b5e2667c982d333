"""Instruction selection for values and indices.

A vector load becomes contiguous, broadcast, masked, strided with shuffles, windowed with permutes, or gathered.
"""

from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from torch_backend._ir.dtypes import wide
from torch_backend._ir.expr import Apply, Buffer, Cases, Check, Const, Expr, Failure, Iota, Load, const
from torch_backend._ir.kernel import Store
from torch_backend._ir.loops import For
from torch_backend._ir.machine import ON, Address, Cast, Checked, Choice, Masked, Operator, call, inline, template
from torch_backend._schedule.accesses import SHORT, unconditional
from torch_backend._schedule.cpu.rounding import has_short_nans, is_rounded, is_small_quotient
from torch_backend._schedule.cpu.rows import neighbours
from torch_backend._schedule.cpu.shared_values import ALWAYS, shared_values
from torch_backend._schedule.cpu.tuning import TUNING
from torch_backend._symbolic.index import (
    Axis,
    Div,
    Index,
    Ix,
    Lookup,
    Pick,
    Sum,
    grouped,
    hint,
    product,
    terms_of,
    total,
)
from torch_backend._symbolic.node import Node, find
from torch_backend._symbolic.ranges import bounds

_RAMP = inline("ramp")


class VectorValues:
    """Values as vectors along the axis of `loop`, or outside a vector loop, in one lane.

    `on` gives the active lanes, and `masked` says that it is a mask rather than a count. Each lane has its own copy
    of the buffers in `tiles`.
    """

    def __init__(self, failures: Sequence[Failure]) -> None:
        self.failures = failures
        self.loop: For | None = None
        self.on: Any = 1
        self.masked = False
        self.known: ChainMap[Any, Any] = ChainMap()
        self.tiles: set[Buffer] = set()
        self._unzipped: dict[Load, tuple[int, int]] = {}
        self._in_words: dict[Load, int] = {}
        self._in_pairs: dict[Load, int] = {}

    @contextmanager
    def scope(self, mask: Node | None = None) -> Iterator[None]:
        """What is selected inside is forgotten after it, since it may hold only in some lanes or until a store."""
        saved = self.known, self.loop, self.on, self.masked
        self.known = self.known.new_child()
        if mask is not None:
            self.on, self.masked = Masked(self.on, mask), True
        yield
        self.known, self.loop, self.on, self.masked = saved

    @contextmanager
    def sharing(self, roots: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
        """For selecting `roots` and nothing else. It gives what must be computed before them."""
        shared = shared_values(roots, self.known)
        guards = [guard for guard in shared.values() if guard != ALWAYS]
        first = [self._holds(guard) if self._varies(guard) else self.scalar(guard) for guard in guards]
        partial = []
        for x, guard in reversed(shared.items()):
            if guard != ALWAYS and x not in self.known:
                self.known[x] = self._cases(guard, x, const(0, x.dtype))
                partial.append(x)
            first.append(self.value(x))
        yield tuple(first)
        for x in partial:
            del self.known[x]

    def enter(self, loop: For) -> None:
        self.loop, self.on = loop, ON

    def note_neighbours(self, stores: Sequence[Store]) -> None:
        """Strided loads of adjacent elements share their registers. Each gets its position, and their count."""
        loads = [node for node in unconditional(stores) if isinstance(node, Load)]
        runs = [run for run in neighbours(loads, self.loop.axis) if len(run) > 1] if self.loop else []
        self._unzipped = {x: (x.index - run[0].index, run[-1].index - run[0].index + 1) for run in runs for x in run}

    def note_words(self, stores: Sequence[Store]) -> None:
        """Bytes after one lookup, such as a filter's taps, are gathered four at a time. Each gets its place of four."""
        families: dict[tuple[Buffer, Ix], dict[int, Load]] = {}
        for x in unconditional(stores) if self.loop else ():
            if isinstance(x, Load) and x.dtype == torch.uint8 and any(map(self._varies, find(Lookup, x.index))):
                offset = dict(terms_of(x.index)).get((), 0)
                families.setdefault((x.buffer, x.index - offset), {})[offset] = x
        self._in_words = {
            x: offset - min(offset - (offset - min(family)) % 4, max(family) - 3)  # No word goes past the last byte.
            for family in families.values()
            if len(family) >= 4
            for offset, x in family.items()
        }

    def note_pairs(self, stores: Sequence[Store]) -> None:
        """Adjacent floats at an index from data are gathered as one 64-bit word. Each gets its place of two."""
        floats = [x for x in unconditional(stores) if self.loop and isinstance(x, Load) and x.dtype == torch.float32]
        gathered = {x for x in floats if any(not at.ordered and self._varies(at) for at in find(Lookup, x.index))}
        pairs = [(x, after) for x in floats if x in gathered and (after := Load(x.buffer, x.index + 1)) in gathered]
        self._in_pairs = {x: place for pair in pairs for place, x in enumerate(pair)}

    def _varies(self, x: Ix) -> bool:
        if isinstance(x, int | Sum):
            return isinstance(x, Sum) and any(map(self._varies, x.children))
        if self.tiles and x.reads and not self.tiles.isdisjoint(find(Buffer, x)):
            return True
        # Under a mask the first lane may be inactive, so an index read from memory cannot be taken from it.
        return bool(self.loop and self.loop.axis in x.axes) or (self.masked and x.reads and x not in self.known)

    def scalar(self, x: Any) -> Any:
        """An index at the vector's first lane."""
        if not isinstance(x, Index) or not x.reads:
            return x
        if x not in self.known:
            select: Any = self.value if isinstance(x, Lookup) else self.scalar
            self.known[x] = x.rebuilt([select(x.children[0]), *map(self.scalar, x.children[1:])])
        return self.known[x]

    def vector(self, x: Ix, dtype: torch.dtype) -> Node:
        """An index in every lane, as i32 or i64. Wrapping in between is harmless if the result fits."""
        if not self._varies(x):
            return _splat(Cast(dtype, self.scalar(x)), dtype)
        if (x, dtype) not in self.known:
            self.known[x, dtype] = self._vector_index(x, dtype)
        return self.known[x, dtype]

    def _vector_index(self, x: Any, dtype: torch.dtype) -> Node:
        if isinstance(x, Axis):
            return call("v_add", _splat(x, dtype), _converted(_RAMP, torch.int32, dtype))
        if isinstance(x, Lookup):
            return _converted(self.value(x.value), x.value.dtype, dtype)
        if isinstance(x, Pick):
            return call(
                "v_where", self._holds(x.condition), self.vector(x.then, dtype), self.vector(x.otherwise, dtype)
            )
        if isinstance(x, Div):
            own = _index_type(x.dividend, x.divisor)
            return _converted(
                call("v_floor_div", self.vector(x.dividend, own), self.vector(x.divisor, own)), own, dtype
            )
        fixed, moving = self._parts(x)
        result = self.vector(fixed, dtype)
        for atom, factor in moving:
            term = self.vector(atom, dtype)
            result = call("v_add", result, term if factor == 1 else call("v_mul", term, self.vector(factor, dtype)))
        return result

    def _holds(self, condition: Ix) -> Node:
        dtype = _index_type(condition)
        return call("v_le", _splat(0, dtype), self.vector(condition, dtype))

    def _parts(self, x: Ix) -> tuple[Ix, list[tuple[Any, Ix]]]:
        """What all lanes share, and each atom that differs between them with its factor."""
        fixed, moving = [], []
        for atoms, factor in grouped(x).items():
            atom = next((atom for atom in atoms if self._varies(atom)), None)
            if atom is None:
                fixed.append(factor * product(atoms))
            else:
                rest = list(atoms)
                rest.remove(atom)
                moving.append((atom, factor * product(rest)))
        return total(fixed), moving

    def pointer(self, buffer: Buffer, index: Ix) -> Address:
        return Address(buffer, self.scalar(index))

    def address(self, buffer: Buffer, index: Ix) -> tuple[Address, Any, Any]:
        """A pointer, how lanes lie from it (a stride, or a vector of offsets), and the offsets' scale."""
        fixed, moving = self._parts(index)
        match moving:
            case []:
                return self.pointer(buffer, index), 0, 0
            case [(atom, factor)] if not self._varies(factor):
                if isinstance(atom, Axis):
                    lanes = factor if isinstance(factor, int) else _RAMP
                    return self.pointer(buffer, index), lanes, self.scalar(factor)
                dtype = atom.value.dtype if isinstance(atom, Lookup) else _index_type(atom)
                return self.pointer(buffer, fixed), self.vector(atom, dtype), self.scalar(factor)
        return self.pointer(buffer, fixed), self.vector(index - fixed, _index_type(index - fixed)), 1

    @staticmethod
    def offsets(lanes: int | Node) -> Node:
        """For a gather or a scatter. A stride is in the scale."""
        return _RAMP if isinstance(lanes, int) else lanes

    def value(self, x: Expr) -> Node:
        if x not in self.known:
            self.known[x] = self._select(x)
        return self.known[x]

    def stored(self, x: Expr) -> Node:
        """`x` for a store, which rounds and wraps by itself."""
        if isinstance(x, Apply) and x.op == "cast" and x.dtype != wide(x.dtype):
            return self._to_pack(x.args[0], x.dtype)
        return self.value(x)

    def _to_pack(self, x: Expr, dtype: torch.dtype) -> Node:
        """Packing a bfloat16 only drops the low half."""
        if dtype != torch.bfloat16 or is_rounded(x, dtype):
            return self.value(x)
        return call(template("round_high_half", int(has_short_nans(x))), self.value(x))

    def _select(self, x: Expr) -> Node:
        match x:
            case Const():
                return _splat(x, x.dtype)
            case Iota():
                return self.vector(x.index, x.dtype)
            case Load():
                return self._load(x)
            case Cases():
                return self._cases(x.condition, x.then, x.otherwise)
            case Check():
                not_ok = Operator("~", (self.value(x.ok),))
                failed = Operator("&", (inline("lane_bits", not_ok), inline("lane_bits", self.on)))
                with self.scope():
                    details = tuple(map(self.value, x.details))
                return Checked(failed, self.failures.index(x.failure) + 1, details, self.value(x.value))
            case Apply("cast", dtype, (operand,)):
                return self._cast(operand, dtype)
            case Apply("where", _, (Apply("lt", _, (low, high)), then, otherwise)) if {low, high} == {then, otherwise}:
                return call("v_larger" if then is high else "v_smaller", self.value(then), self.value(otherwise))
            case Apply("div", _, (dividend, Const() as divisor)) if is_small_quotient(dividend, divisor):
                return call("small_quotient", self.value(dividend), divisor)
            case Apply("add", torch.float32, (Const(value=1), Apply("exp", _, (power,)) as grown)) if (
                grown not in self.known
            ):
                return call("one_plus_exp", self.value(power))
            case Apply("mul", torch.int64, factors) if any(map(_is_widened_int32, factors)):
                return call("short_product", *map(self.value, sorted(factors, key=_is_widened_int32, reverse=True)))
        assert isinstance(x, Apply)
        # `min` and `max` test their first operand for NaN, which is free if it stays the same along the row.
        axis = self.loop and self.loop.axis
        operands = sorted(x.args, key=lambda arg: axis in arg.axes) if x.op in ("min", "max") else x.args
        return call(template("bitcast", x.dtype) if x.op == "bitcast" else f"v_{x.op}", *map(self.value, operands))

    def _cast(self, x: Expr, dtype: torch.dtype) -> Node:
        if isinstance(x, Iota) and dtype.is_floating_point and _index_type(x.index) == torch.int32:
            return call(template("convert", dtype), self.vector(x.index, torch.int32))
        if x.dtype == torch.bool:
            return _converted(call("v_neg", self.value(x)), torch.int32, dtype)
        if dtype != wide(dtype):
            if dtype.is_floating_point and is_rounded(x, dtype):
                return self.value(x)
            return call(template("narrow", dtype), self._to_pack(x, dtype))
        return _converted(self.value(x), wide(x.dtype), dtype)

    def _load(self, x: Load) -> Node:
        if x in self._in_words and not self.masked:
            pointer, lanes, scale = self.address(x.buffer, x.index - self._in_words[x])
            return call(template("byte_of", self._in_words[x]), call("gather_words", pointer, lanes, scale, self.on))
        if x in self._in_pairs and self.loop and not self.masked:
            pointer, lanes, scale = self.address(x.buffer, x.index - self._in_pairs[x])
            return call(template("float_of", self._in_pairs[x]), call("gather_pairs", pointer, lanes, scale, self.on))
        pointer, lanes, scale = self.address(x.buffer, x.index)
        if lanes == 1:
            return call("load", pointer, self.on)
        if not self.masked:
            if lanes == 0:
                return call("load_one", pointer)
            if isinstance(lanes, int) and abs(lanes) <= SHORT:
                position, count = self._unzipped.get(x, (0, 1))
                first = Operator("-", (pointer, position))
                return call(template("load_every", lanes, position, count), first, self.on)
            match self._parts(x.index)[1]:
                case [(Lookup(ordered=True) as lookup, stride)] if lookup.value.dtype == torch.int32:
                    window = template("Window", x.dtype.itemsize, self._window_words(x, lookup.within * stride))
                    return call("load", pointer, call(window, lanes, scale, lookup.within, self.on), self.on)
        return call("gather", pointer, self.offsets(lanes), scale, self.on)

    def _window_words(self, x: Load, span: Ix) -> int:
        """How many words each lane's step covers, if the loop's lookups run evenly through `span` elements."""
        assert self.loop
        words = abs(hint(span)) / max(hint(self.loop.axis.extent), 1) * x.dtype.itemsize / 4
        return min(int(words * TUNING.window_slack) + 1, TUNING.most_window_words)

    def _cases(self, condition: Ix, then: Expr, otherwise: Expr) -> Node:
        def side(value: Expr, mask: Node | None = None) -> Node:
            with self.scope(mask if value.reads else None):
                return self.value(value)

        if not self._varies(condition):
            return Choice(self.scalar(condition), side(then), side(otherwise), template("Vec", then.dtype))
        mask = self._holds(condition)
        return call("v_where", mask, side(then, mask), side(otherwise, Operator("~", (mask,))))


def _splat(scalar: Any, dtype: torch.dtype) -> Node:
    return inline(template("splat", dtype), scalar)


def _is_widened_int32(x: Expr) -> bool:
    return isinstance(x, Apply) and x.op == "cast" and x.args[0].dtype == torch.int32


def _index_type(*indices: Ix) -> torch.dtype:
    """The narrowest lanes that are proven to hold these. Inactive lanes may overflow."""
    ends = [end for index in indices for end in bounds(index)]
    return torch.int32 if all(isinstance(end, int) and abs(end) < 2**30 for end in ends) else torch.int64


def _converted(vector: Node, old: torch.dtype, new: torch.dtype) -> Node:
    return vector if old == new else call(template("convert", new), vector)
