"""Nodes are interned, so a name that two tactics both choose must not pass unseen."""

import pytest
import torch

from torch_backend._ir.expr import Buffer, const
from torch_backend._ir.kernel import Store
from torch_backend._ir.loops import Space, allocated, assign, block, nested
from torch_backend._ir.schedule import Schedule, Variant
from torch_backend._symbolic.index import Axis

LANE, TABLE = Axis("lane", 0, 8), Buffer("table", torch.float32, 8)


def with_table(body):
    return allocated([TABLE], Space.SCRATCH, body)


FILL = with_table(nested([LANE], assign([Store(TABLE, LANE, const(0, torch.float32), None)])))


def scheduled(nest):
    return Schedule(None, (Variant(None, tactic="staged", nest=nest),))


@pytest.mark.parametrize("nest, name", [(with_table(FILL), "table"), (nested([LANE], FILL), "lane")])
def test_a_variable_inside_its_own_scope_is_caught(nest, name):
    with pytest.raises(AssertionError, match=f"the staged tactic has two variables named {name}"):
        scheduled(nest)


def test_a_name_may_be_used_again_after_its_scope():
    assert scheduled(block(FILL, FILL)).tactic == "staged"
