"""One ATen graph through every stage: lower, fuse, schedule, emit, build."""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from torch_backend.emit import python
from torch_backend.errors import FallbackError
from torch_backend.frontend.kernels import Loaded, load_kernels
from torch_backend.frontend.translate import Translation, translate
from torch_backend.ir.program import Launch, Program
from torch_backend.options import Options
from torch_backend.runtime import helpers
from torch_backend.schedule.fuse import fuse
from torch_backend.schedule.memory import plan_memory
from torch_backend.target import target_for


@dataclass(frozen=True)
class Compiled:
    """`kernels` are by position in the program's steps. `run` takes a list of arguments, and empties it."""

    module: fx.GraphModule
    translation: Translation
    program: Program
    kernels: dict[int, Loaded]
    script: python.Script
    run: Callable[[list[Any]], Any]


def compile_graph(module: fx.GraphModule, options: Options, frozen: frozenset[int] = frozenset()) -> Compiled:
    translation = translate(module, options, frozen)
    refused = [f"{r.node.target}: {r.reason}" for r in translation.refusals if not r.is_library]
    if options.strict and refused:
        raise FallbackError("restride: strict is set, and these would run in eager: " + "; ".join(refused))
    program = fuse(translation.graph, target_for)
    kernels = load_kernels({n: step for n, step in enumerate(program.steps) if isinstance(step, Launch)})

    named = {*translation.inputs, *translation.constants}
    lifetimes = plan_memory(
        program, [buffer for buffer in program.memory if buffer.name in named], translation.constants
    )
    launchers = {number: loaded.launcher for number, loaded in kernels.items()}
    script = python.emit(program, translation.inputs, translation.prologue, launchers, lifetimes)
    scope = {"math": math, "torch": torch, **helpers.NAMES, **translation.constants, **script.constants}
    for number, loaded in kernels.items():
        launcher = loaded.launcher
        words = len(launcher.buffers) * (3 if launcher.with_bounds else 1) + len(launcher.sizes) + launcher.checks
        scope[f"kernel{number}"] = loaded.function
        scope[f"pack{number}"] = struct.Struct(f"{words}q").pack
        scope[f"fail{number}"] = helpers.Failures(loaded.code.kernel.failures)
    exec(compile(script.text, "<restride>", "exec"), scope)
    run: Any = scope["run"]
    run._boxed_call = True
    return Compiled(module, translation, program, kernels, script, run)
