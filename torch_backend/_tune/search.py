"""Try each choice's other values one at a time, and then the best of them together."""

import json
import os
import statistics
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Protocol, TypeGuard, TypeVar

import torch

from torch_backend._choices import Picks, picking
from torch_backend._observe.log import logger
from torch_backend._observe.watch import unobserved
from torch_backend._runtime.cache import Cache, make_key
from torch_backend._runtime.identity import builder, processor
from torch_backend._target import CpuTarget, Target, can_run

Made = TypeVar("Made")
Timed = Callable[[], float]  # Runs once, and gives the seconds that it took.

_PROMISING = 0.985  # Of the usual time. A value under it goes on to the final.
_LEAST_ROUNDS, _MOST_ROUNDS = 5, 200
_HEAT_SECONDS, _FINAL_SECONDS = 0.03, 0.15  # For each contestant.


class Subject(Protocol[Made]):
    """What is tuned. `key` covers all that its speed depends on. The winner must take `margin` of the usual time."""

    key: str
    title: str
    margin: float

    def make(self) -> tuple[Hashable, Made]:
        """Under the current picks, with what tells it from the results of other picks."""

    def prepare(self, made: Sequence[Made]) -> Sequence[Timed]: ...


class _OutOfTime(Exception):
    pass


def runs_here(target: Target) -> TypeGuard[CpuTarget]:
    """`save` also builds for other processors."""
    return isinstance(target, CpuTarget) and can_run(target.name)


def trial_key(target: CpuTarget, *facts: object) -> str:
    return make_key(
        "tuned", builder(), processor(), repr((target, os.environ.get("CXX"), torch.get_num_threads(), facts))
    )


def best_picks(subject: Subject[Made], deadline: float) -> Picks:
    """From the cache, or else measured. None are made if the `deadline`, on the monotonic clock, comes first."""
    cache = Cache("graph")
    if stored := cache.fetch(subject.key):
        return json.loads(stored)
    try:
        with unobserved():
            picks = _search(subject, deadline)
    except _OutOfTime:
        logger.info("restride: there is no time left to tune %s", subject.title)
        return {}
    except Exception as error:  # The usual choices need none of this.
        logger.warning("restride: %s cannot be tuned: %s", subject.title, error)
        return {}
    cache.store([subject.key], json.dumps(picks).encode())
    return picks


def _search(subject: Subject[Made], deadline: float) -> Picks:
    found: dict[Hashable, tuple[Picks, Made]] = {}

    def enter(picks: Picks) -> Mapping[str, int]:
        _check(deadline)
        with picking(picks) as offered:
            identity, made = subject.make()
        found.setdefault(identity, (picks, made))
        return offered

    def ranking(entrants: list[tuple[Picks, Made]], seconds: float) -> list[tuple[float, Picks, Made]]:
        shares = _race(subject.prepare([made for _, made in entrants]), seconds, deadline)
        return sorted(((share, *each) for share, each in zip(shares, entrants, strict=True)), key=lambda x: x[0])

    for name, count in enter({}).items():
        for position in range(count):
            enter({name: position})
    usual, *others = found.values()
    promising = [x[1:] for x in ranking([usual, *others], _HEAT_SECONDS) if x[0] < _PROMISING] if others else []
    if not promising:
        return {}
    enter({name: position for picks, _ in reversed(promising) for name, position in picks.items()})
    # The least of many noisy times flatters its owner, so the winner is timed afresh.
    share, picks, _ = ranking([usual, *promising[:3], *list(found.values())[1 + len(others) :]], _FINAL_SECONDS)[0]
    if share > subject.margin:
        return {}
    logger.info("restride: %s takes %.0f%% of its usual time with %s", subject.title, 100 * share, dict(picks))
    return picks


def _race(calls: Sequence[Timed], seconds: float, deadline: float) -> list[float]:
    """Each call's time as a share of the first's. They take turns, and each turn starts with a run that is dropped."""
    samples: list[list[float]] = [[] for _ in calls]
    while len(samples[0]) < _LEAST_ROUNDS or (len(samples[0]) < _MOST_ROUNDS and 2 * sum(samples[0]) < seconds):
        for call, times in zip(calls, samples, strict=True):
            _check(deadline)
            call()
            times.append(call())
    return [statistics.median(own / first for own, first in zip(times, samples[0], strict=True)) for times in samples]


def _check(deadline: float) -> None:
    if time.monotonic() > deadline:
        raise _OutOfTime
