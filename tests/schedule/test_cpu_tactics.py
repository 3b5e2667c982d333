"""Each CPU tactic, on every vector width, with extents that are multiples of nothing."""

import pytest
import torch
import torch.nn.functional as F
from support import agrees_on_calls, agrees_with_eager
from torch import randn

from torch_backend._ir.expr import Load
from torch_backend._ir.loops import Allocate, Assign, Space, statements
from torch_backend._symbolic.node import find
from torch_backend._target import target_for

TYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int16, torch.uint8, torch.bool)

pytestmark = pytest.mark.usefixtures("only_on_the_cpu")


def of_each_type(*shape):
    return [(torch.rand(shape) * (100 if dtype != torch.bool else 2)).floor().to(dtype) for dtype in TYPES]


def has_masks(record):
    return any("gather(" in code.source.text or "active(" in code.source.text for code in record.kernels)


def test_transposes_of_every_element_size(cpu_target):
    record = agrees_with_eager(lambda *xs: [x.transpose(1, 2).contiguous() for x in xs], *of_each_type(2, 83, 275))
    assert set(record.tactics) == {"transpose"}
    assert not has_masks(record)


def test_narrow_copies_are_transposed_in_whole_lines_where_a_block_has_room(cpu_target):
    def fn(a, b):
        return a.mT.contiguous(), F.pad(b.flip(1).mT, (1, 2, 3, 0)).contiguous()

    shapes = (2, 600, 275), (3, 64, 65), (2, 31, 300), (2, 70, 5)
    calls = [(torch.randint(256, shape, dtype=torch.uint8), randn(shape).bfloat16()) for shape in shapes]
    record = agrees_on_calls(fn, calls, dynamic=True, tolerance=0)
    assert all("transpose_copy" in code.source.text for code in record.kernels)


def test_a_transpose_under_a_pad_is_cut_into_tiled_regions(cpu_target):
    def fn(x, y):
        return y + F.pad(x.t(), (3, 2, 1, 0), value=-1.0)

    record = agrees_with_eager(fn, randn(70, 45), randn(46, 75))
    assert (record.tactics, has_masks(record)) == (["transpose"], False)


def test_indices_from_a_transposed_tile_differ_in_each_lane(cpu_target):
    def fn(x, y, index):
        return torch.cat((y, x), 1).gather(1, index.t()), x[:, 0][index.t() % 40].contiguous()

    record = agrees_with_eager(fn, randn(40, 70), randn(40, 1), torch.randint(71, (90, 40)))
    assert "transpose" in record.tactics


def test_short_axes_are_unzipped_and_zipped(cpu_target):
    def fn(*images):
        planar = [x.permute(2, 0, 1).contiguous() for x in images]
        return planar, [x.flip(1) for x in images], [torch.stack((x[..., 2], x[..., 0]), -1) for x in images]

    record = agrees_with_eager(fn, *of_each_type(3, 37, 3)[:6])
    assert set(record.tactics) == {"interleave"}
    assert not has_masks(record)


@pytest.mark.parametrize("dynamic", [False, True])
def test_pads_leave_no_masks(cpu_target, dynamic):
    def fn(x):
        return [F.pad(x, (3, 2, 1, 2), mode) for mode in ("constant", "reflect", "replicate", "circular")]

    record = agrees_on_calls(fn, [(randn(2, 19, 41),), (randn(3, 17, 70),)], dynamic=dynamic)
    assert not has_masks(record)


def test_a_reshape_across_a_pad_becomes_a_loop_over_quotients():
    def fn(x):
        q, k = x.shape
        return F.pad(x, (1, 0)).view(k + 1, q)[1:].view(q, k)[:, :q] * 2

    record = agrees_on_calls(fn, [(randn(20, 39),), (randn(33, 65),)], dynamic=True)
    assert (len(record.kernels), has_masks(record)) == (1, False)


def test_resizes_read_through_windows(cpu_target):
    def fn(*xs):
        return [F.interpolate(x, size=(7, width)) for x in xs for width in (9, 53, 171)]

    narrow, wide = of_each_type(1, 2, 5, 6), of_each_type(1, 2, 5, 150)
    record = agrees_with_eager(fn, narrow[1], narrow[5], wide[0], wide[1], wide[3], wide[5])
    assert set(record.tactics) == {"resample"}


