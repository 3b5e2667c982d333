"""The rest of torch around a compiled graph: transforms, modes, subclasses, odd tensors and options."""

import math
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import agrees_on_calls, agrees_with_eager, assert_values, compile_recorded
from torch._dynamo.exc import BackendCompilerFailed
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

from torch_backend._capture import capture, fallback


def block(x):
    return F.pad(x.sin(), (1, 2)).transpose(-1, -2).contiguous() * 2


def same_as_eager(fn, *args, **settings):
    """For arguments that cannot be copied by their storage."""
    compiled, record = compile_recorded(fn, **settings)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message="restride")
        assert_values(compiled(*args), fn(*args))
    return record


@pytest.mark.parametrize("dynamic", [None, True])
def test_float_arguments_follow_each_call(dynamic):
    def fn(x, scale, fill):
        return F.pad(x * scale + 1 / scale, (1, 1), value=fill), F.leaky_relu(x, fill), x.clamp(max=scale)

    x = torch.randn(3, 9)
    calls = [(x, scale, fill) for scale, fill in [(0.5, 1.5), (2.25, 1.5), (-3.0, 0.25)]]
    assert agrees_on_calls(fn, calls, dynamic=dynamic).kernels


def test_a_changing_float_does_not_recompile():
    x = torch.randn(9)
    record = agrees_on_calls(lambda x, k: x * k + k, [(x, k) for k in (0.1, 7.5, -2.0, 1e30)], dynamic=True)
    assert len(record.graphs) == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_overflows_between_fused_ops(dtype):
    def fn(x):
        return x * 4 / 8, (x + x) - x, x.sum() / 64, x.exp().log()

    x = torch.full((20,), torch.finfo(dtype).max / 1.5, dtype=dtype)
    assert all(result.isinf().all() for result in fn(x))
    agrees_with_eager(fn, x)


@torch.library.custom_op("restride_tests::sort_rows", mutates_args=())
def sort_rows(x: torch.Tensor) -> torch.Tensor:
    return x.sort().values.contiguous()


@torch.library.custom_op("restride_tests::count_up", mutates_args=("x",))
def count_up(x: torch.Tensor) -> None:
    x += torch.arange(x.shape[-1])


sort_rows.register_fake(lambda x: x.new_empty(x.shape))


def test_custom_op_runs_between_kernels():
    record = agrees_with_eager(lambda x: block(sort_rows(block(x))), torch.randn(4, 5), fused=False)
    assert len(record.kernels) == 2 and [op for op, _ in record.fallbacks] == ["restride_tests.sort_rows.default"]


def test_custom_op_that_mutates():
    def fn(x):
        y = x * 2
        count_up(y[1:])
        count_up(x)
        return block(y) + 1

    assert agrees_with_eager(fn, torch.randn(4, 5), fused=False).kernels


def test_graph_that_aot_autograd_cannot_trace():
    """The op has no derivative, which eager would mind only in a backward pass."""
    compiled, record = compile_recorded(lambda x: torch.igamma(x.exp(), x.exp()))
    x = torch.randn(5, requires_grad=True)
    with pytest.warns(UserWarning, match="running in eager"):
        assert_values(compiled(x), torch.igamma(x.exp(), x.exp()))
    ((what, reason),) = record.fallbacks
    assert what == "graph" and "AOTAutograd cannot trace it" in reason


