"""Layout-heavy subgraphs as real models write them."""

import torch
import torch.nn.functional as F


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


def rotate_half(x):
    half = x.shape[-1] // 2
    return torch.cat((-x[..., half:], x[..., :half]), dim=-1)


def pad_constant_relu(n):
    return lambda x: F.pad(F.relu(x), (1, 1, 1, 1)), (torch.randn(8 * n, 64, 56, 56),)


def pad_reflect(n):
    return lambda x: F.pad(x, (3, 3, 3, 3), mode="reflect"), (torch.randn(2 * n, 32, 128, 128),)


def pad_replicate_channels_last(n):
    x = channels_last(torch.randn(4 * n, 48, 96, 96))
    return lambda x: F.pad(x, (2, 2, 2, 2), mode="replicate") * 0.5, (x,)


def pad_circular_laplacian(n):
    def fn(u):
        p = F.pad(u, (1, 1, 1, 1), mode="circular")
        return u + 0.1 * (p[..., :-2, 1:-1] + p[..., 2:, 1:-1] + p[..., 1:-1, :-2] + p[..., 1:-1, 2:] - 4 * u)

    return fn, (torch.randn(n, 4, 768, 768),)


def pad_relative_shift(n):
    def fn(scores, content):
        b, h, q, k = scores.shape
        shifted = F.pad(scores, (1, 0)).view(b, h, k + 1, q)[:, :, 1:].view(b, h, q, k)
        return (content + shifted[..., :q]) * 0.125

    return fn, (torch.randn(4 * n, 8, 200, 399), torch.randn(4 * n, 8, 200, 200))


def pad_crop_to_broadcast(n):
    return lambda x, y: F.pad(x, (0, -31)) * y + 1, (torch.randn(4096 * n, 32), torch.randn(4096 * n, 512))


def resize_rope(n):
    def fn(q, cos, sin):
        q = q.view(len(q), 512, 16, 128).transpose(1, 2)
        return q * cos + rotate_half(q) * sin

    return fn, (torch.randn(2 * n, 512, 2048), torch.randn(512, 128), torch.randn(512, 128))


def resize_rope_interleaved_bf16(n):
    def fn(q, cos, sin):
        even, odd = q.float()[..., 0::2], q.float()[..., 1::2]
        return torch.stack((even * cos - odd * sin, even * sin + odd * cos), dim=-1).flatten(-2).to(q.dtype)

    return fn, (torch.randn(2 * n, 16, 512, 128).bfloat16(), torch.randn(512, 64), torch.randn(512, 64))


def resize_swiglu(n):
    def fn(x):
        gate, up = x.chunk(2, dim=-1)
        return F.silu(gate) * up

    return fn, (torch.randn(512 * n, 2 * 2816),)


def resize_focus(n):
    def fn(x):
        return torch.cat((x[..., ::2, ::2], x[..., 1::2, ::2], x[..., ::2, 1::2], x[..., 1::2, 1::2]), dim=1)

    return fn, (torch.randn(2 * n, 3, 640, 640),)


def resize_nearest_skip(n):
    def fn(x, skip):
        return torch.cat((F.interpolate(x, scale_factor=2.0), skip), dim=1)

    return fn, (torch.randn(2 * n, 128, 40, 40), torch.randn(2 * n, 64, 80, 80))


def resize_bilinear_add(n):
    def fn(x, lateral):
        return F.interpolate(x, size=lateral.shape[-2:], mode="bilinear", align_corners=False) + lateral

    return fn, (torch.randn(2 * n, 96, 50, 68), torch.randn(2 * n, 96, 100, 136))


def resize_letterbox_uint8(n):
    def fn(image, mean, std):
        x = F.interpolate(image.permute(0, 3, 1, 2).float(), size=(360, 640), mode="bilinear")
        return ((F.pad(x, (0, 0, 140, 140), value=114.0) / 255 - mean) / std).contiguous()

    image = torch.randint(0, 256, (2 * n, 720, 1280, 3), dtype=torch.uint8)
    return fn, (image, torch.rand(3, 1, 1), torch.rand(3, 1, 1) + 0.5)


def broadcast_batch_norm_nchw(n):
    def fn(x, mean, var, weight, bias):
        return F.relu(F.batch_norm(x, mean, var, weight, bias))

    return fn, (torch.randn(8 * n, 64, 56, 56), torch.randn(64), torch.rand(64) + 0.5, torch.randn(64), torch.randn(64))


