"""Each tactic is chosen where it should be, and is right at awkward extents, alignments and sizes."""

import pytest
import torch
import torch.nn.functional as F
from cuda_support import DEVICE, EMULATOR, Compiled, data, kernel_of, permutation, reader, scaled_channels, softmax

from torch_backend._ir.expr import Buffer, Check, Failure, Load, apply, cases, const, inside, iota
from torch_backend._ir.kernel import Store, pointwise_kernel
from torch_backend._ir.loops import If
from torch_backend._ir.view import reduction, scan
from torch_backend._schedule.cuda import schedule
from torch_backend._symbolic.index import Axis, Lookup, Size
from torch_backend._symbolic.ranges import pick

ZERO = const(0, torch.float32)
emulated = pytest.mark.skipif(DEVICE.type == "cuda", reason="a device-side assert would end the process")


@pytest.mark.parametrize(
    "shape, order, dtype, tactic",
    [
        ((128, 64), (1, 0), torch.float32, "transpose"),
        ((67, 131), (1, 0), torch.float32, "transpose"),
        ((3, 50, 76), (0, 2, 1), torch.bfloat16, "transpose"),
        ((80, 96), (1, 0), torch.uint8, "transpose"),
        ((66, 40), (1, 0), torch.float64, "transpose"),
        ((9, 10), (1, 0), torch.bool, "transpose"),
        ((4, 5, 12, 9, 14), (4, 1, 0, 3, 2), torch.float32, "transpose"),
        ((2, 100, 3), (0, 2, 1), torch.uint8, "interleave"),
        ((2, 4, 101), (0, 2, 1), torch.float16, "interleave"),
        ((1, 300, 1, 7), (2, 1, 0, 3), torch.float32, "contiguous"),
        ((5, 9, 64), (1, 0, 2), torch.float32, "contiguous"),
    ],
)
def test_permutations(shape, order, dtype, tactic):
    compiled = Compiled(permutation(shape, order, dtype))
    for offset in (0, 1):
        x = data(*shape, dtype=dtype, offset=offset)
        compiled.gives(x.permute(order), x=x)
    assert compiled.schedule.tactic == tactic


def test_three_permutations_and_a_pad_share_a_tile():
    a, b, c = reader("a", (20, 33, 18)), reader("b", (18, 22, 33)), reader("c", (33, 18, 22))

    def element(i, j, k):
        return inside(i, 1, 21, a(i - 1, j, k), ZERO) + b(k, i, j) * c(j, k, i)

    given = {"a": data(20, 33, 18), "b": data(18, 22, 33), "c": data(33, 18, 22)}
    expected = F.pad(given["a"], (0, 0, 0, 0, 1, 1)) + given["b"].permute(1, 2, 0) * given["c"].permute(2, 0, 1)
    assert Compiled(kernel_of((22, 33, 18), element)).gives(expected, **given).reason.count(" x ") == 2


def test_transposed_pad_and_second_output():
    x = reader("x", (60, 45))

    def both(i, j):
        value = inside(j, 3, 63, x(j - 3, i), ZERO)
        return value, value * 2

    compiled = Compiled(kernel_of((45, 68), both, [(0, 1), (1, 0)]))
    source, second = data(60, 45), torch.zeros(68, 45)
    assert compiled.gives(F.pad(source.t(), (3, 5)), x=source, out1=second).tactic == "transpose"
    assert torch.equal(second, F.pad(source, (0, 0, 3, 5)) * 2)


def test_more_transposed_operands_than_shared_memory_holds():
    names = [f"x{n}" for n in range(8)]
    kernel = kernel_of((40, 36), lambda i, j: sum(reader(name, (36, 40), torch.float64)(j, i) for name in names))
    given = {name: data(36, 40, dtype=torch.float64) for name in names}
    assert Compiled(kernel).gives(sum(given.values()).t(), **given).tactic == "transpose"


def test_symbolic_transpose():
    compiled = Compiled(permutation((Size("m", 2, 64), Size("n", 2, 128)), (1, 0)))
    for m, n, aligned in [(64, 128, True), (20, 200, True), (33, 128, False), (2, 3, False)]:
        x = data(m, n)
        assert bool(compiled.gives(x.t(), x=x, m=m, n=n).aligned) == aligned


def test_broadcast_class_is_chosen_for_each_call():
    compiled = Compiled(scaled_channels(Size("b", 2, 20), Size("p", 2, 30), Size("n", 2, 1200)))
    for n, kind in [(64, "small"), (1024, "small"), (1028, "medium"), (2048, "medium"), (2052, "large"), (49, "one")]:
        x, scale = data(2, 3, n), data(3)
        assert compiled.gives(x * scale[:, None], x=x, scale=scale, b=2, p=3, n=n).reason.startswith(kind)


@pytest.mark.parametrize("n, kind", [(49, "small"), (1100, "medium"), (3136, "large")])
def test_static_broadcast_classes(n, kind):
    x, scale = data(3, 11, n), data(11)
    ran = Compiled(scaled_channels(3, 11, n)).gives(x * scale[:, None], x=x, scale=scale)
    assert ran.reason.startswith(kind) and ran.aligned


