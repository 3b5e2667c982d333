"""Asking eager about an op at compile time, by running it on tensors of a few elements."""

import functools
import math
import operator
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

MOST_RANK = 10  # Beyond it, a few elements along each dimension are too many.
# By name, the operands that hold positions or choices rather than values, with their usual types.
_POSITIONS = ("index", "indices", "offsets", "offset2bag", "bag_size", "maximum_indices")
_SELECTORS = {**dict.fromkeys(_POSITIONS, torch.int64), "mask": torch.bool, "condition": torch.bool}


class Miniature(NamedTuple):
    """A tensor that is filled with one value. Without `strides` it is contiguous."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    strides: tuple[int, ...] | None = None


def named(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return dict(zip((parameter.name for parameter in op._schema.arguments), args), **kwargs)


def selector_type(op: Any, name: str) -> torch.dtype | None:
    return torch.int64 if name == "target" and "nll_loss" in op._name else _SELECTORS.get(name)


def run(op: Any, arguments: Mapping[str, Any]) -> list[Miniature | None] | str:
    """What eager returns, or its error message. Lists among the arguments are given as tuples."""
    # 1, 1.0 and True are equal keys but promote differently, and to a type that depends on the default.
    return _run(op, tuple(arguments.items()), tuple(map(type, arguments.values())), torch.get_default_dtype())


@functools.lru_cache(maxsize=4096)
def _run(op: Any, arguments: tuple[tuple[str, Any], ...], *key: Any) -> list[Miniature | None] | str:
    def real(value: Any, fill: int) -> Any:
        if not isinstance(value, Miniature):
            return [real(item, fill) for item in value] if isinstance(value, tuple) else value
        if value.strides is None:
            return torch.full(value.shape, fill, dtype=value.dtype, device=value.device)
        # Some kernels take an operand for contiguous without looking.
        span = math.prod(value.shape) + sum(map(operator.mul, value.shape, value.strides))
        return torch.full([span], fill, dtype=value.dtype, device=value.device).as_strided(value.shape, value.strides)

    with (
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch._C._DisablePythonDispatcher(),
        torch._C._DisableFuncTorch(),
        torch._C._DisableAutocast(),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        try:  # 0 is always in range as an index, and 1 is a valid divisor and probability.
            results = op(**{name: real(value, 0 if selector_type(op, name) else 1) for name, value in arguments})
        except (RuntimeError, TypeError, ValueError, IndexError, OverflowError) as error:
            return str(error).partition("\n")[0]
        return [
            Miniature(tuple(x.shape), x.dtype, x.device, x.stride()) if isinstance(x, torch.Tensor) else None
            for x in tree_leaves(results)
        ]


def traced_value(number: Any, unknown: int) -> int:
    """The value of a size in tracing, read without a guard. One that depends on data has none."""
    value = number.node.hint if isinstance(number, torch.SymInt) else number
    return unknown if value is None else int(value)


def operand_format(node: fx.Node) -> torch.memory_format | None:
    """The format in which an op's first operand is contiguous in tracing, if there is one."""
    x = node.args[0].meta.get("val") if node.args and isinstance(node.args[0], fx.Node) else None
    if not isinstance(x, torch.Tensor) or x.layout != torch.strided or x.is_nested:
        return None
    orders = {torch.contiguous_format: list(range(x.dim()))}
    if x.dim() in (4, 5):
        orders[torch.channels_last if x.dim() == 4 else torch.channels_last_3d] = [0, *range(2, x.dim()), 1]
    sizes, strides = ([traced_value(n, 2) for n in numbers] for numbers in (x.shape, x.stride()))
    for memory_format, order in orders.items():
        dense = (math.prod(sizes[inner] for inner in order[n + 1 :]) for n in range(x.dim()))
        if all(sizes[dim] == 1 or strides[dim] == stride for dim, stride in zip(order, dense, strict=True)):
            return memory_format
    return None


def stand_in(scalar: Any) -> Any:
    """For a symbolic number, a constant of its type."""
    return {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}.get(type(scalar), scalar)
