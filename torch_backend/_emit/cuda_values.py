"""Print expressions and indices as CUDA: one constant for each node, declared where it is first needed.

Indices have the unsigned type U, and so wrap harmlessly; they become the signed I where they are used. What is known
at launch is never computed here: it becomes a parameter.
"""

import contextlib
import math
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from torch_backend._ir.dtypes import NAMES
from torch_backend._ir.expr import MATH, Apply, Buffer, Check, Const, Failure, Iota, Load
from torch_backend._schedule.cuda.thread_code import (
    TRUE,
    Coordinate,
    Fetch,
    Holds,
    Lane,
    Logic,
    split_constant,
    split_immediate,
)
from torch_backend._symbolic.index import Axis, Div, Extent, Index, Ix, Lookup, Pick, Sum, grouped, is_fixed
from torch_backend._symbolic.node import walk
from torch_backend._symbolic.ranges import nonnegative

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^", "shl": "<<"}
_OPERATORS |= {"shr": ">>", "eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_WRAPPING = ("add", "sub", "mul", "shl")
_HELPERS = {"min": "minimum", "max": "maximum", "quot": "quot", "rem": "rem"}
_LIBM = {op: op for op in (*MATH, "sqrt", "floor", "ceil", "trunc", "copysign", "fma")} | {
    "round": "rint",
    "abs": "fabs",
}
_HALVES = (torch.float16, torch.bfloat16)


def memory_type(dtype: torch.dtype) -> str:
    return "u8" if dtype == torch.bool else NAMES[dtype]


class CudaValues:
    """`values[node]` is the text for a node. Asking for it adds the lines that compute it."""

    def __init__(self, buffers: Sequence[Buffer], failures: Sequence[Failure]) -> None:
        self.lines: list[str] = []
        self.parameters: dict[tuple[str, Extent], int] = {}
        self._buffers = {buffer: f"b{number}" for number, buffer in enumerate(buffers)}
        self._failures = failures
        self._known: ChainMap[Any, str] = ChainMap()

    def line(self, text: str) -> None:
        self.lines.append("  " * len(self._known.maps) + text)

    @contextlib.contextmanager
    def block(self, opening: str, names: Mapping[Any, str] | None = None) -> Iterator[None]:
        self.line(opening + " {")
        self._known = self._known.new_child(dict(names or {}))
        yield
        self._known = self._known.parents
        self.line("}")

    def declaration(self, register: Load, value: str) -> str:
        """The line that gives a register its name and its first value."""
        self._known[register] = name = f"{register.buffer.name}_{register.index}"
        return f"{NAMES[register.dtype]} {name} = {value};"

    def buffer(self, buffer: Buffer) -> str:
        return self._buffers.get(buffer, buffer.name)

    def signed(self, index: Ix) -> str:
        base, constant = split_immediate(index)
        return str(constant) if base == 0 else f"i64(I({self[base]})){f' + {constant}' if constant else ''}"

    def __getitem__(self, root: Any) -> str:
        if isinstance(root, int):
            return f"{root}u" if 0 <= root < 2**32 else f"U({root % 2**64}ull)"
        if isinstance(root, Index) and root.fixed:
            base, constant = split_constant(root)
            return f"(U({self._parameter(base)}) + {self[constant]})" if constant else f"U({self._parameter(base)})"
        if root not in self._known:
            for node in walk([root], self._operands):
                if node not in self._known:
                    self._known[node] = self._index(node) if isinstance(node, Index) else self._value(node)
        return self._known[root]

    def _operands(self, node: Any) -> list[Any]:
        if node in self._known:
            return []
        match node:
            case Fetch():
                operands = [split_immediate(node.index)[0], node.guard]
            case Load():
                operands = [split_immediate(node.index)[0]]
            case Holds():
                operands = [split_immediate(node.condition)[0]]
            case Pick():
                operands = [split_immediate(node.condition)[0], node.then, node.otherwise]
            case Lookup():
                operands = [node.value]
            case _:
                operands = list(node.children)
        return [operand for operand in operands if not (isinstance(operand, int | Index) and is_fixed(operand))]

    def _named(self, kind: str, text: str) -> str:
        name = f"v{len(self.lines)}"
        self.line(f"{kind} {name} = {text};")
        return name

    def _parameter(self, extent: Extent, kind: str = "value") -> str:
        return f"given.values[{self.parameters.setdefault((kind, extent), len(self.parameters))}]"

    def _at_least_zero(self, condition: Ix) -> str:
        base, constant = split_immediate(condition)
        return f"I({self[base]}) >= {-constant}"

    def _index(self, node: Index) -> str:
        match node:
            case Coordinate():
                return self[node.value]
            case Axis():
                text = node.name
            case Sum():
                text = " ".join(self._term(atoms, factor) for atoms, factor in grouped(node).items())
                text = text.removeprefix("+ ")
            case Div():
                text = self._quotient(node)
            case Pick():
                text = f"{self._at_least_zero(node.condition)} ? U({self[node.then]}) : U({self[node.otherwise]})"
            case Lookup():
                text = f"U({self[node.value]})"
        return self._named("const U", text)

    def _term(self, atoms: Sequence[Index], factor: Extent) -> str:
        sign, factor = ("-", -factor) if isinstance(factor, int) and factor < 0 else ("+", factor)
        return f"{sign} {' * '.join(self[part] for part in (atoms if atoms and factor == 1 else (*atoms, factor)))}"

    def _quotient(self, node: Div) -> str:
        def divided(n: str) -> str:
            if isinstance(node.divisor, int):
                return f"{n} / {self[node.divisor]}"  # The compiler multiplies instead.
            return f"divide({n}, {self._parameter(node.divisor, 'magic')}, {self._parameter(node.divisor, 'shift')})"

        dividend = self[node.dividend]
        if nonnegative(node.dividend):
            return divided(dividend)
        sign = self._named("const U", f"sign_mask({dividend})")
        return f"{sign} ^ {divided(f'({sign} ^ {dividend})')}"

    def _value(self, node: Any) -> str:
        kind = NAMES[node.dtype]
        match node:
            case Const():
                return _literal(node)
            case Iota():
                text = f"{kind}({self._parameter(node.index) if node.index.fixed else f'I({self[node.index]})'})"
            case Holds():
                text = self._at_least_zero(node.condition)
            case Logic(op="not"):
                text = f"!{self[node.args[0]]}"
            case Logic():
                text = f" {_OPERATORS[node.op]} ".join(self[arg] for arg in node.args)
            case Load():  # Of a tile, since a register's name is known.
                text = f"{self.buffer(node.buffer)}.get({self.signed(node.index)})"
            case Fetch():
                guard = "" if node.guard is TRUE else f", {self[node.guard]}"
                text = f"load<{node.width}>({self.buffer(node.buffer)}, {self.signed(node.index)}{guard})"
                kind, text = (kind, f"{text}.lanes[0]") if node.width == 1 else ("auto", text)
            case Lane():
                text = f"{self[node.fetch]}.lanes[{node.number}]"
            case Check():
                details = ", ".join([*(self[detail] for detail in node.details), "0", "0", "0"][:3])
                message = re.sub(r"[^A-Za-z0-9 .,:()\[\]_-]", "", node.failure.message.replace("{}", "_"))
                status = 1 + self._failures.index(node.failure)
                self.line(f'if (!{self[node.ok]}) FAIL({status}, "{message}", {details});')
                return self[node.value]
            case Apply():
                text = _applied(node, [self[arg] for arg in node.args])
        return self._named(f"const {kind}", text)


def _applied(node: Apply, args: list[str]) -> str:
    op, kind, source = node.op, NAMES[node.dtype], node.args[0].dtype
    if op == "where":
        return "{} ? {} : {}".format(*args)
    if op == "bitcast":
        return f"bitcast<{kind}>({args[0]})"
    if op == "cast":
        return f"{'widen' if source in _HALVES else f'to_{kind}' if node.dtype in _HALVES else kind}({args[0]})"
    if op == "not":
        return f"{'!' if source == torch.bool else '~'}{args[0]}"
    if op in _HELPERS:
        return f"{_HELPERS[op]}({', '.join(args)})"
    if source.is_floating_point:
        if op in _LIBM:
            return f"{_LIBM[op]}{_suffix(source)}({', '.join(args)})"
        return f"-{args[0]}" if op == "neg" else f" {_OPERATORS[op]} ".join(args)
    unsigned = [f"u{8 * source.itemsize}({arg})" for arg in args]
    if op in ("neg", "abs"):
        return f"{kind}(0 - {unsigned[0]})" if op == "neg" else f"{args[0]} < 0 ? {kind}(0 - {unsigned[0]}) : {args[0]}"
    if op == "fma":
        return "{}({} * {} + {})".format(kind, *unsigned)
    return f"{kind}({f' {_OPERATORS[op]} '.join(unsigned if op in _WRAPPING else args)})"


def _suffix(dtype: torch.dtype) -> str:
    return "f" if dtype == torch.float32 else ""


def _literal(node: Const) -> str:
    value, kind = node.value, NAMES[node.dtype]
    if node.dtype == torch.bool:
        return "true" if value else "false"
    if node.dtype == torch.float16:
        return f"f16{{{np.float16(value).view(np.uint16):#x}}}"
    if node.dtype == torch.bfloat16:
        return f"bf16{{{np.float32(value).view(np.uint32) >> 16:#x}}}"
    if not node.dtype.is_floating_point:
        return f"{kind}({value})" if value > -(2**63) else f"{kind}(1ull << 63)"
    if math.isfinite(value):
        return f"({value!r}{_suffix(node.dtype)})"
    if node.dtype == torch.float32:
        return f"bitcast<f32>({np.float32(value).view(np.uint32):#x}u)"
    return f"bitcast<f64>({np.float64(value).view(np.uint64):#x}ull)"
