"""The C++ that ties a library together: a function for each graph and target, and the tables of `model.h`."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map

from torch_backend._ir.executable import Executable
from torch_backend._ir.program import Fetch, variables_read
from torch_backend._runtime.script import Loader
from torch_backend._saved.loaded_weights import LoadedWeights, WeightNumber
from torch_backend._saved.trees import path_text
from torch_backend._standalone import size_checks
from torch_backend._standalone.numbers import dlpack_type, literal, string, variable
from torch_backend._standalone.program_code import ProgramCode, Tensor
from torch_backend._standalone.weights_file import WeightsFile

Described = Mapping[str, Any]


def kernel_symbol(name: str, target: str) -> str:
    """Kernels with the same text differ by instruction set."""
    return f"{name}_{target.partition('+')[0]}"


class ModelCode:
    """`missing` has the ops that only torch could run."""

    def __init__(self, graphs: Sequence[Described], weights: LoadedWeights, file: WeightsFile) -> None:
        self._graphs, self._weights, self._file = graphs, weights, file
        self._lines = ['#include "standalone/model.h"', "using namespace restride;", "using namespace standalone;"]
        self._builds: list[str] = []
        self.missing: dict[str, None] = {}

    def add_build(self, target: str, variants: Sequence[tuple[int, Sequence[str], Executable]]) -> None:
        """Each variant has its graph's number and its conditions. The fastest target comes first."""
        build, general = len(self._builds), self._graphs[0]
        choice = [*size_checks.symbol_lines(general), *size_checks.shape_checks(general)]
        for n, (number, conditions, executable) in sorted(enumerate(variants), key=lambda each: each[1][0] == 0):
            self._add_graph(f"graph{build}_{n}", self._graphs[number], conditions, executable, target)
            test = f"if ({size_checks.is_corner(general, self._graphs[number])}) " if number else ""
            choice.append(f"{test}return graph{build}_{n}(call);")
        self._function(f"run{build}", choice)
        pieces = (f"{{{x.offset}, {x.bytes}, {x.checksum}ull}}" for x in self._file.pieces[target])
        self._array("Block", f"BLOCKS{build}", pieces)
        runs_here = " && ".join(f"has_{feature}()" for feature in target.split("+"))
        self._builds.append(f"{{{string(target)}, [] {{ return {runs_here}; }}, BLOCKS{build}, run{build}}}")

    def text(self, name: str, outputs: int) -> str:
        inputs = size_checks.given_inputs(self._graphs[0])
        self._array("Input", "INPUTS", (self._input(*each) for each in inputs.items()))
        self._array("Build", "BUILDS", self._builds)
        self._array("StateBlock", "STATE", ("{{{}, {}, {}}}".format(*part) for part in self._file.state))
        sizes = f"{self._file.bytes}, {self._file.state_bytes}"
        self._lines.append(f"static const Library LIBRARY{{INPUTS, {len(inputs)}, {outputs}, BUILDS, STATE, {sizes}}};")
        return "\n".join([*self._lines, f"RS_INTERFACE({name}, LIBRARY)", ""])

    def _add_graph(
        self, name: str, graph: Described, conditions: Sequence[str], executable: Executable, target: str
    ) -> None:
        kernels = {number: kernel_symbol(launch.kernel, target) for number, launch in executable.launches.items()}
        self._lines += [f'extern "C" int {kernel}(const i64*, Team*);' for kernel in dict.fromkeys(kernels.values())]
        program, symbols = executable.program, len(graph["symbols"])
        numbers = dict(zip(program.inputs[symbols:], graph["weights"], strict=False))
        read = variables_read((program.steps, program.outputs))
        variables: dict[str, Any] = dict(zip(program.inputs, map(variable, graph["symbols"]), strict=False))
        variables |= {each: self._weight(number, target) for each, number in numbers.items() if each in read}
        for n, (position, described) in enumerate(size_checks.given_inputs(graph).items()):
            sizes = [size_checks.size_of(graph, position, dim) for dim in range(len(described["sizes"]))]
            value = Tensor(f"call.data({n})", _dtype(described), sizes) if "dtype" in described else sizes[0]
            variables[program.inputs[symbols + len(numbers) + position]] = value

        def fetch(step: Fetch) -> list[Any]:
            preparations = [*map(Loader(executable, {}).preparation, step.results)]
            sources = [WeightNumber(numbers[x.variable]) for each in step.results for x in each.weights]  # type: ignore[union-attr]
            return tree_map(functools.partial(self._constant, target), [*self._weights.keep(preparations)(*sources)])

        code = ProgramCode(executable, variables, fetch, kernels)
        self.missing |= dict.fromkeys(code.missing)
        checks = [*size_checks.shape_checks(graph), *size_checks.condition_checks(graph, conditions)]
        laying_out = "if (const int status = call.lay_out()) return status;"
        self._function(name, [*size_checks.symbol_lines(graph), *checks, laying_out, "{", *code.lines, "}"])

    def _weight(self, number: int, target: str) -> Tensor:
        described = self._weights.described[number]
        if described["changes"]:
            return Tensor(f"call.state + {self._file.offset_in_state(number, target)}", _dtype(described))
        return self._constant(target, self._weights.tensor(number))

    def _constant(self, target: str, x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return literal(x)
        return Tensor(f"call.weights + {self._file.offset_of(x, target)}", x.dtype)

    def _input(self, position: int, described: Described) -> str:
        fields = ("changed_inputs", "layout_bound_inputs")
        changed, bound = (any(position in graph.get(field, ()) for graph in self._graphs) for field in fields)
        order, dtype = described.get("order", ()), _dtype(described)
        names = string(path_text(described["path"])), string(str(dtype).removeprefix("torch."))
        facts = dlpack_type(dtype), str(len(order)), literal(changed), literal(changed and bound)
        return f"{{{', '.join([*names, *facts])}, {{{', '.join(map(str, order))}}}}}"

    def _function(self, name: str, body: Sequence[str]) -> None:
        self._lines += [f"static int {name}(Call& call) {{", *(f"  {line}" for line in body), "}"]

    def _array(self, kind: str, name: str, items: Iterable[str]) -> None:
        """An entry of zeros ends it."""
        self._lines += [f"static const {kind} {name}[] = {{", *(f"  {item}," for item in items), "  {}", "};"]


def _dtype(described: Described) -> torch.dtype:
    """An int comes as a tensor of rank 0."""
    return getattr(torch, described.get("dtype", "int64"))
