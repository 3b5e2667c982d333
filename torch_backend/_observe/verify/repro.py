"""A script that shows a wrong kernel again, without the user's model."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from torch_backend._observe.verify.tolerance import Mismatch

_SCRIPT = '''\
"""A kernel of restride's differed from eager under torch {version}. This script fails for as long as it does."""

from math import inf, nan
from pathlib import Path

import torch
from torch import device

import torch_backend.backend  # Defines the ops of torch.ops.restride.


{excerpt}


def results(compile):
    """The outputs are given, so that they have the strides that the kernel wrote."""
    operands, outputs = torch.load(Path(__file__).with_name("tensors.pt"))

    def fill(operands, outputs):
        for output, value in zip(outputs, excerpt(*operands)):
            output.copy_(value)

    compile(fill)(operands, outputs)
    return outputs


expected = results(lambda fn: fn)
got = results(lambda fn: torch.compile(fn, backend="restride", dynamic={dynamic}))
torch.testing.assert_close(got, expected, {tolerance}equal_nan=True)
print("The kernel agrees with eager.")
'''


def write_repro(
    excerpt: fx.GraphModule,
    operands: Sequence[Any],
    outputs: Sequence[torch.Tensor],
    mismatch: Mismatch,
    source: str,
    dynamic: bool,
) -> Path:
    """Returns the script, which lies in a new temporary folder with its tensors and the kernel's source."""
    folder = Path(tempfile.mkdtemp(prefix="restride-verify-"))
    blanks = [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device).zero_() for t in outputs]
    with open(folder / "tensors.pt", "wb") as file:
        torch.save((list(operands), blanks), file)
    (folder / ("kernel.cu" if outputs[0].is_cuda else "kernel.cpp")).write_text(source, encoding="utf-8")
    tolerance = f"rtol=0, atol={mismatch.tolerance:.3g}, " if mismatch.tolerance else ""
    text = _SCRIPT.format(version=torch.__version__, excerpt=_text(excerpt), dynamic=dynamic, tolerance=tolerance)
    (folder / "repro.py").write_text(text, encoding="utf-8")
    return folder / "repro.py"


def _text(excerpt: fx.GraphModule) -> str:
    """FX's code for it, less `self` and the statements that free memory."""
    names = ", ".join(node.name for node in excerpt.graph.find_nodes(op="placeholder"))
    body = excerpt.code.partition("def forward(")[2].rstrip().splitlines()[1:]
    return "\n".join([f"def excerpt({names}):", *(line.partition(";  ")[0] for line in body)])
