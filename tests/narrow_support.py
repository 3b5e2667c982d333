"""What the tests of `precision` share."""

import pytest
from support import compile_recorded

from torch_backend._ops.narrow import narrow_product

ERROR = {"bfloat16": 0.004, "int8": 0.015, "int4": 0.1}
MARKS = [pytest.mark.usefixtures("only_on_the_cpu", "inference"), pytest.mark.filterwarnings("error:restride")]


def narrowed(fn, precision, dynamic=False, **options):
    return compile_recorded(fn, dynamic, {"precision": precision, "strict": True} | options)


def products(record):
    return [node for graph in record.graphs for node in graph.module.graph.nodes if node.target is narrow_product]


def error(got, expected):
    return float((got.float() - expected.float()).norm() / expected.float().norm())


def is_exact(got, expected):
    """Within float32's rounding, which is far below any narrow type's."""
    return error(got, expected) < 1e-5
