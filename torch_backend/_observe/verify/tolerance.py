"""Whether a kernel's results differ from eager's by more than rounding explains.

Most elements pass a plain tolerance. The rest may come from a sum that cancels, or lie at a step such as
`floor(exp(x))`, where any rounding shows. For those, eager is asked how far rounding can move each element: it runs
again with every value disturbed in its last bits, and once in float64.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_map

from torch_backend._ops.narrow import LARGEST_CODE, plain_rows, quantize_rows

# By type: the plain tolerance, and the relative size of a disturbance.
_ROUNDING = {
    torch.float64: (1e-12, 2.0**-48),
    torch.float32: (2e-5, 2.0**-20),
    torch.float16: (2e-3, 2.0**-10),
    torch.bfloat16: (1.6e-2, 2.0**-7),
}
_TRIALS = 24
_MARGIN = 4
# These multiply their first operand by `1 + erf(x)`, which cancels: they round relative to it, not to their result.
_CANCELLING = (torch.ops.aten.gelu.default, torch.ops.aten.gelu_backward.default)


@dataclass(frozen=True)
class Mismatch:
    """`tolerance` is an absolute one that the worst element exceeds, or 0 if the fault is not one of degree."""

    description: str
    tolerance: float


def compare(excerpt: fx.GraphModule, operands: Sequence[Any], results: Sequence[Tensor]) -> Mismatch | None:
    try:
        expected = excerpt.forward(*operands)
    except (RuntimeError, IndexError, ValueError) as raised:
        return Mismatch(f"Eager raises {type(raised).__name__}: {raised}", 0.0)
    for number, (got, wanted) in enumerate(zip(results, expected, strict=True)):
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            return Mismatch(f"Output {number} is {_type(got)}, and eager's is {_type(wanted)}.", 0.0)
        error, slack = _distance(got, wanted), _plain_slack(wanted)
        if (error <= slack).all():
            continue
        slack = slack + _MARGIN * _own_error(excerpt, operands, number, wanted)
        spread = torch.zeros_like(error)
        for trial in range(_TRIALS):
            if (error <= slack + _MARGIN * spread).all():
                break
            spread = spread.maximum(_rerun(excerpt, operands, number, wanted, _disturbance(trial), (-1) ** trial))
        wrong = error > slack + _MARGIN * spread
        if wrong.any():
            worst = tuple(int(i) for i in torch.unravel_index((error.where(wrong, 0)).argmax(), got.shape or (1,)))
            worst = worst[: got.dim()]
            description = (
                f"In output {number}, {_type(got)}, {int(wrong.sum())} of {got.numel()} elements are wrong.\n"
                f"The worst is at {list(worst)}: {got[worst].item()}, where eager has {wanted[worst].item()}."
            )
            return Mismatch(description, float(error[worst].nan_to_num(posinf=0)) / 2)
    return None


def _type(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def _distance(a: Tensor, b: Tensor) -> Tensor:
    """0 where they are equal or both NaN, and infinite where only one is finite."""
    gap = (a.double() - b.double()).abs().nan_to_num(nan=torch.inf, posinf=torch.inf)
    if not b.is_floating_point():
        gap = gap.clamp(min=1)  # Neighbouring large integers are one float64.
    return gap.masked_fill((a == b) | (a.isnan() & b.isnan()), 0)


def _plain_slack(expected: Tensor) -> Tensor:
    """Relative to each element, and to a typical one: a result near 0 is often the difference of larger ones."""
    if not expected.is_floating_point():
        return expected.new_zeros((), dtype=torch.float64)
    size = expected.double().abs().nan_to_num(nan=0, posinf=0)
    sample = size.flatten()[:: size.numel() // 4099 + 1]
    typical = min(1.0, float(sample[sample > 0].median().nan_to_num(nan=0)))
    least = torch.finfo(expected.dtype).tiny
    return _ROUNDING[expected.dtype][0] * (size + typical) + (least if expected.dtype != torch.float16 else 2.0**-23)


def _own_error(excerpt: fx.GraphModule, operands: Sequence[Any], number: int, expected: Tensor) -> Tensor:
    """Eager's distance from the exact result, at each element and on average."""

    def widened(value: Any) -> Any:
        if isinstance(value, Tensor) and value.is_floating_point():
            return value.double()
        return torch.float64 if isinstance(value, torch.dtype) and value.is_floating_point else value

    error = _rerun(excerpt, operands, number, expected, widened, 0, everywhere=True)
    return error + error.nan_to_num(posinf=0).mean() * expected.is_floating_point()


def _disturbance(trial: int) -> Callable[[Any], Any]:
    """All up, then all down, then at random. Torch's own generator is left alone."""
    generator = torch.Generator().manual_seed(trial)

    def disturbed(value: Any) -> Any:
        if not isinstance(value, Tensor) or value.dtype not in _ROUNDING or value.layout != torch.strided:
            return value
        signs = torch.randint(-1, 2, value.shape, generator=generator).to(value.device) if trial > 1 else 1 - 2 * trial
        exact = value.double()
        moved = (exact + exact * signs * _ROUNDING[value.dtype][1]).to(value.dtype)
        return moved.where(moved.isfinite(), value)

    return disturbed


def _rerun(
    excerpt: fx.GraphModule,
    operands: Sequence[Any],
    number: int,
    expected: Tensor,
    change: Callable[[Any], Any],
    lean: int,
    everywhere: bool = False,
) -> Tensor:
    """How far an output moves when `change` is applied to each op's operands and results.

    Unless `everywhere`, an op without a floating result, such as a comparison, sees its operands as they are.
    A quantized value that lies within the plain tolerance of a tie is rounded in the direction of `lean`.
    The codes of a row that is not finite are moved far, since any will do.
    """

    class Changed(fx.Interpreter):
        def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
            if target is quantize_rows:
                x, groups, depth, dtype = args
                codes, scales = plain_rows(change(x), groups, depth, dtype, lean * LARGEST_CODE * _ROUNDING[x.dtype][0])
                return codes.masked_fill(scales.isnan()[..., None], LARGEST_CODE), change(scales)
            if not everywhere:
                result = target(*args, **kwargs)
                first = result[0] if isinstance(result, list | tuple) and result else result
                if isinstance(first, Tensor) and not first.is_floating_point():
                    return result
            result = tree_map(change, target(*tree_map(change, args), **tree_map(change, kwargs)))
            return result + (change(args[0]) - args[0]) if target in _CANCELLING else result

    try:
        return _distance(Changed(excerpt).run(*operands)[number], expected)
    except (RuntimeError, IndexError, ValueError):  # A disturbed index may be out of range, or an op lack float64.
        return expected.new_zeros(expected.shape, dtype=torch.float64)
