"""The entry point that `torch.compile(backend="restride")` finds."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import fx
from torch._functorch import config

from torch_backend._capture.device_guard import install_device_guard
from torch_backend._capture.dynamo_callbacks import register_dynamo_callbacks
from torch_backend._capture.fallback import skip_unsupported_platform
from torch_backend._capture.input_loads import shorten_input_loads
from torch_backend._capture.recurrent_layers import register_recurrent_kernels
from torch_backend._capture.streams import skip_if_streams_change
from torch_backend._capture.warm import shipping
from torch_backend._capture.warm.recall import recall
from torch_backend._options import parse

if TYPE_CHECKING:
    from torch_backend._capture.capture import Observer

register_dynamo_callbacks()  # `torch.compile` imports this before the first trace.
register_recurrent_kernels()
install_device_guard()


def restride(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    _observe: "Observer | None" = None,
) -> Callable[..., Any]:
    register_dynamo_callbacks()
    chosen = parse(mode, options)
    skip_unsupported_platform(chosen)
    skip_if_streams_change(module, chosen)
    shorten_input_loads()
    ahead_of_time = config.force_autograd_cache  # As `aot_compile` sets it.
    function, captured = recall(module, inputs, chosen, snapshot=ahead_of_time, observe=_observe)
    if captured and torch._dynamo.config.caching_precompile:
        shipping.offer_to_precompile(module, captured, chosen)
    return shipping.Shippable(function, lambda: shipping.pack(module, captured, chosen)) if ahead_of_time else function
