"""Under `dynamic=True` every float is symbolic, even a norm's epsilon.

AOTAutograd turns those in arithmetic into tensors, and has Dynamo start again with the others as constants. It finds
that out only after tracing the whole graph, though Dynamo's graph usually shows it.
"""

import operator
from collections.abc import Set

import torch
from torch import fx
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import TensorifyState
from torch._guards import TracingContext
from torch.utils._sympy.symbol import SymT, symbol_is_type

_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv)


def restart_if_floats_are_fixed(module: fx.GraphModule) -> None:
    context = TracingContext.try_get()
    if not (context and context.fake_mode and (env := context.fake_mode.shape_env)):
        return
    # A float that only Python reads, as in a branch, has a symbol but no node.
    fixed = {symbol for symbol in env.backed_var_to_val if symbol_is_type(symbol, SymT.FLOAT)}
    for node in module.graph.nodes:
        if isinstance(x := node.meta.get("example_value"), torch.SymFloat) and x.node.expr.free_symbols:
            if any(user.target not in _ARITHMETIC for user in node.users):
                return  # Starting again now might not be the last time.
            fixed -= x.node.expr.free_symbols
    restart_with_constants({symbol.name for symbol in fixed})


def restart_with_constants(floats: Set[str]) -> None:
    """Returns if all of these symbols are constants already."""
    if not floats <= TensorifyState.force_specializations:
        TensorifyState.force_specializations.update(floats)
        raise TensorifyScalarRestartAnalysis
