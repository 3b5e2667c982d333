"""The Python blocks of the manual's pages."""

import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
RECIPES = ROOT / "docs" / "recipes.md"
FENCE = re.compile(r"^( *)```(?:python|py)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


def blocks(text):
    """Each is padded to its place in the page, so that a traceback gives the page's line."""
    return ["\n" * text.count("\n", 0, match.start(2)) + textwrap.dedent(match[2]) for match in FENCE.finditer(text)]


def blocks_by_heading(text):
    found, lines_above = {}, 0
    for section in re.split(r"^(?=## )", text, flags=re.MULTILINE):
        if code := blocks("\n" * lines_above + section):
            found[section.partition("\n")[0].lstrip("# ")] = code
        lines_above += section.count("\n")
    return found
