"""Dynamo breaks up a `_foreach_lerp_` with one weight, and takes all the differences before any write.

That is wrong where members share memory. A program may write the same formula itself, and the graph does not tell the
two apart. So Dynamo traces the frame again, with the op left whole.
"""

from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, fx
from torch._dynamo import polyfills
from torch._dynamo.exc import TensorifyScalarRestartAnalysis

from torch_backend._capture.dynamo_callbacks import current_translator, during_dynamos_compile
from torch_backend._capture.list_updates import is_list_update, positions_share_memory
from torch_backend.errors import RestrideError


def restart_with_whole_lerps(module: fx.GraphModule) -> None:
    """Returns if there is no need."""
    graphs = (part.graph for part in module.modules() if isinstance(part, fx.GraphModule))
    if polyfills.foreach_lerp_inplace is _whole_lerp or not any(map(_may_hold_a_tied_lerp, graphs)):
        return
    if (translator := current_translator()) is None:
        raise RestrideError(
            "restride: a list of tensors that share memory is updated in place from their differences, as by "
            "_foreach_lerp_, which cannot be compiled ahead of time. Update the tensors one by one"
        )
    during_dynamos_compile(patch.object(polyfills, "foreach_lerp_inplace", _whole_lerp))
    translator.speculation_log.clear()  # Or the next trace would have to take the same steps.
    raise TensorifyScalarRestartAnalysis  # The only kind of restart that Dynamo lets a backend ask for.


def _may_hold_a_tied_lerp(graph: fx.Graph) -> bool:
    differences = graph.find_nodes(op="call_function", target=torch._foreach_sub)
    operands = (fx.map_arg(each.args, lambda node: node.meta.get("example_value")) for each in differences)
    return any(map(positions_share_memory, operands)) and any(map(is_list_update, graph.nodes))


def _whole_lerp(starts: Any, ends: Any, weight: Any) -> Any:
    if isinstance(weight, Tensor):  # Eager reads it once, before any write.
        torch.ops.aten._foreach_lerp_.List(starts, ends, [weight.clone()] * len(ends))
    else:
        torch.ops.aten._foreach_lerp_.Scalar(starts, ends, weight)
    return starts