def test_reductions_along_and_across_rows(cpu_target):
    def fn(x):
        return x.softmax(0), x.log_softmax(1), x.cumsum(0), x.cumsum(1)

    reasons = {code.schedule.reason for code in agrees_with_eager(fn, randn(75, 131)).kernels}
    assert len(reasons) == 2


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("batch, groups, size", [(1, 32, 4), (1, 12, 5), (3, 8, 10), (2, 16, 16)])
def test_groups_of_adjacent_channels_are_reduced_channel_by_channel(batch, groups, size, dynamic):
    def fn(x, weight, bias, level):
        grouped = x.unflatten(1, (groups, -1))
        level.mul_(0.5).add_(peak := grouped.amax((2, 3, 4)))
        return F.silu(F.group_norm(x, groups, weight, bias)), grouped - peak[..., None, None, None]

    def operands(height, width):
        x = randn(batch, height, width, groups * size).add(3).permute(0, 3, 1, 2)
        return x, randn(groups * size), randn(groups * size), randn(batch, groups)

    record = agrees_on_calls(fn, [operands(23, 29), operands(3, 5)], dynamic=dynamic)
    of_parts = [code for code in record.kernels if "part" in (x.name for x in code.schedule.kernel.outer)]
    assert of_parts and not any("load_every" in code.source.text or "gather" in code.source.text for code in of_parts)


def test_a_channels_last_group_norm_has_eagers_gradients():
    x = randn(2, 24, 20, 48).permute(0, 3, 1, 2).requires_grad_()
    weight, bias = randn(48, requires_grad=True), randn(48, requires_grad=True)
    agrees_with_eager(lambda x, weight, bias: F.group_norm(x, 8, weight, bias), x, weight, bias, tolerance=2e-4)


@pytest.mark.parametrize("shape, dim", [((3, 1 << 20), 1), ((1 << 16, 40), 0)])
def test_long_sums_are_as_accurate_as_eagers(shape, dim):
    agrees_with_eager(lambda x: x.sum(dim), torch.full(shape, 0.1), tolerance=1e-6)


def test_a_short_symbolic_axis_has_a_variant_and_a_general_form():
    calls = [(randn(9, 50, channels), randn(channels)) for channels in (3, 5, 40)]
    (code,) = agrees_on_calls(lambda x, mean: x - mean, calls, dynamic=True).kernels
    assert [(each.tactic, list(each.sizes.values())) for each in code.schedule.variants] == [
        ("broadcast", [3]),
        ("broadcast", []),
    ]


def text_of(record):
    return "".join(code.source.text for code in record.kernels)


def test_a_resize_reads_an_operand_that_runs_backwards_or_in_steps(cpu_target):
    def fn(*xs):
        operands = [view for x in xs for view in (x.flip(-1), x[..., ::3], x[..., 1::2].flip(-1))]
        return [F.interpolate(x, size=(7, 53)) for x in operands]

    planes = of_each_type(1, 2, 5, 40), of_each_type(1, 2, 5, 400)
    record = agrees_with_eager(fn, *(xs[n] for xs in planes for n in (1, 5)))
    assert "Window<" in text_of(record) and "gather(" not in text_of(record)


def test_a_window_that_turns_out_too_narrow_is_still_right():
    calls = [(randn(2, 3, 9, width),) for width in (20, 500, 11)]
    record = agrees_on_calls(lambda x: F.interpolate(x, size=(12, 41), mode="bilinear"), calls, dynamic=True)
    assert len(record.kernels) == 1


def test_a_large_resize_stores_its_first_direction_and_never_gathers_across_layouts():
    def fn(x):
        return F.interpolate(x, size=(200, 190), mode="bicubic").contiguous(memory_format=torch.channels_last)

    record = agrees_with_eager(fn, randn(1, 20, 111, 99))
    assert (record.tactics, has_masks(record)) == (["resample", "resample", "transpose"], False)


def test_a_doubling_resize_stores_neither_direction(cpu_target):
    def fn(x, lateral):
        return F.interpolate(x, scale_factor=2.0, mode="bilinear") + lateral

    record = agrees_with_eager(fn, randn(2, 40, 30, 50), randn(2, 40, 60, 100))
    assert len(record.kernels) == 1 or cpu_target in ("generic", "neon")


