from typing import Any

from torch_backend._timing import compile_apart
from torch_backend.frontend.capture import capture
from torch_backend.options import parse
from torch_backend.report.facts import EagerOp, Kernel, describe


class Report:
    def __init__(self, graphs: Any) -> None:
        steps = [step for graph in graphs for step in graph.steps]
        self.kernels = [step for step in steps if isinstance(step, Kernel)]
        self.fallbacks = [step for step in steps if isinstance(step, EagerOp) and not step.is_library]
        self.library_ops = [step for step in steps if isinstance(step, EagerOp) and step.is_library]

    def __str__(self) -> str:
        return "\n".join(map(str, [*self.kernels, *self.fallbacks]))


def explain(fn: Any, /, *args: Any, dynamic: Any = None, options: Any = None, **kwargs: Any) -> Report:
    outcomes: list[Any] = []
    compile_apart(fn, backend=lambda m, i: capture(m, i, parse(None, options), outcomes.append), dynamic=dynamic)(
        *args, **kwargs
    )
    return Report([describe(outcome, {}) for outcome in outcomes])
