import io
import sys
import threading

import pytest
import torch

from torch_backend import _compile
from torch_backend._observe import progress


class Stream(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty, self.told = lambda: is_terminal, threading.Event()

    def flush(self):
        if "building 1 kernels" in self.getvalue():
            self.told.set()


def compile_writing_to(stream, monkeypatch, quiet_seconds):
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", quiet_seconds)
    torch.compile(lambda x: x + 1, backend="restride")(torch.ones(3))
    return stream.getvalue()


def test_a_terminal_shows_the_step_and_is_left_clean(monkeypatch):
    stream, build = Stream(True), _compile.build
    monkeypatch.setattr(_compile, "build", lambda *args: stream.told.wait(60) and build(*args))
    *lines, blank, rest = compile_writing_to(stream, monkeypatch, 0).split("\r")
    assert lines[-1].startswith("restride: compiling, ") and "building 1 kernels" in lines[-1]
    assert blank == " " * len(lines[-1]) and rest == ""


@pytest.mark.parametrize(("is_terminal", "quiet_seconds"), [(False, 0), (True, 3600)])
def test_a_log_file_or_a_short_compile_shows_nothing(monkeypatch, is_terminal, quiet_seconds):
    assert compile_writing_to(Stream(is_terminal), monkeypatch, quiet_seconds) == ""
