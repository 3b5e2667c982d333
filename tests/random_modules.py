"""Hypothesis strategies for small modules with state: buffers, views, in-place updates and branches on sizes."""

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch import nn

WIDTH = 4


class Counted(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, count):
        ctx.count = count
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        ctx.count.add_(1)
        return grad * 2, None


# Each takes the module and two earlier values of [rows, WIDTH], and gives another.
STEPS = {
    "add": lambda m, a, b: a + b,
    "product": lambda m, a, b: (a * b).sin(),
    "scale": lambda m, a, b: (a * (m.scale * 2)).cos(),
    "linear": lambda m, a, b: F.linear(a, m.weight, m.scale).tanh(),
    "steep": lambda m, a, b: a.relu().sqrt(),
    "pad": lambda m, a, b: F.pad(a, (1, -1)) - b.flip(1),
    "view": lambda m, a, b: a.view_as(a),
    "slice": lambda m, a, b: torch.cat([a, b], 1)[:, 1 : WIDTH + 1],
    "transpose": lambda m, a, b: (a.t() * 2).t(),
    "identity_dropout": lambda m, a, b: F.dropout(a * 1, 0.5, training=False).add_(b),
    "write": lambda m, a, b: (a * 1).mul_(0.5).add_(b),
    "write_through_a_view": lambda m, a, b: _written(a * 1, b),
    "read_state": lambda m, a, b: a + m.state,
    "view_of_state": lambda m, a, b: m.state.expand_as(a),
    "update_state": lambda m, a, b: a + m.state.mul_(0.5).add_(a.detach().sum(0).tanh()),
    "update_part_of_state": lambda m, a, b: a - m.state[1:3].copy_(b.detach().sum(0)[:2].sin()).sum(),
    "count_in_backward": lambda m, a, b: Counted.apply(a, m.count),
    "if_one_row": lambda m, a, b: a * 3 if a.shape[0] == 1 else a.cumsum(0),
    "if_any_rows": lambda m, a, b: a - b.mean(0) if a.shape[0] > 0 else a,
    "if_many_rows": lambda m, a, b: a.flip(0) if a.shape[0] > 3 else b + 1,
}


def _written(a, b):
    a[:, 1:3].add_(b[:, :2])
    return a


class Program(nn.Module):
    def __init__(self, steps, outputs, writes_input):
        super().__init__()
        self.steps, self.outputs, self.writes_input = steps, outputs, writes_input
        generator = torch.Generator().manual_seed(0)
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH, generator=generator).double())
        self.scale = nn.Parameter(torch.randn(WIDTH, generator=generator).double())
        self.register_buffer("state", torch.randn(WIDTH, generator=generator).double())
        self.register_buffer("count", torch.zeros(()).double())

    def forward(self, x, side):
        values = [x, side * 1]
        for name, first, second in self.steps:
            values.append(STEPS[name](self, values[-1 - first % len(values)], values[second % len(values)]))
        if self.writes_input:
            side[:, :2] = values[-1].detach()[:, 2:]
        return tuple(values[-1 - n % len(values)] for n in self.outputs)


_places = st.integers(0, 5)
programs = st.tuples(
    st.lists(st.tuples(st.sampled_from(list(STEPS)), _places, _places), min_size=3, max_size=8).map(tuple),
    st.lists(_places, max_size=2).map(lambda others: (0, *others)),
    st.booleans(),
)
