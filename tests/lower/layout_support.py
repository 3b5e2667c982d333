"""What the tests of the rules that move data share."""

import torch
from support import agrees_on_calls


def channels_last(*shape):
    return torch.randn(shape).movedim(1, -1).contiguous().movedim(-1, 1)


def fuses(fn, *calls, grad=False, compiles=1):
    """Every op of `fn` is fused and agrees with eager. Several calls share one compile, with symbolic sizes."""
    calls = [[x.detach().requires_grad_(grad and x.is_floating_point()) for x in args] for args in calls]
    record = agrees_on_calls(fn, calls, dynamic=len(calls) > 1)
    assert record.kernels and not record.fallbacks
    assert len(record.graphs) == compiles * (1 + grad)
