"""The report's words, shared by its forms: plain text, rich's tables, HTML and the picture."""

import itertools
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from torch_backend._inspect.report.facts import EagerOp, GraphBreak, GraphFacts, KernelFacts, LayerFacts
from torch_backend._observe.lines import Line

_MOST_LINES, _MOST_MODULES = 8, 12
_WIDTH = 110


@dataclass(frozen=True)
class Entry:
    """A kernel, a fallback, a graph break or some layers. `rows` are (label, text), and `source` is a kernel's code."""

    kind: str
    title: str
    rows: list[tuple[str, str]]
    source: str = ""


@dataclass(frozen=True)
class Section:
    title: str
    entries: list[Entry]
    footer: str = ""


def printable(text: str) -> str:
    """Text from user code must not steer a terminal, or hold what XML forbids."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def amount(size: float) -> str:
    for unit in ("B", "kB", "MB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} GB"


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.0f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def traffic(ours: int, eager: int) -> str:
    return f"{amount(ours)}, against {amount(eager)} in eager" if eager else f"{amount(ours)}, which eager does not"


def sections(graphs: Sequence[GraphFacts], graph_breaks: Sequence[GraphBreak]) -> list[Section]:
    result = []
    for title, graph, numbers in numbered(graphs):
        alike: dict[int, list[KernelFacts]] = {}
        for kernel, number in numbers.items():
            alike.setdefault(number, []).append(kernel)
        entries = [_kernel(number, kernels) for number, kernels in alike.items()]
        eager = [step for step in graph.steps if isinstance(step, EagerOp)]
        fallbacks = Counter((op.op, op.reason, op.advice, tuple(op.lines)) for op in eager if not op.is_library)
        for (op, reason, advice, lines), count in fallbacks.items():
            entries.append(_problem("fallback", f"fallback: {op}{_times(count)}", reason, advice, lines))
        library = Counter((op.op, op.reason) for op in eager if op.is_library)
        calls = (f"{op}{_times(count)}: {reason}" for (op, reason), count in library.items())
        result.append(Section(title, entries, printable("library ops: " + "; ".join(calls) if library else "")))
    if layers := [layer for graph in graphs for layer in graph.layers]:
        result.append(Section("Precision", _layers(layers)))
    if graph_breaks:
        entries = [_problem("break", "graph break", cut.reason, cut.advice, cut.lines) for cut in graph_breaks]
        result.append(Section("Graph breaks", entries))
    return result


def numbered(graphs: Sequence[GraphFacts]) -> Iterator[tuple[str, GraphFacts, dict[KernelFacts, int]]]:
    """Each graph's title, and its kernels' numbers. The same code for the same lines, as in a model's layers,
    has one number."""
    numbers, forwards = itertools.count(1), 0
    for graph in graphs:
        forwards += graph.phase != "backward"
        kernels = [step for step in graph.steps if isinstance(step, KernelFacts)]
        keys = {kernel: (kernel.source, *kernel.ops, *kernel.lines) for kernel in kernels}
        by_key = {key: next(numbers) for key in dict.fromkeys(keys.values())}
        yield f"Graph {forwards}, {graph.phase}", graph, {kernel: by_key[key] for kernel, key in keys.items()}


def _times(count: int) -> str:
    return f" ({count} times)" if count > 1 else ""


def _kernel(number: int, launches: Sequence[KernelFacts]) -> Entry:
    kernel = launches[0]
    rows = [
        *_lines(kernel.lines),
        ("ops", ", ".join(kernel.ops)),
        ("writes", ", ".join(kernel.outputs)),
        ("tactic", f"{kernel.tactic}: {kernel.reason}"),
        ("moves", traffic(kernel.bytes, kernel.eager_bytes)),
    ]
    if timings := [launch.timing for launch in launches if launch.timing]:
        ours, copy = sum(t.seconds for t in timings), sum(t.copy_seconds for t in timings)
        rows.append(("time", f"{duration(ours / len(timings))}, {copy / ours:.0%} of a copy's speed"))
    return _entry("kernel", f"kernel {number}: {kernel.name}{_times(len(launches))}", rows, kernel.source)


def _layers(layers: Sequence[LayerFacts]) -> list[Entry]:
    """An entry for each outcome, with the narrowed layers first."""
    alike: dict[tuple[bool, str, str], list[LayerFacts]] = {}
    for layer in sorted(layers, key=lambda layer: not layer.is_narrowed):
        alike.setdefault((layer.is_narrowed, layer.precision, layer.reason), []).append(layer)
    entries = []
    for (is_narrowed, precision, reason), group in alike.items():
        names = [*dict.fromkeys(layer.module for layer in group if layer.module)]
        if len(names) > _MOST_MODULES:
            names[_MOST_MODULES:] = [f"and {len(names) - _MOST_MODULES} more"]
        lines = [*dict.fromkeys(line for layer in group if not layer.module for line in layer.lines)]
        rows = [("modules", ", ".join(names)), *_lines(lines), ("reason", reason)]
        title = f"{'narrowed to' if is_narrowed else 'left in'} {precision}: {counted(len(group), 'layer')}"
        entries.append(_entry("layers", title, [(label, text) for label, text in rows if text]))
    return entries


def _problem(kind: str, title: str, reason: str, advice: str, lines: Sequence[Line]) -> Entry:
    return _entry(kind, title, [*_lines(lines), ("reason", reason), *([("advice", advice)] if advice else [])])


def _entry(kind: str, title: str, rows: Iterable[tuple[str, str]], source: str = "") -> Entry:
    return Entry(kind, printable(title), [(label, printable(text)) for label, text in rows], source)


def _lines(lines: Sequence[Line]) -> list[tuple[str, str]]:
    texts = [str(line) for line in lines[:_MOST_LINES]]
    texts += [f"and {counted(len(lines) - _MOST_LINES, 'more line')}"] * (len(lines) > _MOST_LINES)
    return [("" if n else "source", text) for n, text in enumerate(texts)]


def plain_text(summary: str, parts: Sequence[Section], code: bool) -> str:
    def wrapped(head: str, text: str) -> list[str]:
        indent = " " * len(head)
        return textwrap.wrap(text, _WIDTH, initial_indent=head, subsequent_indent=indent + "  ", break_long_words=False)

    lines = [summary]
    for section in parts:
        lines += ["", section.title]
        for entry in section.entries:
            lines.append(f"  {entry.title}")
            lines += [line for label, text in entry.rows for line in wrapped(f"    {label:8}", text)]
            lines += [f"    | {line}" for line in entry.source.splitlines() if code]
        lines += wrapped("  ", section.footer)
    return "\n".join(lines)
