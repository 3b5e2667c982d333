"""What only graphs for a GPU hold, on fake tensors. Autograd cannot run on those, so one graph is written out."""

import operator
from unittest import mock

import torch
from fake_cuda import faking_cuda, on_cuda
from torch import fx
from torch._prims import rng_prims

from torch_backend._capture.partition import give_replayed_draw_its_value
from torch_backend._capture.warm import key
from torch_backend._compile import generate_graph
from torch_backend._context import Context
from torch_backend._ir.program import Conform
from torch_backend._options import parse

aten = torch.ops.aten


def test_replayed_attention_may_give_its_seed_on_the_cpu(monkeypatch):
    monkeypatch.setenv("RESTRIDE_TARGET", "cuda-emulator")
    attention, graph = aten._scaled_dot_product_efficient_attention.default, fx.Graph()
    q, state = graph.placeholder("q"), graph.placeholder("state")
    replay = rng_prims.graphsafe_run_with_rng_state
    call = graph.call_function(replay, (attention, q, q, q, None, True, 0.5), {"rng_state": state})
    result, seed = (graph.call_function(operator.getitem, (call, n)) for n in (0, 2))
    graph.output((doubled := graph.call_function(aten.mul.Tensor, (result, 2)), seed))
    with faking_cuda():
        q.meta["val"], state.meta["val"] = on_cuda(torch.empty(1, 2, 8, 16)), torch.Generator()
        give_replayed_draw_its_value(call)
        result.meta["val"], _, seed.meta["val"], _ = call.meta["val"]
        doubled.meta["val"] = result.meta["val"] * 2
    made = generate_graph(fx.GraphModule({}, graph), Context(parse(None, {"strict": True})))
    checks = {step.traced.shape: step.check for step in made.program.steps if isinstance(step, Conform)}
    assert len(made.codes) == 1 and checks[()] == "with_traced_strides"


def test_the_key_names_a_gpu_that_no_input_is_on():
    found = []

    def backend(module, inputs):
        with mock.patch.object(key, "target_for", lambda device: "the target"):
            found.extend(key.gpus(module))
        return module

    with faking_cuda():
        torch.compile(lambda x: (x.to("cuda:0") * 2).cpu(), backend=backend)(torch.empty(3))
    assert found == ["cuda:0 the target"]
