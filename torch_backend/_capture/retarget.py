"""Swap the calls in Dynamo's graph that AOTAutograd would break up, or trace with strides that are not eager's.

y = F.interpolate(x, scale_factor=2.0)  =>  y = restride.interpolate(x, [2 * h, 2 * w], [2.0, 2.0], "nearest", ...)
y = x.roll(1, 2)                        =>  y = x.roll(1, 2).contiguous(memory_format=<what eager returns>)

The replacements are Python functions, which AOTAutograd traces through. They call ATen's ops, or functions bound at
import, since a program may replace an attribute of `torch` or `F`.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, _check, is_autocast_enabled, is_grad_enabled, sym_int
from torch._higher_order_ops.flex_attention import flex_attention, sdpa_dense
from torch._prims_common import suggest_memory_format
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import guard_or_true, statically_known_true, sym_eq
from torch.nn.functional import interpolate, multilabel_margin_loss
from torch.utils._pytree import tree_leaves

from torch_backend._capture.list_updates import in_order, is_list_update
from torch_backend._capture.metadata import follow_eager
from torch_backend._lower.table import aten
from torch_backend._ops import whole

Replacements = dict[Any, Callable[..., Any]]


def retarget(gm: GraphModule, more: Replacements | None = None) -> GraphModule:
    """A copy of `gm` with the calls swapped, or `gm` itself if there are none. `gm` is never changed.

    Single ATen ops that trace with a false dtype or order of dimensions are put right in the fake mode instead.
    """
    if (context := torch._guards.TracingContext.try_get()) and context.fake_mode:
        follow_eager(context.fake_mode)
    nodes = [node for module in gm.modules() if isinstance(module, GraphModule) for node in module.graph.nodes]
    # torch.func's transforms have no rules for our ops, and a failure inside one leaves its state broken.
    # A flex_attention with no block mask makes one with vmap, and its replacement has none of our ops.
    table = {flex_attention: _flex_attention} | ({} if any(map(_is_functorch, nodes)) else _REPLACEMENTS)
    table |= more or {}
    return _swapped(gm, table) if any(_replacement(node, table) for node in nodes) else gm


def _swapped(gm: GraphModule, table: Replacements) -> GraphModule:
    result = GraphModule(gm, copy.deepcopy(gm.graph))
    # Dynamo leaves notes for AOTAutograd on the module and its nodes, such as where each input came from.
    for old, new in zip((gm, *gm.graph.nodes), (result, *result.graph.nodes), strict=True):
        vars(new).update({name: value for name, value in vars(old).items() if name not in vars(new)})
    result.meta.update(gm.meta)
    for name, child in list(result.named_children()):
        if isinstance(child, GraphModule):  # The body of a checkpoint, a cond or an autograd.Function.
            setattr(result, name, _swapped(child, table))
    for node in result.graph.nodes:
        if replacement := _replacement(node, table):
            if replacement is _interpolate:
                node.kwargs = {**node.kwargs, **_RESIZES[node.target], "dtype": node.meta["example_value"].dtype}
            node.op, node.target = "call_function", replacement
    result.recompile()
    return result


def _is_functorch(node: Node) -> bool:
    return node.op == "call_function" and "functorch" in (getattr(node.target, "__module__", None) or "")


def _replacement(node: Node, table: Replacements) -> Callable[..., Any] | None:
    if is_list_update(node):
        return in_order(node.target)  # type: ignore[arg-type]
    if node.op not in ("call_function", "call_method") or node.target not in table:
        return None
    if table[node.target] is _linear and _has_usual_bias(node):
        return None
    result = node.meta.get("example_value")
    if isinstance(result, tuple | list) and result and table[node.target] is not _max_pool1d:  # Not with its indices.
        result = result[0]
    plain = isinstance(result, torch._subclasses.FakeTensor) and result.layout == torch.strided  # Not a subclass.
    return table[node.target] if plain else None


def _interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
    *,
    dtype: torch.dtype,
) -> Tensor:
    """Dynamo has already checked the arguments. `dtype` is the result's, which autocast may have widened."""
    rank = input.dim() - 2
    if mode not in whole.MODES:
        return interpolate(input, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias)
    scales = None if scale_factor is None else list(map(float, _numbers(scale_factor, rank)))
    sizes = _numbers(size, rank) if scales is None else list(map(_scaled, input.shape[2:], scales))
    scales = None if recompute_scale_factor else scales
    layout = {2: torch.channels_last, 3: torch.channels_last_3d}.get(rank) if mode.startswith("nearest") else None
    channels_last = layout is not None and input.is_contiguous(memory_format=layout) and bool(input.shape[1] > 3)
    huge = any(guard_or_true(extent >= whole.HUGE) for extent in (*input.shape[2:], *sizes))
    return whole.interpolate(input.to(dtype), sizes, scales, mode, bool(align_corners), antialias, channels_last, huge)