def test_tiles_step_backwards_and_over_channels(cpu_target):
    def fn(*xs):
        views = [view for x in xs for view in (x[..., 0].rot90(), x[:, ::2, 0].t(), x.transpose(0, 1))]
        return [view.contiguous() for view in views]

    planes = of_each_type(37, 70, 1), of_each_type(37, 70, 3)
    record = agrees_with_eager(fn, planes[0][0], planes[0][1], planes[0][3], planes[1][1], planes[1][5])
    assert all(f", {step}, " in text_of(record) for step in (-1, 2, 3))


def test_a_small_operand_is_tiled_too():
    def fn(x):
        return F.interpolate(x, scale_factor=2.0).contiguous(memory_format=torch.channels_last)

    record = agrees_with_eager(fn, randn(1, 20, 9, 21))
    assert (record.tactics, has_masks(record)) == (["transpose"], False)


@pytest.mark.parametrize("dynamic", [False, True])
def test_narrow_elements_stay_packed(cpu_target, dynamic):
    def fn(a, b, words, halves, mask):
        return (
            a.flip(1) * 7 - b[0],
            ~(words + 30000).flip(1) ^ words,
            halves.flip(1),
            ~mask & mask[:, :1] | mask.flip(1),
        )

    def arguments(width):
        a, b, words = (torch.randint(-(2**15), 2**15, (5, width)) for _ in range(3))
        return a.to(torch.uint8), b.to(torch.uint8), words.short(), randn(5, width).bfloat16(), a > 0

    record = agrees_on_calls(
        fn, [arguments(width) for width in ((150, 64, 19) if dynamic else (150,))], dynamic=dynamic
    )
    assert text_of(record).count("RS_PACKED") == 4 and "RS_VECTORS" not in text_of(record)


def test_a_narrow_operand_of_many_rows_is_not_widened_into_a_table():
    x = torch.randint(256, (40, 100), dtype=torch.uint8)
    assert "RS_VECTORS" not in text_of(agrees_with_eager(lambda x, bias: x + bias, x, x[0].clone()))


@pytest.mark.parametrize("dynamic", [False, True])
def test_partial_vectors_of_wide_elements_are_reversed_in_registers(cpu_target, dynamic):
    def fn(*xs):
        return [x.flip(1) for x in xs]

    rows = [torch.randint(-(2**62), 2**62, (3, width)) for width in range(17, 33)]
    record = agrees_on_calls(fn, [(x,) for x in rows] if dynamic else [rows], dynamic=dynamic)
    assert "load_every<-1" in text_of(record)


@pytest.mark.parametrize("widths", [(3, 2), (1, 1)])
def test_a_sum_is_scanned_in_vectors_across_the_regions_of_a_pad(cpu_target, widths):
    def fn(*xs):
        return [F.pad(x, widths, value=2).cumsum(1) for x in xs]

    record = agrees_with_eager(fn, randn(3, 77), randn(3, 77).double(), torch.randint(-9, 9, (3, 77)))
    assert text_of(record).count("Scan<") == 3


def test_bfloat16_rounds_as_eager_does_to_the_bit(cpu_target):
    high = torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16
    x = (high[:, None] | torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32)).view(torch.float32)
    agrees_with_eager(lambda x: (x.bfloat16(), (x * 1.0).bfloat16().float()), x, tolerance=0)


@pytest.mark.parametrize("dynamic", [False, True])
def test_outputs_past_the_caches_are_streamed(cpu_target, tiny_cache, dynamic):
    def fn(x, y):
        return F.pad(x, (1, 2)), y.transpose(1, 2).contiguous(), y.transpose(0, 1).contiguous().double()

    calls = [(randn(5, 301), randn(37, 48, 32)), (randn(2, 19), randn(3, 17, 18))]
    record = agrees_on_calls(fn, calls[: 1 + dynamic], dynamic=dynamic)
    for code in record.kernels:
        assert [bool(each.streamed) for each in code.schedule.variants] == [True] + [False] * dynamic
    assert "RS_ALIGNED" in text_of(record)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_rows_that_are_streamed_in_part_are_whole(cpu_target, tiny_cache, dtype):
    calls = [(randn(67, width, dtype=dtype),) for width in (300, 9, 16, 23, 36, 100, 258)]
    (code,) = agrees_on_calls(lambda x: F.pad(x, (3, 1)), calls, dynamic=True).kernels
    assert is_ragged(code)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int16, torch.uint8])
