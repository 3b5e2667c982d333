"""Products with the layout work around them. Weights are arguments, and so are live. Sizes do not follow the scale."""

import torch
import torch.nn.functional as F


def _weight(*shape, dtype=torch.float32):
    return (torch.randn(shape) / torch.Size(shape[1:]).numel() ** 0.5).to(dtype)


def _mlp(rows, width, dtype=torch.float32):
    def fn(x, up, bias, down):
        return x + F.linear(F.gelu(F.linear(F.layer_norm(x, x.shape[-1:]), up, bias)), down)

    up, down = _weight(4 * width, width, dtype=dtype), _weight(width, 4 * width, dtype=dtype)
    return fn, (torch.randn(rows, width).to(dtype), up, torch.randn(4 * width).to(dtype), down)


def product_mlp_197_rows(scale):
    return _mlp(197, 384)


def product_mlp_19_rows(scale):
    return _mlp(19, 768)


def product_mlp_tall(scale):
    return _mlp(3136, 96)


def product_mlp_bf16(scale):
    return _mlp(64, 768, torch.bfloat16)


def product_swiglu_4_rows(scale):
    def fn(x, gate, up, down):
        return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)

    return fn, (torch.randn(4, 1024), _weight(2816, 1024), _weight(2816, 1024), _weight(1024, 2816))


def product_int8_weights(scale):
    def fn(x, weight, scale):
        return F.linear(x, weight.to(x.dtype)) * scale

    return fn, (torch.randn(4, 2048), torch.randint(-127, 128, (5632, 2048), dtype=torch.int8), torch.rand(5632) / 4000)


def product_int4_groups(scale):
    def fn(x, nibbles, scale):
        weight = torch.stack((nibbles & 15, nibbles >> 4), -1).view(5632, 64, 32).to(x.dtype) - 8
        return F.linear(x, (weight * scale).view(5632, 2048))

    return fn, (
        torch.randn(3, 2048),
        torch.randint(256, (5632, 1024), dtype=torch.uint8),
        torch.rand(5632, 64, 1) / 200,
    )


def product_attention_block(scale):
    def fn(x, qkv, out):
        q, k, v = F.linear(x, qkv).view(2, 128, 3, 6, 64).permute(2, 0, 3, 1, 4)
        return x + F.linear(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2), out)

    return fn, (torch.randn(2, 128, 384), _weight(1152, 384), _weight(384, 384))


def product_attention_written_out(scale):
    def fn(q, k, v, bias):
        return ((q @ k.transpose(-1, -2) * 0.17 + bias).softmax(-1) @ v).transpose(1, 2).flatten(2)

    return fn, (*(torch.randn(64, 3, 49, 32) for _ in range(3)), torch.randn(3, 49, 49))


def product_attention_causal_grouped(scale):
    def fn(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    return fn, (torch.randn(1, 9, 700, 64), torch.randn(1, 3, 700, 64), torch.randn(1, 3, 700, 64))


def product_residual_block(scale):
    def fn(x, first, second, scale, shift):
        y = F.relu(F.conv2d(x, first, padding=1) * scale + shift)
        return F.relu(x + F.conv2d(y, second, padding=1))

    weights = _weight(64, 64, 3, 3), _weight(64, 64, 3, 3)
    return fn, (torch.randn(2, 64, 56, 56), *weights, torch.rand(64, 1, 1), torch.randn(64, 1, 1))


def product_decoder_step(scale):
    def fn(low, skip, weight):
        x = torch.cat((skip, F.interpolate(low, scale_factor=2.0)), 1)
        return F.silu(F.conv2d(F.pad(x, (1, 1, 1, 1), mode="reflect"), weight))

    return fn, (torch.randn(1, 64, 64, 64), torch.randn(1, 32, 128, 128), _weight(32, 96, 3, 3))


def product_stem(scale):
    def fn(photo, weight):
        x = photo.permute(0, 3, 1, 2).float() / 255 - 0.5
        return F.max_pool2d(F.relu(F.conv2d(x, weight, stride=2, padding=3)), 3, 2, 1)

    return fn, (torch.randint(256, (2, 224, 224, 3), dtype=torch.uint8), _weight(64, 3, 7, 7))


def product_inverted_bottleneck(scale):
    def fn(x, widen, depthwise, narrow):
        y = F.relu6(F.conv2d(F.relu6(F.conv2d(x, widen)), depthwise, padding=2, groups=240))
        return x + F.conv2d(y, narrow)

    return fn, (torch.randn(2, 40, 28, 28), _weight(240, 40, 1, 1), _weight(240, 1, 5, 5), _weight(40, 240, 1, 1))


def product_causal_conv1d(scale):
    def fn(x, weight):
        value, gate = F.conv1d(F.pad(x, (8, 0)), weight, dilation=4).chunk(2, 1)
        return x + value.tanh() * gate.sigmoid()

    return fn, (torch.randn(2, 64, 4001), _weight(128, 64, 3))


def product_einsum(scale):
    def fn(a, b):
        return torch.einsum("aebf,fdec->abcd", a, b)

    return fn, (torch.randn(24, 20, 24, 20), torch.randn(20, 24, 20, 24) / 20)
