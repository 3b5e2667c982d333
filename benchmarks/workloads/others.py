"""The same four families in other shapes and types, to show whether a gain on the main set carries over."""

import torch
import torch.nn.functional as F

from benchmarks.workloads.main import channels_last


def pixels(*shape):
    return torch.randint(0, 256, shape, dtype=torch.uint8)


def pad_same_fp16_channels_last(n):
    x = channels_last(torch.randn(4 * n, 40, 113, 113).half())
    return lambda x: F.pad(F.hardswish(x), (0, 1, 0, 1)), (x,)


def pad_volume_replicate(n):
    return lambda x: F.pad(x, (1,) * 6, mode="replicate"), (torch.randn(n, 12, 45, 61, 53),)


def pad_reflect_audio_frames(n):
    def fn(wave, window):
        return F.pad(wave, (200, 200), mode="reflect").unfold(-1, 400, 160) * window

    return fn, (torch.randn(6 * n, 160_000), torch.hann_window(400))


def pad_causal_taps_bf16(n):
    def fn(x, taps):
        p = F.pad(x.float(), (3, 0))
        return sum(p[..., k : k + x.shape[-1]] * taps[:, k, None] for k in range(4)).to(x.dtype)

    return fn, (torch.randn(2 * n, 1536, 777).bfloat16(), torch.randn(1536, 4))


def pad_crop_flip_uint8(n):
    return lambda x: F.pad(x, (0, 0, 4, 4, 4, 4))[:, 3:-5, 6:-2].flip(2), (pixels(24 * n, 250, 333, 3),)


def pad_heat_step_fp64(n):
    def fn(u):
        return u + 0.1 * (sum(u.roll(shift, axis) for axis in (1, 2, 3) for shift in (-1, 1)) - 6 * u)

    return fn, (torch.randn(n, 100, 100, 100, dtype=torch.float64),)


def pad_small_maps(n):
    return lambda x: F.pad(x, (1, 1, 1, 1), value=-1.0), (torch.randn(48 * n, 512, 7, 7),)


def resize_partial_rope_fp16(n):
    def fn(q, cos, sin):
        a, b, rest = q.split((16, 16, 48), dim=-1)
        return torch.cat((a * cos - b * sin, b * cos + a * sin, rest), dim=-1)

    return fn, (torch.randn(2 * n, 32, 600, 80).half(), torch.rand(600, 16).half(), torch.rand(600, 16).half())


def resize_geglu_bf16(n):
    def fn(x):
        value, gate = x.chunk(2, dim=-1)
        return value * F.gelu(gate)

    return fn, (torch.randn(1500 * n, 2560).bfloat16(),)


def resize_repeat_kv(n):
    def fn(past, new):
        return torch.cat((past, new), dim=2).repeat_interleave(4, dim=1)

    return fn, (torch.randn(2 * n, 4, 1023, 64), torch.randn(2 * n, 4, 1, 64))


def resize_patch_merging(n):
    def fn(x):
        return torch.cat([x[:, row::2, column::2] for column in (0, 1) for row in (0, 1)], dim=-1)

    return fn, (torch.randn(6 * n, 48, 48, 136),)


def resize_bilinear_channels_last(n):
    x = channels_last(torch.randn(2 * n, 72, 45, 61))
    return lambda x: F.interpolate(x, size=(97, 129), mode="bilinear", align_corners=True).relu(), (x,)


def resize_bicubic(n):
    return lambda x: F.interpolate(x, size=(384, 384), mode="bicubic").clamp(0, 1), (torch.rand(3 * n, 3, 500, 375),)


def resize_nearest_mask_uint8(n):
    return lambda x: F.interpolate(x, size=(900, 1300), mode="nearest-exact"), (pixels(4 * n, 1, 320, 480),)


def resize_haar_wavelet(n):
    def fn(x):
        a, b, c, d = (x[..., row::2, column::2] for column in (0, 1) for row in (0, 1))
        return torch.cat((a + b + c + d, a - b + c - d, a + b - c - d, a - b - c + d), dim=1) / 2

    return fn, (torch.randn(4 * n, 16, 160, 160),)