@pytest.mark.parametrize("shape", [(2, 70_000, 4096), (70_000, 2, 2048)])
def test_grid_y_stays_within_its_limit(shape):
    assert all(count <= 65535 for v in schedule(scaled_channels(*shape), EMULATOR).variants for count in v.grid[1:])


@pytest.mark.parametrize("rows, channels", [(101, 48), (500, 3), (70, 7)])
def test_channels_last(rows, channels):
    x, scale = reader("x", (rows, channels)), reader("scale", (channels,))
    given = {"x": data(rows, channels), "scale": data(channels)}
    ran = Compiled(kernel_of((rows, channels), lambda r, c: x(r, c) * scale(c))).gives(
        torch.mul(*given.values()), **given
    )
    assert ran.tactic == "broadcast" and ran.reason.startswith("channels last") == (rows * channels % 4 == 0)


def test_padded_rows_of_any_length():
    h, w = Size("h", 2, 20), Size("w", 2, 33)
    x = reader("x", (h, w))
    compiled = Compiled(kernel_of((h, w + 2), lambda i, j: inside(j, 1, w + 1, x(i, j - 1), ZERO)))
    for rows, columns in [(20, 33), (3, 5), (41, 62), (2, 2)]:
        source = data(rows, columns)
        assert compiled.gives(F.pad(source, (1, 1)), x=source, h=rows, w=columns).tactic == "contiguous"


def test_costly_cases_become_a_branch():
    a, b = reader("a", (9, 64)), reader("b", (9, 32))
    kernel = kernel_of((9, 96), lambda i, j: cases(63 - j, apply("tanh", a(i, j)), apply("erf", b(i, j - 64))))
    x, y = data(9, 64), data(9, 32)
    ran = Compiled(kernel).gives(torch.cat((x.tanh(), y.erf()), 1), 1e-6, a=x, b=y)
    assert isinstance(ran.code, If)


