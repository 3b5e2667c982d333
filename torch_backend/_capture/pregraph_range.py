"""Dynamo wraps the loading of a graph's inputs in a profiler range, which slows every call."""

import contextlib

import torch
from torch._dynamo import symbolic_convert


def omit_pregraph_range() -> None:
    """For the frame that is being compiled. Dynamo writes its bytecode after the backend returns."""
    if (translator := getattr(symbolic_convert.tls, "current_tx", None)) is not None:
        patches = contextlib.ExitStack()
        patches.enter_context(torch._dynamo.config.patch(record_runtime_overhead=False))
        translator.output.add_cleanup_hook(patches.close)
