"""How Dynamo's bytecode reads the symbolic sizes that a graph takes."""

import sys

import pytest
import torch
from torch.overrides import BaseTorchFunctionMode


class Subclass(torch.Tensor):
    pass


def scaled(x):
    return x.flip(0) * x.shape[1]


def helper_calls(compiled, x):
    """Of Dynamo's `call_size`, in a call that compiles nothing."""
    torch.testing.assert_close(compiled(x), scaled(x))
    names, before = [], sys.getprofile()
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        compiled(x)
    finally:
        sys.setprofile(before)
    return names.count("call_size")


@pytest.mark.parametrize("backend, calls", [("restride", 0), ("eager", 2)])
def test_a_plain_tensors_sizes_take_no_call_for_this_backend_alone(backend, calls):
    compiled = torch.compile(scaled, backend=backend, dynamic=True)
    assert [helper_calls(compiled, torch.randn(shape)) for shape in [(3, 5), (9, 4)]] == [calls, calls]


def test_a_torch_function_is_still_kept_from_dynamo():
    compiled = torch.compile(scaled, backend="restride", dynamic=True)
    assert helper_calls(compiled, torch.randn(3, 5)) == 0
    assert helper_calls(compiled, torch.randn(3, 5).as_subclass(Subclass)) == 2
    with BaseTorchFunctionMode():
        assert helper_calls(compiled, torch.randn(3, 5)) == 2
