"""Under `dynamic=True` a convolution's filter has symbolic sizes unless it is a module's. They seldom change, and
the fast kernels need them.

So a function's first graph takes them as constants. If they do change, its later graphs leave them symbolic.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._guards import CompileContext
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, guard_int
from torch.utils._pytree import tree_leaves

_CONVOLUTIONS = {getattr(torch, f"{kind}{rank}d") for kind in ("conv", "conv_transpose") for rank in (1, 2, 3)}


def fix_filter_sizes(module: fx.GraphModule, inputs: Sequence[Any]) -> None:
    """Adds Dynamo guards."""
    compilation = CompileContext.current_compile_id()
    if torch._dynamo.config.assume_static_by_default or compilation is None or compilation.frame_compile_id != 0:
        return
    if any(getattr(x, "_dynamo_dynamic_indices", None) for x in inputs):  # To fix one of those would be an error.
        return
    for node in module.graph.nodes:
        if node.op == "call_function" and node.target in _CONVOLUTIONS and len(node.args) > 1:
            weight, *settings = fx.node.map_arg([*node.args[1:], *node.kwargs.values()], _example)
            if isinstance(weight, torch.Tensor) and weight.device.type == "cpu":
                for size in (*weight.shape, *tree_leaves(settings)):
                    if isinstance(size, torch.SymInt) and not free_unbacked_symbols(size):
                        guard_int(size)


def _example(node: fx.Node) -> Any:
    return node.meta.get("example_value")
