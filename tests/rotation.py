"""Without --long, the cases of a test take turns at the values of the parameters that `pytest.mark.rotated` names.

Every case runs, and every test meets every value. Only with --long does every case meet every value.
"""

import zlib
from collections import defaultdict


def left_for_long(items):
    tests = defaultdict(lambda: defaultdict(list))
    for item in items:
        rotated = {name for mark in item.iter_markers("rotated") for name in mark.args}
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        case = tuple(id(value) for name, value in parameters.items() if name not in rotated)
        if rotated & parameters.keys():
            tests[item.nodeid.partition("[")[0]][case].append(item)
    return {item for name, cases in tests.items() for item in _passed_over(name, list(cases.values()))}


def _passed_over(name, cases):
    """Each of `cases` lists its runs. The test's `name` chooses where the turns start."""
    kept, start = set(), zlib.crc32(name.encode())
    for turn in range(max(len(cases), *map(len, cases))):
        runs = cases[turn % len(cases)]
        kept.add(runs[(start + turn) % len(runs)])
    return {run for runs in cases for run in runs} - kept