def _numbers(argument: Any, count: int = 1) -> list[Any]:
    """One number stands for `count` of them. Numpy's scalars arrive as tensors."""
    items = argument if isinstance(argument, Sequence) else [argument] * count
    return [item.item() if isinstance(item, Tensor) else item for item in items]


def _scaled(extent: int, scale: float) -> int:
    numerator, denominator = scale.as_integer_ratio()
    if numerator < 2**16:  # Eager's float64 product is then exact, and a symbolic extent stays an integer formula.
        return extent * numerator // denominator
    return sym_int(extent * scale)


def _pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    widths = _numbers(pad)
    if mode == "circular" and _wraps_once(input.shape, widths):
        return whole.circular_pad(input, widths)
    if mode in ("reflect", "replicate"):
        return _keeping_format(lambda x: aten.pad.default(x, widths, mode, value), input)
    return aten.pad.default(input, widths, mode, value)


def _wraps_once(shape: Sequence[int], widths: Sequence[int]) -> bool:
    """Eager checks this before it crops, and so lets a margin be wider than what is left to fill it."""
    pairs = zip(reversed(shape), widths[::2], widths[1::2], strict=False)
    return all((a >= 0 and b >= 0) or (n + a + b >= 0 and max(a, b) <= n + min(a, b)) for n, a, b in pairs)


def _roll(input: Tensor, shifts: Any, dims: Any = ()) -> Tensor:
    amounts, axes = _numbers(shifts), _numbers(() if dims is None else dims)
    return _Roll.apply(input, amounts, axes) if input.requires_grad else _rolled(input, amounts, axes)


def _rolled(x: Tensor, amounts: list[Any], axes: list[Any]) -> Tensor:
    """On the CPU this is a cat of two slices, which keeps channels last unless one of them is empty."""
    memory_format = suggest_memory_format(x) if x.is_cpu and axes else torch.contiguous_format
    if memory_format != torch.contiguous_format and any(
        amount % x.shape[axis] == 0 for amount, axis in zip(amounts, axes, strict=True)
    ):
        memory_format = torch.contiguous_format
    return aten.roll.default(x, amounts, axes).contiguous(memory_format=memory_format)


