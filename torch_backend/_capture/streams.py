"""Code that changes CUDA streams runs in eager: kernels all go to one stream, and fusion moves them past events.

Dynamo's graph only notes each node's stream, and would itself run on one. So the whole frame is left alone.
"""

import torch
from torch import fx
from torch._dynamo.exc import SkipFrame

from torch_backend._capture.fallback import excuse
from torch_backend._options import Options
from torch_backend.errors import Rejected

_REASON = "it changes streams or uses their events. Compile the parts in between instead"


def skip_if_streams_change(module: fx.GraphModule, options: Options) -> None:
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    if any(_uses_a_stream(node) for graph in graphs for node in graph.nodes):
        raise SkipFrame(excuse(Rejected(_REASON), lambda: module, options))


def _uses_a_stream(node: fx.Node) -> bool:
    values = (each.meta.get("example_value") for each in node.all_input_nodes)
    return (
        "stream" in node.meta.get("custom", ())
        or (node.op == "call_function" and str(node.target).startswith("streams."))
        or (node.op != "output" and any(isinstance(value, torch.Stream | torch.Event) for value in values))
    )
