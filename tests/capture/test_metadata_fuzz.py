"""Every ATen call that the OpInfo samples make, again with other layouts and dtypes. Nothing here builds a kernel.

Tracing must give eager's dtypes and strides, and a rule must take a call just if eager does.
"""

import contextlib
import random
import re

import pytest
import torch
from opinfo_support import Call, calls_of, dtypes_of, infos, name_of, outcomes
from support import layout, tensors_in
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from torch_backend._capture.metadata import follow_eager
from torch_backend._ir.dtypes import NAMES
from torch_backend._lower.miniature import named, selector_type
from torch_backend._lower.table import aten, rule_for
from torch_backend._lower.translate import translate

pytestmark = pytest.mark.filterwarnings("ignore")

GROUPS = 16
# retarget.py gives these their strides, in calls of its own around them.
RETARGETED = ("roll", "reflection_pad", "replication_pad", "native_group_norm", "channel_shuffle")
# No miniature keeps one extent twice another.
AS_TRACED = ("glu_backward",)
# These get their operands from a forward op, and eager may crash on others.
TRUSTING = re.compile("(norm|pool|pad|unfold).*backward")


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        seen, arguments = op, named(op, args, kwargs or {})
        if op is aten.native_batch_norm.default and arguments["running_mean"] is None:
            seen = aten._native_batch_norm_legit.no_stats
            del arguments["running_mean"], arguments["running_var"]
        elif op is aten.native_batch_norm.default:
            seen = aten._native_batch_norm_legit_functional.default
        if rule_for(seen) and not (op.is_view or op._schema.is_mutable):
            self.calls.append((seen, arguments))
        return op(*args, **(kwargs or {}))


def aten_calls(group, long):
    """A few calls of each op, forward or backward, that this share of the OpInfos reaches."""
    if group and not long:
        pytest.skip("needs --long")
    found = {}
    for info in list(infos().values())[group::GROUPS]:
        dtype = torch.float32 if torch.float32 in dtypes_of(info) else dtypes_of(info)[-1]
        for call in calls_of(info, dtype, gradients=True, count=12):
            with Recorder() as recorder:
                outcomes([call])
            for op, arguments in recorder.calls:
                if tensors_in(arguments) and all(x.numel() for x in tensors_in(arguments)):
                    found.setdefault(op, []).append(tree_map_only(torch.Tensor, torch.detach, arguments))
    for op, calls in found.items():
        chooser = random.Random(str(op))
        for arguments in chooser.choices(calls, [1 + tensors_in(call)[0].dim() ** 2 for call in calls], k=40):
            yield op, arguments, chooser


def relaid(x, chooser, may_broadcast):
    if may_broadcast:
        for dim in range(x.dim()):
            x = x.narrow(dim, 0, 1) if chooser.random() < 0.2 else x
    order, kind = chooser.sample(range(x.dim()), x.dim()), chooser.choice(["dense"] * 3 + ["gaps", "expanded", "last"])
    if kind == "last" and x.dim() > 2:
        order = [0, *range(2, x.dim()), 1]
    if kind == "gaps":
        return torch.empty_permuted([2 * n for n in x.shape], order, dtype=x.dtype)[
            (slice(None, None, 2),) * x.dim()
        ].copy_(x)
    dense = torch.empty_permuted(x.shape, order, dtype=x.dtype).copy_(x)
    return dense.narrow(order[0], 0, 1).expand(x.shape) if kind == "expanded" and order else dense


def retyped(op, arguments, chooser):
    """The values in one type, or each in its own."""
    types = list(NAMES) if chooser.random() < 0.6 else [dtype for dtype in NAMES if dtype.is_floating_point]
    types = types if chooser.random() < 0.5 else [chooser.choice(types)]
    return {
        name: value
        if selector_type(op, name)
        else tree_map_only(torch.Tensor, lambda x: x.to(chooser.choice(types)), value)
        for name, value in arguments.items()
    }


def result_of(op, arguments):
    with contextlib.suppress(Exception):
        return op(**arguments)


def traced(op, arguments):
    """A graph of the one call, or None if tracing refuses it."""
    mode, graph = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True), fx.Graph()

    def placeholder(x):
        node = graph.placeholder(f"x{len(graph.nodes)}")
        node.meta["val"] = mode.from_tensor(x.detach())
        return node

    nodes = tree_map_only(torch.Tensor, placeholder, arguments)
    args = [nodes.pop(each.name) for each in op._schema.arguments if not each.kwarg_only and each.name in nodes]
    node = graph.call_function(op, tuple(args), nodes)
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda each: each.meta["val"])
    graph.output([])
    with mode, enable_python_dispatcher():
        try:
            op(*args, **kwargs)
        except Exception:
            return None
        follow_eager(mode)
        node.meta["val"] = op(*args, **kwargs)
    return node


def assert_none(faults):
    assert not faults, "\n".join(faults.values())


@pytest.mark.parametrize("group", range(GROUPS))
def test_tracing_gives_eagers_dtypes_and_strides(group, long):
    faults, compared = {}, 0
    for op, arguments, chooser in aten_calls(group, long):
        masks = [x for x in tensors_in(arguments.get("indices")) if x.dtype in (torch.bool, torch.uint8)]
        if (
            name_of(op).startswith(RETARGETED + AS_TRACED)
            or masks
            or ("pool" in name_of(op) and TRUSTING.search(name_of(op)))
        ):
            continue
        if chooser.random() < 0.3 and not TRUSTING.search(name_of(op)):
            arguments = retyped(op, arguments, chooser)
        may_broadcast = torch.Tag.pointwise in op.tags
        arguments = tree_map_only(torch.Tensor, lambda x: relaid(x, chooser, may_broadcast), arguments)  # noqa: B023
        if (real := result_of(op, arguments)) is not None and (node := traced(op, arguments)):
            ours, theirs = ([(x.dtype, layout(x)) for x in tensors_in(each)] for each in (node.meta["val"], real))
            compared += 1
            if ours != theirs:
                faults[op] = f"{Call(str(op), op, (), arguments)}: {ours}, but eager has {theirs}"
    assert compared
    assert_none(faults)


@pytest.mark.parametrize("group", range(GROUPS))
def test_rules_refuse_the_dtypes_that_eager_refuses(group, long):
    faults, compared = {}, 0
    for op, arguments, chooser in aten_calls(group, long):
        arguments = retyped(op, arguments, chooser)
        if not TRUSTING.search(name_of(op)) and (node := traced(op, arguments)):
            reasons = [refusal.reason for refusal in translate(fx.GraphModule({}, node.graph)).refusals]
            compared += 1
            try:
                op(**arguments)
            except Exception as error:
                if not reasons and "ZeroDivision" not in str(error):
                    faults[op] = f"{Call(str(op), op, (), arguments)} is fused, but eager says: {error}"
            else:
                if any("eager refuses" in reason for reason in reasons):
                    faults[op] = f"{Call(str(op), op, (), arguments)} runs in eager: {reasons}"
    assert compared
    assert_none(faults)
