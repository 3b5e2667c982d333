"""A line on the terminal that tells what a long compile is doing, and goes away when it is done."""

import contextlib
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from typing import TextIO

_QUIET_SECONDS, _REFRESH_SECONDS = 2.0, 0.25
_showing = threading.Lock()  # One line serves nested compiles, and those on other threads.
_doing = ""


def doing(step: str) -> None:
    global _doing
    _doing = step


@contextlib.contextmanager
def shown(first_step: str) -> Iterator[None]:
    doing(first_step)
    if not _is_terminal(sys.stderr) or not _showing.acquire(blocking=False):
        yield
        return
    done = threading.Event()
    painter = threading.Thread(target=_paint, args=(sys.stderr, done), daemon=True)
    try:
        painter.start()
        yield
    finally:
        done.set()
        _showing.release()
        painter.join()


def _is_terminal(stream: TextIO) -> bool:
    try:
        return stream.isatty()
    except (AttributeError, ValueError):  # Absent, or closed.
        return False


def _paint(stream: TextIO, done: threading.Event) -> None:
    """The cursor stays at the line's start, so that a warning overwrites it."""
    start, width = time.monotonic(), 0
    with contextlib.suppress(OSError, ValueError):
        while not done.wait(_REFRESH_SECONDS if width else _QUIET_SECONDS):
            line = f"restride: compiling, {time.monotonic() - start:.0f} s: {_doing}"
            line = line[: shutil.get_terminal_size().columns - 1].ljust(width)
            width = len(line)
            print(line, end="\r", file=stream, flush=True)
        if width:
            print(" " * width, end="\r", file=stream, flush=True)
