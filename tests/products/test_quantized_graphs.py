"""Graphs that quantize themselves: `_int_mm`, PT2E's ops and torchao's tensors fuse, and agree with eager."""

import functools

import pytest
import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F
from support import agrees_on_calls, compile_recorded
from torch import int8, nn, rand, randn, uint8

import torch_backend
from torch_backend._ir.products import products_in
from torch_backend._runtime import once

pytestmark = pytest.mark.usefixtures("only_on_the_cpu", "inference")
pt2e = torch.ops.quantized_decomposed
frozen_or_live = pytest.mark.parametrize("freezing", [True, False])


def codes(*shape, dtype=int8):
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1, shape, dtype=dtype)


def extreme_codes(*shape, dtype=int8):
    """The first two rows hold only the least and only the greatest code."""
    x = codes(*shape, dtype=dtype)
    x[0], x[1:2] = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    return x


class Layer(nn.Module):
    """`fn(x, *weights)`, with the weights as buffers."""

    def __init__(self, fn, *weights):
        super().__init__()
        self.fn = fn
        for n, weight in enumerate(weights):
            self.register_buffer(f"weight{n}", weight)

    def forward(self, x):
        return self.fn(x, *self._buffers.values())


class SideBySide(nn.ModuleList):
    def forward(self, *inputs):
        return [layer(x) for layer, x in zip(self, inputs)]


def fused(layers_and_inputs, freezing, tolerance=1e-4):
    layers, inputs = zip(*layers_and_inputs)
    record = agrees_on_calls(SideBySide(layers), [inputs], tolerance=tolerance, options={"freezing": freezing})
    assert not record.library_calls
    return record


def byte_products(record):
    dots = [dot for code in record.kernels for dot in products_in(code.kernel)]
    return [dot for dot in dots if dot.left.dtype.itemsize == dot.right.dtype.itemsize == 1]


def kept_bytes():
    results = [entry.result for entries in once._shared.values() for entry in entries.values()]
    return sum(x.nbytes for x in torch.utils._pytree.tree_leaves(results) if isinstance(x, torch.Tensor))


def int_mm(x, weight):
    return torch._int_mm(x, weight.T)


@frozen_or_live
def test_int_mm_is_exact(any_target, freezing):
    """Eager's own may saturate on a processor without VNNI."""
    cases = [(13, 2052, 64, int8), (7, 67, 37, uint8 if torch.__version__ >= "2.12" else int8), (1, 130, 48, int8)]
    layers = SideBySide(Layer(int_mm, extreme_codes(n, k)) for _, k, n, _ in cases)
    inputs = [extreme_codes(m, k, dtype=dtype) for m, k, _, dtype in cases]
    compiled, record = compile_recorded(layers, options={"freezing": freezing, "strict": True})
    for got, layer, x in zip(compiled(*inputs), layers, inputs):
        assert got.dtype == torch.int32 and torch.equal(got.long(), x.long() @ layer.weight0.long().T)
    assert len(byte_products(record)) == len(cases) and not record.library_calls


def test_int_mm_of_any_layout_and_size():
    def fn(a, b):
        return torch._int_mm(a, b), torch._int_mm(a.T[::2], a[:, 1:]), torch._int_mm(a[:1], b[:, :1])

    def exact(a, b):
        return [x.long() @ y.long() for x, y in ((a, b), (a.T[::2], a[:, 1:]), (a[:1], b[:, :1]))]

    compiled, record = compile_recorded(fn, True, {"strict": True})
    for m, k, n in ((9, 21, 35), (40, 64, 19), (5, 7, 3)):
        a, b = codes(m, k), codes(k, n)
        assert all(torch.equal(got.long(), expected) for got, expected in zip(compiled(a, b), exact(a, b)))
    assert byte_products(record) and not record.library_calls


def dequantize(x, scale, zero):
    limits = torch.iinfo(x.dtype)
    return pt2e.dequantize_per_tensor(x, scale, zero, limits.min, limits.max, x.dtype)


def quantized_layer(op, shape, zero, symmetric=True, dtype=int8):
    """Its scales are powers of two, so that eager's sums of floats are exact too."""

    def fn(x, weight, scales, zeros, bias):
        limits = torch.iinfo(dtype)
        weight = pt2e.dequantize_per_channel(weight, scales, zeros, 0, limits.min, limits.max, dtype)
        return op(dequantize(x, 2.0**-6, zero), weight, bias)

    outputs, scales = shape[0], 2.0 ** torch.randint(-9, -5, shape[:1])
    zeros = torch.zeros(outputs, dtype=torch.int64) if symmetric else codes(outputs, dtype=dtype).long()
    return Layer(fn, extreme_codes(*shape, dtype=dtype), scales, zeros, torch.randint(9, shape[:1]).float())


