"""Ways in which fusing tensor compilers have gone wrong for their users.

Each public function builds one case and returns (fn, calls) or (fn, calls, options).
The argument tuples in `calls` are passed, in order, to one compiled `fn`.
Small numeric faults are magnified, so ordinary tolerances are enough to see them.
"""

import torch
import torch.nn.functional as F

# ---- pad


def pad_of_unit_extent_uses_fill():
    """Padding a dimension of length one writes the fill, not the lone element."""

    def fn(x):
        return F.pad(x + 1, (3, 2), value=-4.0)

    return fn, [(torch.randn(1),), (torch.randn(5, 1),), (torch.randn(1, 1, 1),)]


def crop_to_one_then_broadcast():
    """A dimension cropped to length one by a negative pad broadcasts afterwards."""

    def fn(x, y):
        z = F.pad(x, (-2, -1)) - y
        return z, z.amin(-1)

    return fn, [(torch.randn(3, 4), torch.randn(3, 7))]


def crop_feeding_matmul():
    """A negative pad between a computed tensor and a matmul only drops columns."""

    def fn(x, w):
        h = x - x.mean(1, keepdim=True)
        return F.pad(h, (0, -5, 0, 0)) @ w

    return fn, [(torch.randn(4, 12), torch.randn(7, 3))]


def pad_fill_takes_tensor_dtype():
    """Fills that are huge, NaN or of another Python type arrive in the tensor's dtype."""

    def fn(d, f, i):
        return (
            F.pad(d, (1, 0), value=-2.5e200),
            F.pad(f, (0, 2), value=float("nan")),
            F.pad(f, (2, 0), value=3),
            F.pad(i, (1, 1), value=float(2**40)) + 1,
        )

    return fn, [(torch.randn(2, 3, dtype=torch.float64), torch.randn(2, 9), torch.arange(5))]


def circular_pad_one_sided():
    """Circular padding is right when one side is zero and the axes differ."""

    def fn(x):
        return F.pad(x * 2, (2, 0, 0, 3), mode="circular")

    return fn, [(torch.randn(2, 2, 3, 7),)]


# ---- slice / cat


def cat_skips_rank_one_empty():
    """A shape-(0,) operand is ignored by cat, even as first operand with a negative dim."""

    def fn(past, new):
        return torch.cat((past, new + 1), -3)

    return fn, [(torch.empty(0), torch.randn(2, 0, 3, 5)), (torch.empty(0), torch.randn(2, 4, 3, 5))]


def cat_of_own_slice_with_negative_end():
    """Appending a negative-ended slice of a cat to that cat gives the full length."""

    def fn(a, b):
        both = torch.cat((a, b), 1)
        return torch.cat((both, both[:, :-2]), 1)

    return fn, [(torch.randn(3, 4, 2), torch.randn(3, 5, 2))]


# ---- interpolate


def nearest_with_unchanged_extent():
    """Nearest resize matches eager when a fractional scale leaves one extent as it was."""

    def fn(x):
        return F.interpolate(x, scale_factor=(1.2, 1.75), mode="nearest")

    return fn, [(torch.randn(1, 2, 4, 8),)]


def bilinear_down_to_one_pixel():
    """An output extent of one samples the right place for both align_corners settings."""

    def fn(x):
        return (
            F.interpolate(x, size=(1, 1), mode="bilinear", align_corners=False),
            F.interpolate(x, size=(1, 4), mode="bilinear", align_corners=True),
        )

    return fn, [(torch.randn(2, 3, 6, 9),)]


# ---- roll / flip / unfold / as_strided / pixel_shuffle


def roll_negative_and_oversized_dynamic():
    """Negative shifts, and shifts longer than a symbolic extent, wrap with a floored modulo."""

    def fn(x):
        return x.roll(-3, -1) + 2 * x.roll(17, -1) + 4 * x.roll(-11, 0)

    return fn, [(torch.randn(4, 7),), (torch.randn(6, 2),), (torch.randn(3, 19),)], {"dynamic": True}


def as_strided_sees_eager_layout():
    """as_strided on an intermediate reads it in the memory order eager would give it."""

    def fn(x):
        return x.roll(1, 0).as_strided((6, 4), (7, 2), 3), x.roll(2, 1).as_strided((8,), (5,)) * 2

    return fn, [(torch.randn(2, 3, 4, 3).contiguous(memory_format=torch.channels_last),)]


# ---- broadcast / expand


def zero_dim_accepts_dim_arguments():
    """flip and mean take dim 0 or -1 on a 0-d tensor, and the result still broadcasts."""

    def fn(x, s):
        return x * s.flip(-1) + x.amax().mean(0)

    return fn, [(torch.randn(3, 5), torch.randn(()))]


def cat_along_expanded_dim():
    """cat along a stride-0 dimension takes its logical length."""

    def fn(col, y):
        return torch.cat((col.expand(-1, 3), y, col), 1).tanh()

    return fn, [(torch.randn(4, 1), torch.randn(4, 6)), (torch.randn(4, 1), torch.randn(4, 1).expand(4, 6))]


# ---- transposes / output layout