def test_narrow_outputs_are_streamed_whether_packed_or_widened(cpu_target, tiny_cache, dtype, dynamic):
    def fn(x):
        return F.pad(x, (3, 2)), x.flip(1), F.pad((x.float() * 0.5).to(dtype), (1, 5))

    widths = (701, 9, 64, 95, 256, 333) if dynamic else (701,)
    record = agrees_on_calls(fn, [(torch.randint(100, (67, n)).to(dtype),) for n in widths], dynamic=dynamic)
    assert "stream_packed(" in text_of(record) and "stream(" in text_of(record)


@pytest.mark.parametrize("widths, ragged", [((16, 32), False), ((3, 13), True), ((0, 2), True)])
def test_an_output_is_ragged_unless_every_run_starts_a_line(cpu_target, tiny_cache, widths, ragged):
    (code,) = agrees_with_eager(lambda x: F.pad(x, widths), randn(67, 48)).kernels
    assert is_ragged(code) == ragged


def is_ragged(code):
    """Whether each streamed store is told where its run begins and ends."""
    (counts,) = {line.count(",") for line in code.source.text.splitlines() if line.strip().startswith("stream(")}
    return counts == 4


def parts_of(code, kind):
    return [statement for statement in statements(code.schedule.traced.nest) if isinstance(statement, kind)]


def is_staged(code):
    return any(each.space is Space.SCRATCH and "block" in each.buffer.name for each in parts_of(code, Allocate))


@pytest.mark.parametrize("dynamic", [False, True])
def test_narrow_squares_from_memory_are_staged(cpu_target, tiny_cache, dynamic):
    calls = [of_each_type(2, 123, 275), of_each_type(3, 5, 400)]
    for xs in zip(*calls[: 1 + dynamic], strict=True):
        record = agrees_on_calls(lambda x: x.transpose(1, 2).contiguous(), [(x,) for x in xs], dynamic=dynamic)
        assert is_staged(record.kernels[0]) == (cpu_target != "avx512" or xs[0].itemsize < 4)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.uint8])
def test_long_ragged_rows_from_memory_are_staged_and_streamed(cpu_target, tiny_cache, dtype, dynamic):
    shapes = [(2101, 1051), (1027, 35), (7, 1300)] if dynamic else [(2101, 1051)]
    calls = [(torch.randint(100, shape).to(dtype),) for shape in shapes]
    (code,) = agrees_on_calls(lambda x: x.t().contiguous(), calls, dynamic=dynamic).kernels
    assert is_staged(code) and code.schedule.traced.streamed


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_staged_block_takes_several_inputs_and_the_regions_of_a_pad(cpu_target, tiny_cache, dynamic):
    def fn(x, pixels, y):
        return y + F.pad(x.t().flip(0) * pixels[..., 0].t() - pixels[..., 2].t(), (3, 2, 1, 0), value=-1.0)

    def arguments(height, width):
        return [randn(shape).half() for shape in ((height, width), (height, width, 3), (width + 1, height + 5))]

    calls = [arguments(300, 270), arguments(9, 131)]
    (code,) = agrees_on_calls(fn, calls[: 1 + dynamic], dynamic=dynamic).kernels
    assert is_staged(code)


@pytest.mark.parametrize("dtype", [torch.float16, torch.uint8])
@pytest.mark.parametrize("height, width", [(2048, 2049), (2048, 1200), (1200, 2048)])
def test_in_the_caches_tiles_keep_out_of_crowded_sets(cpu_target, describe_cpu, dtype, height, width):
    describe_cpu(l2_bytes=1 << 20, last_cache_bytes=32 << 20)
    x = torch.randint(100, (height, width)).to(dtype)
    (code,) = agrees_with_eager(lambda x: x.t().contiguous(), x).kernels
    is_tiny = code.target.lanes * dtype.itemsize <= 16
    assert is_staged(code) == (height == 2048 and (width == 2049 or is_tiny))
    assert code.schedule.traced.numbers.downwards == (height == 1200)


