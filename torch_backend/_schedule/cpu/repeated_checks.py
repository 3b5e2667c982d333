"""Drop the check of a value whose own address is checked alike, so that a row's index is checked once for the row.

check(i < n, x[check(i < n, i), d])    =>    x[check(i < n, i), d]
"""

from typing import Any

from torch_backend._ir.expr import Check
from torch_backend._ir.kernel import Kernel
from torch_backend._schedule.accesses import unconditional
from torch_backend._symbolic.node import rewrite


def without_repeated_checks(kernel: Kernel) -> Kernel:
    def unchecked(node: Any) -> Any:
        if not isinstance(node, Check):
            return None
        inner = (x for x in unconditional([node.value]) if isinstance(x, Check))
        return node.value if any((x.ok, x.failure) == (node.ok, node.failure) for x in inner) else None

    return rewrite(kernel, unchecked, again=True) if kernel.failures else kernel
