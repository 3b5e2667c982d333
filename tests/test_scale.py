"""Large graphs, huge tensors and many calls."""

import gc
import os
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import agrees_with_eager, compile_recorded

from benchmarks import scaling


@pytest.fixture
def long_only(long):
    if not long:
        pytest.skip("runs with --long")


def text_length(make, count):
    fn, args = make(count)
    return sum(len(code.source.text) for code in agrees_with_eager(fn, *args).kernels)


@pytest.mark.parametrize(
    "make, quick, full", [("many_ops", 100, 1250), ("wide_cat", 60, 250), ("pads_and_rolls", 24, 100)]
)
def test_emitted_code_grows_linearly(make, quick, full, long):
    make, count = getattr(scaling, make), full if long else quick
    assert text_length(make, 4 * count) < 8 * text_length(make, count)


def test_rank_past_the_limit_falls_back_with_a_reason():
    record = agrees_with_eager(lambda x: x + 1, torch.randn([1] * 38 + [2, 3]), fused=False)
    assert "rank above" in record.fallbacks[0][1]


ROWS, COLUMNS = 33_000, 65_600  # Past 2**31 together.
HUGE = {
    "flat": lambda x: x + 1,
    "pad and flip": lambda x: F.pad(x.flip(0), (1, 2), value=9),
    "transpose": lambda x: x.t().contiguous(),
    "reductions": lambda x: torch.cat([x.amax(1), x.amax(0), x.flatten()[-5:]]),
    "position": lambda x: x.argmax(),
    "rows by index": lambda x: x[torch.arange(ROWS - 1, 0, -8000)],
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", HUGE)
def test_tensor_past_2_to_the_31(name, dynamic, long_only):
    """It needs about 7 GB."""
    x = torch.randint(100, (ROWS, 1), dtype=torch.uint8) + torch.randint(100, (COLUMNS,), dtype=torch.uint8)
    x[-2, -3] = 250
    got = compile_recorded(HUGE[name], dynamic, {"strict": True})[0](x)
    assert torch.equal(got, HUGE[name](x))


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_many_calls_leak_nothing(long_only):
    def fn(state, x, weight):
        return F.pad(x.softmax(1) @ weight, (1, 1)).t()[1:], state.add_(1)

    compiled = compile_recorded(fn, dynamic=True, options={"strict": True})[0]
    state, weight = torch.zeros(3), torch.randn(40, 9)

    def resident_after(calls):
        for n in range(calls):
            compiled(state, torch.ones(5 + n % 3, 40), weight)
        return resident_bytes()

    before = resident_after(5_000)
    assert resident_after(100_000) - before < 1 << 20
    assert state[0] == 105_000