def _group_norm(input: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Tensor:
    return _keeping_format(lambda x: aten.group_norm.default(x, num_groups, weight, bias, eps), input)


def _channel_shuffle(input: Tensor, groups: int) -> Tensor:
    return _keeping_format(lambda x: aten.channel_shuffle.default(x, groups), input)


def _max_pool1d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    """With no gradient to find, the CPU has a kernel of its own for this, which tracing never takes."""
    window = map(_numbers, (kernel_size, () if stride is None else stride, padding, dilation))
    result = aten.max_pool1d.default(input, *window, ceil_mode)
    return result.contiguous() if input.is_cpu and not result.requires_grad else result


def _multilabel_margin_loss(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Tracing gives a sample without a batch dimension one."""
    result = multilabel_margin_loss(input, *args, **kwargs)
    return result.squeeze().clone() if input.dim() < 2 else result


def _splitting(unsafe: Any, safe: Any) -> Callable[..., Any]:
    """The unsafe splits return views that autograd does not know of. Tracing takes them for copies."""

    def split(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        is_trained = input.requires_grad and is_grad_enabled()  # Autograd refuses writes to the safe op's results.
        return tuple((unsafe if is_trained else safe)(input, *args, **kwargs))

    return split


def _dequantize(input: Tensor) -> Tensor:
    """A float32 tensor is its own result, where tracing makes a copy."""
    return input if input.dtype == torch.float32 else aten.dequantize.self(input)


def _has_usual_bias(node: Node) -> bool:
    given = dict(zip(("input", "weight", "bias"), node.args), **node.kwargs)
    weight, bias = (getattr(given.get(name), "meta", {}).get("example_value") for name in ("weight", "bias"))
    if weight is None or bias is None:
        return True
    return bias.dtype == weight.dtype and statically_known_true(sym_eq(tuple(bias.shape), tuple(weight.shape[:-1])))


def _linear(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Where eager adds the bias in place, tracing does not, and so lets it widen the product's shape or type."""
    result = aten.linear.default(input, weight, bias)
    fits = sym_eq(tuple(result.shape), (*input.shape[:-1], *weight.shape[:-1]))
    _check(fits, lambda: "the bias of linear is wider than its product")
    return result if is_autocast_enabled(input.device.type) else result.to(weight.dtype)


def _affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """Its own gradient cannot be traced with symbolic sizes."""
    if not theta.requires_grad or all(isinstance(extent, int) for extent in size):
        return aten.affine_grid_generator.default(theta, size, bool(align_corners))
    identity = aten.eye.m(*theta.shape[1:], dtype=theta.dtype, device=theta.device)[None]
    points = aten.affine_grid_generator.default(identity, [1, *size[1:]], bool(align_corners))[..., None, :]
    rows = theta.expand(size[0], -1, -1)[(slice(None), *[None] * (len(size) - 2))]
    return ((points * rows[..., :-1]).sum(-1, dtype=theta.dtype) + rows[..., -1]).contiguous()


def _flex_attention(query: Tensor, *args: Any) -> Any:
    """Eager's own formula, a softmax between two products, which lowering knows as attention."""
    is_trained = is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in tree_leaves((query, args)))
    stays_whole = not query.is_cpu or is_trained or is_autocast_enabled("cpu")
    return (flex_attention if stays_whole else sdpa_dense)(query, *args)


def _keeping_format(op: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """For an op whose CPU kernel keeps channels last, in its result and its gradient. The copies fuse."""
    if not x.is_cpu:
        return op(x)
    memory_format = suggest_memory_format(x)
    if x.requires_grad and memory_format != torch.contiguous_format:
        x = _GradientFormat.apply(x, memory_format)
    return op(x).contiguous(memory_format=memory_format)


class _Roll(torch.autograd.Function):
    """Its gradient is a roll too, whose format follows the gradient that reaches it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, amounts: list[Any], axes: list[Any]) -> Tensor:
        ctx.back = [-amount for amount in reversed(amounts)], axes[::-1]
        return _rolled(x, amounts, axes)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _rolled(grad, *ctx.back), None, None


class _GradientFormat(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, memory_format: torch.memory_format) -> Tensor:
        ctx.memory_format = memory_format
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.contiguous(memory_format=ctx.memory_format), None


_RESIZES: dict[Any, dict[str, Any]] = {  # With the arguments of `interpolate` that each implies.
    F.interpolate: {},
    F.upsample: {},
    F.upsample_nearest: {},
    F.upsample_bilinear: {"mode": "bilinear", "align_corners": True},
}
_REPLACEMENTS: Replacements = {
    **dict.fromkeys(_RESIZES, _interpolate),
    F.affine_grid: _affine_grid,
    F.linear: _linear,
    F.multilabel_margin_loss: _multilabel_margin_loss,
    F.pad: _pad,
    torch._C._nn.pad: _pad,
    torch.roll: _roll,
    "roll": _roll,
    F.group_norm: _group_norm,
    torch.channel_shuffle: _channel_shuffle,
    torch.native_channel_shuffle: _channel_shuffle,
    F.max_pool1d: _max_pool1d,
    torch.max_pool1d: _max_pool1d,
    **dict.fromkeys((torch.dequantize, "dequantize"), _dequantize),
    **{
        target: _splitting(getattr(aten, f"unsafe_{name}"), getattr(aten, name))
        for name in ("chunk", "split", "split_with_sizes")
        for target in (getattr(torch, f"unsafe_{name}"), f"unsafe_{name}")
    },
}
