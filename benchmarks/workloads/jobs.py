"""Everyday jobs that reach beyond layout ops and products. Their sizes do not follow the scale."""

import torch
import torch.nn.functional as F


def _edges(nodes, edges):
    return torch.randint(nodes, (edges,)), torch.randint(nodes, (edges,))


def job_graph_convolution(scale):
    def fn(x, source, target):
        degree = x.new_zeros(len(x)).index_add(0, target, x.new_ones(len(target))).clamp(min=1).rsqrt()
        messages = x[source] * (degree[source] * degree[target])[:, None]
        return torch.zeros_like(x).index_add(0, target, messages).relu()

    return fn, (torch.randn(10_000, 64), *_edges(10_000, 100_000))


def job_graph_attention(scale):
    def fn(x, key, source, target):
        score = F.leaky_relu(key[source] + key[target], 0.2)
        top = torch.full_like(key, -torch.inf).scatter_reduce(0, target[:, None].expand_as(score), score, "amax")
        weight = (score - top[target]).exp()
        weight = weight / torch.zeros_like(key).index_add(0, target, weight)[target]
        return torch.zeros_like(x).index_add(0, target, x[source] * weight[..., None])

    return fn, (torch.randn(5_000, 4, 16), torch.randn(5_000, 4), *_edges(5_000, 60_000))


def job_embedding_bags(scale):
    def fn(tables, ids, offsets, dense):
        pooled = [F.embedding_bag(ids[i], tables[i], offsets, mode="mean") for i in range(8)]
        return torch.cat((dense, *pooled), 1).relu()

    return fn, (
        torch.randn(8, 20_000, 32),
        torch.randint(20_000, (8, 5_120)),
        torch.arange(0, 5_120, 10),
        torch.randn(512, 32),
    )


def job_expert_routing(scale):
    def fn(logits):
        weights, experts = logits.softmax(-1).topk(2)
        load = torch.zeros_like(logits).scatter_add(1, experts, weights).mean(0)
        return weights / weights.sum(-1, keepdim=True), experts, load

    return fn, (torch.randn(8_192, 16),)


def job_nucleus_filter(scale):
    def fn(logits):
        top, tokens = (logits / 0.7).topk(50)
        chance = top.softmax(-1)
        return chance.masked_fill(chance.cumsum(-1) - chance > 0.9, 0), tokens

    return fn, (torch.randn(4, 49_152),)


def job_photo_preprocessing(scale):
    def fn(photo, mean, deviation):
        x = F.interpolate(photo.permute(0, 3, 1, 2).float(), size=(256, 341), mode="bilinear", antialias=True)
        return (x[..., 16:240, 58:282] / 255 - mean) / deviation

    return fn, (torch.randint(256, (4, 480, 640, 3), dtype=torch.uint8), torch.rand(3, 1, 1), torch.rand(3, 1, 1) + 0.5)


def job_affine_warp(scale):
    def fn(x, theta):
        grid = F.affine_grid(theta, x.shape, align_corners=False)
        return (F.grid_sample(x, grid, padding_mode="reflection", align_corners=False) * 1.2 - 0.1).clamp(0, 1)

    return fn, (torch.rand(8, 3, 224, 224), torch.eye(2, 3) + torch.randn(8, 2, 3) / 10)


def job_complex_rotary(scale):
    def fn(q, angles):
        turn = torch.polar(torch.ones_like(angles), angles)
        rotated = torch.view_as_complex(q.unflatten(-1, (-1, 2))) * turn[:, None]
        return torch.view_as_real(rotated).flatten(3).transpose(1, 2).contiguous()

    return fn, (torch.randn(2, 512, 16, 64), torch.randn(512, 32))


def job_spectral_filter(scale):
    def fn(x, weight):
        spectrum = torch.fft.rfft2(x)
        low = torch.einsum("bixy,ioxy->boxy", spectrum[..., :12, :12], torch.view_as_complex(weight))
        return F.gelu(x + torch.fft.irfft2(F.pad(low, (0, 21, 0, 52)), s=(64, 64)))

    return fn, (torch.randn(8, 32, 64, 64), torch.randn(32, 32, 12, 12, 2) / 32)


def job_log_spectrum(scale):
    def fn(wave, window):
        power = torch.stft(wave, 400, 160, window=window, return_complex=True).abs() ** 2
        return (power + 1).log10().transpose(1, 2).contiguous()

    return fn, (torch.randn(4, 160_000), torch.hann_window(400))


def job_adam_on_lists(scale):
    def fn(*tensors):
        weights, grads, means, squares = (list(tensors[i::4]) for i in range(4))
        means = torch._foreach_lerp(means, grads, 0.1)
        squares = torch._foreach_addcmul(torch._foreach_mul(squares, 0.999), grads, grads, 0.001)
        roots = torch._foreach_add(torch._foreach_sqrt(squares), 1e-8)
        return torch._foreach_addcdiv(weights, means, roots, -1e-3), means, squares

    shapes = [(384, 384), (384,), (1536, 384), (1536,), (384,)] * 4
    return fn, [torch.rand(shape) for shape in shapes for _ in range(4)]


def job_iterate_until_done(scale):
    def fn(x):
        def step(i, u):
            edge = F.pad(u, (1, 1, 1, 1), mode="circular")
            return i + 1, (edge[..., 2:, 1:-1] + edge[..., :-2, 1:-1] + edge[..., 1:-1, 2:] + edge[..., 1:-1, :-2]) / 4

        return torch.while_loop(lambda i, u: i < 10, step, (torch.tensor(0), x))[1]

    return fn, (torch.randn(1, 2, 384, 384),)
