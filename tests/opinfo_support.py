"""PyTorch's OpInfo samples as calls, and the comparison of many calls with eager through one compile."""

import functools
import random
from dataclasses import dataclass

import torch
from support import compile_recorded, duplicate, layout, tensors_in
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_backend._lower.rules
from torch_backend._capture.autograd import FROM_TORCH
from torch_backend._ir.dtypes import NAMES

TOLERANCE = {torch.float64: 1e-7, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
TOLERANCE |= {torch.complex128: 1e-7, torch.complex64: 1e-4}

# An OpInfo is taken if it has the name of an op in the rule table. These reach the table under other names.
INDIRECT = (
    """
    __getitem__ __rsub__ __rmod__ __rpow__ __rdiv__ bfloat16 bool byte double float half int long contiguous chunk
    flatten reshape tile movedim diag isfinite isclose square softmax log_softmax nanmean take_along_dim zero_
    argsort msort cross linalg.cross special.entr native_batch_norm torch.ops.aten._safe_softmax.default
""".split()
    + [
        f"nn.functional.{name}"
        for name in """
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d avg_pool1d max_pool1d max_pool2d
    max_pool3d batch_norm group_norm instance_norm layer_norm rms_norm normalize cross_entropy nll_loss l1_loss kl_div
    logsigmoid prelu relu6 selu softsign tanhshrink upsample_bilinear upsample_nearest pad embedding_bag grid_sample
    """.split()
    ]
)
NAMESAKES = ("masked.", "linalg.norm", "norm.nuc", "linspace.tensor_overload", "nn.functional.silu.complex")


def name_of(op):
    return str(getattr(op, "overloadpacket", op)).split(".")[1]


@functools.cache
def every_info():
    """Importing the OpInfos freezes torch.backends' flags, which other tests may want to set."""
    frozen = torch.backends.flags_frozen()
    from torch.testing._internal.common_methods_invocations import op_db

    torch.backends.disable_global_flags.__globals__["__allow_nonbracketed_mutation_flag"] = not frozen
    return op_db


@functools.cache
def infos():
    names = set(map(name_of, (*torch_backend._lower.table.RULES, *FROM_TORCH)))
    return {
        info.full_name: info
        for info in every_info()
        if (info.name in INDIRECT or names & {info.name.split(".")[-1], info.aten_name})
        and not info.full_name.startswith(NAMESAKES)
        and dtypes_of(info)
    }


@functools.cache
def complex_infos():
    names = {*map(name_of, torch_backend._lower.table.COMPLEX_RULES), "conj", "real", "imag", "mH", "square", "matmul"}
    return {
        info.full_name: info
        for info in every_info()
        if info.name in names and not info.full_name.startswith(NAMESAKES) and complex_dtypes_of(info)
    }


def complex_dtypes_of(info):
    """Or for an op that makes complex numbers, the real ones."""
    makes = info.name in ("complex", "polar", "view_as_complex")
    wanted = (torch.float32, torch.float64) if makes else (torch.complex64, torch.complex128)
    return [dtype for dtype in wanted if dtype in info.supported_dtypes("cpu")]


def dtypes_of(info):
    return [dtype for dtype in NAMES if dtype in info.supported_dtypes("cpu")]


@dataclass
class Call:
    name: str
    op: object
    args: tuple
    kwargs: dict

    def __str__(self):
        def brief(x):
            return f"{x.dtype}{list(x.shape)}/{list(x.stride())}{' grad' * x.requires_grad}"

        return f"{self.name}{tree_map_only(torch.Tensor, brief, (self.args, self.kwargs))}"


def _cancels(info, sample):
    """Normalizing rows of one element has a gradient of 0, as the difference of two large terms.

    For p = 0.5 one has a reciprocal root, which in bfloat16 eager rounds once in whole vectors and twice in what is
    left over. test_reduction_rules.py compares this gradient on whole vectors.
    """
    if info.name != "nn.functional.normalize" or sample.input.dtype != torch.bfloat16:
        return False
    return sample.kwargs.get("p") == 0.5 and sample.input.shape[sample.kwargs["dim"]] == 1


def calls_of(info, dtype, gradients, count=None):
    """`count` samples, or all. Half of them, chosen by the op's name, are made non-contiguous."""
    chooser = random.Random(f"{info.full_name} {dtype}")
    gradients = gradients and info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    samples = list(info.sample_inputs("cpu", dtype, requires_grad=gradients and dtype in TOLERANCE))
    for sample in chooser.sample(samples, min(count or len(samples), len(samples))):
        if chooser.random() < 0.5 and "as_strided" not in info.name:
            sample = sample.noncontiguous()
        if _cancels(info, sample):
            sample.input = sample.input.detach()
        call = Call(info.full_name, info.op, (sample.input, *sample.args), sample.kwargs)
        dtypes = [x.dtype if isinstance(x, torch.Tensor) else x for x in tree_leaves((call.args, call.kwargs))]
        if dtype.is_complex or (
            all(x in NAMES for x in dtypes if isinstance(x, torch.dtype)) and complex not in map(type, dtypes)
        ):
            if _runs(call, _apply_all):
                yield call


def _apply_all(calls):
    """A view alone needs no kernel, so each result is also copied by one."""
    results = []
    for op, args, kwargs, is_view in calls:
        result = op(*args, **kwargs)
        results.append((result, tree_map_only(torch.Tensor, torch.clone, result)) if is_view else result)
    return results


def outcomes(calls, apply_all=_apply_all):
    """For each call: its results, its operands afterwards, and their gradients."""

    def operands(call):
        return duplicate((call.args, call.kwargs))

    def is_view(call):
        args, kwargs = operands(call)
        return any(x._is_view() for x in tensors_in(call.op(*args, **kwargs)))

    given = [(call.op, *operands(call), is_view(call)) for call in calls]
    results = apply_all(given)
    ends = [x for x in tensors_in(results) if x.requires_grad]
    if ends:
        generator = torch.Generator().manual_seed(0)
        torch.autograd.backward(
            ends,
            [torch.randn(x.shape, generator=generator, dtype=x.dtype if x.is_complex() else None).to(x) for x in ends],
        )
    return [
        (result, tensors_in(call), [torch.zeros_like(x) if x.grad is None else x.grad for x in tensors_in(call)])
        for result, call in zip(results, given)
    ]


def _assert_close(got, expected, coarsest):
    if not isinstance(expected, torch.Tensor):
        assert got == expected
        return
    tolerance = max(TOLERANCE[expected.dtype], coarsest) if expected.dtype in TOLERANCE else 0
    # Eager rounds to half precision within an op, so its error follows the largest value rather than each one.
    scale = expected.detach().nan_to_num(0, 0, 0).abs().max().item() if tolerance > 1e-3 and expected.numel() else 1
    torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance * max(scale, 1), equal_nan=True)


