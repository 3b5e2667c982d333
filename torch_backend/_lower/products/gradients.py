"""A convolution's backward pass. Each gradient is generated where that should win, and the library gives the rest."""

import contextlib
from dataclasses import replace
from typing import Any

import torch

from torch_backend._ir.view import View, computed, reduction
from torch_backend._lower.formulas.windows import slidings
from torch_backend._lower.library.convolutions import convolution_backward
from torch_backend._lower.library.site import Site
from torch_backend._lower.products.choice import cpu_of
from torch_backend._lower.products.correlations import correlate, transposed_convolution
from torch_backend._lower.products.sums import finished
from torch_backend._lower.products.weight_gradients import weight_gradient
from torch_backend._lower.products.window_forms import require_static_window
from torch_backend.errors import Rejected


def convolution_gradients(site: Site, grad: View, x: View, weight: View, *settings: Any) -> list[View | None]:
    _, stride, padding, dilation, transposed, _, groups, wanted = settings
    cpu_of(site, x.dtype)
    windows = slidings(x.rank - 2, weight.shape[2:], stride, padding, dilation)
    require_static_window(site, weight, windows, x.shape if transposed else grad.shape)
    found: list[Any] = [None, None, None]
    with contextlib.suppress(Rejected):
        if wanted[0]:
            arguments = site, grad, weight, x.shape, windows, groups
            found[0] = finished(
                correlate(*arguments, None) if transposed else transposed_convolution(*arguments), x.dtype
            )
    with contextlib.suppress(Rejected):
        if wanted[1]:
            small, large = (x, grad) if transposed else (grad, x)
            found[1] = finished(weight_gradient(site, small, large, weight, windows, groups), x.dtype)
    left = [is_wanted and view is None for is_wanted, view in zip(wanted[:2], found)]
    if left == list(wanted[:2]):
        raise Rejected("the library should be faster for these gradients")
    if wanted[2] and not left[1]:
        extents = (grad.shape[0], *grad.shape[2:])
        sums = computed(
            grad.shape[1:2],
            torch.float32,
            lambda i: reduction("add", extents, lambda r: grad[(r[0], *i, *r[1:])].to(torch.float32)),
        )
        found[2] = finished(sums, x.dtype)
    if any(left):
        mask = [*left, wanted[2] and left[1]]
        rest = replace(site, results=[example if asked else None for example, asked in zip(site.example, mask)])
        operands: Any = (grad, x, weight, *settings[:-1], mask)
        called = convolution_backward(rest, *operands) or rest.call(
            site.node.target, *map(site.builder.as_traced, operands[:3]), *operands[3:]
        )
        found = [ours or theirs for ours, theirs in zip(found, called, strict=True)]
    return found
