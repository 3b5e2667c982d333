import gc

import pytest
import torch


@pytest.fixture
def usual_threshold():
    before = gc.get_threshold()
    gc.set_threshold(700)
    yield
    gc.set_threshold(*before)


def test_the_collector_rests_while_dynamo_traces_and_not_after(usual_threshold):
    seen = []

    @torch.compiler.assume_constant_result
    def note():
        seen.append(gc.get_threshold()[0])

    def shifted(x):
        note()
        return x + 1

    compiled = torch.compile(shifted, backend="restride", dynamic=False)
    for size in (3, 4):
        compiled(torch.ones(size))
        assert gc.get_threshold()[0] == 700
    assert seen[-1] > 700