@pytest.mark.parametrize("length", [3, 9, 12, 25])
def test_short_rows_are_joined(cpu_target, length):
    def fn(x, halves, gate, keep, bias):
        halves.mul_(gate.bfloat16())
        return torch.where(keep, x * gate.exp() + bias, torch.arange(length)), x.double() * bias.double()

    x, gate = randn(2, 301, length), randn(2, 301, 1)
    record = agrees_with_eager(fn, x, x.bfloat16(), gate, gate > 0, randn(length))
    assert cpu_target in ("generic", "neon") or all("joined" in code.schedule.reason for code in record.kernels)
    assert not has_masks(record)


@pytest.mark.parametrize("dynamic", [False, True])
def test_short_rows_are_reduced_a_block_at_a_time(cpu_target, dynamic):
    def fn(x, weight):
        return F.layer_norm(x, weight.shape, weight), F.pad(x, (2, 1)).softmax(-1), (x * weight).amax(-1)

    rows = 8 * 16 * target_for(torch.device("cpu")).cores + 3
    calls = [(randn(2, rows, 49), randn(49)), (randn(3, 5, 700), randn(700))]
    record = agrees_on_calls(fn, calls[: 1 + dynamic], dynamic=dynamic)
    for code in record.kernels:
        totals = [each.buffer for each in parts_of(code, Allocate) if each.space is Space.SCRATCH]
        assert totals and all(total.length != 1 for total in totals) and "Total<" in code.source.text


@pytest.mark.parametrize("channels", [2, 3, 4, 6, 8])
@pytest.mark.parametrize("width", [16, 37])
def test_bytes_of_a_pixel_move_together(cpu_target, channels, width):
    def fn(*images):
        return [
            (x.flip(1), x.flip(2), x[..., 1].flip(1), x.permute(2, 0, 1).contiguous().permute(1, 2, 0).contiguous())
            for x in images
        ]

    x = torch.randint(-128, 128, (3, width, channels), dtype=torch.int8)
    assert not has_masks(agrees_with_eager(fn, x, x.to(torch.uint8), x > 0))


@pytest.mark.parametrize("dynamic", [False, True])
def test_parts_of_a_cat_that_read_the_same_lines_go_side_by_side(dynamic):
    def fn(x):
        return torch.cat([x[..., row::2, column::2] for column in (0, 1) for row in (0, 1)], 1)

    calls = [(randn(2, 19, 26, 70),), (randn(3, 5, 4, 38),)]
    (code,) = agrees_on_calls(fn, calls[: 1 + dynamic], dynamic=dynamic).kernels
    rows = parts_of(code, Assign)
    assert rows and all(len(row.stores) == 4 for row in rows)


@pytest.mark.parametrize("dynamic", [False, True])
def test_totals_across_rows_take_several_terms_at_once(cpu_target, dynamic):
    def fn(x):
        return x.sum(0), x[1:].amax(0), x[2:].cumsum(0)

    calls = [(torch.randint(-99, 99, (rows, 70)).float(),) for rows in (77, 76, 5, 35)]
    record = agrees_on_calls(fn, calls if dynamic else calls[:2], dynamic=dynamic, tolerance=0)
    for code in record.kernels:
        rows = parts_of(code, Assign)
        assert any(sum(load.buffer.length is None for load in find(Load, row)) >= 4 for row in rows)


def test_short_ragged_rows_have_a_variant(cpu_target):
    calls = [(randn(9, 20, side, side), randn(9, 20, 1, 1)) for side in (13, 30)]
    (code,) = agrees_on_calls(lambda x, gate: F.pad(x, (1, 1)) * gate, calls, dynamic=True).kernels
    assert [list(each.sizes.values()) for each in code.schedule.variants] == [[13], []]


def test_values_of_a_tiles_rows_are_computed_once():
    def fn(x, scale):
        return (x.t() / scale.sqrt()).contiguous()

    (code,) = agrees_with_eager(fn, randn(40, 50), torch.rand(50, 1)).kernels
    assert code.schedule.tactic == "transpose"
    assert "sqrt" not in code.source.text.partition("Tile<")[2]


def test_one_element_for_each_row_needs_no_table():
    (code,) = agrees_with_eager(lambda x, y: x[:, :1] * y, randn(300, 7), randn(300, 64)).kernels
    assert not parts_of(code, Allocate)


