"""The table from library ops to the functions that choose their forms.

A layout change is a transpose, which fuses into a neighbouring kernel; so each call gets what suits it,
and its result stays as the library leaves it.
"""

from typing import Any

import torch
from torch import fx

from torch_backend._ir.graph import Opaque, leaves
from torch_backend._ir.view import View
from torch_backend._lower.library.convolutions import convolution, convolution_backward
from torch_backend._lower.library.matrix_calls import batched_product, matrix_product
from torch_backend._lower.library.site import Site
from torch_backend._lower.table import aten
from torch_backend._symbolic.index import Size, hint
from torch_backend._symbolic.node import find

_FORMS: dict[Any, Any] = {
    aten.mm.default: matrix_product,
    aten.addmm.default: matrix_product,
    aten.bmm.default: batched_product,
    aten.convolution.default: convolution,
    aten.convolution_backward.default: convolution_backward,
}
_INT4_GROUPS = (32, 64, 128, 256)
_TYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


def may_be_empty(arg: Any) -> bool:
    """Dynamo specializes on empty tensors, except where a size depends on data. Not every form takes one."""
    return isinstance(arg, View) and (0 in arg.shape or any(not size.least for size in find(Size, *arg.shape)))


def is_valid(node: fx.Node, args: Any) -> bool:
    """Tracing lets through some calls that eager refuses. A form that takes the call apart would compute them."""
    if getattr(node.target, "namespace", None) == "restride":  # Our own ops are only given what they take.
        return True
    if node.target is aten._weight_int8pack_mm.default:
        x, weight, scales = args
        is_dense = all(arg.meta["val"].is_contiguous() for arg in node.all_input_nodes)
        return is_dense and (weight.dtype, scales.dtype, scales.shape) == (torch.int8, x.dtype, weight.shape[:1])
    if node.target is aten._int_mm.default:
        return True
    if node.target is aten._weight_int4pack_mm_for_cpu.default:
        x, weight, group, scales = args
        if not all(arg.meta["val"].is_contiguous() for arg in node.all_input_nodes if arg is not node.args[2]):
            return False
        fits = group in _INT4_GROUPS and x.shape[1] == 2 * weight.shape[1] and x.shape[1] % group == 0
        return fits and (scales.dtype, scales.shape) == (x.dtype, (x.shape[1] // group, weight.shape[0], 2))
    if node.target is aten._scaled_dot_product_flash_attention_for_cpu_backward.default:
        return len({arg.dtype for arg in args[:5]}) == 1 and args[5].dtype == torch.float32
    if len({arg.dtype for arg in args if isinstance(arg, View)}) > 1:
        return False
    if node.target in (aten.addmm.default, aten.baddbmm.default):
        bias, a, b = args
        return bias.rank <= a.rank and all(
            n in (1, m) for n, m in zip(bias.shape[::-1], (b.shape[-1], *a.shape[-2::-1]))
        )
    if node.target is aten.addmv.default:
        return args[0].shape in ((), (1,), args[1].shape[:1])
    if node.target is aten.convolution.default:
        x, weight, bias, stride, padding, dilation, transposed, _, groups = args
        channels = weight.shape[1] * groups if transposed else weight.shape[0]
        return (
            (bias is None or bias.shape == (channels,))
            and (transposed or x.shape[1] == weight.shape[1] * groups)
            and all(hint(n) >= 0 for n in padding)
            and all(hint(n) > 0 for n in (*stride, *dilation))
        )
    return True


def best_form(site: Site) -> Any:
    """The node's value, or None to call the op as it stands."""
    node, form = site.node, _FORMS.get(site.node.target)
    if form is None or node.kwargs:
        return None
    args = fx.node.map_arg(node.args, site.values.__getitem__)
    example = node.all_input_nodes[0].meta["val"]
    if any(isinstance(leaf, Opaque) for leaf in leaves(args)) or example.dtype not in _TYPES:
        return None
    if example.device.type not in ("cpu", "cuda") or any(may_be_empty(arg) for arg in args):
        return None
    if not is_valid(node, args):
        return None
    return form(site, *args)
