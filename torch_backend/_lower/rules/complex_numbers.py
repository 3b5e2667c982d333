"""Ops with a complex operand or result."""

import functools
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from torch_backend._ir.expr import Expr, apply, cases, const, where
from torch_backend._ir.view import Indices, Stored, View, computed
from torch_backend._lower.formulas.complex_pairs import Complex, Pair, complex_view, either, pair_at, part_of
from torch_backend._lower.formulas.elementwise import as_type, exp, is_inf, is_nan
from torch_backend._lower.miniature import selector_type
from torch_backend._lower.products.choice import CHOICE, require_faster
from torch_backend._lower.products.sums import summed
from torch_backend._lower.table import COMPLEX_RULES, Rule, Spec, aten, lowers, rule_for
from torch_backend._symbolic.index import hint, product
from torch_backend._symbolic.ranges import nonnegative
from torch_backend._target import CpuTarget
from torch_backend.errors import Rejected

lowers_complex = functools.partial(lowers, table=COMPLEX_RULES)
_VIEWS = """
    alias detach diagonal expand lift_fresh narrow permute reshape _reshape_alias select slice split split_with_sizes
    squeeze t transpose unbind unfold unsqueeze _unsafe_view view
"""
# Each gives the real part of its result from real parts alone, and the imaginary part likewise.
_PART_BY_PART = """
    cat constant_pad_nd cumsum diag_embed diagonal_backward diagonal_scatter empty empty_like empty_strided
    _efficientzerotensor fill flip full full_like gather index index_add index_copy index_fill index_put index_select
    masked_fill mean neg new_empty new_empty_strided new_full new_zeros reflection_pad1d reflection_pad2d repeat
    replication_pad1d replication_pad2d roll scalar_tensor scatter_add select_backward select_scatter slice_backward
    slice_scatter stack sum tril triu unfold_backward where zero zeros zeros_like
"""


def _real_rule(op: Any) -> Rule:
    if (rule := rule_for(op)) is None:
        raise Rejected("there is no rule for this op", "write it with the ops in the table of supported ops")
    return rule


def _moved(op: Any, outs: Any, x: Complex, *args: Any, **kwargs: Any) -> Any:
    """The real rule shows where it reads a stand-in."""
    if op is aten.view.dtype:
        raise Rejected("it reinterprets complex numbers")

    def of_pairs(view: Any) -> Complex:
        return Complex(x.pairs.reindexed((*view.shape, 2), lambda i: (*view[i[:-1]].indices, i[-1])), x.conjugated)

    views = _real_rule(op)(outs, Stored(x.shape, x.pairs.dtype), *args, **kwargs)
    return of_pairs(views) if isinstance(views, View) else list(map(of_pairs, views))


def _part_by_part(op: Any, out: Spec, *args: Any, **kwargs: Any) -> Complex:
    if not out.dtype.is_complex:
        raise Rejected("it drops an imaginary part")
    if any(isinstance(x, complex | Complex) for x in kwargs.values()):
        raise Rejected("its factor is complex")
    real = replace(out, dtype=out.dtype.to_real())

    def one(part: str) -> View:
        holds_values = [
            str(p.type).removeprefix("List[").startswith(("Tensor", "number")) and not selector_type(op, p.name)
            for p in op._schema.arguments
        ]
        given = (part_of(x, part, real.dtype) if is_value else x for x, is_value in zip(args, holds_values))
        return _real_rule(op)(real, *given, **kwargs)

    re, im = one("re"), one("im")
    return complex_view(out.shape, out.dtype, lambda i: Pair(re[i], im[i]))


for _names, _rule in ((_VIEWS, _moved), (_PART_BY_PART, _part_by_part)):
    for _packet in (getattr(aten, name) for name in _names.split()):
        for _op in (getattr(_packet, overload) for overload in _packet.overloads()):
            lowers_complex(_op)(functools.partial(_rule, _op))

lowers_complex(aten.view_as_real.default)(lambda out, x: x.pairs)
lowers_complex(aten.view_as_complex.default)(lambda out, x: Complex(x))


@lowers_complex(aten._conj.default)
def conjugate(out: Spec, x: Complex | complex) -> Complex:
    """Autograd also conjugates the Python numbers that an op was given."""
    tensor = x if isinstance(x, Complex) else converted(out, x)
    return Complex(tensor.pairs, not tensor.conjugated)


def _formula(*ops: Any) -> Callable[[Callable[..., Any]], Any]:
    """Register a formula of pairs, which gives a pair or a real value. The operands meet in the widest precision."""

    def register(formula: Callable[..., Any]) -> Any:
        @lowers_complex(*ops)
        def rule(out: Spec, *args: Any, **kwargs: Any) -> Complex | View:
            operands = [*args, *kwargs.values()]
            tensors = [x.pairs if isinstance(x, Complex) else x for x in operands if isinstance(x, Complex | View)]
            if out.dtype == torch.bool and (
                len({x.dtype for x in tensors}) > 1 or any(isinstance(x, View) for x in operands)
            ):
                raise Rejected("it compares complex numbers with another type")
            dtype = tensors[0].dtype if out.dtype == torch.bool else out.dtype.to_real()

            def at(i: Indices) -> Any:
                return formula(*(pair_at(x, i, dtype) for x in operands))

            return (complex_view if out.dtype.is_complex else computed)(out.shape, out.dtype, at)

        return formula

    return register


def _one(like: Pair) -> Pair:
    return Pair(const(1, like.re.dtype), const(0, like.re.dtype))


def _turned(length: Expr, angle: Expr) -> Pair:
    return Pair(length * apply("cos", angle), length * apply("sin", angle))


