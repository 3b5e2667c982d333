"""Kernels and loop nests as text, for people to read."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from torch_backend._ir.dtypes import NAMES
from torch_backend._ir.expr import Apply, Cases, Check, Const, Expr, Iota, Load, Reduce
from torch_backend._ir.kernel import Kernel, Store
from torch_backend._ir.nest import Accumulate, Body, Branch, Loop, Nest, Packed, Span, Tiles, Vectors
from torch_backend._symbolic.index import Axis, Div, Lookup, Pick, Sum
from torch_backend._symbolic.node import Node, walk

_INFIX = dict(zip("add sub mul div eq ne lt le and or xor shl shr".split(), "+ - * / == != < <= & | ^ << >>".split()))
_LONGEST = 60  # A longer expression gets a name and a line of its own.


def kernel_text(kernel: Kernel) -> str:
    body: list[str] = []
    for stage in kernel.stages:
        body += _over(stage.inner, _Values(stage.stores).lines)
    return "\n".join(_over(kernel.outer, body))


def nest_text(nest: Nest) -> str:
    lines = [f"# {nest.tactic}: {nest.reason}"]
    if nest.requires:
        lines.append("# only if " + " and ".join(f"{size} == {value}" for size, value in nest.requires.items()))
    if nest.streamed:
        condition = f", only if {_bare(str(nest.excess))} >= 0" * (not isinstance(nest.excess, int))
        lines.append(f"# streams {', '.join(sorted(map(str, nest.streamed)))} past the caches{condition}")
    return "\n".join([*lines, *_body(nest.setup), *_over(nest.shared, list(_body(nest.body)), "parallel for")])


def _under(head: str, lines: Any) -> list[str]:
    return [f"{head}:", *(f"  {line}" for line in lines)]


def _ranges(axes: Sequence[Axis]) -> str:
    return ", ".join(_range(Span.whole(axis)) for axis in axes)


def _range(span: Span) -> str:
    return f"{span.axis} in [{_bare(str(span.start))}, {_bare(str(span.stop))})"


def _over(axes: Sequence[Axis], lines: list[str], keyword: str = "for") -> list[str]:
    return _under(f"{keyword} {_ranges(axes)}", lines) if axes else lines


def _body(body: Body) -> Iterator[str]:
    for statement in body:
        match statement:
            case Loop():
                yield from _under(f"for {_range(statement.span)}", _body(statement.body))
            case Branch():
                yield from _under(f"if {statement.condition} >= 0", _body(statement.then))
                yield from _under("else", _body(statement.otherwise)) if statement.otherwise else ()
            case Vectors():
                lines = _Values([store for group in statement.groups for store in group]).lines
                yield from _under(f"vector for {_range(statement.span)}", lines) if statement.span else lines
            case Accumulate():
                totals = ", ".join(f"{buffer} by {op}" for buffer, op in statement.totals)
                yield from _under(f"accumulate {totals} in registers", _body(statement.body))
            case Tiles():
                crossed = ", ".join(str(tile.loads[0].buffer) for tile in statement.tiles)
                yield from _under(f"tiles of {crossed} for {_range(statement.rows)}", _body((statement.vectors,)))
            case Packed():
                yield from _under(f"packed for {_range(statement.span)}", _Values([statement.store]).lines)


def _bare(text: str) -> str:
    """Without the parentheses around the whole, if there are any."""
    depth = 0
    for position, character in enumerate(text):
        depth += (character == "(") - (character == ")")
        if depth == 0:
            return text[1:-1] if 0 < position == len(text) - 1 else text
    return text


class _Values:
    """Stores, after lines that name the values which are long or used twice. The text stays linear in their size."""

    def __init__(self, stores: Sequence[Store]) -> None:
        self.lines: list[str] = []
        self._texts: dict[Node, str] = {}
        nodes = list(walk(stores))
        uses = Counter(child for node in nodes for child in node.children if isinstance(child, Node))
        stored = {store.value for store in stores}
        for node in nodes:
            if not isinstance(node, Store):
                text = self._format(node)
                shared = uses[node] > 1 and isinstance(node, Expr | Lookup) and not isinstance(node, Const | Load)
                if shared or (len(text) > _LONGEST and (node not in stored or uses[node] > 1)):
                    self.lines.append(f"v{len(self.lines)} = {_bare(text)}")
                    text = f"v{len(self.lines) - 1}"
                self._texts[node] = text
        for store in stores:
            sign = f"{_INFIX.get(store.combine, store.combine)}=" if store.combine else "="
            self.lines.append(f"{store.buffer}[{self._alone(store.index)}] {sign} {self._alone(store.value)}")

    def _text(self, item: Any) -> str:
        return self._texts[item] if isinstance(item, Node) else str(item)

    def _alone(self, item: Any) -> str:
        return _bare(self._text(item))

    def _format(self, node: Node) -> str:
        text, alone = self._text, self._alone
        match node:
            case Const():
                return node.text
            case Load():
                return f"{node.buffer}[{alone(node.index)}]"
            case Iota():
                return f"{NAMES[node.dtype]}({alone(node.index)})"
            case Apply() if node.op in _INFIX:
                return f"({text(node.args[0])} {_INFIX[node.op]} {text(node.args[1])})"
            case Apply():
                name = {"cast": NAMES[node.dtype], "bitcast": f"bits_as_{NAMES[node.dtype]}"}.get(node.op, node.op)
                return f"{name}({', '.join(map(alone, node.args))})"
            case Cases() | Pick():
                return f"({text(node.then)} if {alone(node.condition)} >= 0 else {text(node.otherwise)})"
            case Check():
                return f"checked({alone(node.value)}, {alone(node.ok)})"
            case Reduce():
                upto = "" if node.upto is None else f" up to {alone(node.upto)}"
                return f"{'sum' if node.op == 'add' else node.op}({alone(node.value)} for {_ranges(node.over)}{upto})"
            case Lookup():
                return f"index({alone(node.value)})"
            case Div():
                return f"({text(node.dividend)} // {text(node.divisor)})"
            case Sum():
                terms = ("*".join(map(text, atoms if c == 1 and atoms else (c, *atoms))) for atoms, c in node.terms)
                return f"({' + '.join(terms)})".replace("-1*", "-").replace("+ -", "- ")
        return str(node)
