"""A program as JSON, and back.

The text is a list of objects, each a class's name and its fields, with the program last. A field refers to an earlier
object by its position, so the text is linear in the size of a program whose expressions share subexpressions.
"""

import builtins
import dataclasses
import json
import pkgutil
from typing import Any

import sympy
import torch

from torch_backend._ir.program import Program
from torch_backend._symbolic.node import Node, walk


def to_json(program: Program) -> str:
    objects: list[list[Any]] = []
    positions: dict[int, int] = {}  # By `id`. The program keeps every object alive.

    def encoded(value: Any) -> Any:
        match value:
            case None | bool() | int() | float() | str():
                return value
            case list() | tuple():
                return {"list" if isinstance(value, list) else "tuple": [encoded(item) for item in value]}
            case complex():
                return {"complex": [value.real, value.imag]}
            case torch.dtype():
                return {"dtype": str(value).removeprefix("torch.")}
            case type():
                return {"exception": value.__name__}
            case sympy.Symbol():
                return {"symbol": [value.name, value.assumptions0]}
            case sympy.Rational():
                return {"rational": [value.p, value.q]}
            case sympy.Float():
                return {"float": float(value)}
        # Children first, so that a deep expression needs no deep recursion.
        for each in walk([value], unwritten) if isinstance(value, Node) else [value]:
            if id(each) not in positions:
                fields = [encoded(field) for field in _fields(each)]
                positions[id(each)] = len(objects)
                objects.append([f"{type(each).__module__}:{type(each).__name__}", *fields])
        return {"object": positions[id(value)]}

    def unwritten(node: Node) -> tuple[Any, ...]:
        return () if id(node) in positions else node.children

    encoded(program)
    return json.dumps(objects)


def _fields(value: Any) -> tuple[Any, ...]:
    if isinstance(value, sympy.Basic):
        return value.args
    return tuple(getattr(value, field.name) for field in dataclasses.fields(value))


def from_json(text: str) -> Program:
    objects: list[Any] = []

    def decoded(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        match next(iter(value.items())):
            case "list", items:
                return [decoded(item) for item in items]
            case "tuple", items:
                return tuple(decoded(item) for item in items)
            case "complex", parts:
                return complex(*parts)
            case "dtype", name:
                return getattr(torch, name)
            case "exception", name:
                return getattr(builtins, name)
            case "symbol", (name, assumptions):
                return sympy.Symbol(name, **assumptions)
            case "rational", parts:
                return sympy.Rational(*parts)
            case "float", number:
                return sympy.Float(number)
        return objects[value["object"]]

    for name, *fields in json.loads(text):
        objects.append(pkgutil.resolve_name(name)(*map(decoded, fields)))
    return objects[-1]
