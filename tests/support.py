"""Holding compiled code to eager: values, dtypes, strides, aliasing, mutation and gradients."""

import os
import warnings
from dataclasses import dataclass, field
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_backend._capture.warm import recall
from torch_backend.backend import restride

DEVICE = os.environ.get("RESTRIDE_TEST_DEVICE", "cpu")
TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@dataclass
class Record:
    """What the backend did. `fallbacks` are (op, reason), without library ops."""

    outcomes: list = field(default_factory=list)

    @property
    def graphs(self):
        return [outcome.compiled for outcome in self.outcomes if outcome.compiled]

    @property
    def kernels(self):
        return [loaded.code for graph in self.graphs for loaded in graph.kernels.values()]

    @property
    def tactics(self):
        return [code.schedule.tactic for code in self.kernels]

    @property
    def library_calls(self):
        refusals = [refusal for graph in self.graphs for refusal in graph.translation.refusals]
        return [(str(r.node.target), r.reason) for r in refusals if r.is_library]

    @property
    def fallbacks(self):
        refusals = [refusal for graph in self.graphs for refusal in graph.translation.refusals]
        whole = [("graph", outcome.reason) for outcome in self.outcomes if not outcome.compiled]
        return whole + [(str(r.node.target), r.reason) for r in refusals if not r.is_library]


def compile_recorded(fn, dynamic=None, options=None, read_back=False, **kwargs):
    """A compiled `fn`, and the record that its calls fill. With `read_back`, what runs is what the cache holds."""
    record = Record()

    def backend(module, inputs):
        tensors = tensors_in([node.meta.get("example_value") for node in module.graph.nodes])
        if DEVICE != "cpu" and all(x.is_cpu for x in tensors):
            pytest.skip("it never leaves the CPU")
        with mock.patch.object(recall, "store", wraps=recall.store) as store:
            function = restride(module, inputs, options=options, _observe=record.outcomes.append)
        return (read_back and store.called and stored_function(store.call_args.args[0], module)) or function

    backend.__name__ = "restride"  # By which it knows, while Dynamo traces, that a graph is its own.
    torch._dynamo.reset()
    return torch.compile(fn, backend=backend, dynamic=dynamic, **kwargs), record


def stored_function(key, module):
    """None for a graph in AOTAutograd's bundle, which is slow to read. `tests/warm/` reads those."""
    entry = recall.fetch(key)
    is_plain = entry and isinstance(entry.captured.body, tuple)
    return entry.captured.revived(None, lambda: module) if is_plain else None


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def duplicate(args, device=DEVICE):
    """Copy arguments, keeping their strides, offsets and any storage that they share."""
    storages, twins = {}, {}

    def twin(t):
        if id(t) not in twins:
            storage = t.untyped_storage()
            if storage._cdata not in storages:
                storages[storage._cdata] = storage.clone().to(device=torch.device(device))
            fresh = torch.empty(0, dtype=t.dtype, device=device)
            fresh.set_(storages[storage._cdata], t.storage_offset(), t.shape, t.stride())
            twins[id(t)] = (fresh.conj() if t.is_conj() else fresh).requires_grad_(t.requires_grad)
        return twins[id(t)]

    return tree_map_only(torch.Tensor, twin, args)


def assert_values(got, expected, tolerance=None):
    for n, (g, e) in enumerate(zip(tree_leaves(got), tree_leaves(expected), strict=True)):
        if isinstance(e, torch.Tensor):
            limit = (
                TOLERANCE.get(e.dtype.to_real(), 0)
                if tolerance is None or e.dtype.to_real() not in TOLERANCE
                else tolerance
            )
            torch.testing.assert_close(g, e, rtol=limit, atol=limit, equal_nan=True, msg=lambda m, n=n: f"#{n}: {m}")
        else:
            assert g == e


def layout(t):
    return [stride for size, stride in zip(t.shape, t.stride(), strict=True) if size > 1] if t.numel() else []


def sharing(tensors):
    addresses = [t.untyped_storage().data_ptr() for t in tensors if t.numel()]
    return [addresses.index(address) for address in addresses]


def gradients(outputs, args):
    outputs = [t for t in tensors_in(outputs) if t.requires_grad]
    generator = torch.Generator().manual_seed(1)
    tangents = [
        torch.randn(t.shape, generator=generator, dtype=t.dtype if t.is_complex() else None).to(t) for t in outputs
    ]
    inputs = [t for t in tensors_in(args) if t.requires_grad]
    return torch.autograd.grad(outputs, inputs, tangents, allow_unused=True, materialize_grads=True)


def agrees_on_calls(fn, calls, *, dynamic=None, fused=True, tolerance=None, options=None):
    """Give each tuple of `calls` to one compiled `fn`. Gradients are compared if an argument requires them.

    With `fused`, nothing but library ops may be left to eager. A warning of ours is an error.
    """
    compiled, record = compile_recorded(fn, dynamic, {"strict": fused} | (options or {}), read_back=True)
    with warnings.catch_warnings(), torch._dynamo.config.patch(recompile_limit=64):
        warnings.filterwarnings("error", message="restride")
        for args in calls:
            ours, theirs = duplicate(args), duplicate(args)
            got, expected = compiled(*ours), fn(*theirs)
            assert_values(got, expected, tolerance)
            assert_values(ours, theirs, tolerance)
            assert [layout(t) for t in tensors_in(got)] == [layout(t) for t in tensors_in(expected)], "strides differ"
            assert sharing(tensors_in((ours, got))) == sharing(tensors_in((theirs, expected))), "aliasing differs"
            if any(t.requires_grad for t in tensors_in(args)) and any(t.requires_grad for t in tensors_in(expected)):
                assert_values(gradients(got, ours), gradients(expected, theirs), tolerance)
    assert record.outcomes or not fused, "Dynamo captured no graph"
    return record


def agrees_with_eager(fn, *args, **settings):
    return agrees_on_calls(fn, [args], **settings)
