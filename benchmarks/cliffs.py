"""Search for single ops that are slower compiled than in eager, over random shapes, types, layouts and passes.

Each seed draws one op of a few megabytes. The cost of calling any compiled function is taken off, and the summary
leaves out an op that eager does in under 150 microseconds. A row under 0.9x is timed again, for longer.
"""

import functools
import random
import statistics

import torch
import torch.nn.functional as F

from benchmarks import common
from torch_backend._inspect.timing import compile_apart, first_call, race

SHORTEST, SLOW = 150e-6, 0.9
TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-3, torch.bfloat16: 0.1}


def ops(pick):
    """A shape [n, c, h, w], and by name each op on an image batch of that shape, with its other tensors."""
    n, c = pick([(1, 3), (4, 3), (2, 16), (8, 24), (1, 64), (4, 96), (16, 256)])
    h = max(5, int((pick([0.5e6, 1e6, 2e6]) / n / c) ** 0.5)) + pick([0, 1])
    w, dim, k = pick([h, h + 3, h // 8 * 8 + 8]), pick([0, 1, 2, 3]), pick([2, 3, 5])
    count, rows, groups = n * c * h * w, n * c * h, pick([g for g in (1, 3, 4, 8) if c % g == 0])
    mode, edge, scale = (
        pick(["nearest", "bilinear", "bicubic", "area"]),
        pick(["reflect", "replicate", "circular", "constant"]),
        pick([0.4, 0.5, 1.5, 2.0]),
    )
    order, width, bag = (
        pick([(0, 2, 3, 1), (0, 1, 3, 2), (3, 2, 1, 0), (1, 0, 2, 3)]),
        pick([8, 24, 64, 100]),
        pick([3, 20, 60]),
    )
    function = pick(
        [
            torch.exp,
            torch.log1p,
            torch.sin,
            torch.tanh,
            torch.atan,
            torch.erf,
            torch.log10,
            F.softplus,
            F.gelu,
            F.elu,
            F.logsigmoid,
            torch.rsqrt,
        ]
    )
    shape, ids, rand = (n, c, h, w), torch.randint, torch.rand

    def table(x):
        return x.reshape(-1)[: count // width * width].view(-1, width)

    return shape, {
        f"pad {edge}": (lambda x: F.pad(x, (k, 1, 2, k), edge),),
        f"resize {mode} {scale}": (lambda x: F.interpolate(x, scale_factor=scale, mode=mode),),
        f"antialias {scale / 2}": (
            lambda x: F.interpolate(x, scale_factor=scale / 2, mode="bilinear", antialias=True),
        ),
        f"permute {order}": (lambda x: x.permute(order).contiguous(),),
        f"flip {dim}": (lambda x: x.flip(dim),),
        f"roll {dim}": (lambda x: x.roll(k, dim),),
        f"cat {dim}": (lambda x: torch.cat([x, x, x], dim),),
        f"stack {dim + 1}": (lambda x: torch.stack([x, x], dim + 1),),
        f"repeat_interleave {dim}": (lambda x: x.repeat_interleave(k, dim),),
        f"unfold {k}": (lambda x: F.unfold(x, k, stride=k - 1),),
        "scale channels": (lambda x, s: x * s, rand(c, 1, 1)),
        f"{function.__name__}": (lambda x: function(x),),
        "power": (lambda x: x**1.7,),
        f"sum {dim}": (lambda x: x.sum(dim),),
        f"argmax {dim}": (lambda x: x.argmax(dim),),
        f"var {dim}": (lambda x: x.var(dim, correction=0),),
        f"cumsum {dim}": (lambda x: x.cumsum(dim),),
        f"softmax {dim}": (lambda x: x.softmax(dim),),
        f"topk {dim}": (lambda x: x.topk(min(k, x.shape[dim]), dim).values,),
        "layer_norm": (lambda x, s: F.layer_norm(x, (w,), s, s), rand(w)),
        f"group_norm {groups}": (lambda x, s: F.group_norm(x, groups, s, s), rand(c)),
        "batch_norm": (lambda x, s: F.batch_norm(x, None, None, s, s, training=True), rand(c)),
        f"max_pool {k}": (lambda x: F.max_pool2d(x, k, 2, k // 2),),
        f"avg_pool {k}": (lambda x: F.avg_pool2d(x, k, 1, k // 2),),
        f"adaptive_avg_pool {k}": (lambda x: F.adaptive_avg_pool2d(x, k),),
        "grid_sample": (lambda x, g: F.grid_sample(x, g, align_corners=False), rand(n, h, w, 2) * 2 - 1),
        "cross_entropy": (lambda x, t: F.cross_entropy(x, t), ids(c, (n, h, w))),
        f"index_select {dim}": (lambda x, i: x.index_select(dim, i), ids(shape[dim], (shape[dim],))),
        f"gather {dim}": (lambda x, i: x.gather(dim, i), ids(shape[dim], shape)),
        f"scatter_add {dim}": (lambda x, i: torch.zeros_like(x).scatter_add(dim, i, x), ids(shape[dim], shape)),
        f"embedding {width}": (lambda x, i: F.embedding(i, table(x)), ids(count // width, (20_000,))),
        f"bags {width} x {bag}": (lambda x, i: F.embedding_bag(i, table(x)), ids(count // width, (2_000, bag))),
        f"weighted bags {width} x {bag}": (
            lambda x, i, s: F.embedding_bag(i, table(x), mode="sum", per_sample_weights=s.softmax(-1)),
            ids(count // width, (2_000, bag)),
            rand(2_000, bag),
        ),
        "index_add": (lambda x, i: x.new_zeros(99, w).index_add(0, i, x.reshape(rows, w)), ids(99, (rows,))),
        f"linear {width}": (lambda x, m: F.linear(x, m), rand(width, w)),
        "gram": (lambda x: x.flatten(2) @ x.flatten(2).mT,),
        f"convolution {k}": (lambda x, m: F.conv2d(x, m, padding=k // 2), rand(width, c, k, k)),
        f"strided convolution {k}": (lambda x, m: F.conv2d(x, m, stride=2, groups=groups), rand(24, c // groups, k, k)),
        f"depthwise {k}": (lambda x, m: F.conv2d(x, m, padding=k // 2, groups=c), rand(c, 1, k, k)),
        f"transposed convolution {k}": (lambda x, m: F.conv_transpose2d(x, m, stride=2), rand(c, 8, k, k)),
    }


def drawn(seed):
    torch.manual_seed(seed)
    pick = random.Random(seed).choice
    shape, table = ops(pick)
    name, (fn, *others) = [*table.items()][seed % len(table)]
    dtype, layout = (
        pick([torch.float32] * 4 + [torch.bfloat16, torch.float64]),
        pick([torch.contiguous_format, torch.channels_last]),
    )
    dynamic, backward = pick([False, False, True]), pick([False, False, "argmax" not in name])
    args = [torch.rand(shape).contiguous(memory_format=layout), *others]
    args = [x.to(dtype).requires_grad_(backward) if x.is_floating_point() else x for x in args]
    words = [name, list(shape), dtype, layout, *["symbolic"] * dynamic, *["backward"] * backward]
    return (
        " ".join(map(str, words)).replace("torch.", "").replace(" contiguous_format", ""),
        fn,
        args,
        dynamic,
        backward,
    )


def stepper(fn, args, backward):
    if not backward:
        return lambda: (fn(*args),)
    torch.manual_seed(0)
    tangent, inputs = torch.rand_like(fn(*args)), [x for x in args if x.requires_grad]
    return lambda: torch.autograd.grad(fn(*args), inputs, tangent)


def checked_calls(fn, args, backend, dynamic, backward):
    """The error is measured against the largest element, since sums cancel and are added in another order."""
    eager = stepper(fn, args, backward)
    ours, _ = first_call(lambda: stepper(compile_apart(fn, backend=backend, dynamic=dynamic), args, backward))
    for got, expected in zip(first_call(ours)[0], eager(), strict=True):
        limit = TOLERANCE.get(got.dtype, 0) * expected.nan_to_num(posinf=0, neginf=0).abs().max().item()
        torch.testing.assert_close(got, expected, rtol=0, atol=limit, equal_nan=True)
    return {"eager": eager, backend: ours}


def runs_in_eager(seed):
    name, fn, args, _, backward = drawn(seed)
    if backward and name.startswith("grid_sample") and args[0].dtype == torch.bfloat16:
        return False  # Eager's gradient can corrupt the heap on a large image.
    try:
        stepper(fn, args, backward)()
    except RuntimeError:
        return False
    return True


def add_arguments(parser):
    parser.add_argument("--seeds", default="0:160", metavar="FIRST:STOP", help="(default: %(default)s)")


def run(options):
    backend = options.backend

    @functools.cache
    def overhead(backward):
        seconds = race(checked_calls(torch.sin, [torch.ones(2, requires_grad=backward)], backend, False, backward))
        return seconds[backend] - seconds["eager"]

    def measure(seed):
        _, fn, args, dynamic, backward = drawn(seed)
        calls = checked_calls(fn, args, backend, dynamic, backward)
        for rounds in (3, options.rounds):
            seconds = race(calls, rounds, slot=0.005)
            ratio = seconds["eager"] / max(seconds[backend] - overhead(backward), seconds[backend] / 2)
            if ratio >= SLOW:
                break
        return {"seconds": seconds, "ratio": ratio}

    columns = {"eager, us": common.cell("seconds", "eager", 1e6, 0), "speed-up": lambda row: f"{row['ratio']:.2f}x"}
    table, seeds = common.Table(options, columns), range(*map(int, options.seeds.split(":")))
    table.fill({f"{seed}: {drawn(seed)[0]}": seed for seed in seeds if runs_in_eager(seed)}, measure)
    ratios = [row["ratio"] for row in table.rows.values() if row["seconds"]["eager"] >= SHORTEST]
    if not ratios:
        return table.finish({})
    share = statistics.mean(ratio < SLOW for ratio in ratios)
    return table.finish({"vs_eager": statistics.geometric_mean(ratios), "share_slower": share, "worst": min(ratios)})
