"""Rewrite the table in ops.md from the rule table. Run it after adding a rule: python docs/ops_table.py"""

import itertools
from pathlib import Path

from torch_backend._lower.products.generated import GENERATED
from torch_backend._lower.rules.indexing import accumulating
from torch_backend._lower.table import RULES

PAGE = Path(__file__).with_name("ops.md")
HEADER = "| | Ops |\n| --- | --- |\n"


def bare(name):
    return name.rpartition(".")[2].strip("_")


def updated_page():
    fused = (op for op, rule in RULES.items() if rule is not accumulating)  # That one only gives its reason.
    packets = {str(getattr(op, "overloadpacket", op)) for op in (*fused, *GENERATED)}
    names = sorted((name.removeprefix("aten.") for name in packets), key=lambda name: (bare(name), name))
    rows = (
        f"| {letter} | {', '.join(f'`{name}`' for name in group)} |\n"
        for letter, group in itertools.groupby(names, lambda name: bare(name)[0])
    )
    return PAGE.read_text().partition(HEADER)[0] + HEADER + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(updated_page())
