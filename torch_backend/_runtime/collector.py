"""Python's cycle collector runs seldom while a graph compiles or a file loads.

Both make many objects that stay, and each full collection goes through all that torch and the model have imported.
"""

import contextlib
import gc
from collections.abc import Iterator

_ALLOCATIONS = 100_000  # Between two collections of the youngest objects. Python's default is 700.


@contextlib.contextmanager
def collecting_seldom() -> Iterator[None]:
    young, *older = gc.get_threshold()
    if not 0 < young < _ALLOCATIONS:  # Nor must a second thread put back what the first has set.
        yield
        return
    gc.set_threshold(_ALLOCATIONS, *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)
