"""What tracing assumed of symbolic sizes.

The assumptions that Dynamo had made go in a graph's key. Those that compiling added are stored, and made again.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch

_NEAR = 4  # Times as large or as small as a size that kernels were tuned for, up to which they still suit.


@functools.lru_cache(1 << 12, typed=True)
def spelled(x: Any) -> str:
    """Unlike sympy's printer, this is quick and gives every bit of a float."""
    if isinstance(x, sympy.Float):
        return float(x).hex()
    return f"{type(x).__name__}({', '.join(map(spelled, x.args))})" if x.args else str(x)


class SizeGuards:
    """The guards of the graph in tracing, from the moment at which this is made."""

    def __init__(self) -> None:
        context = torch._guards.TracingContext.try_get()
        self._env: Any = context and context.fake_mode and context.fake_mode.shape_env
        self._count = len(self._env.guards) if self._env else 0
        self._hints = dict(self._env.backed_var_to_val) if self._env else {}

    def assumed(self) -> list[str]:
        if not (env := self._env):
            return []
        facts = [repr(env.settings), *(spelled(guard.expr) for guard in env.guards)]
        facts += [f"{symbol} in {ends.lower}..{ends.upper}" for symbol, ends in env.var_to_range.items()]
        facts += [f"{symbol} is {spelled(value)}" for symbol, value in env.replacements.items()]
        facts += [f"checked {spelled(each.expr)}" for group in env.deferred_runtime_asserts.values() for each in group]
        return sorted(set(facts))

    def added(self) -> tuple[Any, ...] | None:
        """None if one is on a symbol that another process would not have."""
        guards = tuple(dict.fromkeys(guard.expr for guard in self._env.guards[self._count :])) if self._env else ()
        return guards if all(guard.free_symbols <= self._hints.keys() for guard in guards) else None

    def hold(self, guards: Sequence[Any]) -> bool:
        """For the sizes of this call."""
        return all(guard.xreplace(self._hints) is sympy.true for guard in guards)

    def sizes(self) -> dict[str, int]:
        """Those of this call, which kernels are tuned for. A jagged tensor's ragged size has no number."""
        numbers = {symbol: hint for symbol, hint in self._hints.items() if isinstance(hint, sympy.Integer)}
        return {str(symbol): int(hint) for symbol, hint in numbers.items() if symbol.is_integer and hint > 0}

    def are_near(self, tuned: Mapping[str, int]) -> bool:
        return all(1 / _NEAR <= size / tuned.get(name, size) <= _NEAR for name, size in self.sizes().items())

    def bear_out(self, guesses: Sequence[Any]) -> bool:
        """Whether this call would get the fast variants of kernels. A guess that fails is -1."""
        return all(guess.xreplace(self._hints) != -1 for guess in guesses)

    def impose(self, guards: Sequence[Any]) -> None:
        """Dynamo then checks them on every call."""
        for guard in guards:
            self._env.evaluate_expr(guard)
