"""Complex tensors where they meet eager: they come in as real pairs, and go out as complex ones. Neither is a copy."""

from typing import Any

import torch
from torch import fx

from torch_backend._ir.dtypes import NAMES
from torch_backend._ir.graph import Opaque, Operand, leaves
from torch_backend._ir.view import View, computed
from torch_backend._lower.builder import Builder
from torch_backend._lower.formulas.complex_pairs import Complex
from torch_backend._ops.helper_calls import as_complex, as_pairs, unnegated
from torch_backend.errors import Rejected

COMPLEX_TYPES = (torch.complex64, torch.complex128)


def is_complex(example: Any) -> bool:
    return isinstance(example, torch.Tensor) and example.dtype in COMPLEX_TYPES


def touches_complex(node: fx.Node) -> bool:
    examples = leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])
    return any(map(is_complex, examples)) or any(
        isinstance(x, complex) for x in leaves([node.args, *node.kwargs.values()])
    )


def real_example(example: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(example.conj() if example.is_conj() else example)


class Complexes:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._converted: dict[Any, Any] = {}

    def for_rule(self, value: Complex | View | Opaque, example: torch.Tensor) -> Complex:
        if isinstance(value, Complex):
            return value
        is_plain = type(example).__name__ in ("FakeTensor", "Tensor", "Parameter") and example.layout == torch.strided
        if isinstance(value, Opaque) and not (is_plain and example.is_conj() and not example.is_neg()):
            raise Rejected(value.reason)
        if value not in self._converted:
            operand = self._builder.as_traced(value) if isinstance(value, View) else value
            pairs = self._builder.call(as_pairs, [operand, example.is_conj()], {}, real_example(example), pure=True)
            if isinstance(pairs, Opaque):
                raise Rejected(pairs.reason)
            self._converted[value] = Complex(pairs, example.is_conj())
        return self._converted[value]

    def negated(self, value: Opaque, example: torch.Tensor) -> View:
        """The imaginary part of a conjugate is a view that remembers to negate."""
        plain = self._builder.call(unnegated, [value], {}, torch._neg_view(example), pure=True)
        if isinstance(plain, Opaque) or plain.dtype not in NAMES:
            raise Rejected(value.reason)
        return computed(plain.shape, plain.dtype, lambda i: -plain[i])

    def for_eager(self, value: Complex) -> Opaque:
        if value not in self._converted:
            pairs = self._builder.as_traced(value.pairs)
            arguments = [Operand(pairs.memory), pairs.geometry, value.conjugated]
            self._converted[value] = self._builder.call(as_complex, arguments, {}, None, pure=True)
        return self._converted[value]
