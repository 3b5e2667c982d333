"""Random programs in which some steps are matrix products, convolutions or attention."""

import torch
from random_programs import Writer, generate

_SIDES = (1, 2, 3, 5, 8, 13, 16, 17, 32, 35, 48, 64, 70)
_WORDS = ("@", "_int_mm", "conv", "atten")


def generate_with_products(seed, large=False):
    """The first program from this seed on that has one."""
    while not any(word in (program := generate(seed, large, _ProductWriter)).source for word in _WORDS):
        seed += 1
    return program


class _ProductWriter(Writer):
    def kind_of_step(self, v):
        if v in self.inexact or self.rng.random() < 0.55:
            return super().kind_of_step(v)
        return self.rng.choices((self.matrices, self.integers, self.convolution, self.attention), (3, 2, 4, 1))[0]

    def rounds(self, kind, text):
        return kind == self.attention or "/ 512" in text or super().rounds(kind, text)

    def operand(self, shape):
        """-1, 0 or 1, so that long sums stay exact."""
        return f"{self.argument(shape, self.rng.choice(('float32', 'float32', 'int8', 'bfloat16')))}.float().sign()"

    def matrices(self, v, x):
        rng, side = self.rng, self.rng.choice(_SIDES)
        if x.dim() < 2 or x.dtype == torch.float64:
            raise ValueError
        batch = rng.choice(("", f"*{v}.shape[:-2], "))
        right, left = f"[{batch}{v}.shape[-1], {side}]", f"[{batch}{side}, {v}.shape[-2]]"
        kind = rng.randrange(6)
        if kind == 0:
            return f"{self.operand(left)} @ {v}.float()"
        if kind == 1:
            return f"{v}.float().sign() @ {v}.float().mT"
        if kind == 2:
            return f"torch.maximum({v}.float() @ {self.operand(right)}, {v}.float() @ {self.operand(right)})"
        return f"{v}.float() @ {self.operand(right)}" + (f" + {self.operand(f'[{side}]')}" if kind == 3 else "")

    def codes(self, v):
        return f"{v}.float().sign().to(torch.int8)"

    def integers(self, v, x):
        if x.dim() < 2:
            raise ValueError
        side, matrix = self.rng.choice(_SIDES), f"{self.codes(v)}.flatten(0, -2)"
        if self.rng.random() < 0.3:
            operands = self.argument(f"[{side}, {matrix}.shape[0]]", "int8"), matrix
        else:
            operands = matrix, self.argument(f"[{v}.shape[-1], {side}]", "int8")
        if 1 in (side, x.shape[-1], x.shape[:-1].numel()):  # Eager gives garbage if an axis of one has a small stride.
            operands = [f"{each}.clone(memory_format=torch.contiguous_format)" for each in operands]
        return f"torch._int_mm({', '.join(operands)})"

    def convolution(self, v, x):
        rng = self.rng
        if x.dim() < 2 or x.dim() > 5 or not x.numel():
            raise ValueError
        if x.dim() > 2 and rng.random() < 0.15:  # As Winograd's takes it, which is not exact.
            v = f"{v}.float().reshape(-1, *{v}.shape[-3:]).repeat(1, {-(-32 // x.shape[-3])}, 2, 2)"
            weight = self.operand(f"[{rng.choice((16, 32, 48, 128))}, {v}.shape[1], 3, 3]")
            return f"F.conv2d({v}, {weight}, padding={rng.randrange(3)}) / 512"
        batched = x.dim() == 5 or (x.dim() > 2 and rng.random() < 0.6)
        rank, channels = x.dim() - 1 - batched, int(batched)
        groups = rng.choice([1, 1, 1, x.shape[channels], *(n for n in (2, 3) if x.shape[channels] % n == 0)])
        taps, stride, padding, dilation = (
            [rng.choice(choices) for _ in range(rank)]
            for choices in ((1, 2, 3, 3, 5, 7), (1, 1, 2, 3), (0, 0, 1, 2, 4), (1, 1, 1, 2))
        )
        outputs = rng.choice(_SIDES if groups == 1 else (1, 1, 2, 16))
        settings = f"stride={stride}, padding={padding}, dilation={dilation}, groups={groups}"
        if rng.random() < 0.25:
            weight = self.operand(f"[{v}.shape[{channels}], {outputs}, *{taps}]")
            return f"F.conv_transpose{rank}d({v}.float(), {weight}, {settings})"
        weight = self.operand(f"[{outputs * groups}, {v}.shape[{channels}] // {groups}, *{taps}]")
        if rng.random() < 0.3:  # Both are dequantized, so the sums are of bytes.
            v, weight = f"({self.codes(v)}.float() - {rng.randint(-1, 1)})", f"({self.codes(weight)}.float() * 2)"
        return f"F.conv{rank}d({v}.float(), {weight}, {settings})"

    def attention(self, v, x):
        rng, keys = self.rng, self.rng.choice((*_SIDES, 200))
        if x.dim() not in (2, 3, 4):
            raise ValueError
        q = f"({v}.float().sign()[{'None, ' * (4 - x.dim())}...])"
        k, values = (self.operand(f"[*{q}.shape[:2], {keys}, {q}.shape[3]]") + ".contiguous()" for _ in range(2))
        if rng.random() < 0.3:
            return f"({q} @ {k}.mT / 4).softmax(-1) @ {values}"
        mask = rng.choice(("None", "is_causal=True", "mask"))
        mask = f"{self.operand(f'[{q}.shape[2], {keys}]')} > 0" if mask == "mask" else mask
        return f"F.scaled_dot_product_attention({q}.contiguous(), {k}, {values}, {mask})"
