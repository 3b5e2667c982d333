"""The layers of a captured graph that `precision` must leave as they are, and what the user is told of them."""

from collections.abc import Collection

import torch
from torch import fx

from torch_backend._capture.kept_weights import KEPT
from torch_backend._lower.precision import NAMED, NOT_ON_THE_CPU, TRAINED, exempt, judge_layers, verdicts
from torch_backend._options import Options
from torch_backend._target import CpuTarget, target_for


def exempt_weights(
    graph: fx.Graph, source: fx.Graph, weights: Collection[int], is_trained: bool, options: Options
) -> None:
    """`graph` is AOTAutograd's and `source` is Dynamo's. `weights` are the positions of parameters and buffers."""
    nodes = [node for n, node in enumerate(graph.find_nodes(op="placeholder")) if n in weights]
    if is_trained:
        exempt(nodes, TRAINED)
    elif not isinstance(target_for(torch.device("cpu")), CpuTarget):
        exempt(nodes, NOT_ON_THE_CPU)
    elif kept := {n for n, node in enumerate(source.find_nodes(op="placeholder")) if node.meta.get(KEPT)}:
        exempt([node for node in nodes if _position_in_source(node) in (*kept, None)], NAMED)
    if is_trained or not nodes:  # Nothing is frozen, so no later stage looks at the layers.
        judge_layers(graph, nodes, options)


def notices(graph: fx.Graph) -> tuple[str, ...]:
    """Once the graph is compiled."""
    reasons = {verdict.reason for verdict in verdicts(graph).values()}
    return tuple(f"'precision' is not applied, since {why}" for why in (TRAINED, NOT_ON_THE_CPU) if why in reasons)


def _position_in_source(node: fx.Node) -> int | None:
    """None if AOTAutograd made this input out of others."""
    return getattr(node.meta.get("desc"), "idx", None)
