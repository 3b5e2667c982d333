"""The sizes that a graph takes, as C++. It follows `_saved/domain.py`."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch_backend._saved.domain import LEAST_TRACED, names_in, place_text, traced_sizes
from torch_backend._standalone.numbers import expression, string, variable

Described = Mapping[str, Any]


def given_inputs(graph: Described) -> dict[int, Described]:
    """By their positions in the graph. The caller does not pass those that the graph has as constants."""
    return {position: each for position, each in enumerate(graph["inputs"]) if "sizes" in each}


def size_of(graph: Described, position: int, dim: int) -> str:
    number = [*given_inputs(graph)].index(position)
    return f"call.size({number}, {dim})" if "dtype" in graph["inputs"][position] else f"call.integer({number})"


def symbol_lines(graph: Described) -> list[str]:
    def value(symbol: Described) -> str:
        return (
            f"floor_quotient({size_of(graph, symbol['input'], symbol['dim'])} - {symbol['offset']}, {symbol['scale']})"
        )

    return [f"const i64 {variable(name)} = {value(symbol)};" for name, symbol in graph["symbols"].items()]


def shape_checks(graph: Described) -> list[str]:
    """Statements that refuse what the example and its `Dim`s do not allow."""

    def check(position: int, dim: int, relation: str, words: str, expected: str) -> str:
        size, place = size_of(graph, position, dim), string(place_text(graph["inputs"][position], dim))
        text = f'"%s is %lld, but the model was saved for {words}%lld"'
        return f"if (!({size} {relation} {expected})) return fail(BAD_INPUT, {text}, {place}, {size}, (i64){expected});"

    lines = []
    for symbol in graph["symbols"].values():
        for end, relation, words in zip(symbol["range"], (">=", "<="), ("at least ", "at most "), strict=True):
            if end is not None:
                limit = expression(end * symbol["scale"] + symbol["offset"])
                lines.append(check(symbol["input"], symbol["dim"], relation, words, limit))
    for position, described in given_inputs(graph).items():
        lines += [check(position, dim, "==", "", expression(size)) for dim, size in enumerate(described["sizes"])]
    return lines


def condition_checks(graph: Described, conditions: Sequence[str]) -> list[str]:
    """Statements that refuse what tracing has ruled out. `conditions` are those of the compiled graph."""
    lines, assumed = [], [f"{size} >= {LEAST_TRACED}" for size in traced_sizes(graph)]
    for condition in dict.fromkeys([*assumed, *graph["conditions"], *conditions]):
        symbols = {name: graph["symbols"][name] for name in names_in(condition) if name in graph["symbols"]}
        legend = ", ".join(
            f"{name}: {place_text(graph['inputs'][x['input']], x['dim'])}" for name, x in symbols.items()
        )
        text = string(f"the sizes do not fit: the library has code only for {condition} ({legend})")
        lines.append(f'if (!{expression(condition)}) return fail(BAD_INPUT, "%s", {text});')
    return lines


def is_corner(general: Described, graph: Described) -> str:
    """Whether the symbols of the `general` graph are 0 and 1 just where `graph` has them so."""
    fixed = dict.fromkeys(graph["ones"], 1) | dict.fromkeys(graph.get("zeros", ()), 0)
    tests = (
        f"{name} == {fixed[name]}" if name in fixed else f"{name} >= {LEAST_TRACED}" for name in general["symbols"]
    )
    return " && ".join(map(expression, tests))