_formula(aten.add.Tensor, aten.add.Scalar)(lambda a, b, alpha=None: a + (alpha or _one(a)) * b)
_formula(aten.sub.Tensor, aten.sub.Scalar)(lambda a, b, alpha=None: a + -(alpha or _one(a)) * b)
_formula(aten.rsub.Tensor, aten.rsub.Scalar)(lambda a, b, alpha=None: b + -(alpha or _one(a)) * a)
_formula(aten.mul.Tensor, aten.mul.Scalar)(operator.mul)
_formula(aten.div.Tensor, aten.div.Scalar)(operator.truediv)
_formula(aten.addcmul.default)(lambda x, a, b, value=None: x + (value or _one(x)) * a * b)
_formula(aten.reciprocal.default)(lambda z: _one(z) / z)
_formula(aten.conj_physical.default, aten._conj_physical.default)(lambda z: Pair(z.re, -z.im))
_formula(aten.complex.default)(lambda re, im: Pair(re.re, im.re))
_formula(aten.polar.default)(lambda length, angle: _turned(length.re, angle.re))
_formula(aten.abs.default)(abs)
_formula(aten.angle.default)(lambda z: apply("atan2", z.im, z.re))
_formula(aten.eq.Tensor, aten.eq.Scalar)(Pair.eq)
_formula(aten.ne.Tensor, aten.ne.Scalar)(lambda a, b: ~a.eq(b))
_formula(aten.isnan.default)(lambda z: is_nan(z.re) | is_nan(z.im))
_formula(aten.isinf.default)(lambda z: is_inf(z.re) | is_inf(z.im))
_formula(aten.log.default)(lambda z: Pair(apply("log", abs(z)), apply("atan2", z.im, z.re)))


@_formula(aten.exp.default)
def exponential(z: Pair) -> Pair:
    length = exp(z.re)
    turned = either(length.eq(0) & ~(abs(z.im) < torch.inf), Pair(length, length), _turned(length, z.im))
    return Pair(turned.re, where(z.im.eq(0), z.im, turned.im))


@_formula(aten.sgn.default)
def direction(z: Pair) -> Pair:
    length = abs(z)
    return either(length.eq(0), Pair(length, length), Pair(z.re / length, z.im / length))


@lowers_complex(aten.pow.Tensor_Scalar)
def power(out: Spec, x: Any, exponent: Any) -> Complex:
    if not isinstance(exponent, int | float) or exponent not in (1, 2, 3):
        raise Rejected("complex numbers are raised only to the powers 1, 2 and 3")
    return complex_view(out.shape, out.dtype, lambda i: functools.reduce(operator.mul, [x[i]] * int(exponent)))


@lowers_complex(aten.ones.default, aten.ones_like.default, aten.new_ones.default)
def ones(out: Spec, *_: Any, **options: Any) -> Complex:
    return converted(out, 1)


@lowers_complex(aten.clone.default, aten._to_copy.default, aten.lift_fresh_copy.default)
def converted(out: Spec, x: Any, *_: Any, **options: Any) -> Any:
    if not out.dtype.is_complex:
        raise Rejected("eager warns that it drops an imaginary part", "take .real first")
    if isinstance(x, Complex) and not x.conjugated:
        return Complex(as_type(x.pairs.broadcast((*out.shape, 2)), out.dtype.to_real()))
    return complex_view(out.shape, out.dtype, lambda i: pair_at(x, i, out.dtype.to_real()))


lowers_complex(aten.copy.default)(lambda out, target, source, non_blocking=False: converted(out, source))


@lowers_complex(aten.mm.default, aten.bmm.default)
def multiplied(out: Spec, a: Complex, b: Complex) -> Complex:
    """One real product, in which each number of `b` is the block [[re, im], [-im, re]]."""
    (*batch, rows, depth), columns, target = a.shape, b.shape[-1], out.target
    if not (isinstance(target, CpuTarget) and a.pairs.dtype == b.pairs.dtype == torch.float32):
        raise Rejected("complex products are generated only in complex64, for CPUs")
    if not all(nonnegative(extent - 1) for extent in (*a.shape, columns)):
        raise Rejected("an operand may be empty")
    require_faster(
        target,
        torch.float32,
        hint(rows),
        2 * hint(columns),
        2 * hint(depth),
        hint(product(batch)),
        CHOICE.complex_waste,
    )

    def factors(i: Indices, k: Indices) -> tuple[Expr, Expr]:
        left, right = a.pairs[(*i[:-2], *k)], b[(*i[:-3], k[0], i[-2])]
        block = cases(k[1] - 1, cases(i[-1] - 1, right.re, -right.im), cases(i[-1] - 1, right.im, right.re))
        return left, cases(k[1] - 1, -block, block) if a.conjugated else block

    sums = summed((*out.shape, 2), [depth, 2], factors)
    return Complex(computed(sums.shape, torch.float32, sums.__getitem__))


@lowers_complex(aten.addmm.default, aten.baddbmm.default)
def added(out: Spec, bias: Any, a: Complex, b: Complex, beta: Any = 1, alpha: Any = 1) -> Complex:
    if not isinstance(bias, Complex) or bias.pairs.dtype != a.pairs.dtype or alpha == 0:
        raise Rejected("its bias has another type, or its product does not count")
    sums = multiplied(out, a, b)

    def at(i: Indices) -> Pair:
        terms = [(alpha, sums), (beta, bias)][: 1 if beta == 0 else 2]
        scaled = (
            pair_at(x, i, torch.float32) if n == 1 else pair_at(n, (), torch.float32) * pair_at(x, i, torch.float32)
            for n, x in terms
        )
        return functools.reduce(operator.add, scaled)

    return complex_view(out.shape, out.dtype, at)
