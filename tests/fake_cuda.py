"""CUDA's semantics with no GPU: graphs are traced with fake CUDA tensors, and their kernels run in the emulator."""

import contextlib
import copy
import ctypes
import os
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
from support import Record
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map_only

from torch_backend._capture.capture import capture
from torch_backend._ir.names import Device
from torch_backend._options import parse
from torch_backend._runtime.link import link

CPU, CUDA = range(2)


@contextlib.contextmanager
def faking_cuda():
    """Indexing a CUDA tensor takes a device guard, which a CPU build of torch lacks. The CPU's does nothing."""
    c10 = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libc10.so"))
    guards = (ctypes.c_void_p * 2).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    before = guards[CUDA]
    guards[CUDA] = before or guards[CPU]
    torch._dynamo.reset()
    try:
        with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
            yield
    finally:
        guards[CUDA] = before


def on_cuda(x):
    """Under `faking_cuda`. A tensor of rank 0 stays on the CPU, as users' scalars do."""
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda:0" if x.dim() else "cpu")


def traced_on_cuda(fn, *args, strict=True, autocast=None, **settings):
    """The record, and the positions among `args` of the last graph's inputs."""
    record, positions = Record(), []

    def backend(module, inputs):
        capture(module, inputs, parse(None, {"strict": strict}), record.outcomes.append)
        positions[:] = [next((n for n, fake in enumerate(fakes) if fake is x), None) for x in inputs]
        return module

    with faking_cuda(), _autocast(autocast):
        fakes = tree_map_only(torch.Tensor, on_cuda, args)
        torch.compile(fn, backend=backend, **settings)(*fakes)
    return record, positions


@contextlib.contextmanager
def _autocast(dtype):
    """`torch.autocast` turns itself off where there is no GPU."""
    with mock.patch("torch.cuda.is_available", lambda: True), mock.patch("torch.cuda.is_bf16_supported", lambda: True):
        mode = torch.autocast("cuda", dtype, enabled=dtype is not None)
    with mode:
        yield


def emulated_as_cuda(fn, *args):
    """What the kernels for CUDA tensors like `args` compute, as a tuple."""
    with mock.patch.dict(os.environ, RESTRIDE_TARGET="cuda-emulator"):
        record, positions = traced_on_cuda(fn, *args)
    (graph,) = record.graphs
    return in_host_memory(graph)([args[n] for n in positions])


def in_host_memory(graph):
    """A function that runs the graph on a list of CPU tensors."""
    with mock.patch.object(Device, "__deepcopy__", lambda *_: Device("cpu"), create=True):
        executable = replace(graph.executable, program=copy.deepcopy(graph.program))
    return link(executable, {n: kernel.function for n, kernel in graph.kernels.items()})
