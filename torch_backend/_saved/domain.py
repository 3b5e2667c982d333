"""The inputs that an exported graph takes. Sizes and conditions are Python expressions of its symbols."""

import functools
import math
import types
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from torch_backend._saved.trees import LeafPath, path_text
from torch_backend.errors import RestrideError

LEAST_TRACED = 2  # Tracing takes a dynamic size to be at least this, and records no condition for it.


class Given(NamedTuple):
    """All that the choice of code depends on, of a tensor."""

    dtype: torch.dtype
    shape: tuple[int, ...]


class GivenFloat(str):
    """A float by its spelling, since -0.0 equals 0.0 and a NaN equals nothing."""

    __repr__ = str.__str__


def given(x: Any) -> Any:
    if isinstance(x, torch.Tensor):
        return Given(x.dtype, x.shape)
    return GivenFloat(repr(x)) if isinstance(x, float) else x


def evaluate(expression: str | int, symbols: Mapping[str, Any]) -> Any:
    if isinstance(expression, int):
        return expression
    return eval(_parsed(expression), {"math": math, "torch": torch}, symbols)


@functools.lru_cache(1 << 12)
def _parsed(expression: str) -> types.CodeType:
    return compile(expression, "<restride>", "eval")


def choose_graph(graphs: Sequence[Mapping[str, Any]], given: Sequence[Any]) -> tuple[int, dict[str, int]]:
    """The number of a graph whose export covers these inputs, and its symbols' values. Or raises RestrideError.

    `given` has a `Given` for each tensor. The first graph is the example's, and the others are for sizes of 0 or 1.
    """
    general = graphs[0]
    symbols = _symbols_for(general, given)
    small = {name: value for name, value in symbols.items() if value < LEAST_TRACED}
    for number, graph in enumerate(graphs):
        if number and small == dict.fromkeys(graph["ones"], 1) | dict.fromkeys(graph.get("zeros", ()), 0):
            try:
                own = _symbols_for(graph, given)
                _check_covered(graph, own)
            except RestrideError as error:
                if _tensor_symbols(general).isdisjoint(small):  # The general graph may take an int of 0 or 1.
                    break
                raise RestrideError(f"{error}, when {_sizes_text(general, symbols, small)}") from None
            return number, own
    _check_covered(general, symbols)
    return 0, symbols


def _symbols_for(graph: Mapping[str, Any], given: Sequence[Any]) -> dict[str, int]:
    """Checks what the example and its `Dim`s ask of any input, whichever graph is to run."""
    inputs = graph["inputs"]
    for described, value in zip(inputs, given, strict=True):
        _check_kind(described, value)
    sizes = [value.shape if isinstance(value, Given) else (value,) for value in given]
    symbols = {}
    for name, symbol in graph["symbols"].items():
        size, described = sizes[symbol["input"]][symbol["dim"]], inputs[symbol["input"]]
        symbols[name], rest = divmod(size - symbol["offset"], symbol["scale"])
        found = f"{place_text(described, symbol['dim'])} is {size}"
        least, most = (n if n is None else n * symbol["scale"] + symbol["offset"] for n in symbol["range"])
        if least is not None and size < least:
            _refuse(found, f"at least {least}")
        if most is not None and size > most:
            _refuse(found, f"at most {most}")
        if rest:
            _refuse(found, f"{symbol['offset']} more than a multiple of {symbol['scale']}")
    for described, shape in zip(inputs, sizes, strict=True):
        for dim, (expression, size) in enumerate(zip(described.get("sizes", ()), shape, strict=False)):
            if (expected := evaluate(expression, symbols)) != size:
                because = _sizes_text(graph, symbols, names_in(expression))
                _refuse(f"{place_text(described, dim)} is {size}", f"{expected} ({because})" if because else expected)
    return symbols


def _check_covered(graph: Mapping[str, Any], symbols: Mapping[str, int]) -> None:
    """Checks what tracing assumed: its recorded conditions, and that no dynamic size of a tensor is 0 or 1."""
    if small := {
        name for size in traced_sizes(graph) if evaluate(size, symbols) < LEAST_TRACED for name in names_in(size)
    }:
        raise RestrideError(
            f"restride: {_sizes_text(graph, symbols, small)}, and the file has no graph for that. `save` logs the "
            "reason at INFO. If too many sizes may be 0 or 1, give the other Dims a larger `min`"
        )
    for condition in graph["conditions"]:
        if not evaluate(condition, symbols):
            names = [name for name in names_in(condition) if name in symbols]
            legend = ", ".join(f"{name}: {_sizes_text(graph, symbols, [name])}" for name in names)
            _refuse("the sizes do not fit", f"{condition} ({legend})")


def traced_sizes(graph: Mapping[str, Any]) -> list[str]:
    """Those that tracing took to be at least 2."""
    return [*sorted(_tensor_symbols(graph)), *_dynamic_sizes(graph)]


def _dynamic_sizes(graph: Mapping[str, Any]) -> list[str]:
    return [size for each in graph["inputs"] if "dtype" in each for size in each["sizes"] if isinstance(size, str)]


def _tensor_symbols(graph: Mapping[str, Any]) -> set[str]:
    return {name for size in _dynamic_sizes(graph) for name in names_in(size) if name in graph["symbols"]}


def names_in(expression: str | int) -> tuple[str, ...]:
    return () if isinstance(expression, int) else _parsed(expression).co_names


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


def place_text(described: Mapping[str, Any], dim: int) -> str:
    return f"dimension {dim} of " * ("dtype" in described) + path_text(described["path"])


def _sizes_text(graph: Mapping[str, Any], symbols: Mapping[str, int], names: Collection[str]) -> str:
    """The inputs' sizes from which these symbols are read."""
    found = []
    for name, symbol in graph["symbols"].items():
        if name in names:
            size = symbols[name] * symbol["scale"] + symbol["offset"]
            found.append(f"{place_text(graph['inputs'][symbol['input']], symbol['dim'])} is {size}")
    return " and ".join(found)


def _refuse(found: str, expected: str) -> NoReturn:
    raise RestrideError(f"restride: {found}, but the model was saved for {expected}")


def empty_stand_ins(
    general: Mapping[str, Any], zeros: Collection[str], missing: Collection[str], leaves: Mapping[LeafPath, Any]
) -> dict[LeafPath, torch.Tensor]:
    """Tensors for the `missing` arguments, with the symbols `zeros` at 0, and the sizes of the other `leaves`."""
    inputs, stand_ins = {tuple(each["path"]): each for each in general["inputs"]}, {}
    known: dict[str | int, int] = dict.fromkeys(zeros, 0)
    for path in inputs.keys() & leaves.keys():
        known = dict(zip(inputs[path].get("sizes", ()), getattr(leaves[path], "shape", ()), strict=False)) | known
    for path, described in inputs.items():
        if path[0] in missing and all(isinstance(size, int) or size in known for size in described["sizes"]):
            shape = [size if isinstance(size, int) else known[size] for size in described["sizes"]]
            stand_ins[path] = torch.empty(shape, dtype=getattr(torch, described["dtype"]), device="cpu")
    return stand_ins


def dense_like(sizes: Sequence[Any], order: Sequence[int]) -> list[Any]:
    """Strides for dimensions that lie in `order`, from the outermost."""
    strides, step = [1] * len(sizes), 1
    for dim in reversed(order):
        strides[dim] = step
        if not isinstance(sizes[dim], int) or sizes[dim]:  # As in torch, an empty dimension counts as 1.
            step = step * sizes[dim]
    return strides