@pytest.mark.parametrize("threads", [1, 2, 3, 7])
def test_threads_share_every_row_once(threads):
    def fn(x):
        return x.add_(1).tril().exp().sum(-1)  # In place, so that a row taken twice shows; rows differ in cost.

    usual = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        agrees_on_calls(fn, [(randn(3, rows, 700),) for rows in (701, 2, 35, 97)], dynamic=True)
    finally:
        torch.set_num_threads(usual)


def test_a_short_symbolic_reduction_is_unrolled_in_its_variant():
    calls = [(randn(40, width), randn(50, width)) for width in (3, 11)]
    (code,) = agrees_on_calls(lambda a, b: (a[:, None] - b).square().sum(-1).sqrt(), calls, dynamic=True).kernels
    assert [each.tactic for each in code.schedule.variants] == ["broadcast", "reduce"]


def test_a_hoisted_index_from_memory_can_steer_a_masked_load(cpu_target):
    def fn(x, edge, rows):
        joined = torch.cat([edge, x, edge], 1)
        return joined.repeat(1, 3).reshape(-1, 4).flip(0).index_select(0, rows)

    def resized(x, edge):
        joined = torch.cat([edge, x.tanh(), edge], 1)
        y = F.interpolate(joined.reshape(7, 8).mT[None, None], size=(24, 24))
        return torch.stack([y, y], -1)

    agrees_with_eager(fn, randn(36, 31), randn(36, 1), torch.randint(800, (4,)))
    agrees_with_eager(resized, randn(8, 1), randn(8, 3))


@pytest.mark.parametrize("step", range(2, 9))
def test_every_short_stride_is_zipped_and_unzipped(cpu_target, step):
    def fn(*rows):
        planes = [x.unflatten(0, (-1, step)).t().contiguous() for x in rows]
        return planes, [x[step - 1 :: step] * 1 for x in rows], [x.view(step, -1).t().contiguous() for x in rows]

    rows = [
        x for x in of_each_type(step * 48) if x.dtype in (torch.float64, torch.float32, torch.bfloat16, torch.uint8)
    ]
    assert not has_masks(agrees_with_eager(fn, *rows))


def test_a_widened_integer_is_multiplied_exactly(cpu_target):
    def fn(x, y):
        return x.long() * y, y * x.flip(1), x.long() * x.flip(1).long()

    x = torch.cat([torch.tensor([-(2**31), 2**31 - 1, -1, 0]), torch.randint(-(2**31), 2**31, (99,))]).int()
    edges = torch.tensor([-(2**63), 2**63 - 1, 2**31, -(2**31), 2**32 - 1, -1, 2**31 - 1, -(2**31) - 1])
    y = torch.cat([edges, torch.randint(-(2**63), 2**63 - 1, (9,))])[:, None]
    assert "short_product" in agrees_with_eager(fn, x.repeat(17, 1), y).kernels[0].source.text


def test_a_scatter_along_a_short_dimension_takes_vectors_along_another():
    x, indices = randn(2, 3, 100), torch.randint(3, (2, 2, 100))
    record = agrees_with_eager(lambda x, indices: x.scatter(1, indices, x * 2), x, indices)
    assert record.tactics[-1] == "scatter" and record.kernels[-1].schedule.traced.numbers.across.extent == 100


@pytest.mark.parametrize("length", [256, 1031, 5000])
def test_long_cheap_sums_are_unrolled(length, cpu_target):
    calls = [(randn(40, n),) for n in (length, 3, 37)]
    record = agrees_on_calls(lambda x: (x.sum(1), x.amax(1)), calls, dynamic=True)
    assert "RS_SUMMED_VECTORS" in record.kernels[0].source.text


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_planes_that_indices_choose_are_transposed_in_tiles(dtype):
    x = randn(2, 30, 37, 20).to(dtype).permute(0, 3, 1, 2)
    record = agrees_with_eager(lambda x, indices: x.index_select(2, indices), x, torch.randint(30, (11,)))
    assert record.tactics == ["transpose"]
    with pytest.raises(IndexError, match="out of range"):
        torch.compile(lambda x, indices: x.index_select(2, indices), backend="restride")(x, torch.tensor([3, 30, 1]))
