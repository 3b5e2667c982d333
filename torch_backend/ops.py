"""Operations that torch lacks. Each works in eager, and fuses under `torch.compile(backend="restride")`."""

from torch_backend._ops.fixed_point import apply_scale, multiplier_and_shift, rescale
from torch_backend._ops.shapes import broadcast_shapes

__all__ = ["apply_scale", "broadcast_shapes", "multiplier_and_shift", "rescale"]