def _layout(x):
    return x.dtype, x.shape, layout(x)


def _compare(calls, declined, dynamic):
    fused, record = compile_recorded(_apply_all, dynamic, fullgraph=True)
    for call, got, expected in zip(calls, outcomes(calls, fused), outcomes(calls)):
        layouts = [list(map(_layout, tensors_in(result[0]))) for result in (got, expected)]
        assert layouts[0] == layouts[1], f"{layouts[0]}, but eager has {layouts[1]}"
        coarsest = max((TOLERANCE.get(x.dtype, 0) for x in tensors_in(expected)), default=0)
        if "empty" not in call.name:
            for ours, theirs in zip(tree_leaves(got), tree_leaves(expected), strict=True):
                _assert_close(ours, theirs, coarsest)
    left = [(op, reason) for op, reason in record.fallbacks if not declined.search(f"{op}: {reason}")]
    assert not left, f"not fused: {left}"


def _runs(call, apply_all):
    try:
        outcomes([call], apply_all)
    except Exception:
        return False
    return True


def faults_in(calls, declined, dynamic=False):
    """A line for each call that differs from eager, or is not fused for a reason that `declined` does not match."""
    try:
        _compare(calls, declined, dynamic)
    except Exception as error:
        fault = f"{type(error).__name__}: {' '.join(str(error).split())[:1500]}"
    else:
        return []
    if len(calls) == 1:
        torch._dynamo.reset()  # What torch cannot trace never reaches a backend.
        traced = torch.compile(_apply_all, backend="aot_eager", fullgraph=True, dynamic=dynamic)
        return [f"{calls[0]}: {fault}"] if _runs(calls[0], traced) else []
    half = len(calls) // 2
    return faults_in(calls[:half], declined, dynamic) + faults_in(calls[half:], declined, dynamic)
