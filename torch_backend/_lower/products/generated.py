"""The table from library ops to the functions that lower them to views."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from torch_backend._choices import Picks, chosen, picking
from torch_backend._ir.expr import const
from torch_backend._ir.graph import Opaque, leaves
from torch_backend._ir.view import View, computed
from torch_backend._lower.dequantized import dequantized
from torch_backend._lower.library.forms import is_valid, may_be_empty
from torch_backend._lower.library.site import Site
from torch_backend._lower.products.attend import scaled_dot_product
from torch_backend._lower.products.attend_training import dropped, dropped_backward, scaled_dot_product_backward
from torch_backend._lower.products.byte_sums import integer_matrices
from torch_backend._lower.products.correlations import convolution
from torch_backend._lower.products.gradients import convolution_gradients
from torch_backend._lower.products.matrices import (
    added,
    added_times_vector,
    multiplied,
    times_vector,
    with_int4_weights,
    with_int8_weights,
)
from torch_backend._lower.products.narrowed import narrowed_product
from torch_backend._lower.products.recurrences import recurrent_steps
from torch_backend._lower.table import aten
from torch_backend._ops.dropped_attention import dropped_attention, dropped_attention_backward
from torch_backend._ops.narrow import narrow_product
from torch_backend._ops.recurrent import recurrence
from torch_backend.errors import Rejected

Forms = Callable[[Site], Picks]

GENERATED: dict[Any, Any] = {
    aten.mm.default: multiplied,
    aten.bmm.default: multiplied,
    aten.addmm.default: added,
    aten.baddbmm.default: added,
    aten.mv.default: times_vector,
    aten.dot.default: times_vector,
    aten.addmv.default: added_times_vector,
    aten._weight_int8pack_mm.default: with_int8_weights,
    aten._weight_int4pack_mm_for_cpu.default: with_int4_weights,
    aten._int_mm.default: integer_matrices,
    narrow_product: narrowed_product,
    recurrence: recurrent_steps,
    aten.convolution.default: convolution,
    aten.convolution_backward.default: convolution_gradients,
    aten._scaled_dot_product_flash_attention_for_cpu.default: scaled_dot_product,
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: scaled_dot_product_backward,
    dropped_attention: dropped,
    dropped_attention_backward: dropped_backward,
}


def generated(site: Site, forms: Forms | None) -> Any:
    """The node's value. Raises Rejected with the reason to call the library instead."""
    node = site.node
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), site.values.__getitem__)
    if node.target is narrow_product and 0 in (shape := site.builder.sizes.shape(site.example.shape)):
        return computed(shape, torch.float32, lambda _: const(0, torch.float32))  # No library has this op.
    given = leaves([args, *kwargs.values()])
    if any(isinstance(leaf, Opaque | complex) or may_be_empty(leaf) for leaf in given) or not is_valid(node, args):
        raise Rejected("an operand is empty, is not a dense tensor, or is one that eager may refuse")
    if not all(isinstance(kwargs.get(name, 1), int | float) for name in ("alpha", "beta")) or kwargs.get("alpha") == 0:
        raise Rejected("its factors are symbolic or zero")
    # A trial would time a product of floats, and know nothing of the codes.
    has_codes = forms and sum(isinstance(leaf, View) and dequantized(leaf) is not None for leaf in given) > 1
    has_rival = not has_codes and node.target is not recurrence
    with picking(forms(site)) if forms and has_rival else contextlib.nullcontext():
        if chosen("library", False, [True]):
            raise Rejected("the library was timed as faster")
        return GENERATED[node.target](site, *args, **kwargs)
