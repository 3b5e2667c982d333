"""The state in which saved graphs are read and traced, whatever the caller's is."""

import contextlib
from collections.abc import Iterator
from unittest.mock import patch

import torch
from torch._dynamo.convert_frame import compile_lock
from torch.overrides import _pop_mode_temporarily
from torch.utils._python_dispatch import _disable_current_modes


@contextlib.contextmanager
def plain_inference() -> Iterator[None]:
    """One thread at a time, Dynamo's included, since torch's deserializer and tracers keep their state in globals."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(compile_lock)
        # Without this, a compiled function that another thread calls meanwhile believes that FX is tracing it.
        stack.enter_context(patch.object(torch.compiler, "_is_compiling_flag", True))
        while torch._C._len_torch_function_stack():  # The default device is such a mode.
            stack.enter_context(_pop_mode_temporarily())
        with _disable_current_modes(), torch.inference_mode(False), torch.no_grad(), torch._C._DisableAutocast():
            yield
