"""The inputs that an exported graph takes. Sizes and conditions are Python expressions of its symbols."""

import functools
import math
import types
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from torch_backend._saved.trees import path_text
from torch_backend.errors import RestrideError


class Given(NamedTuple):
    """All that the choice of code depends on, of a tensor."""

    dtype: torch.dtype
    shape: tuple[int, ...]


def evaluate(expression: str | int, symbols: Mapping[str, Any]) -> Any:
    if isinstance(expression, int):
        return expression
    return eval(_parsed(expression), {"math": math, "torch": torch}, symbols)


@functools.lru_cache(1 << 12)
def _parsed(expression: str) -> types.CodeType:
    return compile(expression, "<restride>", "eval")


def symbols_for(graph: Mapping[str, Any], given: Sequence[Any], conditions: bool = True) -> dict[str, int]:
    """Raises RestrideError for inputs outside the graph's domain. `given` has a `Given` for each tensor."""
    inputs = graph["inputs"]
    for described, value in zip(inputs, given, strict=True):
        _check_kind(described, value)
    sizes = [value.shape if isinstance(value, Given) else (value,) for value in given]
    symbols, sources = {}, {}
    for name, symbol in graph["symbols"].items():
        size, described = sizes[symbol["input"]][symbol["dim"]], inputs[symbol["input"]]
        symbols[name], rest = divmod(size - symbol["offset"], symbol["scale"])
        sources[name] = f"{_place(described, symbol['dim'])} is {size}"
        least, most = (n if n is None else n * symbol["scale"] + symbol["offset"] for n in symbol["range"])
        if least is not None and size < least:
            _refuse(sources[name], f"at least {least}")
        if most is not None and size > most:
            _refuse(sources[name], f"at most {most}")
        if rest:
            _refuse(sources[name], f"{symbol['offset']} more than a multiple of {symbol['scale']}")
    for described, found in zip(inputs, sizes, strict=True):
        for dim, (expression, size) in enumerate(zip(described.get("sizes", ()), found, strict=False)):
            if (expected := evaluate(expression, symbols)) != size:
                _refuse(f"{_place(described, dim)} is {size}", f"{expected}{_because(expression, sources)}")
    for condition in graph["conditions"] if conditions else ():
        if not evaluate(condition, symbols):
            _refuse("the sizes do not fit", f"{condition}{_because(condition, sources, named=True)}")
    return symbols


def _check_kind(described: Mapping[str, Any], value: Any) -> None:
    name = path_text(described["path"])
    found = "a tensor" if isinstance(value, Given) else repr(value)
    if "dtype" in described:
        if not isinstance(value, Given):
            _refuse(f"{name} is {found}", "a tensor")
        if value.dtype != getattr(torch, described["dtype"]):
            _refuse(f"{name} has the dtype {value.dtype}", f"torch.{described['dtype']}")
        if len(value.shape) != len(described["sizes"]):
            _refuse(f"{name} has the shape {list(value.shape)}", f"{len(described['sizes'])} dimensions")
    elif "sizes" in described:
        if type(value) is not int:
            _refuse(f"{name} is {found}", "an int")
    elif found != repr(described["value"]):
        _refuse(f"{name} is {found}", repr(described["value"]))


def _place(described: Mapping[str, Any], dim: int) -> str:
    return f"dimension {dim} of " * ("dtype" in described) + path_text(described["path"])


def _because(expression: str | int, sources: Mapping[str, str], named: bool = False) -> str:
    names = () if isinstance(expression, int) else _parsed(expression).co_names
    found = [f"{name}: " * named + sources[name] for name in names if name in sources]
    return f" ({', '.join(found)})" if found else ""


def _refuse(found: str, expected: str) -> NoReturn:
    raise RestrideError(f"restride: {found}, but the model was saved for {expected}")


def dense_like(sizes: Sequence[Any], order: Sequence[int]) -> list[Any]:
    """Strides for dimensions that lie in `order`, from the outermost."""
    strides, step = [1] * len(sizes), 1
    for dim in reversed(order):
        strides[dim], step = step, step * sizes[dim]
    return strides
