"""A node's children, and how it is rebuilt from others, follow from its fields."""

from dataclasses import dataclass

import pytest

from torch_backend._symbolic.index import Axis, Ix
from torch_backend._symbolic.node import Node, substitute

X, Y = Axis("x", 0, 4), Axis("y", 0, 8)


@dataclass(frozen=True, eq=False)
class Example(Node):
    name: str
    pairs: tuple[tuple[Ix, Ix], ...] | None
    steps: tuple[int, ...]
    optional: "Ix | None"
    bound: Axis

    not_children = ("bound",)


@pytest.mark.parametrize(
    "pairs, optional, children",
    [(None, None, (None, None)), ((), X, (X,)), (((X, 1), (2, Y)), 3, (3, X, 1, 2, Y))],
)
def test_single_children_come_before_the_members_of_tuples(pairs, optional, children):
    node = Example("example", pairs, (5, 6), optional, Y)
    assert node.children == children
    assert node.rebuilt(children) is node


def test_a_rewrite_reaches_every_child_and_nothing_else():
    node = Example("example", ((X, 1), (2, X + 1)), (5, 6), X, X)
    assert substitute(node, {X: Y}) is Example("example", ((Y, 1), (2, Y + 1)), (5, 6), Y, X)
