"""The decisions that `max-autotune` may take another way. Each changes speed, and at most a sum's last bits."""

import contextlib
import contextvars
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

T = TypeVar("T")
Picks = Mapping[str, int]  # For a decision's name, the position of the value to take among its others.

_open: contextvars.ContextVar[tuple[Picks, dict[str, int]] | None] = contextvars.ContextVar("choices", default=None)


def chosen(name: str, usual: T, others: Iterable[T] | Callable[[], Iterable[T]]) -> T:
    """`usual`, unless one of the `others` is being tried. A function makes those only then."""
    if (state := _open.get()) is None:
        return usual
    picks, offered = state
    values = list(others() if callable(others) else others)
    offered[name] = max(offered.get(name, 0), len(values))
    return values[picks[name]] if picks.get(name, len(values)) < len(values) else usual


@contextlib.contextmanager
def picking(picks: Picks) -> Iterator[dict[str, int]]:
    """Gives a table that fills with how many other values each decision has."""
    offered: dict[str, int] = {}
    token = _open.set((picks, offered))
    try:
        yield offered
    finally:
        _open.reset(token)
