"""Complex arithmetic, as pairs of real values."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import agrees_on_calls, agrees_with_eager, compile_recorded


def draw(*shape, grad=False):
    return torch.randn(shape, dtype=torch.complex64, requires_grad=grad)


def test_a_rotation_between_real_tensors_calls_nothing():
    def fn(q, angles):
        turned = torch.view_as_complex(q.unflatten(-1, (-1, 2))) * torch.polar(torch.ones_like(angles), angles)
        return torch.view_as_real(turned).flatten(-2)

    record = agrees_with_eager(fn, torch.randn(3, 5, 64), torch.randn(5, 32))
    assert len(record.kernels) == len(record.graphs[0].fused.steps) == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_conjugate_views_in_arithmetic_products_and_gradients(dynamic):
    def fn(z, column, w):
        c = z.conj()
        return z + c, c / column, c.imag * 2, (c * z.flip(0)).sum(1), z.mH @ w, torch.add(z, c, alpha=1 - 2j)

    calls = [[draw(n, m, grad=True) for m in columns] for n, columns in ((5, (2, 1, 3)), (6, (19, 1, 7)))]
    called = agrees_on_calls(fn, calls, dynamic=dynamic).library_calls
    assert {name for name, _ in called} == {"restride.used_groups.default"}  # Which outputs have a gradient.


def test_conjugates_come_in_and_go_out_as_views():
    def fn(z):
        return z * 2, (z + 1).conj(), z.conj().t(), z.real

    agrees_on_calls(fn, [(draw(4, 9).conj(),), (draw(4, 9),)])
    assert compile_recorded(fn)[0](draw(4, 9))[1].is_conj()


def test_a_spectral_layer_leaves_only_its_transforms():
    def fn(x, weight):
        low = torch.einsum("bixy,ioxy->boxy", torch.fft.rfft2(x)[..., :3, :3], weight)
        return F.gelu(x + torch.fft.irfft2(F.pad(low, (0, 2, 0, 5)), s=(8, 8)))

    record = agrees_with_eager(fn, torch.randn(2, 6, 8, 8, requires_grad=True), draw(6, 6, 3, 3, grad=True))
    assert all("_fft_" in op for op, _ in record.library_calls)


def test_magnitudes_and_quotients_do_not_overflow():
    values = torch.tensor([0.0, 1e-30, -3.0, 1e30, math.inf, math.nan])
    z = torch.view_as_complex(torch.cartesian_prod(values, values))
    agrees_with_eager(lambda z, w: (z.abs(), z.angle(), w / w.flip(0), w / 0), z, z[[7, 8, 14, 15, 20, 21]])


@pytest.mark.parametrize("conjugated", [False, True])
def test_an_input_changes_only_after_its_old_value_is_read(conjugated):
    def fn(z):
        old = z * 3
        z.mul_(1j)
        return torch.fft.fft(old) + z

    agrees_with_eager(fn, draw(5, 8).conj() if conjugated else draw(5, 8))


def test_a_result_may_be_changed_in_place_under_autograd():
    z = draw(7, grad=True)
    compile_recorded(lambda z: z * 2j)[0](z).mul_(3).real.sum().backward()
    torch.testing.assert_close(z.grad, torch.full_like(z, -6j))


@pytest.mark.parametrize("dynamic", [False, True])
def test_gradients_through_complex_python_numbers(dynamic):
    def fn(z, x):
        return z * (1 + 2j), z / (0.1 - 3j), x * 2j, 2j - z, (1 + 1j) / z, z.add(z.flip(0), alpha=2 - 1j), z[0] * 0.1j

    agrees_with_eager(fn, draw(7, grad=True), torch.randn(7, requires_grad=True), dynamic=dynamic)


def test_verify_judges_complex_results():
    agrees_with_eager(lambda z: (z * z.conj()).exp() + 1, draw(4, 9), options={"verify": True})
