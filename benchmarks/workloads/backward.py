"""Forward plus backward."""

import torch
import torch.nn.functional as F

from benchmarks.workloads.main import rotate_half


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def resize_bilinear(n):
    return lambda x: F.interpolate(x, scale_factor=2.0, mode="bilinear"), (leaf(2 * n, 64, 56, 56),)


def pad_reflect(n):
    return lambda x: F.pad(x, (3, 3, 3, 3), mode="reflect"), (leaf(2 * n, 32, 128, 128),)


def resize_max_pool(n):
    return lambda x: F.max_pool2d(x, 3, stride=2, padding=1), (leaf(2 * n, 64, 112, 112),)


def resize_rope(n):
    def fn(q, cos, sin):
        q = q.unflatten(-1, (16, 128)).transpose(1, 2)
        return q * cos + rotate_half(q) * sin

    return fn, (leaf(2 * n, 512, 2048), torch.randn(512, 128), torch.randn(512, 128))


def broadcast_layer_norm(n):
    return lambda x, weight, bias: F.layer_norm(x, (768,), weight, bias), (leaf(8 * n, 256, 768), leaf(768), leaf(768))