TRANSFORMS = {
    "grad": torch.func.grad(lambda x: block(x).square().sum()),
    "vmap": torch.func.vmap(block),
    "jacrev": torch.func.jacrev(block),
    "jvp": lambda x: torch.func.jvp(block, (x,), (x.cos(),)),
    "grad of a resize": torch.func.grad(lambda x: F.interpolate(x, scale_factor=2.0).square().sum()),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transform_inside_compile(name):
    assert agrees_with_eager(lambda x: TRANSFORMS[name](x), torch.randn(2, 3, 4), fused=False).kernels


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    x = torch.randn(4, 6, requires_grad=True)
    compiled, record = compile_recorded(lambda x: checkpoint(block, x, use_reentrant=reentrant).tanh())
    compiled(x).sum().backward()
    assert_values(x.grad, torch.autograd.grad(block(x).tanh().sum(), x)[0])
    assert record.kernels and not record.fallbacks


def test_autocast_casts_fuse(never_generate):
    with torch.autocast("cpu"):
        record = agrees_with_eager(lambda x, w: block(block(x) @ w), torch.randn(8, 5), torch.randn(8, 4))
    assert len(record.kernels) == 3


def test_inference_mode():
    with torch.inference_mode():
        assert len(same_as_eager(block, torch.randn(4, 5)).kernels) == 1


def test_wrapper_subclass_is_unpacked():
    def fn(x):
        return block(x.add_(1))

    compiled, record = compile_recorded(fn)
    a, b = torch.randn(4, 5), torch.randn(4, 5)
    result = compiled(TwoTensor(a.clone(), b.clone()))
    assert_values((result.a, result.b), (fn(a), fn(b)))
    assert record.kernels


def test_plain_subclass_keeps_its_type():
    class Tagged(torch.Tensor):
        pass

    x = torch.randn(4, 5).as_subclass(Tagged)
    result = compile_recorded(block)[0](x)
    assert type(result) is Tagged
    assert_values(result, block(x))


@pytest.mark.parametrize("requires_grad", [False, True])
def test_negative_and_conjugate_views(requires_grad):
    z = torch.randn(4, 5, dtype=torch.complex64, requires_grad=requires_grad)
    assert same_as_eager(lambda x: (block(x), x.t().clone(), x[1:] + 1), z.conj().imag).kernels
    assert same_as_eager(lambda z: (block(z.conj().imag), block(z.imag), z.resolve_conj()), z.conj()).kernels


def test_complex_ops_leave_their_neighbours_fused():
    record = agrees_with_eager(lambda x: block(torch.fft.rfft(block(x)).sin().abs()), torch.randn(6, 8), fused=False)
    assert len(record.kernels) == 2 and record.fallbacks


def test_sparse_tensor_leaves_its_neighbours_fused():
    def fn(x, sparse):
        return block(torch.sparse.mm(sparse, block(x)))

    assert len(same_as_eager(fn, torch.randn(4, 5), torch.eye(8).to_sparse()).kernels) == 2


def test_meta_tensor_leaves_its_neighbours_fused():
    compiled, record = compile_recorded(lambda x, m: (block(x), block(m)))
    x = torch.randn(4, 5)
    real, meta = compiled(x, x.to("meta"))
    assert_values(real, block(x))
    assert meta.is_meta and meta.shape == real.shape and len(record.kernels) == 1


def test_sizes_that_depend_on_data():
    def fn(x):
        kept = x[x[:, 0] > 0]
        return F.pad(kept * 2, (1, 1, 1, 0)), kept.sum(0), (x > 0).nonzero().flip(0) + 1

    compiled, record = compile_recorded(fn, fullgraph=True)
    for count in (4, 0, 1, 9):
        x = -torch.rand(9, 5) - 1
        x[:count] *= -1
        assert_values(compiled(x), fn(x))
    assert len(record.graphs) == 1 and record.kernels
    assert {op for op, _ in record.fallbacks} <= {"aten.nonzero.default", "aten.index.Tensor"}


def test_item_as_a_size_and_as_a_value():
    def fn(x, count):
        n = count.item()
        torch._check(n >= 0)
        return torch.cat([x, torch.ones(n)]) * n + x.sum().item()

    compiled, record = compile_recorded(fn, fullgraph=True)
    for n in (3, 0, 1, 40):
        x = torch.randn(5)
        assert_values(compiled(x, torch.tensor(n)), fn(x, torch.tensor(n)))
    assert record.kernels and not record.fallbacks
    with pytest.raises(RuntimeError):
        compiled(x, torch.tensor(-1))


def test_cond():
    def fn(x):
        y = block(x)
        return block(torch.cond(x.sum() > 0, lambda y: y.cos(), lambda y: y * 3, (y,)))

    compiled, record = compile_recorded(fn, fullgraph=True)
    for x in (torch.rand(4, 5), -torch.rand(4, 5)):
        assert_values(compiled(x), block(block(x).cos() if x.sum() > 0 else block(x) * 3))
    assert record.kernels


def test_strict_names_the_op_that_would_run_in_eager():
    with pytest.raises(BackendCompilerFailed, match="strict is set.*sort_rows"):
        torch.compile(lambda x: sort_rows(x + 1), backend="restride", options={"strict": True})(torch.randn(4))


def test_strict_refuses_a_whole_graph_in_eager():
    compiled = torch.compile(lambda x: torch.igamma(x, x), backend="restride", options={"strict": True})
    with pytest.raises(BackendCompilerFailed, match="strict is set.*AOTAutograd cannot trace"):
        compiled(torch.rand(5, requires_grad=True))


def test_unknown_option_lists_the_known_ones():
    with pytest.raises(BackendCompilerFailed, match="unknown option 'fast'.*strict"):
        torch.compile(block, backend="restride", options={"fast": True})(torch.randn(4, 5))


@pytest.mark.parametrize("mode", ["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"])
def test_inductors_modes_are_accepted(mode):
    x = torch.randn(4, 5)
    assert_values(torch.compile(block, backend="restride", mode=mode)(x), block(x))


def warnings_of_two_graphs():
    """Training and inference must both give exactly eager's results."""
    x = torch.randn(4, 5, requires_grad=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = torch.compile(block, backend="restride")(x)
        assert torch.equal(result, block(x))
        assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (result, block(x))))
        assert torch.equal(torch.compile(lambda x: x * math.pi, backend="restride")(x.detach()), x * math.pi)
    return [str(warning.message) for warning in caught if str(warning.message).startswith("restride:")]


