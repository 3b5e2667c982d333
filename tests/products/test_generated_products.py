"""Each kind of product is generated, with what surrounds it, and agrees with eager, at awkward extents."""

import pytest
import torch
import torch.nn.functional as F
from support import agrees_on_calls, agrees_with_eager
from torch import randn

pytestmark = pytest.mark.usefixtures("only_on_the_cpu")


def weight(*shape):
    return randn(shape) / torch.Size(shape[1:]).numel() ** 0.5


def generated(fn, *args, **settings):
    record = agrees_with_eager(fn, *args, **settings)
    assert record.library_calls == []
    return record


@pytest.mark.parametrize("dynamic", [False, True])
def test_matrices_in_every_layout(cpu_target, dynamic):
    def fn(a, b, c, d):
        return a @ b, a @ c.t(), d.t() @ b, (d.t() @ c.t()).t().contiguous(), a[::2, 1::2] @ b[1::2, 3:]

    calls = [(randn(m, k), weight(k, n), weight(n, k), randn(k, m)) for m, k, n in [(53, 70, 131), (211, 590, 37)]]
    record = agrees_on_calls(fn, calls, dynamic=dynamic)
    assert (set(record.tactics), record.library_calls) == ({"product"}, [])


@pytest.mark.parametrize("rows", [2, 3, 7, 19, 50, 197, 1030])
def test_a_feed_forward_block_is_a_norm_and_two_products(cpu_target, rows):
    def fn(x, up, bias, down):
        return x + F.linear(F.gelu(F.linear(F.layer_norm(x, (72,)), up, bias)), down)

    record = generated(fn, randn(rows, 72), weight(200, 72), randn(200), weight(72, 200))
    assert record.tactics == ["reduce", "product", "product"]


def test_batches_addends_and_einsums(cpu_target):
    def fn(a, b, c, x, y):
        added = torch.baddbmm(c, a, b, beta=0.5, alpha=-2), torch.addmm(c[:, :1], a[0], b[0], beta=3)
        return *added, torch.einsum("aebf,fdec->abcd", x, y), a[:, :1] @ b, a @ b[:, :, :1], a[:, :1] @ b[:, :, :1]

    generated(fn, randn(3, 21, 35), weight(3, 35, 19), randn(21, 19), randn(5, 6, 7, 9), randn(9, 11, 6, 3) / 7)


def test_a_pad_a_cat_and_a_resize_ride_in_the_panel(cpu_target):
    def fn(x, y, w):
        wide = torch.cat((F.pad(x, (2, 1), mode="reflect"), y.t().repeat_interleave(2, 1)), 1)
        return F.linear(wide * 0.5, w).relu().t().contiguous()

    assert generated(fn, randn(45, 30), randn(20, 45), weight(50, 73)).tactics == ["product"]


@pytest.mark.parametrize("rows", [4, 70])
def test_products_that_share_an_input_share_a_kernel(cpu_target, rows):
    def fn(x, q, k, v):
        x = x * 2
        return F.linear(x, q) + 1, F.linear(x, k).relu(), F.linear(x, v)

    def gated(x, gate, up):
        return F.silu(F.linear(x, gate)) * F.linear(x, up)

    x, weights = randn(rows, 83), [weight(90, 83) for _ in range(3)]
    assert generated(fn, x, *weights).tactics == generated(gated, x, *weights[:2]).tactics == ["product"]


@pytest.mark.parametrize("rows", [3, 66])
def test_quantized_weights_are_widened_in_the_kernel(cpu_target, rows):
    def int8(x, w, scale):
        return F.linear(x, w.to(x.dtype)) * scale

    def int4(x, nibbles, scale):
        w = torch.stack((nibbles & 15, nibbles >> 4), -1).view(70, 4, 32).to(x.dtype) - 8
        return F.linear(x, (w * scale).view(70, 128))

    x, bytes_, scale = randn(rows, 128), torch.randint(-128, 128, (70, 128), dtype=torch.int8), torch.rand(70) / 999
    records = [generated(fn, x, bytes_, scale) for fn in (int8, torch._weight_int8pack_mm)]
    records.append(generated(int4, x, torch.randint(256, (70, 64), dtype=torch.uint8), torch.rand(70, 4, 1) / 50))
    assert [record.tactics for record in records] == [["product"]] * 3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_types_are_summed_in_float32(cpu_target, dtype):
    x, w = torch.ones(5, 4099, dtype=dtype), torch.ones(9, 4099, dtype=dtype)
    generated(F.linear, x, w, torch.ones(9, dtype=dtype), tolerance=0)
    generated(F.linear, randn(37, 50).to(dtype), weight(41, 50).to(dtype))


