"""The sizes of 0 and 1 that a model's `Dim`s allow. Tracing says nothing about them, so each needs its own graph."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import Dim
from torch.export.dynamic_shapes import _combine_args, _tree_map_with_path
from torch.utils import _pytree as pytree

from torch_backend._observe.log import logger
from torch_backend._saved.domain import LEAST_TRACED, evaluate, names_in

_MOST_GRAPHS = 32  # Every mix of 0, 1 and more for three sizes, and of 1 and more for four.


def widen_ranges(graph: Mapping[str, Any], dims: Mapping[tuple[int, int], Any]) -> None:
    """Export reports its own assumption as the lower end of some ranges. Lower those to what the `Dim`s allow."""
    hints = {name: symbol["hint"] for name, symbol in graph["symbols"].items()}

    def allowed(name: str, value: int) -> bool:
        for position, described in enumerate(graph["inputs"]):
            sizes = described.get("sizes", ())
            for dim, size in enumerate(sizes):
                declared = dims.get((position, dim), dims.get((position, dim - len(sizes))))
                least = getattr(declared, "min", None) or 0
                if name in names_in(size) and evaluate(size, hints | {name: value}) < least:
                    return False
        return True

    for name, symbol in graph["symbols"].items():
        if symbol["range"][0] == LEAST_TRACED:
            symbol["range"][0] = next((value for value in (0, 1) if allowed(name, value)), LEAST_TRACED)


def small_sizes(symbols: Mapping[str, Any]) -> Iterator[dict[str, int]]:
    """Sets of symbols with their values, the likeliest first: a 0 counts as much as two 1s."""
    may_be_zero, may_be_one = ([name for name, x in symbols.items() if (x["range"][0] or 0) <= n] for n in (0, 1))

    def all_sets() -> Iterator[dict[str, int]]:
        for cost in range(1, 2 * len(may_be_one) + 1):
            for count in range(cost // 2 + 1):
                for zeros in itertools.combinations(may_be_zero, count):
                    rest = [name for name in may_be_one if name not in zeros]
                    for ones in itertools.combinations(rest, cost - 2 * count):
                        yield dict.fromkeys(ones, 1) | dict.fromkeys(zeros, 0)

    sets = all_sets()
    yield from itertools.islice(sets, _MOST_GRAPHS - 1)
    if next(sets, None):
        logger.info("restride: too many sizes may be 0 or 1: only the %d likeliest graphs are saved", _MOST_GRAPHS)


def corner_of(
    example: Any, described: Mapping[str, Any], hints: Mapping[str, int], fixed: Collection[str]
) -> tuple[Any, Any]:
    """The corner of the example that has these sizes, and which of them stay dynamic."""
    expressions = described.get("sizes", ())
    sizes = [evaluate(size, hints) for size in expressions]
    varying = [n for n, size in enumerate(expressions) if any(name not in fixed for name in names_in(size))]
    dims = {n: Dim.AUTO for n in varying if sizes[n] >= LEAST_TRACED or "dtype" not in described}
    if "dtype" not in described:
        return sizes[0] if sizes else example, dims.get(0)
    part = example.detach()[tuple(map(slice, sizes))]
    return torch.empty_permuted(sizes, described["order"], dtype=example.dtype, device="cpu").copy_(part), dims


def declared_dims(module: torch.nn.Module, structure: Any, dynamic_shapes: Any) -> dict[tuple[int, int], Any]:
    """The user's `Dim`s, by input and dimension."""
    if not dynamic_shapes:
        return {}
    numbered = by_argument(module, structure, range(structure.num_leaves))
    if not isinstance(dynamic_shapes, dict):
        numbered = type(dynamic_shapes)(numbered.values())
    found: dict[tuple[int, int], Any] = {}

    def note(_: Any, position: int, dims: Any) -> None:
        if not isinstance(dims, dict):
            dims = dict(enumerate(dims if isinstance(dims, tuple | list) else [dims]))
        found.update({(position, dim): each for dim, each in dims.items()})

    _tree_map_with_path(note, numbered, dynamic_shapes)
    return found


def by_argument(module: torch.nn.Module, structure: Any, dims: Sequence[Any]) -> Any:
    """`dims` nested as torch.export wants them. It reads a registered class as the list of its fields."""
    rest = iter(dims)

    def nested(spec: Any) -> Any:
        if spec.is_leaf():
            return next(rest)
        children = [*map(nested, spec.children())]
        is_builtin = spec.type in pytree.BUILTIN_TYPES
        return pytree.SUPPORTED_NODES[spec.type].unflatten_fn(children, spec.context) if is_builtin else children

    return _combine_args(module, *nested(structure))
