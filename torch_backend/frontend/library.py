"""Library ops stay eager calls. This chooses their form and the layout of their operands."""

from typing import Any

from torch import fx

from torch_backend.frontend.builder import Builder
from torch_backend.ops.random import LIBRARY_OPS
from torch_backend.options import Options

_NAMES = (
    "mm",
    "bmm",
    "addmm",
    "baddbmm",
    "addbmm",
    "mv",
    "addmv",
    "dot",
    "vdot",
    "_int_mm",
    "_scaled_mm",
    "_addmm_activation",
)
_PARTS = ("convolution", "attention")
_NAMESPACES = ("_c10d_functional", "c10d_functional", "_c10d_functional_autograd")


def is_library(op: Any) -> bool:
    namespace, _, name = getattr(op, "_name", "").partition("::")
    name = name.partition(".")[0]
    in_aten = namespace == "aten" and (name in _NAMES or any(part in name for part in _PARTS))
    return in_aten or namespace in _NAMESPACES or op in LIBRARY_OPS


class Library:
    def __init__(self, builder: Builder, options: Options, frozen: set[fx.Node]) -> None:
        self.builder, self.options, self.frozen = builder, options, frozen

    def planned(self, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
        return None