def test_division_of_negative_indices_by_a_size():
    n, d = Size("n", 2, 100), Size("d", 2, 70)
    compiled = Compiled(kernel_of((n,), lambda i: iota((i - 50) // d * 1000 + (i - 50) % d)))
    for divisor in (2, 3, 7, 64, 70, 2**31 - 1, 2**40 + 1):
        i = torch.arange(100) - 50
        ran = compiled.gives(i // divisor * 1000 + i % divisor, n=100, d=divisor)
        assert ran.index_bits == (32 if divisor < 100 else 64)


def test_index_width_follows_the_sizes():
    assert schedule(permutation((2**15, 2**15), (1, 0)), EMULATOR).variants[0].index_bits == 32
    assert schedule(permutation((2**16, 2**15), (1, 0)), EMULATOR).variants[0].index_bits == 64
    stride = Size("stride", 0, 1000)
    compiled = Compiled(kernel_of((3, 40), lambda i, j: Load(Buffer("x", torch.uint8, None), i * stride + j)))
    for step, bits in [(1000, 32), (2**30 + 8, 64)] if DEVICE.type == "cpu" else [(1000, 32)]:
        x = torch.empty_strided((3, 40), (step, 1), dtype=torch.uint8).copy_(data(3, 40, dtype=torch.uint8))
        assert compiled.gives(x, x=x, stride=step).index_bits == bits


def test_rank_0_and_empty():
    Compiled(kernel_of((), lambda: reader("x", ())() + 1)).gives(torch.tensor(3.0), x=torch.tensor(2.0))
    n = Size("n", 2, 100)
    compiled = Compiled(kernel_of((n - 2,), lambda i: reader("x", (n,))(i)))
    assert compiled.gives(torch.zeros(0), x=data(2), n=2) is None


@pytest.mark.parametrize(
    "shape, axis, how",
    [
        ((37, 256), 1, "along"),
        ((5, 399), 1, "along"),
        ((2, 20_000), 1, "along"),
        ((3, 50, 36), 1, "across"),
        ((700, 33), 0, "across"),
        ((300, 5), 1, "across"),
    ],
)
def test_softmax(shape, axis, how):
    compiled = Compiled(softmax(shape, reader("x", shape), axis))
    for offset in (0, 1):
        x = data(*shape, offset=offset)
        assert compiled.gives(x.softmax(axis), 1e-6, x=x).reason.startswith(f"{how} rows")


def test_softmax_of_a_transpose():
    x, source = reader("x", (48, 70)), data(48, 70)
    ran = Compiled(softmax((70, 48), lambda i, j: x(j, i), 1)).gives(source.t().softmax(1), 1e-6, x=source)
    assert ran.reason.startswith("along and across")


def test_symbolic_rows_outgrow_their_registers():
    shape = Size("m", 2, 20), Size("n", 2, 32)
    compiled, ran = Compiled(softmax(shape, reader("x", shape), 1)), set()
    for m, n in [(20, 32), (3, 8), (4, 33), (2, 5000)]:
        x = data(m, n)
        ran.add(id(compiled.gives(x.softmax(1), 1e-6, x=x, m=m, n=n)))
    assert len(ran) == 3


def test_a_short_reduction_broadcast_far_uses_many_blocks():
    n = Size("n", 2, 100_000)
    a, b = reader("a", (2, 10)), reader("b", (2, n))
    compiled = Compiled(kernel_of((2, n), lambda i, j: reduction("add", [10], lambda r: a(i, *r)) * b(i, j)))
    for length in (100_000, 30_001, 12):
        x, y = data(2, 10), data(2, length)
        assert compiled.gives(x.sum(1, keepdim=True) * y, 1e-5, a=x, b=y, n=length).grid[1] > 1


def test_long_sums_are_as_accurate_as_eager():
    n = 1 << 20
    x = torch.full((n,), 0.1)
    compiled = Compiled(kernel_of((), lambda: reduction("add", [n], lambda r: reader("x", (n,))(*r))))
    compiled.gives(x.double().sum().float(), 2e-7, x=x)


@pytest.mark.parametrize("op, dtype", [("or", torch.bool), ("min", torch.int64), ("mul", torch.int32)])
def test_reductions_of_other_types(op, dtype):
    x = (data(6, 300) > 2.8) if op == "or" else data(6, 300, dtype=dtype) * 2 + 1
    expected = {"or": lambda: x.any(1), "min": lambda: x.amin(1), "mul": lambda: x.prod(1).int()}[op]()
    kernel = kernel_of((6,), lambda i: reduction(op, [300], lambda r: reader("x", (6, 300), dtype)(i, *r)))
    Compiled(kernel).gives(expected, x=x)


@pytest.mark.parametrize("shape, axis", [((7, 100), 1), ((2, 20_001), 1), ((90, 40), 0), ((50, 3), 1)])
@pytest.mark.parametrize("flipped", [False, True])
def test_scans(shape, axis, flipped):
    x, n = reader("x", shape, torch.int32), shape[axis]

    def element(*i):
        return scan("add", n, n - 1 - i[axis] if flipped else i[axis], lambda r: x(*i[:axis], r, *i[axis + 1 :]))

    source = data(*shape, dtype=torch.int32)
    expected = source.cumsum(axis).int()
    ran = Compiled(kernel_of(shape, element)).gives(expected.flip(axis) if flipped else expected, x=source)
    assert bool(ran.scratch) == flipped


def checked_row(i):
    row = reader("ids", (9,), torch.int64)(i)
    return Lookup(Check((row >= 0) & (row < 5), row, Failure(IndexError, 'row {} is "bad"\n'), (row,)), 5, False)


@emulated
def test_a_check_runs_only_in_its_case_and_only_in_live_threads():
    table = reader("table", (5, 16))
    compiled = Compiled(kernel_of((11, 16), lambda i, j: inside(i, 1, 10, table(checked_row(i - 1), j), ZERO)))
    ids, weights = torch.randint(0, 5, (9,)), data(5, 16)
    assert compiled.gives(F.pad(weights[ids], (0, 0, 1, 1)), ids=ids, table=weights).aligned
    ids[4] = 1 << 40
    assert compiled(out=torch.zeros(11, 16), ids=ids, table=weights) == 1
    assert compiled.details[0] == 1 << 40


def test_cases_that_turn_on_data():
    a, b = reader("a", (3,)), reader("b", (2,))

    def element(i):
        row = checked_row(i)
        return cases(2 - row, a(row), b(row - 3)) + a(pick(row - 3, 0, row))

    ids, x, y = torch.arange(9) % 5, data(3), data(2)
    Compiled(kernel_of((9,), element)).gives(torch.cat((x, y))[ids] + x[ids * (ids < 3)], ids=ids, a=x, b=y)


def test_scatter_in_place():
    i, j, out = Axis("i", 0, 2), Axis("j", 0, 24), Buffer("out", torch.float32, None)
    compiled = Compiled(
        pointwise_kernel([i, j], [Store(out, checked_row(i) * 24 + j, reader("x", (2, 24))(i, j), None)])
    )
    ids, x = torch.tensor([3, 1]), data(2, 24)
    assert compiled.gives(torch.full((5, 24), 77.0).index_copy(0, ids, x), ids=ids, x=x).aligned


@emulated
def test_a_check_of_a_staged_index_skips_the_empty_slots_of_a_tile():
    def element(i, j):
        row = reader("ids", (37, 21), torch.int64)(j, i) - 1
        return reader("table", (5,))(Lookup(Check(row >= 0, row, Failure(IndexError, "{}"), (row,)), 5, False))

    ids, table = torch.randint(1, 6, (37, 21)), data(5)
    assert Compiled(kernel_of((21, 37), element)).gives(table[ids.t() - 1], ids=ids, table=table).tactic == "transpose"
