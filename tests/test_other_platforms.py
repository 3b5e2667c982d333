"""On macOS and Windows the package imports, and compiled code runs in eager. The platform is faked."""

import subprocess
import sys
from pathlib import Path

PROGRAM = """
import os, sys, warnings
import pytest, torch, torch._dynamo

torch.compile(lambda x: x + 1, backend="aot_eager")(torch.ones(2))  # Torch's lazy imports need the true platform.
sys.platform, sys.modules["fcntl"] = "win32", None
del os.register_at_fork, os.sched_getaffinity

from torch_backend import benchmark, errors, explain, load, ops, save
from torch_backend.backend import restride

x = torch.arange(6.0).view(2, 3)
lstm = torch.nn.LSTM(3, 4)
with warnings.catch_warnings(record=True) as said:
    warnings.simplefilter("always")
    for fn in (lambda x: x.T + 1, lambda x: x.flip(0).sin(), lambda x: lstm(x)[0]):
        assert torch.equal(torch.compile(fn, backend=restride)(x), fn(x))
assert sum("need Linux" in str(each.message) for each in said) == 1
with pytest.raises(Exception, match="need Linux"):
    torch.compile(lambda x: x * 2, backend=restride, options={"strict": True})(x)
for attempt in (lambda: save(lstm, (x,), "unwritten"), lambda: load("unwritten")):
    with pytest.raises(errors.RestrideError, match="need Linux"):
        attempt()
"""


def test_the_backend_says_once_that_it_needs_linux_and_runs_in_eager():
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM], cwd=Path(__file__).parents[1], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
