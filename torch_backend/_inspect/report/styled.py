"""The report through rich, for a terminal or a notebook. All text goes in as `Text`, which is never read as markup."""

import io
from collections.abc import Iterator, Sequence

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.rule import Rule
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

from torch_backend._inspect.report.wording import Entry, Section

_STYLES = {"kernel": "bold green", "fallback": "bold red", "break": "bold magenta", "layers": "bold blue"}
_PRE = '<pre style="margin: 0; line-height: 1.3; font-family: Menlo, Consolas, monospace">{code}</pre>'


def show(summary: str, sections: Sequence[Section], code: bool) -> None:
    console = Console()
    for part, is_code in _parts(summary, sections):
        if code or not is_code:
            console.print(part)


def page(summary: str, sections: Sequence[Section]) -> str:
    """HTML, with each kernel's code folded away."""
    console = Console(file=io.StringIO(), record=True, width=110, force_jupyter=False)
    pieces = []
    for part, is_code in _parts(summary, sections):
        console.print(part)
        piece = console.export_html(code_format=_PRE, inline_styles=True)
        pieces.append(
            f'<details style="margin-left: 1.5em"><summary>code</summary>{piece}</details>' if is_code else piece
        )
    return "".join(pieces)


def _parts(summary: str, sections: Sequence[Section]) -> Iterator[tuple[RenderableType, bool]]:
    yield Text(summary, "bold"), False
    for section in sections:
        yield Rule(Text(section.title, "bold"), align="left", style="dim"), False
        for entry in section.entries:
            yield Text(entry.title, _STYLES[entry.kind]), False
            yield Padding(_table(entry), (0, 2)), False
            if entry.source:
                source = Syntax(entry.source, "cpp", theme="ansi_light", word_wrap=True)
                yield Padding(source, (0, 2)), True
        if section.footer:
            yield Text(section.footer, "dim"), False


def _table(entry: Entry) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", no_wrap=True)
    table.add_column(overflow="fold")
    for label, text in entry.rows:
        table.add_row(label, Text(text, "cyan" if label in ("source", "") else ""))
    return table
