"""One call of a library op, with what the choice of its form needs to know about its surroundings."""

import operator
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from torch_backend._context import Context
from torch_backend._ir.view import View, computed
from torch_backend._lower.builder import Builder
from torch_backend._lower.library.freezing import Freezer
from torch_backend._lower.nodes import is_view
from torch_backend._lower.table import rule_for
from torch_backend._target import Target


@dataclass(frozen=True)
class Site:
    """`escaping` are the nodes whose memory an output shares, so that their layout is fixed.

    `values` has what earlier nodes became. `results` stand for the traced ones, where a call is asked for fewer.
    """

    node: fx.Node
    builder: Builder
    freezer: Freezer
    escaping: Collection[fx.Node]
    device: torch.device
    values: Mapping[fx.Node, Any]
    context: Context
    results: Any = None

    @property
    def example(self) -> Any:
        return self.results or self.node.meta["val"]

    @property
    def target(self) -> Target:
        return self.context.target(self.device)

    @property
    def has_onednn(self) -> bool:
        return (
            self.device.type == "cpu" and torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)
        )

    @property
    def feeds_a_kernel(self) -> bool:
        """Whether kernels alone read the result, so that they can finish it for free."""
        return self.node not in self.escaping and _only_kernels_read(self.node)

    def call(self, target: Any, *args: Any, strides: Any = None, into: bool = False) -> Any:
        return self.builder.call(target, args, {}, self.example, strides, may_alias=False, into=into)


def _only_kernels_read(node: fx.Node) -> bool:
    users = list(node.users)
    while users:
        user = users.pop()
        if is_view(user) or user.target is operator.getitem:
            users += user.users
        elif not rule_for(user.target):
            return False
    return True


def plus(x: View, bias: View) -> View:
    return computed(x.shape, x.dtype, lambda i: x[i] + bias.broadcast(x.shape)[i])
