"""The last resort for a large op that fuses with nothing, and whose kernel could at best draw level with eager's."""

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from torch_backend._ir.expr import MATH, Apply, Reduce
from torch_backend._ir.graph import leaves
from torch_backend._ir.view import Computed, Stored, View
from torch_backend._lower.builder import base_of
from torch_backend._lower.library.site import Site
from torch_backend._lower.nodes import is_view
from torch_backend._lower.products.generated import GENERATED
from torch_backend._lower.rules.warps import LEAST_CHANNELS
from torch_backend._lower.table import aten, rule_for
from torch_backend._symbolic.index import hint
from torch_backend._symbolic.node import find
from torch_backend._target import CpuTarget
from torch_backend.errors import Rejected

# The functions that csrc/cpu/math.h computes inline.
_INLINE = {
    torch.float32: {"exp", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "tanh", "erf", "pow"},
    torch.float64: {"exp", "log"},
}
_LEAST_ELEMENTS = 1 << 15  # From which eager uses all its threads, and a call into torch costs little.
_LEAST_CROSSED_SIDE, _LEAST_CROSSED_DEPTH = 64, 128  # From which the factors' slabs outgrow the first cache.
_LIBRARY_LANES = 8


class FasterInEager(Rejected):
    """The op is then a library op, and no fallback."""


def check_lone_op(site: Site, result: Any = None) -> None:
    """`result` is what the op's rule gave. A product is checked before it is lowered."""
    target, node = site.target, site.node
    if not (isinstance(target, CpuTarget) and target.has_libraries):
        return
    operands = [x for arg in node.all_input_nodes for x in leaves(site.values[arg]) if isinstance(x, View)]
    if not any(hint(x.numel) >= _LEAST_ELEMENTS for x in operands):
        return
    if not (all(isinstance(base_of(x), Stored) for x in operands) and _no_kernel_reads(node.users)):
        return
    args: Any = fx.node.map_arg(node.args, site.values.__getitem__)
    if node.target is aten.convolution.default:
        reason = _narrow_convolution(site, target, *args)
    elif node.target is aten.convolution_backward.default:
        reason = _narrow_convolution(site, target, *args[1:-1])
    elif node.target in (aten.mm.default, aten.bmm.default):
        reason = _crossed_product(site, target, *args)
    elif node.target is aten.grid_sampler_2d.default:
        reason = _narrow_warp(target, args[0])
    elif node.target is aten.grid_sampler_2d_backward.default:
        reason = result[0] and _narrow_warp(target, args[1])
    else:
        reason = _library_function(node, result)
    if reason:
        raise FasterInEager(f"nothing fuses with it, and {reason}")


def _no_kernel_reads(users: Collection[fx.Node]) -> bool:
    return all(
        _no_kernel_reads(user.users)
        if is_view(user) or user.target is operator.getitem
        else rule_for(user.target) is None and user.target not in GENERATED
        for user in users
    )


def _library_function(node: fx.Node, result: Any) -> str | None:
    """Eager's vector loop wants operands of the result's type and layout. Without those, a kernel is faster."""
    if not isinstance(result, Computed) or find(Reduce, result.element):
        return None
    functions = [x for x in find(Apply, result.element) if x.op in MATH]
    if len(functions) != 1 or functions[0].op in _INLINE.get(functions[0].dtype, ()):
        return None
    tensors = [x for each in (node, *node.all_input_nodes) if isinstance(x := each.meta.get("val"), torch.Tensor)]
    is_plain = len({(x.dtype, _layout(x)) for x in tensors}) == 1
    return f"a kernel would only call the math library's {functions[0].op}" if is_plain else None


def _layout(x: torch.Tensor) -> tuple[tuple[str, str], ...]:
    """As text, since comparing symbolic sizes would add guards."""
    return tuple((str(n), str(stride)) for n, stride in zip(x.shape, x.stride(), strict=True) if str(n) != "1")


def _narrow_convolution(site: Site, target: CpuTarget, x: View, weight: View, _: Any, *settings: Any) -> str | None:
    """On planar pixels the library pays for two reorders, unless there are only a few channels."""
    stride, _, _, transposed, _, groups = settings
    memory, taps = site.builder.as_strided(x), [hint(n) for n in weight.shape[2:]]
    if not (site.has_onednn and x.dtype == torch.float32 and x.rank == 4 and memory and weight.rank == 4):
        return None
    first, second = hint(weight.shape[0]) // max(hint(groups), 1), hint(weight.shape[1])
    inputs, outputs = (first, second) if transposed else (second, first)
    is_pointwise = transposed and all(n <= hint(step) for n, step in zip(taps, 2 * [*stride])) or max(taps) == 1
    if outputs > target.lanes or inputs * outputs == 1 or is_pointwise:
        return None
    has_no_reorders = memory.strides[1] == 1 or (inputs < target.lanes and groups == 1 and not transposed)
    return "its few outputs would leave a register tile waiting for loads" if has_no_reorders else None


def _crossed_product(site: Site, target: CpuTarget, left: View, right: View) -> str | None:
    """As in `x.T @ y`. With wider vectors than these, the library may use only half of each."""
    first, second = map(site.builder.as_strided, (left, right))
    if not (first and second and left.dtype == torch.float32 and target.lanes <= _LIBRARY_LANES):
        return None
    rows, depth, columns = map(hint, (*left.shape[-2:], right.shape[-1]))
    is_large = min(rows, columns) >= _LEAST_CROSSED_SIDE and depth >= _LEAST_CROSSED_DEPTH
    is_crossed = first.strides[-2] == 1 and second.strides[-1] == 1
    return "both its factors lie across a long sum, so tiles would wait for loads" if is_large and is_crossed else None


def _narrow_warp(target: CpuTarget, image: View) -> str | None:
    """Eager shares only the batch among its threads."""
    is_level = hint(image.shape[1]) < LEAST_CHANNELS and hint(image.shape[0]) >= target.cores
    return "a kernel would gather its few channels one by one, as eager does" if is_level else None