def edge_pads_keep_channels_last():
    """Reflect and replicate pads of a channels_last image have eager's strides."""

    def fn(x):
        return F.pad(x, (3, 0, 1, 1), mode="reflect"), F.pad(x, (0, 2, 2, 1), mode="replicate")

    return fn, [(torch.randn(2, 4, 3, 6).contiguous(memory_format=torch.channels_last),)]


def flat_argmax_after_transpose():
    """A whole-tensor argmax counts positions in logical order, not memory order."""

    def fn(x):
        return (x.transpose(0, 1) * 3).argmax()

    x = torch.rand(3, 7)
    x[1, 4] = 9.0
    return fn, [(x,)]


# ---- mutation / aliasing


def in_place_shift_through_clone():
    """A clone that protects an overlapping in-place shift is not optimised away."""

    def fn(buf, head):
        buf[2:] = buf[:-2].clone()
        return buf.sum(0) + head

    return fn, [(torch.randn(9, 5), torch.randn(5))]


def identity_ops_return_fresh_memory():
    """A zero-width pad and a multiplication by one do not hand back their input."""

    def fn(x, y, z):
        return F.pad(x, (0, 0, 0, 0)), y * 1.0, z * torch.ones_like(z)

    return fn, [(torch.randn(3, 4), torch.randn(6), torch.randn(2, 5))]


# ---- dynamic shapes


def pad_to_multiple_dynamic():
    """A pad width of (-n) mod 8 is right for every n, including when it is zero."""

    def fn(x):
        padded = F.pad(x, (0, -x.shape[1] % 8), value=1.0)
        return padded.unflatten(1, (-1, 8)).sum(2)

    return fn, [(torch.randn(3, n),) for n in (13, 24, 18, 5)], {"dynamic": True}


def slice_step_is_symbolic():
    """A slice step passed as an integer argument follows each call's value."""

    def fn(x, step):
        return x[:, 1::step] - 1

    return fn, [(torch.randn(2, 11), 3), (torch.randn(2, 14), 4), (torch.randn(2, 9), 20)], {"dynamic": True}


# ---- integers


def floor_divide_extremes():
    """Integer floor division rounds down, and the lowest value over -1 does not kill the process."""

    def fn(a, b):
        return torch.div(a, b, rounding_mode="floor")

    low = torch.iinfo(torch.int32).min
    a = torch.tensor([-9, 9, -9, low, 0, low], dtype=torch.int32)
    b = torch.tensor([4, -4, -4, 7, -3, -1], dtype=torch.int32)
    return fn, [(a, b)]


def uint8_wraps_before_widening():
    """uint8 intermediates wrap at eight bits before a cat and a widening sum use them."""

    def fn(x):
        t = x.abs().neg()
        return torch.cat((t, t)).sum(), (x * 3).to(torch.int32)

    return fn, [(torch.tensor([130, 7, 255], dtype=torch.uint8),)]


# ---- NaN / inf / signed zero / rounding


def neutral_constants_keep_ieee_rules():
    """Multiplying by 0 keeps NaN from NaN and inf; adding 0 turns -0.0 into +0.0."""

    def fn(x):
        return F.pad(x * 0, (1, 1), value=2.0), (x + 0).reciprocal()

    return fn, [(torch.tensor([float("inf"), -0.0, float("nan"), 1.5, float("-inf"), 0.0]),)]


def float_floor_divide_just_below_integer():
    """Float floor division is not floor(a / b) when the quotient rounds up to an integer."""

    def fn(x, width):
        return x // width

    return fn, [(torch.arange(1.0, 20.0), torch.full((19,), 0.1))]


def explicit_half_cast_rounds():
    """A cast to float16 and back really rounds, and overflows to inf."""

    def fn(x):
        back = x.half().float()
        return F.pad((back - x) * 4096, (1, 0))

    x = torch.randn(2, 21)
    x[0, 3] = 1e5
    return fn, [(x,)]


# ---- reductions


def reduce_dim_cropped_to_nothing():
    """Reductions over a dimension cropped to length zero give their identities (NaN for mean)."""

    def fn(x):
        e = F.pad(x, (-1, -3))
        return e.sum(1), e.prod(1), e.mean(1), (e > 0).all(1), (e > 0).any(1)

    return fn, [(torch.randn(3, 4),)]


def padded_transposed_reduction_tail():
    """A reduction over padded, transposed operands stays in bounds when extents are not a vector multiple."""

    def fn(x):
        g = F.gelu(x)
        left = F.pad(g, (0, 0, 0, 0, 0, 15), value=0.25)
        right = F.pad(g.permute(3, 2, 1, 0), (0, 0, 0, 15), value=-1.0)
        return left @ right

    return fn, [(torch.randn(1, 4, 19, 19).contiguous(memory_format=torch.channels_last),)]


# ---- backward


def reflect_pad_with_crop_backward():
    """Gradients are right when a reflect pad crops one side and grows the others."""

    def fn(x, w):
        return F.pad(x, (-2, 1, 3, 4), mode="reflect") * w

    return fn, [(torch.randn(2, 2, 5, 6, requires_grad=True), torch.randn(12, 5))], {"grad": True}
