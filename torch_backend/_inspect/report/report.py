"""What `explain` returns. Plain text needs nothing; colour and the picture need the `explain` extra."""

import contextlib
import html
import importlib
import os
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch_backend._inspect.report import wording
from torch_backend._inspect.report.facts import EagerOp, GraphBreak, GraphFacts, KernelFacts
from torch_backend._inspect.report.wording import counted

_MOST_STEPS_DRAWN = 400  # In a notebook, unasked.
_NOTE_WIDTH = 110


class Report:
    """`kernels` has an item for each launch, with the backward pass's. `fallbacks` leaves out `library_ops`."""

    def __init__(
        self, graphs: Sequence[GraphFacts], graph_breaks: Sequence[GraphBreak], notes: Sequence[str] = ()
    ) -> None:
        self.graphs, self.graph_breaks, self.notes = list(graphs), list(graph_breaks), list(notes)
        steps = [step for graph in graphs for step in graph.steps]
        self.kernels = [step for step in steps if isinstance(step, KernelFacts)]
        self.fallbacks = [step for step in steps if isinstance(step, EagerOp) and not step.is_library]
        self.library_ops = [step for step in steps if isinstance(step, EagerOp) and step.is_library]
        self.layers = [layer for graph in graphs for layer in graph.layers]

    def text(self, code: bool = False) -> str:
        """With `code`, each kernel's source follows it."""
        return wording.plain_text(self._summary(), self._sections(), code)

    def __repr__(self) -> str:
        return self.text()

    def show(self, code: bool = False) -> None:
        """Print in colour, or plainly if rich is not installed."""
        try:
            styled = _extra("styled")
        except ImportError:
            print(self.text(code))
        else:
            styled.show(self._summary(), self._sections(), code)

    def svg(self, path: str | os.PathLike[str] | None = None) -> str:
        """The graphs as a picture, which is also written to `path` if that is given."""
        picture = _extra("picture").svg(self.graphs)
        if path is not None:
            Path(path).write_text(picture, encoding="utf-8")
        return picture

    def _repr_html_(self) -> str:
        try:
            page = _extra("styled").page(self._summary(), self._sections())
        except ImportError:
            page = f"<pre>{html.escape(self.text())}</pre>"
        if 0 < sum(len(graph.steps) for graph in self.graphs) <= _MOST_STEPS_DRAWN:
            with contextlib.suppress(ImportError):
                page += f'<div style="max-height: 60em; overflow: auto">{self.svg()}</div>'
        return page

    def _sections(self) -> list[wording.Section]:
        return wording.sections(self.graphs, self.graph_breaks)

    def _summary(self) -> str:
        counts: dict[str, Sequence[object]] = {
            "kernel": self.kernels,
            "library op": self.library_ops,
            "fallback": self.fallbacks,
            "graph break": self.graph_breaks,
        }
        lines = [", ".join(counted(len(items), noun) for noun, items in counts.items()) + "."]
        if self.layers:
            narrowed = sum(layer.is_narrowed for layer in self.layers)
            lines.append(f"Narrowed: {narrowed} of {counted(len(self.layers), 'layer')}.")
        if not self.graphs:
            lines.append("Dynamo captured no graph, so everything ran in eager.")
        lines += [
            textwrap.fill(note, _NOTE_WIDTH, break_long_words=False, break_on_hyphens=False) for note in self.notes
        ]
        if self.kernels:
            ours, eager = sum(kernel.bytes for kernel in self.kernels), sum(k.eager_bytes for k in self.kernels)
            lines.append(f"The kernels move {wording.traffic(ours, eager)}.")
        if timings := [kernel.timing for kernel in self.kernels if kernel.timing]:
            seconds, copy = sum(t.seconds for t in timings), sum(t.copy_seconds for t in timings)
            lines.append(f"They take {wording.duration(seconds)}, which is {copy / seconds:.0%} of a copy's speed.")
        return "\n".join(lines)


def _extra(name: str) -> Any:
    try:
        return importlib.import_module(f"torch_backend._inspect.report.{name}")
    except ImportError as error:
        raise ImportError(f"restride: this needs {error.name}: pip install '.[explain]' in its checkout") from error
