"""Seeded random programs, as Python source, so that a failing one can be pasted into a test.

Data are small integers, on which float arithmetic is exact in any order. Comparisons and casts can then follow sums.
A value that is no longer exact only goes through steps that do not magnify an error.
"""

import math
import random
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

DTYPES = "float32 float32 float32 float32 float64 float16 bfloat16 int64 int32 int16 int8 uint8 bool".split()
SMALL = (2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 9, 12, 16, 17, 24, 33)
LARGE = (31, 48, 64, 65, 100, 129, 256, 300, 1000, 4100, 70000)
_EXACT = 1 << 10


def strided(shape, dtype, seed, high=None):
    """Random values in a random layout: permuted, with gaps, at an offset. `high` makes them indices below it."""
    rng, order = random.Random(seed), list(range(len(shape)))
    if rng.random() < 0.4:
        rng.shuffle(order)
    strides, step, gaps = [0] * len(shape), 1, rng.random() < 0.25
    for dim in reversed(order):
        strides[dim] = step = step * (rng.choice((1, 1, 2, 3)) if gaps else 1)
        step *= max(shape[dim], 1) + (rng.choice((0, 1)) if gaps else 0)
    offset = rng.choice((0, 0, 0, 1, 5))
    length = offset + 1 + sum((n - 1) * stride for n, stride in zip(shape, strides) if n)
    low, high = (0, high) if high else (0, 2) if dtype == torch.bool else (-4, 5)
    values = torch.randint(low, high, (length,), generator=torch.Generator().manual_seed(seed))
    return values.to(dtype).as_strided(shape, strides, offset)


@dataclass
class Program:
    """`lines` assign one name each. Those that call `strided` make the arguments, from `n` and earlier values."""

    sizes: list
    lines: list = field(default_factory=list)
    outputs: list = field(default_factory=list)

    @property
    def source(self):
        names = [line.split()[0] for line in self.lines if "strided(" in line]
        body = [line for line in self.lines if "strided(" not in line] + [f"return {', '.join(self.outputs)},"]
        return f"def program({', '.join(names)}):\n" + "".join(f"    {line}\n" for line in body)

    @property
    def function(self):
        exec(self.source, scope := {"torch": torch, "F": F})
        return scope["program"]

    def arguments(self, sizes):
        """None if the program cannot take these sizes."""
        scope, arguments = _scope(sizes), []
        try:
            for line in self.lines:
                if "strided(" in line:
                    arguments.append(eval(line.partition("=")[2], scope))
                exec(line, scope)
        except (RuntimeError, IndexError, ValueError):
            return None
        return tuple(arguments)

    def other_sizes(self, rng):
        return [
            n if rng.random() < 0.4 else max(2, n + rng.choice((-8, -3, -2, -1, 1, 2, 4, 6, n))) for n in self.sizes
        ]

    def __str__(self):
        return "\n".join([f"n = {self.sizes}", *self.lines, f"return {', '.join(self.outputs)}"])


def _scope(sizes):
    return {"torch": torch, "F": F, "strided": strided, "n": sizes}


def generate(seed, large=False, writer=None):
    rng = random.Random(seed)
    rank = rng.choice((1, 2, 2, 3, 3, 4) if large else (0, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5))
    while True:
        sizes = [rng.choice(LARGE + SMALL if large else SMALL) for _ in range(rank)]
        if 20_000 <= math.prod(sizes) <= 300_000 if large else math.prod(sizes) <= 3000:
            break
    shape = [rng.choices((f"n[{dim}]", "1", "0"), (60, 4, 1))[0] for dim in range(rank)]
    return (writer or Writer)(rng, Program(sizes), 1_000_000 if large else 20_000).write(f"[{', '.join(shape)}]")


