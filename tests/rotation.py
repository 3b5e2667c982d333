"""Without --long, the cases of a test take turns at the targets, and at static and symbolic sizes.

Every case runs, and every test meets every value of a rotated parameter. With --long every case meets every value.
"""

import random
from collections import Counter, defaultdict

ROTATED = ("cpu_target", "any_target", "target", "dynamic")


def left_for_long(items):
    tests = defaultdict(lambda: defaultdict(list))
    for item in items:
        if hasattr(item, "callspec") and _settings(item):
            case = tuple(id(value) for name, value in item.callspec.params.items() if name not in ROTATED)
            tests[item.nodeid.partition("[")[0]][case].append(item)
    return {item for name, cases in tests.items() for item in _passed_over(name, list(cases.values()))}


def _settings(run):
    return [(name, repr(value)) for name, value in run.callspec.params.items() if name in ROTATED]


def _passed_over(test, cases):
    """Each of `cases` lists its runs. At its turn, a case takes the run whose settings have been used the least."""
    chooser, kept = random.Random(test), set()
    uses = Counter({setting: 0 for runs in cases for run in runs for setting in _settings(run)})

    def take_one(runs):
        run = min(chooser.sample(runs, len(runs)), key=lambda run: sum(uses[each] for each in _settings(run)))
        kept.add(run)
        uses.update(_settings(run))

    for runs in cases:
        take_one(runs)
    every_run = [run for runs in cases for run in runs]
    for setting in uses:
        if not uses[setting]:
            take_one([run for run in every_run if setting in _settings(run)])
    return set(every_run) - kept
