"""Small forms of everyday jobs, for every target."""

import torch
import torch.nn.functional as F


def graph_attention():
    def fn(x, key, source, target):
        score = key[source] + key[target]
        top = torch.full_like(key, -torch.inf).scatter_reduce(0, target[:, None].expand_as(score), score, "amax")
        return torch.zeros_like(x).index_add(0, target, x[source] * (score - top[target]).exp()[..., None])

    return fn, [(torch.randn(9, 3, 20), torch.randn(9, 3), *torch.randint(9, (2, 700)).unbind())]


def scatters_of_every_width():
    def fn(index, *sources):
        return [x[:4].scatter_reduce(0, index, x, how) for x in sources for how in ("sum", "amin")]

    dtypes = torch.float64, torch.bfloat16, torch.int64, torch.int8
    return fn, [(torch.randint(4, (40,)), *(torch.randint(-3, 4, (40,)).to(dtype) for dtype in dtypes))]


def bags_with_their_gradient():
    def fn(table, ids, offsets):
        return F.embedding_bag(ids, table, offsets, mode="mean")

    return fn, [(torch.randn(7, 10, requires_grad=True), torch.randint(7, (12,)), torch.tensor([0, 0, 5, 6]))]


def routing_and_sorting():
    def fn(x):
        return x.softmax(-1).topk(2), x.round().sort(stable=True, descending=True)

    return fn, [(torch.randn(11, 20),)]


def photo_to_warped_crop():
    def fn(photo, theta):
        x = F.interpolate(photo.float(), (12, 14), mode="bicubic", antialias=True)[..., 2:10, 3:11] / 255
        return F.grid_sample(x, F.affine_grid(theta, x.shape, False), padding_mode="reflection", align_corners=False)

    return fn, [(torch.randint(256, (2, 30, 41, 3), dtype=torch.uint8).permute(0, 3, 1, 2), torch.randn(2, 2, 3))]


def complex_rotation():
    def fn(z, angles):
        return (z.conj() * torch.polar(torch.ones_like(angles), angles) + 1j).abs(), z.t() / 2j

    return fn, [(torch.randn(5, 19, dtype=torch.complex64), torch.randn(19))]


def a_loop_that_updates_lists():
    def fn(a, b):
        def step(i, a, b):
            return i + 1, *torch._foreach_lerp([a, b], [a.flip(0), b.sin()], 0.3)

        return torch.while_loop(lambda i, a, b: i < 3, step, (a.new_zeros((), dtype=torch.int64), a, b))

    return fn, [(torch.randn(5, 7), torch.randn(33))]
