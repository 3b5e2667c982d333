"""From an executable to a function that takes a list of arguments, and empties it."""

import functools
import importlib
from collections.abc import Mapping
from typing import Any

import torch
from torch.autograd import profiler

from torch_backend._ir.executable import Executable
from torch_backend._runtime import cpu
from torch_backend._runtime.library import Function
from torch_backend._runtime.script import Keeper, Run, load_script, with_launchers


def link(executable: Executable, functions: Mapping[int, Function] | None = None, keep: Keeper | None = None) -> Run:
    """`functions` are the kernels by launch number, if they are loaded already."""
    functions = _load_code(executable) if functions is None else functions
    plain = load_script(executable, functions, keep)

    @functools.cache
    def profiled() -> Run:
        return with_launchers(plain, {n: _named(each.label, functions[n]) for n, each in executable.launches.items()})

    def run(args: list[Any]) -> Any:
        return profiled()(args) if profiler._is_profiler_enabled else plain(args)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _load_code(executable: Executable) -> dict[int, Function]:
    loaded: dict[tuple[str, str], Function] = {}
    for device in {launch.device for launch in executable.launches.values()}:
        code = {x.kernel: executable.code[x.kernel] for x in executable.launches.values() if x.device == device}
        if isinstance(first := next(iter(code.values())), bytes):
            functions = cpu.adopt(code)
        else:
            cuda = importlib.import_module("torch_backend._runtime.cuda")
            functions = cuda.load([each[:2] for each in code.values()], first[2], torch.device(device))
        loaded |= {(device, name): function for name, function in zip(code, functions, strict=True)}
    return {number: loaded[launch.device, launch.kernel] for number, launch in executable.launches.items()}


def _named(name: str, function: Function) -> Function:
    def launch(*words: int) -> int:
        with torch._C._profiler._RecordFunctionFast(name):
            return function(*words)

    return launch