def test_no_compiler_gives_one_warning_and_eagers_results(monkeypatch, tmp_path):
    monkeypatch.setattr(fallback, "_warned", set())
    monkeypatch.setenv("CXX", str(tmp_path / "missing"))
    monkeypatch.setenv("RESTRIDE_CACHE_DIR", str(tmp_path / "cache"))
    (message,) = warnings_of_two_graphs()
    assert "install" in message.lower()


def test_a_bug_of_ours_gives_one_warning_and_eagers_results(monkeypatch):
    monkeypatch.setattr(fallback, "_warned", set())
    monkeypatch.setattr(capture, "compile_graph", lambda *_: 1 // 0)
    (message,) = warnings_of_two_graphs()
    assert "ZeroDivisionError" in message


def test_a_symbolic_output_makes_the_next_graph_symbolic():
    first, _ = compile_recorded(lambda x: x * 2, dynamic=True)
    outputs = [first(torch.randn(n, 7)) for n in (5, 9)]
    second, record = compile_recorded(lambda x: x + 1)
    for y in outputs:
        torch.testing.assert_close(second(y), y + 1)
    assert len(record.graphs) == 1


@pytest.mark.parametrize("inside", [torch.no_grad, torch.enable_grad, lambda: torch.autocast("cpu", enabled=False)])
@pytest.mark.parametrize("around", [torch.no_grad, torch.enable_grad, lambda: torch.autocast("cpu")])
def test_library_calls_see_the_modes_of_their_own_line(around, inside):
    def fn(x, w):
        with inside():
            return (x + 1) @ w

    compiled, _ = compile_recorded(fn, options={"strict": True})
    args = torch.randn(3, 4), torch.randn(4, 5, requires_grad=True)
    with around():
        got, expected = compiled(*args), fn(*args)
    torch.testing.assert_close(got, expected)
    assert got.requires_grad == expected.requires_grad


def _loop_with_gradient(x):
    return torch._higher_order_ops.while_loop(lambda n, x: n < 3, lambda n, x: (n + 1, x.sin()), (torch.tensor(0), x))[
        1
    ]


def _data_doubled(x):
    x.data *= 2
    return x + 1


@pytest.mark.parametrize("fn", [_loop_with_gradient, _data_doubled])
def test_a_whole_graph_in_eager_says_so_once(fn, monkeypatch):
    monkeypatch.setattr(fallback, "_warned", set())
    compiled, record = compile_recorded(fn)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for length in (4, 4, 5):
            compiled(torch.randn(2, length, requires_grad=True))
    said = [str(warning.message) for warning in caught if "restride" in str(warning.message)]
    reasons = {outcome.reason for outcome in record.outcomes if not outcome.compiled}
    assert len(said) == len(reasons) and all("test_capture.py" in text for text in said) and said


def test_floats_that_are_fixed_cost_no_second_trace_of_the_aten_graph():
    torch._dynamo.utils.counters.clear()
    norm = torch.nn.LayerNorm(6, eps=0.01, elementwise_affine=False)
    record = agrees_on_calls(lambda x, f: norm(x) * f, [(torch.randn(4, 6), f) for f in (0.5, 0.7)], dynamic=True)
    assert len(record.graphs) == torch._dynamo.utils.counters["aot_autograd"]["total"] == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_wrapper_is_skipped_only_where_it_has_nothing_to_do(dynamic):
    def skips(fn, *args):
        with mock.patch.object(capture, "without_wrapper", wraps=capture.without_wrapper) as without_wrapper:
            compile_recorded(fn, dynamic)[0](*args)
        return without_wrapper.called

    x = torch.randn(4, 5)
    assert skips(lambda x: (x.sin(), x.sum(0)), x)
    assert not any(skips(fn, x) for fn in (lambda x: x.sin_(), lambda x: (x[0], x + 1)))
    assert not skips(lambda x: x.sin(), TwoTensor(x, x + 1))