CONVOLUTIONS = {
    "1d causal": (lambda x, w: F.conv1d(F.pad(x, (8, 0)), w, dilation=4), (2, 13, 301), (22, 13, 3)),
    "1 x 1": (F.conv2d, (2, 21, 9, 11), (40, 21, 1, 1)),
    "1 x 1 strided": (lambda x, w: F.conv2d(x, w, stride=2), (1, 32, 15, 15), (64, 32, 1, 1)),
    "stem": (lambda x, w: F.conv2d(x, w, stride=2, padding=3), (2, 3, 45, 39), (32, 3, 7, 7)),
    "strided": (lambda x, w: F.conv2d(x, w, stride=(2, 1), padding=(1, 2)), (1, 20, 37, 21), (33, 20, 3, 4)),
    "small map": (lambda x, w: F.conv2d(x, w, padding=1), (1, 70, 5, 5), (50, 70, 3, 3)),
    "grouped": (lambda x, w: F.conv2d(x, w, padding=2, dilation=2, groups=3), (2, 18, 13, 14), (48, 6, 3, 3)),
    "multiplier": (lambda x, w: F.conv2d(x, w, groups=5), (2, 5, 13, 24), (15, 1, 3, 3)),
    "circular": (lambda x, w: F.conv2d(F.pad(x, (2, 2, 1, 1), "circular"), w), (1, 17, 12, 19), (9, 17, 3, 5)),
    "3d": (lambda x, w: F.conv3d(x, w, stride=(1, 2, 1), padding=1), (1, 6, 5, 9, 10), (20, 6, 3, 3, 2)),
    "transposed": (lambda x, w: F.conv_transpose2d(x, w, stride=2, padding=1), (2, 19, 9, 7), (19, 16, 4, 4)),
    "transposed 2 x 2": (lambda x, w: F.conv_transpose2d(x, w, stride=2), (1, 24, 9, 7), (24, 32, 2, 2)),
    "transposed odd": (lambda x, w: F.conv_transpose1d(x, w, None, 3, 2, 1, 2), (2, 10, 17), (10, 7, 5)),
    "transposed dilated": (lambda x, w: F.conv_transpose2d(x, w, None, 1, 3, 1, 1, 2), (1, 9, 8, 9), (9, 5, 3, 3)),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(cpu_target, name, dynamic):
    convolve, shape, filters = CONVOLUTIONS[name]
    w = torch.nn.Parameter(weight(*filters), requires_grad=False)
    larger = (*shape[:2], *(n + 3 for n in shape[2:]))
    calls = [(randn(shape),), (randn(larger).movedim(1, -1).contiguous().movedim(-1, 1),)]
    record = agrees_on_calls(lambda x: convolve(x + 1, w).relu(), calls, dynamic=dynamic)
    assert {"product", "convolution"} & set(record.tactics) and record.library_calls == []


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_gradients_of_convolutions(name, always_generate):
    convolve, shape, filters = CONVOLUTIONS[name]
    x, w = randn(shape, requires_grad=True), weight(*filters).requires_grad_()
    record = generated(lambda x, w: convolve(x, w) / 8, x, w)
    assert len(record.graphs) == 2


@pytest.mark.parametrize("dynamic", [False, True])
def test_large_depthwise_windows(cpu_target, dynamic):
    w, v, bias = (
        torch.nn.Parameter(t, requires_grad=False) for t in (weight(75, 1, 7, 5), weight(75, 1, 31), randn(75))
    )

    def fn(x):
        strided = F.conv2d(x, w, None, (2, 3), (5, 1), (2, 1), 75)
        return F.conv2d(x * 2, w, bias, padding=(3, 2), groups=75).relu(), strided, F.conv1d(x.flatten(2), v, groups=75)

    record = agrees_on_calls(fn, [(randn(2, 75, 19, 23),), (randn(3, 75, 9, 70),)], dynamic=dynamic)
    assert set(record.tactics) == {"depthwise"}


def test_an_operand_may_be_updated_by_its_own_product():
    def fn(x, w, image, filters):
        return x.add_(x @ w), w.copy_(w @ w), image.mul_(F.conv2d(image, filters, padding=1))

    generated(fn, randn(300, 200), weight(200, 200), randn(1, 32, 40, 40), weight(32, 32, 3, 3))


def test_one_row_of_sums_over_several_slabs(cpu_target):
    generated(lambda x, w, v: (w @ x, F.conv1d(x, v)), randn(2, 1300, 64), weight(2, 1, 1300), weight(1, 1300, 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_row_is_a_product_like_any_other(cpu_target, dtype):
    def fn(x, gate, up, down, bias):
        return (F.silu(F.linear(x, gate)) * F.linear(x, up, bias)) @ down

    def vectors(v, w, bias):
        return torch.mv(w, v), torch.addmv(bias, w, v, beta=2, alpha=-1), bias @ w, torch.dot(v, w[0])

    x, gate, up, down, bias = ((randn(s) / 8).to(dtype) for s in ((1, 130), *[(150, 130)] * 3, (150,)))
    assert generated(fn, x, gate, up, down, bias).tactics == ["product", "product"]
    assert "product" in generated(vectors, x[0], gate, bias).tactics
