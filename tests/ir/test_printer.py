import pytest
import torch
from support import compile_recorded

from torch_backend._ir.expr import Buffer, Load, cases, const
from torch_backend._ir.kernel import Store, pointwise_kernel
from torch_backend._ir.printer import kernel_text, variant_text
from torch_backend._symbolic.index import Axis

i = Axis("i", 0, 8)
x, y = Buffer("x", torch.float32, None), Buffer("y", torch.float32, None)


def text_of(value):
    return kernel_text(pointwise_kernel([i], [Store(y, i, value, None)]))


def test_a_value_used_twice_is_named():
    padded = cases(i - 1, Load(x, i - 1), const(0, torch.float32))
    assert text_of((padded + 1) * padded).splitlines() == [
        "for i in [0, 8):",
        "  v0 = x[i - 1] if i - 1 >= 0 else 0.0",
        "  y[i] = (v0 + 1.0) * v0",
    ]


def test_the_text_is_linear_in_the_number_of_nodes():
    value = Load(x, i)
    for _ in range(2000):
        value = value * value
    assert len(text_of(value).splitlines()) == 2001


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.t().contiguous(),
        lambda x: torch.cat([x[1:], x[:1]]),
        lambda x: x.cumsum(1)[x[:, 0].long().abs()],
    ],
)
def test_every_store_of_a_nest_is_printed(fn):
    compiled, record = compile_recorded(fn)
    compiled(torch.randn(64, 96))
    assert record.kernels
    for code in record.kernels:
        for text in (kernel_text(code.kernel), *map(variant_text, code.schedule.variants)):
            assert all(f" {store.buffer}[" in text for store in code.kernel.stores)
