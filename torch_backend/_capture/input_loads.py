"""Shorten the bytecode that loads a graph's inputs in every call. Dynamo writes it after the backend returns."""

import contextlib
import functools
from typing import Any

import torch
from torch._dynamo.source import AttrSource, GetItemSource, TensorProperty, TensorPropertySource

from torch_backend._capture.dynamo_callbacks import current_translator
from torch_backend._runtime.conform import PLAIN_TENSORS


def shorten_input_loads() -> None:
    """For the frame that is being compiled."""
    if (translator := current_translator()) is not None:
        _omit_profiler_range(translator.output)
        _read_sizes_directly(translator.output)


def _omit_profiler_range(output: Any) -> None:
    patches = contextlib.ExitStack()
    patches.enter_context(torch._dynamo.config.patch(record_runtime_overhead=False))
    output.add_cleanup_hook(patches.close)


def _read_sizes_directly(output: Any) -> None:
    """Dynamo reads each symbolic size through four Python calls, so as not to trace a `__torch_function__`.

    A plain tensor outside any function mode has none, and Dynamo guards on both facts.
    """
    if output.torch_function_mode_stack:
        return
    plain = {arg.source for arg in output.graphargs if type(arg.example) in PLAIN_TENSORS}
    for arg in output.graphargs:
        source = arg.source
        if isinstance(source, TensorPropertySource) and source.prop is TensorProperty.SIZE and source.base in plain:
            arg.reconstruct = functools.partial(_load, GetItemSource(AttrSource(source.base, "shape"), source.idx))


def _load(source: GetItemSource, codegen: Any) -> None:
    codegen(source)
