"""A library's header, which opens with the model's inputs and outputs."""

import re
from collections.abc import Mapping, Sequence
from string import Template
from typing import Any

import torch

from torch_backend._runtime.toolchain import include_folder
from torch_backend._saved.trees import path_text
from torch_backend._standalone.size_checks import given_inputs


def header(name: str, graph: Mapping[str, Any], outputs: Mapping[str, torch.Tensor], targets: Sequence[str]) -> str:
    inputs = [_input(each, position in graph["changed_inputs"]) for position, each in given_inputs(graph).items()]
    ranges = [
        f"{symbol} is at least {each['range'][0] or 0}" + (f" and at most {most}" if (most := each["range"][1]) else "")
        for symbol, each in graph["symbols"].items()
    ]
    results = [f"{path}: {_type(x.dtype, x.shape)}" for path, x in outputs.items()]
    return Template((include_folder() / "standalone" / "interface.h.in").read_text(encoding="utf-8")).substitute(
        name=name,
        NAME=name.upper(),
        inputs=_comment([*inputs, *ranges]),
        outputs=_comment(results),
        targets=", ".join(targets),
        input_count=len(inputs),
        output_count=len(results),
    )


def _input(described: Mapping[str, Any], is_changed: bool) -> str:
    kind = _type(described["dtype"], described["sizes"]) if "dtype" in described else "int64[], which is an int"
    return f"{path_text(described['path'])}: {kind}{', which the model changes' * is_changed}"


def _type(dtype: Any, sizes: Sequence[Any]) -> str:
    return f"{str(dtype).removeprefix('torch.')}[{', '.join(map(str, sizes))}]"


def _comment(lines: Sequence[str]) -> str:
    """Names must not end the comment, open another, or form a trigraph."""
    safe = (re.sub(r"(?<=[*/?])(?=[*/?])", " ", ascii(line)[1:-1].replace("\\'", "'")) for line in lines or ["None."])
    return "\n".join(f" *   {line}" for line in safe)