def conv(rank=2, **settings):
    return functools.partial(getattr(F, f"conv{rank}d"), **settings)


def test_dequantized_layers_are_exact(any_target):
    cases = [
        (quantized_layer(conv(padding=1), (32, 16, 3, 3), 131), extreme_codes(3, 16, 5, 7, dtype=uint8)),
        (quantized_layer(F.linear, (37, 130), -128, symmetric=False), extreme_codes(9, 130)),
    ]
    assert len(byte_products(fused(cases, freezing=True, tolerance=0))) == len(cases)


@frozen_or_live
def test_forms_of_dequantized_layers(freezing):
    channels_last = codes(1, 24, 9, 8, dtype=uint8).to(memory_format=torch.channels_last)
    cases = [
        (quantized_layer(conv(stride=2, padding=3), (32, 3, 7, 7), 127, False), codes(1, 3, 21, 18, dtype=uint8)),
        (quantized_layer(conv(stride=2), (35, 24, 1, 1), 0), channels_last),
        (quantized_layer(conv(padding=(2, 0), dilation=2, groups=2), (64, 8, 3, 2), 5, False), codes(2, 16, 6, 9)),
        (quantized_layer(conv(1, padding=2), (20, 10, 5), 255, False, uint8), codes(2, 10, 33, dtype=uint8)),
        (quantized_layer(F.linear, (48, 64), 7, False), codes(1, 64, dtype=uint8)),
    ]
    assert len(byte_products(fused(cases, freezing, tolerance=0))) == len(cases)


def test_codes_that_are_broadcast_to_several_shapes():
    def fn(x, weight):
        operands = [(x.expand(rows, depth), weight[:, :depth]) for rows, depth in ((2, 1), (2, 62), (40, 62))]
        return [F.linear(dequantize(a, 0.5, 3), dequantize(b, 0.25, 0)) for a, b in operands]

    def of_a_row(x, weight):
        return [F.linear(x.expand(rows, -1).float() * 0.5, weight.float() * 0.25) for rows in (2, 40)]

    cases = [(Layer(fn, codes(48, 62)), codes(1, 1)), (Layer(of_a_row, codes(48, 62)), codes(1, 62))]
    assert byte_products(fused(cases, freezing=False, tolerance=0))


def test_symbolic_sizes():
    layer = quantized_layer(conv(padding=1), (32, 8, 3, 3), 131, symmetric=False)
    calls = [(codes(n, 8, side, side + 1, dtype=uint8),) for n, side in ((2, 5), (3, 18))]
    record = agrees_on_calls(layer, calls, dynamic=True, tolerance=0, options={"freezing": True})
    assert len(byte_products(record)) == len(record.graphs)


def test_zero_points_that_change_after_freezing():
    layer, x = quantized_layer(F.linear, (32, 64), 3), codes(5, 64)
    compiled, _ = compile_recorded(layer, options={"freezing": True})
    assert torch.equal(compiled(x), layer(x))
    layer.weight2[3] = 17
    assert torch.equal(compiled(x), layer(x))


def test_a_weight_that_the_graph_quantizes_is_kept_as_codes():
    def fn(x, weight):
        weight = pt2e.quantize_per_tensor(weight, 2.0**-5, 0, -128, 127, int8)
        return F.linear(dequantize(x, 2.0**-6, 3), dequantize(weight, 2.0**-5, 0))

    record = fused([(Layer(fn, randn(32, 64)), codes(5, 64))], freezing=True, tolerance=0)
    assert byte_products(record) and not any("v_round" in code.source.text for code in record.kernels)


def test_a_saved_model(tmp_path):
    layer = quantized_layer(conv(padding=1), (32, 8, 3, 3), 131, symmetric=False)
    x = codes(2, 8, 5, 6, dtype=uint8)
    torch_backend.save(layer, (x,), tmp_path / "model", options={"freezing": True})
    assert torch.equal(torch_backend.load(tmp_path / "model")(x), layer(x))


