"""Kernels and loop nests as text, for people to read."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from torch_backend._ir.dtypes import NAMES
from torch_backend._ir.expr import Apply, Cases, Check, Const, Expr, Iota, Load, Reduce
from torch_backend._ir.kernel import Kernel, Store
from torch_backend._ir.loops import (
    Allocate,
    Assign,
    Barrier,
    Block,
    For,
    If,
    Kind,
    Microkernel,
    Prefetch,
    Statement,
    block,
    nest_of,
)
from torch_backend._ir.products import Dot
from torch_backend._ir.schedule import Variant
from torch_backend._symbolic.index import Axis, Div, Ix, Lookup, Pick, Sum
from torch_backend._symbolic.node import Node, walk

_INFIX = dict(zip("add sub mul div eq ne lt le and or xor shl shr".split(), "+ - * / == != < <= & | ^ << >>".split()))
_LONGEST = 60  # A longer expression gets a name and a line of its own.


def kernel_text(kernel: Kernel) -> str:
    return nest_text(nest_of(kernel))


def nest_text(nest: Statement) -> str:
    return "\n".join(_lines(nest))


def variant_text(variant: Variant) -> str:
    lines = [f"# {variant.tactic}: {variant.reason}"]
    if variant.numbers is not None:
        lines.append(f"# {variant.numbers}")
    conditions = [f"{size} == {value}" for size, value in variant.sizes.items()]
    conditions += [f"{_bare(str(condition))} >= 0" for condition in variant.requires]
    if conditions:
        lines.append(f"# only if {' and '.join(conditions)}")
    return "\n".join([*lines, *_lines(variant.nest)])


def _under(head: str, body: Statement) -> list[str]:
    return [f"{head}:", *(f"  {line}" for line in _lines(body))]


def _range(axis: Axis, start: Ix, stop: Ix) -> str:
    return f"{axis} in [{_bare(str(start))}, {_bare(str(stop))})"


def _lines(statement: Statement) -> Iterator[str]:
    match statement:
        case Block(parts):
            for part in parts:
                yield from _lines(part)
        case For(axis, start, stop, _, Kind.LET, _, body) if stop == start + 1:
            yield f"let {axis} = {_bare(str(start))}"
            yield from _lines(body)
        case For(axis, start, stop, _, Kind.LET, _, body):
            limit = stop.otherwise if isinstance(stop, Pick) and stop.then == start + 1 else stop
            yield from _under(f"let {axis} = {_bare(str(start))} if below {_bare(str(limit))}", body)
        case For(axis, start, stop, _, kind, lanes, body):
            yield from _under(f"{kind.value} {_range(axis, start, stop)}{f' by {lanes}' if lanes > 1 else ''}", body)
        case If(condition, then, otherwise):
            values = _Values([condition])
            yield from values.lines
            yield from _under(f"if {values.alone(condition)}{'' if isinstance(condition, Expr) else ' >= 0'}", then)
            yield from _under("else", otherwise) if otherwise is not block() else ()
        case Allocate(buffer, space, body):
            yield f"{space.value} {buffer}: {NAMES[buffer.dtype]}[{_bare(str(buffer.length))}]"
            yield from _lines(body)
        case Assign(stores):
            values = _Values(stores)
            yield from values.lines
            for store in stores:
                sign = f"{_INFIX.get(store.combine, store.combine)}=" if store.combine else "="
                yield f"{store.buffer}[{values.alone(store.index)}] {sign} {values.alone(store.value)}"
        case Prefetch(buffer, index, level):
            yield f"prefetch {buffer}[{_bare(str(index))}] into L{level}"
        case Microkernel(routine, parameters, _, body):
            yield from _under(f"microkernel {routine}({', '.join(map(str, parameters))})", body)
        case Barrier():
            yield "barrier"


def _bare(text: str) -> str:
    """Without the parentheses around the whole, if there are any."""
    depth = 0
    for position, character in enumerate(text):
        depth += (character == "(") - (character == ")")
        if depth == 0:
            return text[1:-1] if 0 < position == len(text) - 1 else text
    return text


class _Values:
    """`lines` name the values under `roots` that are long or used twice, so the text stays linear in their size."""

    def __init__(self, roots: Sequence[Any]) -> None:
        self.lines: list[str] = []
        self._texts: dict[Node, str] = {}
        nodes = list(walk(roots))
        uses = Counter(child for node in nodes for child in node.children if isinstance(child, Node))
        stored = {root.value for root in roots if isinstance(root, Store)}
        for node in nodes:
            if not isinstance(node, Store):
                text = self._format(node)
                shared = uses[node] > 1 and isinstance(node, Expr | Lookup) and not isinstance(node, Const | Load)
                if shared or (len(text) > _LONGEST and (node not in stored or uses[node] > 1)):
                    self.lines.append(f"v{len(self.lines)} = {_bare(text)}")
                    text = f"v{len(self.lines) - 1}"
                self._texts[node] = text

    def _text(self, item: Any) -> str:
        return self._texts[item] if isinstance(item, Node) else str(item)

    def alone(self, item: Any) -> str:
        return _bare(self._text(item))

    def _format(self, node: Node) -> str:
        text, alone = self._text, self.alone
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
            case Pick() if node.extremum:
                return f"{node.extremum}({alone(node.then)}, {alone(node.otherwise)})"
            case Cases() | Pick():
                return f"({text(node.then)} if {alone(node.condition)} >= 0 else {text(node.otherwise)})"
            case Check():
                return f"checked({alone(node.value)}, {alone(node.ok)})"
            case Reduce():
                upto = "" if node.upto is None else f" up to {alone(node.upto)}"
                ranges = ", ".join(_range(axis, axis.start, axis.stop) for axis in node.over)
                return f"{'sum' if node.op == 'add' else node.op}({alone(node.value)} for {ranges}{upto})"
            case Dot():
                ranges = ", ".join(_range(axis, axis.start, axis.stop) for axis in node.over)
                return f"{type(node).__name__.lower()}({alone(node.left)}, {alone(node.right)} for {ranges})"
            case Lookup():
                return f"index({alone(node.value)})"
            case Div():
                return f"({text(node.dividend)} // {text(node.divisor)})"
            case Sum():
                terms = ("*".join(map(text, atoms if c == 1 and atoms else (c, *atoms))) for atoms, c in node.terms)
                return f"({' + '.join(terms)})".replace("-1*", "-").replace("+ -", "- ")
        return str(node)