class Writer:
    def __init__(self, rng, program, most_elements):
        self.rng, self.program, self.most_elements = rng, program, most_elements
        self.scope, self.values, self.inexact, self.overlapping = _scope(program.sizes), [], set(), set()

    def write(self, shape):
        rng, program = self.rng, self.program
        self.values.append(self.argument(shape, rng.choice(DTYPES)))
        wanted = rng.randint(2, 9)
        for _ in range(60):
            if len(self.values) < wanted:
                self.attempt(self.values[-1] if rng.random() < 0.8 else rng.choice(self.values))
        program.outputs = [name for name in self.values[:-1] if self.is_unused(name) or rng.random() < 0.1]
        program.lines.append(f"last = {self.values[-1]}.clone(memory_format=torch.{self.memory_format()})")
        program.outputs.append("last")
        return program

    def is_unused(self, name):
        return sum(name in line for line in self.program.lines) == 1

    def memory_format(self):
        last = ["channels_last"] * (self.scope[self.values[-1]].dim() == 4)
        return self.rng.choice(["contiguous_format", "preserve_format", *last])

    def assign(self, prefix, text):
        name = f"{prefix}{len(self.program.lines):02}"
        self.program.lines.append(f"{name} = {text}")
        exec(self.program.lines[-1], self.scope)
        return name

    def argument(self, shape, dtype, high=None):
        dtype = str(dtype).removeprefix("torch.")
        return self.assign("x", f"strided({shape}, torch.{dtype}, {self.rng.randrange(1 << 20)}, {high})")

    def kind_of_step(self, v):
        kinds = [self.view, self.join, self.pointwise, self.reduction, self.smooth, self.indexing, self.mutation]
        weights = (6, 4, 0, 0, 1, 0, 0, 1) if v in self.inexact else (12, 9, 9, 4, 2, 2, 2, 3)
        return self.rng.choices([*kinds, self.resize], weights)[0]

    def attempt(self, v):
        kind = self.kind_of_step(v)
        mark = len(self.program.lines)
        try:
            text = kind(v, self.scope[v])
            result = self.scope[name := self.assign("v", text)]
            if result.numel() > self.most_elements or result.dim() > 6:
                raise ValueError
            # Torch traces an empty pixel_unshuffle with another shape than eager gives it, and no empty convolution.
            if result.numel() == 0 and (self.rng.random() < 0.8 or "unshuffle" in text or "conv" in text):
                raise ValueError
            if result.is_floating_point() and kind != self.mutation and not (result.abs() <= _EXACT).all():
                raise ValueError
        except (RuntimeError, IndexError, ValueError, TypeError):
            del self.program.lines[mark:]
            return
        self.values.append(name)
        if v in self.inexact or self.rounds(kind, text):
            self.inexact.add(name)
        if (kind == self.view and v in self.overlapping) or ".expand" in text or ".unfold" in text:
            self.overlapping.add(name)

    def rounds(self, kind, text):
        return kind == self.smooth or (kind == self.resize and "nearest" not in text)

    def dim(self, x):
        return self.rng.randrange(x.dim()) if x.dim() else 0

    def cut(self, v, x):
        rng, d = self.rng, self.dim(x)
        half = f"{v}.shape[{d}] // 2"
        part = rng.choice(("1:", ":-1", "1:-1", "2:", ":1", "-1:", ":3", "::2", "1::2", "1::3", f"{half}:", f":{half}"))
        return f"{v}[{':, ' * d}{part}]"

    def view(self, v, x):
        rng, d, e = self.rng, self.dim(x), self.dim(x)
        k = rng.choice((2, 2, 3, 4, 8, 16))
        return rng.choice(
            (
                f"{v}.permute({rng.sample(range(x.dim()), x.dim())})",
                f"{v}.transpose({d}, {e})",
                f"{v}.transpose({d}, -1)",
                self.cut(v, x),
                self.cut(v, x),
                f"{v}.select({d}, {rng.choice((0, 1, -1))})",
                f"{v}.flatten({min(d, e)}, {max(d, e)})",
                f"{v}.unflatten({d}, ({k}, -1))",
                f"{v}.unflatten({d}, (-1, {k}))",
                f"{v}.reshape({v}.shape[::-1])",
                f"{v}.reshape(-1, {k})",
                f"{v}.transpose({d}, -1).flatten({min(d, e)})",
                f"{v}.unsqueeze({d}).expand(*{v}.shape[:{d}], {k}, *{v}.shape[{d}:])",
                f"{v}.unsqueeze(-1)",
                f"{v}.unfold({d}, {k}, {rng.randint(1, 4)})",
                f"{v}.diagonal({rng.randint(-2, 2)}, {d}, {e})",
                f"{v}.chunk({rng.randint(2, 3)}, {d})[-1]",
            )
        )

    def join(self, v, x):
        rng, d = self.rng, self.dim(x)
        padded = rng.randint(1, max(min(x.dim(), 3), 1))
        widths = [rng.choice((0, 0, 1, 1, 2, 3, -1, 17)) for _ in range(2 * padded)]
        mode = rng.choice(("reflect", "replicate", "circular"))
        kind = rng.randrange(14)
        if kind < 2:
            extent = rng.choice(("1", "3", f"{v}.shape[{d}]"))
            other = self.argument(f"[*{v}.shape[:{d}], {extent}, *{v}.shape[{d + 1}:]]", x.dtype)
            return (
                f"torch.cat([{', '.join(rng.sample([v, other, rng.choice((v, other))][: 2 + kind], 2 + kind))}], {d})"
            )
        return (
            f"F.pad({v}, {widths}, value=1)",
            f"F.pad({v}, {widths})",
            f"F.pad({v}[None], {[min(abs(width), 3) for width in widths]}, mode='{mode}')[0]",
            f"torch.stack([{v}, {v}.flip({d})], {rng.choice((d, -1))})",
            f"torch.cat([{v}[{':, ' * d}1:], {v}], {d})",
            f"{v}.flip({d})",
            f"{v}.roll({rng.choice((1, -1, 3, -5, 20))}, {d})",
            f"{v}.repeat({[rng.choice((1, 1, 2, 3)) for _ in range(max(x.dim(), 1))]})",
            f"{v}.repeat_interleave({rng.randint(2, 3)}, {d})",
            f"{v}.{rng.choice(('tril', 'triu'))}({rng.randint(-2, 2)})",
            f"F.pixel_{rng.choice(('shuffle', 'unshuffle'))}({v}, 2)",
            f"{v}.clone(memory_format=torch.contiguous_format)",
        )[kind - 2]

    def partner(self, v, x):
        """An exact value that broadcasts against `v`."""
        rng = self.rng
        earlier = [w for w in self.values if w not in self.inexact and w != v and _broadcasts(self.scope[w], x)]
        if earlier and rng.random() < 0.6:
            return rng.choice(earlier)
        if rng.random() < 0.2:
            return rng.choice(
                (f"{v}.flip({self.dim(x)})", f"{v}.transpose(0, -1)", f"{v}.amax({self.dim(x)}, keepdim=True)")
            )
        shape = [f"{v}.shape[{d}]" if rng.random() < 0.6 else "1" for d in range(self.dim(x), x.dim())]
        return self.argument(f"[{', '.join(shape)}]", x.dtype if rng.random() < 0.7 else rng.choice(DTYPES))

    def pointwise(self, v, x):
        rng = self.rng
        if rng.random() < 0.35:
            dtype = rng.choice(DTYPES)
            cast = f"{v}.clamp(0, 100).to(torch.{dtype})" if x.is_floating_point() else f"{v}.to(torch.{dtype})"
            ramp = f"{v} + torch.arange({v}.shape[-1]) % 5"
            return rng.choice(
                (cast, cast, ramp, f"-{v}", f"{v}.abs()", f"{v}.relu()", f"{v} * 3", f"{v} // 3", f"~{v}")
            )
        w = self.partner(v, x)
        forms = "{} + {};{} + {};{} - {};{} * {};{} * {};torch.maximum({}, {});{} < {};{} == {};{} ^ {}".split(";")
        return rng.choice([*forms, "torch.where({1} > 0, {0}, {1})", "{}.masked_fill({} > 1, 1)"]).format(v, w)

    def reduction(self, v, x):
        rng, d = self.rng, self.dim(x)
        dims, keep = sorted({d, self.dim(x)}), rng.random() < 0.5
        return rng.choice(
            (
                f"{v}.sum({dims}, {keep})",
                f"{v}.sum({d}, {keep})",
                f"{v}.sum()",
                f"{v}.amax({dims}, {keep})",
                f"{v}.amin({d}, {keep})",
                f"{v}.argmax({d}, {keep})",
                f"{v}.min({d}, {keep})[{rng.randrange(2)}]",
                f"({v} > 2).any({d}, {keep})",
                f"{v}.cumsum({d})",
                f"{v}.cumsum(-1)",
                f"{v} - {v}.sum({dims}, True)",
                f"{v} * {v}.amax({d}, True)",
            )
        )

    def smooth(self, v, x):
        d, v = self.dim(x), v if x.dtype == torch.float64 else f"{v}.float()"
        return self.rng.choice(
            (
                f"{v}.tanh()",
                f"{v}.sigmoid()",
                f"F.gelu({v})",
                f"{v}.softmax({d})",
                f"{v}.log_softmax({d})",
                f"{v}.mean({d})",
                f"{v}.var({d}, correction=0)",
                f"F.avg_pool1d({v}, 3, 2, 1)",
            )
        )

    def resize(self, v, x):
        """The last two dimensions, of an operand that is often read backwards or in steps."""
        rng, mode = self.rng, self.rng.choice(("nearest", "nearest-exact", "bilinear", "bicubic", "pool"))
        if x.dim() not in (2, 3, 4) or not x.numel():
            raise ValueError
        keeps_type = x.dtype == torch.float64 or (
            "nearest" in mode and (x.is_floating_point() or x.dtype == torch.uint8)
        )
        v += rng.choice(("", "", ".flip(-1)", "[..., ::2]", ".mT")) + ".float()" * (not keeps_type)
        v, size = f"{v}[{'None, ' * (4 - x.dim())}...]", (rng.choice(SMALL), rng.choice((*SMALL, 70, 150)))
        if mode == "pool":
            return f"F.adaptive_avg_pool2d({v}, {size})"
        return f"F.interpolate({v}, {rng.choice((f'size={size}', 'scale_factor=2.0'))}, mode='{mode}')"

    def indexing(self, v, x):
        rng, d = self.rng, self.dim(x)
        if not x.numel():
            raise ValueError
        if rng.random() < 0.5:
            index = self.argument(f"[{rng.choice(SMALL)}]", "int64", f"{v}.shape[{d}]")
            return rng.choice((f"{v}.index_select({d}, {index})", f"{v}[{':, ' * d}{index}]"))
        return f"{v}.gather({d}, {self.argument(f'{v}.shape', 'int64', f'{v}.shape[{d}]')})"

    def mutation(self, v, x):
        if v in self.overlapping or not x.dim():
            raise ValueError
        target = self.rng.choice((v, self.cut(v, x), self.cut(v, x)))
        kind = self.rng.randrange(4)
        if kind == 0:
            return f"{target}.add_({self.argument(f'{target}.shape', x.dtype)})"
        own = f"{target}.flip({self.dim(x)})", f"{target}.roll(1, {self.dim(x)})"
        return f"{target}.fill_(1)" if kind == 1 else f"{target}.copy_({own[kind - 2]})"


def _broadcasts(w, x):
    return w.dim() <= x.dim() and all(a in (1, b) for a, b in zip(w.shape[::-1], x.shape[::-1]))
