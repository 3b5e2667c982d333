"""PyTorch's ModuleInfo samples, in training and evaluation: outputs, strides, gradients and buffers.

By default every twelfth module gets one sample in one mode. With --long each gets up to MOST_SAMPLES in both.
"""

import copy
import functools
import random

import pytest
import torch
from opinfo_support import infos
from support import DEVICE, assert_values, compile_recorded, duplicate, gradients, layout, tensors_in
from torch import nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_leaves

pytestmark = pytest.mark.filterwarnings("ignore", "error:restride")

SHARES = 12
MOST_SAMPLES = 6
TOLERANCE = 2e-4


@functools.cache
def modules():
    infos()  # It imports what ModuleInfo builds on, and leaves torch.backends' flags free.
    from torch.testing._internal.common_modules import module_db

    return {info.name: info for info in module_db if torch.float32 in info.dtypes}


def samples_of(name, training, count):
    info = modules()[name]
    samples = info.module_inputs_func(info, device="cpu", dtype=torch.float32, requires_grad=True, training=training)
    samples = [sample for sample in samples if not _is_packed(sample.forward_input)]
    for sample in random.Random(f"{name} {training}").sample(samples, min(count, len(samples))):
        module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
        if getattr(module, "_random_samples", None) is not None:  # The samples make these in another type.
            module._random_samples = module._random_samples.float()
        yield (
            _without_dropout(module).to(DEVICE).train(training),
            sample.forward_input.args,
            sample.forward_input.kwargs,
        )


def _is_packed(given):
    """Dynamo does not trace these."""
    return any(isinstance(arg, PackedSequence) for arg in given.args)


def _without_dropout(module):
    """Our masks are not eager's."""
    for part in module.modules():
        if isinstance(part, nn.modules.dropout._DropoutNd):
            part.p = 0.0
        elif isinstance(getattr(part, "dropout", None), float):
            part.dropout = 0.0
    return module


def observed(call, module, args, kwargs):
    """Two steps, so that the second sees the buffers that the first left."""
    found = []
    for _ in range(2):
        operands = duplicate((args, kwargs))
        torch.manual_seed(0)
        with torch.set_grad_enabled(module.training or not found):
            # A module may change its input, which autograd does not allow of a leaf.
            given = [x.clone() if getattr(module, "inplace", False) else x for x in operands[0]]
            results = call(module, *given, **operands[1])
        found += [results, [layout(x) for x in tensors_in(results)], given, [x.clone() for x in module.buffers()]]
        if any(x.requires_grad for x in tensors_in(results)):
            found.append(gradients(results, (operands, list(module.parameters()))))
    return found


def forward(module, *args, **kwargs):
    return module(*args, **kwargs)


def assert_agrees(name, training, count):
    for module, args, kwargs in samples_of(name, training, count):
        if isinstance(module, nn.modules.lazy.LazyModuleMixin):
            module(*duplicate(args), **duplicate(kwargs))
        compiled, record = compile_recorded(forward)
        expected = observed(forward, copy.deepcopy(module), args, kwargs)
        with torch._dynamo.config.patch(allow_rnn=True):
            got = observed(compiled, module, args, kwargs)
        assert len(tree_leaves(got)) == len(tree_leaves(expected)), module
        assert_values(got, expected, TOLERANCE)
        assert all(outcome.compiled for outcome in record.outcomes), (module, record.fallbacks)


def pytest_generate_tests(metafunc):
    if "name" in metafunc.fixturenames:
        metafunc.parametrize("name", list(modules()) if metafunc.config.getoption("long") else [])


@pytest.mark.parametrize("training", [True, False])
def test_a_quick_share(training):
    for name in list(modules())[training * SHARES // 2 :: SHARES]:
        assert_agrees(name, training, count=1)


@pytest.mark.parametrize("training", [True, False])
def test_every_module(name, training):
    assert_agrees(name, training, MOST_SAMPLES)
