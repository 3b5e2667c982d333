"""What is done to Dynamo's graph before it is keyed or traced. `explain` must see the same graph as a compilation."""

from collections.abc import Sequence
from typing import Any

from torch import fx

from torch_backend._capture.filter_sizes import fix_filter_sizes
from torch_backend._capture.kept_weights import mark_kept_weights
from torch_backend._capture.lerps import restart_with_whole_lerps
from torch_backend._options import Options


def prepare_for_capture(module: fx.GraphModule, inputs: Sequence[Any], options: Options) -> None:
    restart_with_whole_lerps(module)
    fix_filter_sizes(module)
    mark_kept_weights(module, inputs, options)
