"""From an executable to a function that takes a list of arguments, and empties it."""

import functools
import importlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.autograd import profiler

from torch_backend._ir.executable import Executable
from torch_backend._runtime import cpu
from torch_backend._runtime.library import Function
from torch_backend._runtime.once import Frozen
from torch_backend._runtime.script import Keeper, Loader, Run


def link(executable: Executable, functions: Mapping[int, Function] | None = None, keep: Keeper = Frozen) -> Run:
    """`functions` are the kernels by launch number, if they are loaded already."""
    loader = Loader(executable, _load_code(executable) if functions is None else functions, keep)
    native = loader.load(executable.program)

    @functools.cache
    def stepwise() -> Callable[..., Any]:
        return loader.load(executable.program, "stepwise")

    def labelled(number: int, function: Function, *words: int) -> int:
        with torch._C._profiler._RecordFunctionFast(executable.launches[number].label):
            return function(*words)

    def run(args: list[Any]) -> Any:
        return stepwise()(args, labelled) if profiler._is_profiler_enabled else native(args)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _load_code(executable: Executable) -> dict[int, Function]:
    loaded: dict[tuple[str, str], Function] = {}
    for device in {launch.device for launch in executable.launches.values()}:
        code = {x.kernel: executable.code[x.kernel] for x in executable.launches.values() if x.device == device}
        if isinstance(first := next(iter(code.values())), bytes):
            functions = cpu.adopt([*code], executable.code)
        else:
            cuda = importlib.import_module("torch_backend._runtime.cuda")
            functions = cuda.load([each[:2] for each in code.values()], first[2], torch.device(device))
        loaded |= {(device, name): function for name, function in zip(code, functions, strict=True)}
    return {number: loaded[launch.device, launch.kernel] for number, launch in executable.launches.items()}