def by_groups(x, weight, scales, zeros, x_scales, x_zeros):
    weight = (weight.view(*scales.shape[:2], -1).float() - zeros) * scales
    return F.linear(x_scales * (x.float() - x_zeros), weight.flatten(1))


@frozen_or_live
def test_scales_by_row_and_by_group(freezing):
    def case(rows, outputs, groups, length):
        weights = codes(outputs, groups * length), rand(outputs, groups, 1) / 999, codes(outputs, groups, 1)
        return Layer(by_groups, *weights, rand(rows, 1) / 99, codes(rows, 1)), codes(rows, groups * length)

    record = fused([case(13, 64, 3, 32), case(1, 37, 4, 16), case(5, 32, 1, 70)], freezing)
    assert len(byte_products(record)) == 3


def test_zero_points_by_group_under_one_scale():
    def fn(x, weight, zeros):
        return F.linear(x.float() * 0.25, ((weight.float() - zeros) * 0.5).flatten(1))

    assert byte_products(fused([(Layer(fn, codes(32, 4, 16), codes(32, 4, 1)), codes(9, 64))], freezing=False))


def test_large_sums_that_the_zero_points_cancel():
    def near(centre, *shape):
        return torch.randint(centre - 3, centre + 4, shape, dtype=uint8)

    def case(groups):
        weights = near(201, 32, groups, 4096 // groups), torch.ones(32, groups, 1), near(201, 32, groups, 1)
        return Layer(by_groups, *weights, torch.ones(5, 1), near(7, 5, 1)), near(7, 5, 4096)

    assert len(byte_products(fused([case(1), case(128)], freezing=False, tolerance=0))) == 1


def test_a_row_with_an_infinite_scale_is_nan():
    def case(groups):
        weights = codes(32, 64), rand(32, groups, 1) / 999, codes(32, groups, 1)
        return Layer(by_groups, *weights, torch.tensor([[0.01], [torch.inf]]), codes(2, 1)), codes(2, 64)

    layers, inputs = zip(case(1), case(2))
    compiled, record = compile_recorded(SideBySide(layers))
    assert all(y[0].isfinite().all() and y[1].isnan().all() for y in compiled(*inputs))
    assert len(byte_products(record)) == 2


def test_what_is_no_integer_product_stays_in_floats():
    def along_the_sum(x, weight, scales):
        return F.linear(x.float() * scales, weight.float() / 512)

    def wraps(x, weight, zeros):
        return F.linear(x.float() / 64, (weight - zeros).float() * 2**-9)

    def truncates(x, weight):
        return F.linear((x.float() * 0.3).int().float(), weight.float() * 2**-9)

    def pads_with_no_code(x, weight):
        return F.conv1d((x.float() - 0.5) * 2**-6, weight.float() * 2**-9, padding=1)

    cases = [
        (Layer(along_the_sum, codes(32, 64), rand(64) / 99), codes(5, 64)),
        (Layer(wraps, codes(32, 64), codes(32, 1)), codes(5, 64)),
        (Layer(truncates, codes(32, 64)), codes(5, 64)),
        (Layer(pads_with_no_code, codes(32, 8, 3)), codes(1, 8, 20)),
    ]
    fused(cases, freezing=True)


def test_pt2e_ops():
    def fn(x, scale, zero, scales, zeros):
        per_channel = pt2e.quantize_per_channel(x, scales, zeros, 1, -127, 127, int8)
        per_tensor = pt2e.quantize_per_tensor.tensor(x, scale, zero, 0, 255, uint8)
        return (
            *(per_channel, pt2e.dequantize_per_channel(per_channel, scales, zeros, 1, -127, 127, int8)),
            *(per_tensor, pt2e.dequantize_per_tensor.tensor(per_tensor, scale, zero, 0, 255, uint8)),
            pt2e.quantize_per_tensor(x.bfloat16(), 0.013, -3, -128, 127, int8),
            F.max_pool2d(dequantize(per_tensor, 0.3, 99), 3, 2, 1),
            F.max_pool2d(dequantize(per_tensor, -0.3, 99), 3, 2, 1),
        )

    args = randn(2, 5, 9, 19), rand(1).double() / 50, torch.tensor([120]), rand(5) / 50, torch.arange(5)
    agrees_on_calls(fn, [args], tolerance=0)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.inner = nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 32, 1))
        self.last = nn.Conv2d(32, 32, 1)

    def forward(self, x):
        x = self.stem(x)
        return self.last((self.inner(x) + x).relu())