def broadcast_gate_7x7(n):
    return lambda x, gate: x * torch.sigmoid(gate), (torch.randn(32 * n, 960, 7, 7), torch.randn(32 * n, 960, 1, 1))


def broadcast_three_channels(n):
    x = torch.randn(4 * n, 480, 640, 3)
    return lambda x, mean, std: (x - mean) / std, (x, torch.rand(3), torch.rand(3) + 0.5)


def broadcast_masked_softmax(n):
    def fn(scores, bias, mask):
        return torch.softmax((scores * 0.125 + bias).masked_fill(mask, float("-inf")), dim=-1)

    mask = torch.arange(256) >= torch.tensor([256, 200, 131, 77] * n).view(-1, 1, 1, 1)
    return fn, (torch.randn(4 * n, 12, 256, 256), torch.randn(12, 256, 256), mask)


def broadcast_box_iou(n):
    def fn(a, b):
        overlap = (torch.min(a[:, None, 2:], b[:, 2:]) - torch.max(a[:, None, :2], b[:, :2])).clamp(min=0)
        both = overlap[..., 0] * overlap[..., 1]
        area_a, area_b = ((t[:, 2] - t[:, 0]) * (t[:, 3] - t[:, 1]) for t in (a, b))
        return both / (area_a[:, None] + area_b - both)

    def boxes(count):
        corner = torch.rand(count, 2)
        return torch.cat((corner, corner + torch.rand(count, 2) + 0.1), dim=1)

    return fn, (boxes(1000 * n), boxes(1200))


def broadcast_requantize_int8(n):
    def fn(acc, multiplier, shift):
        scaled = (acc.long() * multiplier + (1 << (shift - 1))) >> shift
        return scaled.clamp(-128, 127).to(torch.int8)

    acc = torch.randint(-(2**15), 2**15, (8 * n, 64, 56, 56), dtype=torch.int32)
    return fn, (acc, torch.randint(2**29, 2**30, (64, 1, 1)), torch.tensor(38))


def transpose_2d(n):
    return lambda x: x.t().contiguous(), (torch.randn(2048 * n, 2048),)


def transpose_add_bf16(n):
    x, y = torch.randn(8 * n, 500, 770).bfloat16(), torch.randn(8 * n, 770, 500).bfloat16()
    return lambda x, y: x + y.transpose(1, 2), (x, y)


def transpose_image_uint8(n):
    image = torch.randint(0, 256, (8 * n, 384, 384, 3), dtype=torch.uint8)
    return lambda x: (x.permute(0, 3, 1, 2).float() / 255).contiguous(), (image,)


def transpose_5d(n):
    return lambda x: x.permute(4, 1, 0, 3, 2).contiguous(), (torch.randn(12 * n, 20, 24, 18, 28),)


def transpose_pixel_shuffle(n):
    return lambda x: F.pixel_shuffle(F.leaky_relu(x, 0.1), 2), (torch.randn(n, 128, 128, 128),)


def transpose_channel_shuffle(n):
    def fn(a, b):
        x = torch.cat((a, F.relu(b)), dim=1)
        batch, c, h, w = x.shape
        return x.view(batch, 2, c // 2, h, w).transpose(1, 2).reshape(batch, c, h, w)

    return fn, (torch.randn(32 * n, 116, 14, 14), torch.randn(32 * n, 116, 14, 14))


def transpose_swin_windows(n):
    def fn(x):
        x = torch.roll(F.pad(x, (0, 0, 0, 3, 0, 3)), shifts=(-3, -3), dims=(1, 2))
        return x.view(len(x), 9, 7, 9, 7, 96).permute(0, 1, 3, 2, 4, 5).reshape(-1, 49, 96)

    return fn, (torch.randn(4 * n, 60, 60, 96),)


def transpose_layer_norm_2d(n):
    def fn(x, weight, bias):
        return F.layer_norm(x.permute(0, 2, 3, 1), (96,), weight, bias).permute(0, 3, 1, 2).contiguous()

    return fn, (torch.randn(4 * n, 96, 56, 56), torch.randn(96), torch.randn(96))


def transpose_patchify(n):
    def fn(x):
        return x.view(len(x), 3, 16, 14, 16, 14).permute(0, 2, 4, 3, 5, 1).reshape(len(x), 256, 588)

    return fn, (torch.randn(8 * n, 3, 224, 224),)
