"""Stand-ins for a graph's tensors. Tuning never sees the user's data, and draws from no generator of theirs."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from torch_backend._ir.graph import leaves
from torch_backend._symbolic.index import Extent, hint
from torch_backend._symbolic.ranges import ceil_div
from torch_backend._target import CpuTarget

_PATTERN = 4093  # Random values, which then repeat. A prime, so that rows differ.
_MOST_COPIES = 32


def has_traced_sizes(module: fx.GraphModule) -> bool:
    """Whether tracing saw a value for every size. The guesses for those that depend on data need not fit together."""
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    values = leaves([node.meta.get("val") for graph in graphs for node in graph.nodes])
    return not any(free_unbacked_symbols(x) for x in values if isinstance(x, torch.Tensor | torch.SymInt))


def span(shape: Sequence[Extent], strides: Sequence[Extent]) -> int:
    """The elements from a tensor's first to its last, at the traced sizes."""
    return 1 + sum(max(hint(size) - 1, 0) * hint(stride) for size, stride in zip(shape, strides, strict=True))


def filled(length: int, dtype: torch.dtype) -> torch.Tensor:
    """Values near 1, which suit a root, a logarithm or a division, and of which none is an outlier."""
    pattern = 1 + torch.rand(min(length, _PATTERN), generator=torch.Generator(), dtype=torch.float32, device="cpu")
    return pattern.to(dtype).repeat(ceil_div(length, len(pattern)))[:length]


def in_turns(
    tensors: Sequence[torch.Tensor], far: Sequence[bool], graph_bytes: int, target: CpuTarget
) -> Iterator[list[torch.Tensor]]:
    """The tensors for one run after another. Those that are `far` go round copies of themselves.

    Between two calls of a graph, all its other inputs pass through the caches. So its weights are seldom found there.
    """
    own = sum(x.nbytes for x, is_far in zip(tensors, far, strict=True) if is_far)
    count = min(min(graph_bytes, 2 * target.last_cache_bytes) // max(own, 1), _MOST_COPIES)
    copies = ([x.clone() if is_far else x for x, is_far in zip(tensors, far, strict=True)] for _ in range(count - 1))
    return itertools.cycle([list(tensors), *copies])
