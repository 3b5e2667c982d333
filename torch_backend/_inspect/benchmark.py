"""Check a model's results under each backend, and time the backends in turns."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from torch_backend._inspect.loaded import contestant, has_codes, require_no_settings
from torch_backend._inspect.timing import Call, compile_apart, first_call, peak_bytes, race
from torch_backend._options import parse
from torch_backend._saved.model import SavedModel
from torch_backend.errors import VerificationError

# Limits on the norm of the difference over the norm of eager's result. A deep model amplifies rounding.
_TOLERANCE, _GRADIENT_TOLERANCE, _HALF_TOLERANCE = 1e-3, 5e-3, 5e-2
_TRACERS = ("eager", "aot_eager")
_Results = tuple[list[torch.Tensor], list[torch.Tensor]]  # Outputs and gradients.


@dataclass(frozen=True)
class Measurement:
    seconds: float  # Of one call: the median over the rounds.
    first_call_seconds: float  # Includes tracing and compiling, with the disk caches as they were.
    peak_bytes: int  # Allocated through torch during one call, above what was held before it.
    difference: float | None  # From eager, relative to the result's norm. None if it could not be checked.
    run: Call = field(repr=False, compare=False)  # One more such call, to profile it, say.


@dataclass(frozen=True)
class Comparison:
    measurements: Mapping[str, Measurement]  # By backend, with "eager" first.
    tracing_seconds: float  # The part of each first call that is Dynamo's and AOTAutograd's.
    notes: Sequence[str]

    def speedup(self, backend: str = "restride", over: str = "eager") -> float:
        return self.measurements[over].seconds / self.measurements[backend].seconds

    def __str__(self) -> str:
        lines = [f"{'':10}{'per call':>13}{'speed-up':>10}{'first call':>12}{'peak memory':>13}{'difference':>12}"]
        for name, row in self.measurements.items():
            difference = "unchecked" if row.difference is None else f"{row.difference:.0e}"
            lines.append(
                f"{name:10}{row.seconds * 1e3:10.3f} ms{self.speedup(name):9.2f}x{row.first_call_seconds:10.2f} s"
                f"{row.peak_bytes / 1e6:10.1f} MB{'' if name == 'eager' else difference:>12}".rstrip()
            )
        return "\n".join([*lines, *self.notes])

    __repr__ = __str__


def benchmark(
    model: Callable[..., Any],
    /,
    *args: Any,
    backends: Sequence[str] = ("inductor", "restride"),
    train: bool = False,
    dynamic: bool | None = None,
    options: Mapping[str, Any] | None = None,
    rounds: int = 9,
    **kwargs: Any,
) -> Comparison:
    """Check `model(*args, **kwargs)` against eager under each backend, then time them in turns. Print the result.

    With `train`, a call includes the backward pass; without it, calls run under `no_grad`. `options` are restride's,
    and if they turn on freezing, so is Inductor's. The arguments and a module's buffers are left as they were.
    Raises VerificationError if restride's results differ from eager's. A fault of Inductor's becomes a note, and
    so does the error that the option `precision` brings. For a model from `load`, eager is its exported graph.
    """
    if isinstance(backends, str) or rounds < 1:
        raise ValueError("`backends` must be a list of names, and `rounds` at least 1")
    ours = parse(None, options)
    if isinstance(model, SavedModel):
        require_no_settings(dynamic, options, train)

    def under(backend: str | None, chosen: dict[str, Any] | None = None) -> Callable[..., Any]:
        if isinstance(model, SavedModel):
            return contestant(model, backend or "eager")
        return compile_apart(model, backend=backend, dynamic=dynamic, options=chosen) if backend else model

    with _restoring_buffers(model) as restore:
        task = _Task(model, args, kwargs, train)

        def start(fn: Callable[..., Any]) -> tuple[Call, _Results, float]:
            restore()
            call = task.bind(fn)
            (outputs, gradients), seconds = first_call(call)
            return call, ([output.detach().clone() for output in outputs], gradients), seconds

        eager, expected, seconds = start(under(None))
        notes, limit = [], _HALF_TOLERANCE if has_codes(model) else _tolerance(expected, train)
        if not (checkable := bool(expected[0]) and _difference(start(under(None))[1], expected) <= limit):
            notes.append("Results are unchecked: eager returns no tensors, or others on each call (dropout, say).")
        entries: dict[str, tuple[Call, float, float | None]] = {"eager": (eager, seconds, None)}

        tracing = math.nan
        with contextlib.suppress(Exception):  # The first pays for imports, which would count against one backend.
            tracing = [start(under(name))[2] for name in _TRACERS][-1]

        for name in dict.fromkeys(name for name in backends if name != "eager"):
            try:
                with _settings_for(name, dict(options or {}), ours.freezing) as chosen:
                    call, results, seconds = start(under(name, chosen))
                is_narrow = name == "restride" and ours.precision != "float32" and not train
                difference = _difference(results, expected, is_narrow) if checkable else None
                if is_narrow and difference is not None and difference < math.inf:
                    notes.append(f"In {ours.precision}, restride's error is {difference:.2%} of the result's norm.")
                elif difference is not None and not difference <= limit:
                    advice = '; options={"verify": True} names the kernel' if name == "restride" else ""
                    raise VerificationError(f"{name} differs from eager by {difference:.1e} of the norm{advice}")
                entries[name] = call, seconds, difference
            except Exception as error:
                if name != "inductor":
                    raise
                notes.append(f"Inductor is left out: {str(error).strip().partition(chr(10))[0]}")

        times = race({name: entry[0] for name, entry in entries.items()}, rounds, slot=0.1)
        measurements = {
            name: Measurement(times[name], seconds, peak_bytes(call, task.device), difference, call)
            for name, (call, seconds, difference) in entries.items()
        }
    return Comparison(measurements, tracing, notes)


class _Task:
    """What is timed: a forward pass, and in training the gradients of the parameters and the arguments."""

    def __init__(self, model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], train: bool) -> None:
        self.arguments, self.train = (args, kwargs), train
        owner = _module_of(model)
        self.parameters = list(owner.parameters()) if owner is not None else []
        devices = [tensor.device for tensor in _tensors((self.arguments, self.parameters))]
        self.device = next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
        self.tangents: dict[torch.Size, torch.Tensor] = {}

    def bind(self, fn: Callable[..., Any]) -> Callable[[], _Results]:
        """`fn` on its own copy of the arguments, which keeps their strides and any memory that they share."""
        leaves = {id(tensor): tensor.detach() for tensor in _tensors(self.arguments)}
        copies = copy.deepcopy(leaves)
        for tensor in _tensors(self.arguments):
            copies[id(tensor)].requires_grad_(tensor.requires_grad)
        args, kwargs = copy.deepcopy(self.arguments, dict(copies))
        inputs = [tensor for tensor in (*self.parameters, *copies.values()) if tensor.requires_grad]

        def call() -> _Results:
            with torch.set_grad_enabled(self.train):
                outputs = _tensors(fn(*args, **kwargs))
                return outputs, self._gradients(outputs, inputs) if self.train else []

        return call

    def _gradients(self, outputs: list[torch.Tensor], inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        """Of the first output that has any: a loss, or the logits."""
        output = next((output for output in outputs if output.requires_grad), None)
        if output is None or not inputs:
            raise ValueError("train=True needs a module or an argument that requires grad, and an output that uses it")
        if output.shape not in self.tangents:
            self.tangents[output.shape] = torch.randn_like(output)
        return list(torch.autograd.grad(output, inputs, self.tangents[output.shape], allow_unused=True))


@contextlib.contextmanager
def _settings_for(backend: str, options: dict[str, Any], freezing: bool) -> Iterator[dict[str, Any] | None]:
    if backend == "inductor" and freezing:
        from torch._inductor import config

        with config.patch(freezing=True):  # Dynamo reads the global setting, and Inductor the option.
            yield {"freezing": True}
    else:
        yield options if backend == "restride" and options else None


@contextlib.contextmanager
def _restoring_buffers(model: Callable[..., Any]) -> Iterator[Callable[[], None]]:
    owner = _module_of(model)
    saved = [(buffer, buffer.clone()) for buffer in owner.buffers()] if owner is not None else []

    def restore() -> None:
        for buffer, original in saved:
            if not torch.equal(buffer, original):
                buffer.detach().copy_(original)

    try:
        yield restore
    finally:
        restore()


def _module_of(model: Callable[..., Any]) -> torch.nn.Module | None:
    owner = getattr(model, "__self__", model)
    return owner if isinstance(owner, torch.nn.Module) else None


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _tolerance(expected: _Results, train: bool) -> float:
    autocast = torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
    if autocast or any(tensor.dtype in (torch.float16, torch.bfloat16) for tensor in _tensors(expected)):
        return _HALF_TOLERANCE
    return _GRADIENT_TOLERANCE if train else _TOLERANCE


def _difference(got: _Results, expected: _Results, is_narrow: bool = False) -> float:
    """The worst over the outputs, and the gradients taken together: one that should be 0 is all rounding."""
    if len(got[0]) != len(expected[0]):
        return math.inf
    gradients = [
        (torch.zeros_like(b) if a is None else a, torch.zeros_like(a) if b is None else b)
        for a, b in zip(got[1], expected[1], strict=True)
        if a is not None or b is not None
    ]
    outputs = [[pair] for pair in zip(got[0], expected[0])]
    return max(_relative_norm(pairs, is_narrow) for pairs in (*outputs, gradients))


def _relative_norm(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]], is_narrow: bool) -> float:
    """Narrow layers may change whole numbers, such as an argmax. Their error is then the share that differ."""
    error = size = 0.0
    for got, expected in pairs:
        if (got.shape, got.dtype) != (expected.shape, expected.dtype):
            return math.inf
        got, expected = got.to_dense(), expected.to_dense()
        if is_narrow and not (got.is_floating_point() or got.is_complex()):
            return int((got != expected).sum()) / max(got.numel(), 1)
        rounds = got.isfinite() & expected.isfinite() & (got.is_floating_point() or got.is_complex())
        if not (rounds | (got == expected) | (got.isnan() & expected.isnan())).all():
            return math.inf
        wide = torch.promote_types(got.dtype, torch.float64)
        got, expected = got[rounds].to(wide), expected[rounds].to(wide)
        error, size = math.hypot(error, (got - expected).norm()), math.hypot(size, expected.norm())
    return error / size if size else math.inf if error else 0.0
