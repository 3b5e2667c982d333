"""Pickles that may hold ops and FX graphs.

Torch's own pickle of a graph is its Python code, and tracing that again would run higher-order ops.
"""

import io
import operator
import pickle
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from torch_backend._ir.names import qualified_name, resolve


@dataclass(frozen=True)
class _Earlier:
    name: str


@dataclass(frozen=True)
class _Traced:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device


def dumps(value: Any, with_values: fx.GraphModule | None = None) -> bytes:
    """The graph `with_values` keeps what lowering reads of its nodes. It must be one that `can_keep_values`."""

    class Pickler(pickle.Pickler):
        def reducer_override(self, x: Any) -> Any:
            if isinstance(x, fx.GraphModule):
                return _module, _parts(x, x is with_values)
            if isinstance(x, torch._ops.OperatorBase | torch._ops.OpOverloadPacket) and (name := qualified_name(x)):
                return resolve, (name,)
            return NotImplemented

    with io.BytesIO() as file, torch.utils._python_dispatch._disable_current_modes():
        Pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
        return file.getvalue()


def can_keep_values(module: fx.GraphModule) -> bool:
    """Whether all that it computes is plain tensors of static sizes, with no branch or loop."""

    def is_plain(x: Any) -> bool:
        if not isinstance(x, torch.Tensor):
            return all(map(is_plain, x)) if isinstance(x, list | tuple) else x is None
        is_dense = x.layout == torch.strided and not (x.is_nested or x.is_quantized or x._is_zerotensor())
        numbers = (*x.shape, *x.stride(), x.storage_offset()) if is_dense else ()
        return is_dense and not (x.is_conj() or x.is_neg()) and all(isinstance(n, int) for n in numbers)

    has_bodies = any(isinstance(child, fx.GraphModule) for child in module.children())
    return not has_bodies and all(is_plain(node.meta.get("val")) for node in module.graph.nodes)


def _parts(module: fx.GraphModule, with_values: bool) -> tuple[dict[str, Any], list[tuple[Any, ...]]]:
    def traced(x: Any) -> Any:
        is_tensor = isinstance(x, torch.Tensor)
        return _Traced(tuple(x.shape), x.stride(), x.storage_offset(), x.dtype, x.device) if is_tensor else x

    def by_name(x: Any) -> Any:
        return _Earlier(x.name) if isinstance(x, fx.Node) else x

    attributes, nodes = {}, []
    for node in module.graph.nodes:
        if node.op in ("get_attr", "call_module"):
            attributes[node.target] = operator.attrgetter(node.target)(module)
        meta = {"stack_trace": node.meta.get("stack_trace")}
        if with_values:
            meta["val"] = fx.node.map_aggregate(node.meta.get("val"), traced)
        arguments = fx.node.map_aggregate((node.args, node.kwargs), by_name)
        nodes.append((node.op, node.name, node.target, arguments, meta))
    return attributes, nodes


def _module(attributes: dict[str, Any], nodes: list[tuple[Any, ...]]) -> fx.GraphModule:
    graph, mode = fx.Graph(), torch._subclasses.FakeTensorMode()
    made: dict[str, fx.Node] = {}

    def restored(x: Any) -> Any:
        if not isinstance(x, _Traced):
            return made[x.name] if isinstance(x, _Earlier) else x
        span = x.offset + 1 + sum(max(n - 1, 0) * stride for n, stride in zip(x.shape, x.strides, strict=True))
        memory = torch.empty(span, dtype=x.dtype, device="meta")
        return torch._subclasses.FakeTensor(mode, memory.as_strided(x.shape, x.strides, x.offset), x.device)

    for op, name, target, arguments, meta in nodes:
        args, kwargs = fx.node.map_aggregate(arguments, restored)
        made[name] = graph.create_node(op, target, args, kwargs, name)
        made[name].meta = dict(fx.node.map_aggregate(meta, restored))
    return fx.GraphModule(attributes, graph)
