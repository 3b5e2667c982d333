"""Under `dynamic=True`, Dynamo starts again to make floats constants. Each start traces the whole model."""

import pytest
import torch
from torch import nn
from torch._dynamo.backends.registry import lookup_backend

from torch_backend._capture.capture import Capture


class Branching(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.rate, self.scale = inner, 0.25, 1.5

    def forward(self, x):
        x = self.inner(x) * self.scale
        return x + 1 if self.rate == 0.25 else x - 1


def traces(model, name):
    """How many graphs the backend has met after the first call, after a new scale, and after the other branch."""
    graphs, counts, x = [], [], torch.randn(3, 8)

    def backend(graph, inputs):
        graphs.append(graph)
        return lookup_backend(name)(graph, inputs)

    torch.compiler.reset()
    compiled = torch.compile(model, backend=backend, dynamic=True, fullgraph=True)
    for rate, scale in [(0.25, 1.5), (0.25, 2.5), (0.5, 2.5)]:
        model.rate, model.scale = rate, scale
        with torch.no_grad():
            torch.testing.assert_close(compiled(x), model(x))
        counts.append(len(graphs))
    return counts


@pytest.mark.parametrize("inner", [nn.Identity(), nn.LayerNorm(8), nn.LeakyReLU(0.3)], ids=lambda x: type(x).__name__)
def test_a_branch_on_a_float_costs_no_more_traces_than_torch_needs(inner, monkeypatch, tmp_path):
    monkeypatch.setenv("RESTRIDE_CACHE_DIR", str(tmp_path))
    model = Branching(inner)
    needed = traces(model, "aot_eager")
    assert traces(model, "restride") == needed
    monkeypatch.delattr(Capture, "function")  # Now only the cache can give a graph.
    assert traces(model, "restride") == needed
