"""The entry point that `torch.compile(backend="restride")` finds."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from torch_backend._capture.capture import capture
from torch_backend._options import parse


def restride(
    module: fx.GraphModule, inputs: Sequence[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    return capture(module, inputs, parse(mode, options), lambda outcome: None)