def test_a_pt2e_block_stays_in_bytes():
    flow = pytest.importorskip("torchao.quantization.pt2e.quantize_pt2e")
    x86 = pytest.importorskip("torchao.quantization.pt2e.quantizer.x86_inductor_quantizer")
    x = randn(1, 3, 24, 24)
    quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config())
    observed = flow.prepare_pt2e(torch.export.export(Block().eval(), (x,)).module(), quantizer)
    observed(x)
    model = flow.convert_pt2e(observed)
    if "quantize" not in model.code:
        pytest.skip("torchao's quantizer finds no layer in this torch's graphs")
    compiled, record = compile_recorded(model, options={"freezing": True, "strict": True})
    assert (compiled(x) - model(x)).norm() < 0.003 * model(x).norm()  # A value near a tie may get the next code.
    floats = [store for code in record.kernels for store in code.kernel.stores if store.buffer.dtype.is_floating_point]
    assert len(byte_products(record)) == 4 and len(floats) == 1 and not record.library_calls


class Projections(nn.ModuleList):
    def forward(self, x):
        return [layer(x) for layer in self]


def with_torchao(name):
    ao = pytest.importorskip("torchao.quantization")
    settings = (torch.int4, ao.PerGroup(32)) if "Intx" in name else ()
    model = Projections(nn.Linear(256, 64) for _ in range(2))
    ao.quantize_(model, getattr(ao, name)(*settings))
    return model


def test_torchao_layers_with_one_input_share_its_codes():
    model = with_torchao("Int8DynamicActivationInt8WeightConfig")
    record = agrees_on_calls(model, [(randn(2, 9, 256),)], options={"freezing": True})
    assert record.tactics == ["reduce", "product"] and len(byte_products(record)) == 2


@pytest.mark.parametrize(
    "name", ["Int8WeightOnlyConfig", "IntxWeightOnlyConfig", "Int8DynamicActivationIntxWeightConfig"]
)
def test_freezing_keeps_torchaos_weights_narrow(name):
    model, before = with_torchao(name), kept_bytes()
    record = agrees_on_calls(model, [(randn(2, 9, 256),)], options={"freezing": True})
    assert 0 < kept_bytes() - before < 1.3 * 2 * 256 * 64 and not record.library_calls
    assert len(byte_products(record)) == (2 if "Dynamic" in name else 0)


def test_freezing_never_widens_a_weight():
    def nibbles(x, packed, scales):
        weight = torch.stack((packed & 15, packed >> 4), -1).view(64, 4, 32).float() - 8
        return F.linear(x, (weight * scales).view(64, 128))

    def merged(x, weight, change):
        return F.linear(x.bfloat16(), (weight.float() + change.float()).bfloat16())

    halves = [(randn(64, 128) / 9).bfloat16() for _ in range(2)]
    for layer, x, kept in (
        (Layer(nibbles, codes(64, 64, dtype=uint8), rand(64, 4, 1) / 50), randn(1, 128), 0),
        (Layer(merged, *halves), randn(1, 128), halves[0].nbytes),
        (Layer(lambda x, w: F.linear(x, F.pad(w[:48].float(), (0, 0, 0, 16)) / 512), codes(50, 20)), randn(30, 20), 0),
        (Layer(lambda x, w: F.conv1d(x, w.float() / 512), codes(32, 20, 3)), randn(1, 20, 40), 32 * 20 * 3),
    ):
        compiled, _ = compile_recorded(layer, options={"freezing": True, "strict": True})
        before = kept_bytes()
        torch.testing.assert_close(compiled(x), layer(x), atol=0.03, rtol=0.01)
        assert kept_bytes() - before == kept


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="torch packs otherwise")
@pytest.mark.parametrize(("rows", "dtype", "tolerance"), [(1, torch.float32, 1e-4), (19, torch.bfloat16, 3e-2)])
def test_int4pack_mm(rows, dtype, tolerance):
    packed = torch._convert_weight_to_int4pack_for_cpu(torch.randint(16, (128, 96), dtype=torch.int32), 1)
    layer = Layer(
        lambda x, w, s: torch._weight_int4pack_mm_for_cpu(x, w, 32, s), packed, (randn(3, 128, 2) / 50).to(dtype)
    )
    assert fused([(layer, randn(rows, 96).to(dtype))], True, tolerance).tactics == ["product"]
