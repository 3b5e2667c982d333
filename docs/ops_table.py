"""Rewrite the table in ops.md from the rule table. Run it after adding a rule: python docs/ops_table.py"""

import itertools
from pathlib import Path

import torch_backend._lower.rules  # noqa: F401 - fills the tables.
from torch_backend._capture.autograd import FROM_TORCH
from torch_backend._lower.products.generated import GENERATED
from torch_backend._lower.table import COMPLEX_RULES, RULES

PAGE = Path(__file__).with_name("ops.md")
HEADER = "| | Ops |\n| --- | --- |\n"


def bare(name):
    return name.rpartition(".")[2].strip("_")


def updated_page():
    packets = {str(getattr(op, "overloadpacket", op)) for op in (*RULES, *COMPLEX_RULES, *GENERATED, *FROM_TORCH)}
    names = sorted((name.removeprefix("aten.") for name in packets), key=lambda name: (bare(name), name))
    rows = (
        f"| {letter} | {', '.join(f'`{name}`' for name in group)} |\n"
        for letter, group in itertools.groupby(names, lambda name: bare(name)[0])
    )
    return PAGE.read_text().partition(HEADER)[0] + HEADER + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(updated_page())
