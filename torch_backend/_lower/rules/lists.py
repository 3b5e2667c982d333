"""`_foreach_*` ops: each is its plain op on one member of every list."""

from collections.abc import Sequence
from typing import Any

from torch_backend._ir.view import View
from torch_backend._lower.rules.views import selected
from torch_backend._lower.table import RULES, Rule, Spec, aten, lowers

_DEFAULTS = """
    abs acos asin atan ceil clone copy cos cosh erf erfc exp expm1 floor frac lgamma log log10 log1p log2 max neg
    reciprocal round rsqrt sigmoid sign sin sinh sqrt tan tanh trunc zero
"""
_PLAIN_OPS = {
    **{name: getattr(aten, name).default for name in _DEFAULTS.split()},
    **{name: getattr(aten, name).Tensor for name in ("add", "sub", "mul", "div", "lerp", "clamp_min", "clamp_max")},
    "maximum": aten.clamp_min.Tensor,
    "minimum": aten.clamp_max.Tensor,
}


def _on_each(rule: Rule) -> Rule:
    def each(outs: Sequence[Spec], *args: Any, **kwargs: Any) -> list[View]:
        return [
            rule(out, *(x[n] if isinstance(x, list | tuple) else x for x in args), **kwargs)
            for n, out in enumerate(outs)
        ]

    return each


def _plain(op: Any) -> Rule:
    """Looked up when it is called, since its module may be imported after this one."""
    return lambda *args, **kwargs: RULES[op](*args, **kwargs)


def _with_factors(op: Any) -> Rule:
    def rule(outs: Sequence[Spec], xs: Any, a: Any, b: Any, factors: Any = 1) -> list[View]:
        factors = [selected(factors, 0, n) for n in range(len(outs))] if isinstance(factors, View) else factors
        return _on_each(_plain(op))(outs, xs, a, b, factors)

    return rule


def _power(out: Spec, base: Any, exponent: Any) -> View:
    return RULES[aten.pow.Tensor_Tensor if isinstance(exponent, View) else aten.pow.Tensor_Scalar](out, base, exponent)


def _norm(out: Spec, x: View, order: Any = 2, dtype: Any = None) -> View:
    return RULES[aten.linalg_vector_norm.default](out, x, order)


for _name, _op in _PLAIN_OPS.items():
    if hasattr(aten, f"_foreach_{_name}"):  # Some are newer than torch 2.11.
        lowers(getattr(aten, f"_foreach_{_name}"))(_on_each(_plain(_op)))
lowers(aten._foreach_addcmul)(_with_factors(aten.addcmul.default))
lowers(aten._foreach_addcdiv)(_with_factors(aten.addcdiv.default))
lowers(aten._foreach_pow)(_on_each(_power))
lowers(aten._foreach_norm)(_on_each(_norm))