def broadcast_24_channels_fp16(n):
    x, scale, shift = channels_last(torch.randn(8 * n, 24, 112, 112)), torch.randn(24, 1, 1), torch.randn(24, 1, 1)
    return lambda x, scale, shift: F.silu(x * scale + shift), (x.half(), scale.half(), shift.half())


def broadcast_window_softmax(n):
    return lambda scores, bias: (scores + bias).softmax(-1), (torch.randn(128 * n, 4, 49, 49), torch.randn(4, 49, 49))


def broadcast_film_bf16(n):
    x, scale, shift = (torch.randn(4 * n, rows, 1152).bfloat16() for rows in (700, 1, 1))
    return lambda x, scale, shift: x * (1 + scale) + shift, (x, scale, shift)


def broadcast_bias_14x14(n):
    return lambda x, bias, skip: F.relu6(x + bias) + skip, (
        torch.randn(20 * n, 384, 14, 14),
        torch.randn(384, 1, 1),
        torch.randn(20 * n, 384, 14, 14),
    )


def broadcast_five_channels_fp64(n):
    x, low, high = torch.randn(250_000 * n, 5).double(), -torch.rand(5).double(), torch.rand(5).double()
    return lambda x, low, high: x.clamp(low, high), (x, low, high)


def broadcast_dequantize_groups(n):
    def fn(packed, scale):
        nibbles = torch.stack((packed & 15, packed >> 4), dim=-1).flatten(-2)
        return ((nibbles.to(scale.dtype) - 8) * scale).flatten(-2)

    return fn, (pixels(2048 * n, 16, 64), torch.rand(2048 * n, 16, 1).half())


def broadcast_pairwise_distance(n):
    return lambda a, b: (a[:, None] - b).square().sum(-1).sqrt(), (torch.randn(1300 * n, 3), torch.randn(1100, 3))


def broadcast_rms_norm_bf16(n):
    def fn(x, skip, weight):
        h = x.float() + skip
        return (h * torch.rsqrt(h.square().mean(-1, keepdim=True) + 1e-6) * weight).to(x.dtype)

    return fn, (torch.randn(900 * n, 2304).bfloat16(), torch.randn(900 * n, 2304).bfloat16(), torch.rand(2304))


def broadcast_causal_softmax(n):
    def fn(scores, slopes):
        position = torch.arange(scores.shape[-1], device=scores.device)
        distance = position - position[:, None]
        return (scores + slopes * distance).masked_fill(distance > 0, float("-inf")).softmax(-1)

    return fn, (torch.randn(3 * n, 10, 301, 301), torch.rand(10, 1, 1))


def transpose_odd_fp64(n):
    return lambda x: x.t().contiguous(), (torch.randn(1237 * n, 1031, dtype=torch.float64),)


def transpose_int8(n):
    return lambda x: x.t().contiguous(), (pixels(3000 * n, 4096).view(torch.int8),)


def transpose_to_channels_last_fp16(n):
    return lambda x: channels_last(x.half()), (torch.randn(6 * n, 80, 67, 67),)


def transpose_to_rgba_uint8(n):
    def fn(x):
        return (x.clamp(0, 1) * 255).to(torch.uint8).permute(0, 2, 3, 1).contiguous()

    return fn, (torch.rand(2 * n, 4, 540, 960),)


def transpose_split_heads(n):
    def fn(qkv, bias):
        q, k, v = (qkv + bias).unflatten(-1, (3, 12, 64)).permute(2, 0, 3, 1, 4)
        return (q * 0.125).contiguous(), k.transpose(-1, -2).contiguous(), v.contiguous()

    return fn, (torch.randn(5 * n, 197, 2304), torch.randn(2304))


def transpose_pixel_unshuffle_3(n):
    return lambda x: F.pixel_unshuffle(x, 3), (torch.randn(2 * n, 8, 363, 363),)


def transpose_tokens_layer_norm(n):
    def fn(x, weight, bias):
        return F.layer_norm(x.flatten(2).transpose(1, 2), (128,), weight, bias)

    return fn, (torch.randn(4 * n, 128, 56, 56), torch.randn(128), torch.randn(128))


def transpose_symmetrize(n):
    return lambda x: (x + x.transpose(1, 2)) / 2, (torch.randn(5 * n, 650, 650),)
