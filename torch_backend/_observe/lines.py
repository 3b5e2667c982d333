"""The lines of the user's source that nodes were traced from."""

import linecache
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import fx

_FRAME = re.compile(r'File "(.*)", line (\d+), in ')
_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep


@dataclass(frozen=True)
class Line:
    file: str
    number: int
    text: str

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.number}  {self.text}".rstrip()


def users_line(frames: Iterable[tuple[str, int]]) -> Line | None:
    """The innermost frame outside torch, or else the innermost."""
    frames = [frame for frame in frames if not frame[0].startswith(_OURS)]
    if not frames:
        return None
    file, number = ([frame for frame in frames if not frame[0].startswith(_TORCH)] or frames)[-1]
    return Line(file, number, linecache.getline(file, number).strip())


def lines_of(nodes: Iterable[fx.Node]) -> list[Line]:
    """A node of the backward pass has the line of the op that it differentiates."""
    traces = (_FRAME.findall(node.meta.get("stack_trace") or "") for node in nodes)
    lines = (users_line((file, int(number)) for file, number in trace) for trace in traces)
    return list(dict.fromkeys(line for line in lines if line))
