"""What kind of op a node of an ATen graph is."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import fx
from torch._prims import rng_prims

from torch_backend._lower.table import aten
from torch_backend._ops.random import random_seed
from torch_backend._ops.recurrent import recurrent_layers
from torch_backend._ops.usage import used_groups

_NAMES = """
    mm bmm addmm baddbmm addbmm mv addmv dot vdot _int_mm _scaled_mm _addmm_activation _weight_int8pack_mm _fft_r2c
    _fft_c2r _weight_int4pack_mm_for_cpu
""".split()
_OURS = (random_seed, used_groups, recurrent_layers)
_PARTS = ("convolution", "attention")
_COLLECTIVES = ("_c10d_functional", "c10d_functional", "_c10d_functional_autograd")
_SIZE_QUERIES = (aten.sym_size, aten.sym_stride, aten.sym_numel, aten.sym_storage_offset)
_SEE_STORAGE = (aten.as_strided, aten.as_strided_scatter, aten.as_strided_copy)
# Each of these runs the op among its arguments, with a generator's state that a checkpoint saves and replays.
REPLAYS = (rng_prims.run_and_save_rng_state, rng_prims.run_with_rng_state, rng_prims.graphsafe_run_with_rng_state)


def op_of(node: fx.Node) -> Any:
    """The op that does the node's work."""
    if node.target in REPLAYS:
        return next(arg for arg in node.args if isinstance(arg, torch._ops.OpOverload))
    return node.target


def packet_of(node: fx.Node) -> Any:
    """The op, whichever its overload."""
    return getattr(node.target, "overloadpacket", None)


def is_view(node: fx.Node) -> bool:
    """A view of a Python number is a new tensor."""
    shares = getattr(node.target, "is_view", False) or node.target is aten._unsafe_view.default
    return shares and bool(node.all_input_nodes)


def unexpanded(weight: fx.Node) -> fx.Node:
    """Where a linear layer's input cannot be flattened, torch repeats the weight for each of its matrices."""
    node = weight
    while node.meta["val"].dim() > 2:
        if packet_of(node) not in (aten.expand, aten.view, aten._unsafe_view):
            return weight
        node = node.all_input_nodes[0]
        if [*map(str, node.meta["val"].shape[-2:])] != [*map(str, weight.meta["val"].shape[-2:])]:
            return weight
    return node


def owns_memory(node: fx.Node) -> bool:
    source = node.all_input_nodes[0] if node.target is operator.getitem else node
    return source.op == "call_function" and not is_view(source)


def reads_a_number(node: fx.Node) -> bool:
    """Whether a node that gives an integer finds it in a tensor's data, as `item` does, rather than in sizes."""
    takes_tensors = any(isinstance(arg.meta.get("val"), torch.Tensor) for arg in node.all_input_nodes)
    return takes_tensors and packet_of(node) not in _SIZE_QUERIES


def sees_storage(node: fx.Node) -> bool:
    return packet_of(node) in _SEE_STORAGE


def escaping_nodes(nodes: Sequence[fx.Node], outputs: Iterable[fx.Node]) -> set[fx.Node]:
    """The nodes whose memory one of the `outputs` shares, so that their layout is not ours to choose."""
    found = set(outputs)
    for node in reversed(nodes):
        if (node in found and (is_view(node) or node.target is operator.getitem)) or sees_storage(node):
            found |= set(node.all_input_nodes[:1])
    return found


def _name(op: Any) -> tuple[str, str]:
    namespace, _, name = getattr(op, "_name", "").partition("::")
    return namespace, name.partition(".")[0]


def is_library(op: Any) -> bool:
    return _name(op)[0] in _COLLECTIVES or op is aten._fft_c2c.default or returns_fresh_memory(op)


def returns_fresh_memory(op: Any) -> bool:
    """Whether the op is known neither to return its operands' memory nor to keep hold of it."""
    namespace, name = _name(op)
    return (namespace == "aten" and (name in _NAMES or any(part in name for part in _PARTS))) or op in _OURS
