"""Under `dynamic=True` a convolution's filter has symbolic sizes unless it is a module's. They seldom change, and
the fast kernels need them.

So a function's first graph takes them as constants. If they do change, its later graphs leave them symbolic.
"""

from typing import Any

import torch
from torch import fx
from torch._guards import CompileContext, TracingContext
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, guard_int
from torch.utils._pytree import tree_leaves

_CONVOLUTIONS = {getattr(torch, f"{kind}{rank}d") for kind in ("conv", "conv_transpose") for rank in (1, 2, 3)}


def fix_filter_sizes(module: fx.GraphModule) -> None:
    """Adds Dynamo guards."""
    compilation = CompileContext.current_compile_id()
    if torch._dynamo.config.assume_static_by_default or compilation is None or compilation.frame_compile_id != 0:
        return
    if _has_marked_sizes():  # To fix one of those would be an error.
        return
    for node in module.graph.nodes:
        if node.op == "call_function" and node.target in _CONVOLUTIONS and len(node.args) > 1:
            weight, *settings = fx.node.map_arg([*node.args[1:], *node.kwargs.values()], _example)
            if isinstance(weight, torch.Tensor) and weight.device.type == "cpu":
                for size in (*weight.shape, *tree_leaves(settings)):
                    if isinstance(size, torch.SymInt) and not free_unbacked_symbols(size):
                        guard_int(size)


def _has_marked_sizes() -> bool:
    """By `mark_dynamic`. A tensor of which only the sizes are read is not among the graph's inputs."""
    context = TracingContext.try_get()
    env = context and context.fake_mode and context.fake_mode.shape_env
    tracked = [each.symbolic_context for each in getattr(env, "tracked_fakes", None) or ()]
    return any(mark and not mark.warn_only for each in tracked for mark in getattr(each, "constraint_sizes", ()))


def _example(node: fx.Node) -> Any:
    return node.meta.get("example_value")
