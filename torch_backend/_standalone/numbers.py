"""Python's expressions of sizes, and its other constants, as C++.

(s0 + 1) // 2 >= 3    =>    (python::floordiv((v_s0 + 1ll), 2ll) >= 3ll)
"""

import ast
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from torch_backend.errors import Rejected

_INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "lshift": "<<", "rshift": ">>", "and_": "&", "or_": "|", "xor": "^"},
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "and": "&&", "or": "||"},
}
# By their names in `operator`, `math`, Python's builtins, or torch's `sym_` functions.
_FUNCTIONS = {
    **{name: f"({{}} {symbol} {{}})" for name, symbol in _INFIX.items()},
    **{name: f"python::{name}({{}}, {{}})" for name in ("floordiv", "mod", "pow", "max", "min")},
    **{name: f"(i64)__builtin_{name}({{}})" for name in ("floor", "ceil", "trunc")},
    **{name: f"__builtin_{name}({{}})" for name in ("sqrt", "log2")},
    **{"truediv": "((double){} / {})", "neg": "(-{})", "not": "(!{})", "not_": "(!{})", "ite": "({} ? {} : {})"},
    **{"abs": "python::abs({})", "round": "(i64)__builtin_nearbyint({})", "int": "(i64)({})", "float": "(double)({})"},
}
_VARIADIC = ("max", "min", "and", "or")
_OPERATORS: dict[Any, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod"},
    **{ast.Pow: "pow", ast.LShift: "lshift", ast.RShift: "rshift", ast.BitAnd: "and_", ast.BitOr: "or_"},
    **{ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"},
    **{ast.And: "and", ast.Or: "or", ast.USub: "neg", ast.Not: "not", ast.BitXor: "xor"},
}
_DLPACK_CODES = {"u": "kDLUInt", "i": "kDLInt", "f": "kDLFloat", "bf": "kDLBfloat", "bo": "kDLBool"}


def variable(name: str) -> str:
    return f"v_{name}"


def applied(function: str, operands: Sequence[str]) -> str:
    """Raises Rejected for a function that it does not know."""
    name = function.removeprefix("_").removeprefix("sym_")
    if name in _VARIADIC:
        return functools.reduce(_FUNCTIONS[name].format, operands)
    if name not in _FUNCTIONS or _FUNCTIONS[name].count("{}") != len(operands):
        raise Rejected(function)
    return _FUNCTIONS[name].format(*operands)


def expression(text: str | int) -> str:
    return _translated(ast.parse(str(text), mode="eval").body)


def _translated(node: Any) -> str:
    def apply(function: str, *operands: Any) -> str:
        return applied(function, [*map(_translated, operands)])

    match node:
        case ast.Constant(bool() | int() | float() as value):
            return literal(value)
        case ast.Name(name):
            return variable(name)
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in _OPERATORS:
            return apply(_OPERATORS[type(op)], left, right)
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            return apply(_OPERATORS[type(op)], operand)
        case ast.BoolOp(op, operands):
            return apply(_OPERATORS[type(op)], *operands)
        case ast.IfExp(condition, then, otherwise):
            return apply("ite", condition, then, otherwise)
        case ast.Call(ast.Name(name) | ast.Attribute(_, name), operands):
            return apply(name, *operands)
        case ast.Attribute(_, "inf"):
            return literal(math.inf)
    raise Rejected(ast.unparse(node))


def literal(value: float) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int):
        return f"{value}ll"
    return repr(value).replace("inf", "__builtin_inf()").replace("nan", '__builtin_nan("")')


def string(text: str) -> str:
    """Whatever the text, it stays a string."""
    is_plain = frozenset(range(32, 127)) - {*b'"\\?'}
    escaped = (chr(byte) if byte in is_plain else f"\\{byte:03o}" for byte in text.encode(errors="backslashreplace"))
    return f'"{"".join(escaped)}"'


def dlpack_type(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    code = _DLPACK_CODES.get(name[:2]) or _DLPACK_CODES.get(name[0])
    if code is None or name.startswith(("float8", "float4")):
        raise Rejected(f"a tensor of the type {name}")
    return f"DLDataType{{{code}, {8 * dtype.itemsize}, 1}}"
