"""The graphs as an SVG, laid out by Graphviz."""

import html
import textwrap
from collections.abc import Sequence

import pygraphviz

from torch_backend._inspect.report.facts import EagerOp, GraphFacts, KernelFacts, Port
from torch_backend._inspect.report.wording import amount, duration, numbered, printable

_FONT = "Helvetica,Arial,sans-serif"
_KERNEL, _FALLBACK, _LIBRARY = ("#dcf2e0", "#2e7d43"), ("#fde0dc", "#c0392b"), ("#eceff3", "#8792a2")
_COLUMNS = 40


def svg(graphs: Sequence[GraphFacts]) -> str:
    drawing = pygraphviz.AGraph(name="restride", directed=True, strict=False, bgcolor="white", ranksep=0.25, pad=0.15)
    drawing.graph_attr.update(fontname=_FONT, fontsize=13)
    drawing.node_attr.update(fontname=_FONT, fontsize=10, shape="box", style="rounded,filled", margin="0.15,0.04")
    drawing.edge_attr.update(fontname=_FONT, fontsize=9, color="#66707d", fontcolor="#4a525c", arrowsize=0.7)
    for position, (title, graph, numbers) in enumerate(numbered(graphs)):
        items = dict.fromkeys([*graph.steps, *(end for edge in graph.edges for end in edge[:2])])
        names = {item: f"n{position}_{n}" for n, item in enumerate(items)}
        for item, name in names.items():
            drawing.add_node(name, **_looks(item, numbers[item] if isinstance(item, KernelFacts) else 0))
        for start, end, tensor in graph.edges:
            drawing.add_edge(names[start], names[end], label=_label([f" {tensor} "], bold=False))
        drawing.add_subgraph(list(names.values()), f"cluster{position}", label=title, color="#c5cbd3", style="rounded")
    text = drawing.draw(format="svg", prog="dot").decode()
    return text[text.index("<svg") :]


def _looks(item: KernelFacts | EagerOp | Port, number: int) -> dict[str, str]:
    if isinstance(item, Port):
        return {"label": item.name, "shape": "plaintext", "style": "", "height": "0.2", "margin": "0.02"}
    if isinstance(item, KernelFacts):
        facts = f"{amount(item.bytes)}, {duration(item.timing.seconds)}" if item.timing else amount(item.bytes)
        ops = textwrap.wrap(", ".join(item.ops), _COLUMNS, max_lines=4, placeholder=" ...", break_long_words=False)
        rows, colours = [f"kernel {number}: {item.tactic}", *ops, facts], _KERNEL
    elif item.is_library:
        rows, colours = [item.op], _LIBRARY
    else:
        rows, colours = [f"fallback: {item.op}", *textwrap.wrap(item.reason, _COLUMNS, max_lines=3)], _FALLBACK
    places = [str(line).partition("  ")[0] for line in item.lines]
    rows += [", ".join(places[:2]) + ", ..." * (len(places) > 2)] if places else []
    return {"label": _label(rows, bold=True), "fillcolor": colours[0], "color": colours[1]}


def _label(rows: Sequence[str], bold: bool) -> str:
    """Graphviz expands backslash escapes even in its HTML-like labels."""
    first, *rest = (html.escape(printable(row)).replace("\\", "\\\\") for row in rows)
    cells = "".join(f"<TR><TD>{row}</TD></TR>" for row in (f"<B>{first}</B>" if bold else first, *rest))
    return f'<<TABLE BORDER="0" CELLSPACING="0" CELLPADDING="1">{cells}</TABLE>>'
