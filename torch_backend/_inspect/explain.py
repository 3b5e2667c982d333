"""Compile and call a function once, apart from the user's own compilations, and note what happens."""

import contextlib
import dataclasses
import inspect
import os
import re
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._C._dynamo import eval_frame as frames
from torch._dynamo import convert_frame, eval_frame, pgo, utils
from torch._functorch import config as autograd_config
from torch.utils._pytree import tree_leaves

from torch_backend._capture.autograd import traced_facts
from torch_backend._capture.capture import Outcome, capture
from torch_backend._capture.recompile_limit import exempt
from torch_backend._inspect.compiled_parts import ModuleCall
from torch_backend._inspect.loaded import explain_loaded, require_no_settings
from torch_backend._inspect.report.facts import GraphBreak, Timing, describe
from torch_backend._inspect.report.report import Report
from torch_backend._inspect.report.timer import Timer
from torch_backend._inspect.timing import compile_apart
from torch_backend._observe.lines import users_line
from torch_backend._options import parse
from torch_backend._saved.model import SavedModel

_RECOMPILES = 256  # The user's own entries in Dynamo's caches must not use up our turn.
_OLD_QUANTIZED_MODULES = tuple(
    os.path.join(os.path.dirname(torch.__file__), "ao", "nn", *folders, "quantized", "")
    for folders in ((), ("intrinsic",), ("sparse",))
)
_OLD_QUANTIZATION = (
    "Dynamo cannot trace the quantized modules of torch.ao",
    'compile the float model with options={"precision": "int8"}, or quantize it with torchao',
)


def explain(
    fn: Callable[..., Any],
    /,
    *args: Any,
    dynamic: bool | None = None,
    options: Mapping[str, Any] | None = None,
    timed: bool = False,
    **kwargs: Any,
) -> Report:
    """Call `fn(*args, **kwargs)` once through restride, and report its kernels, fallbacks and graph breaks.

    `dynamic` and `options` are torch.compile's; a function that restride has already compiled brings its own.
    If the result requires grad, the backward pass is compiled too. With `timed`, each kernel is timed against a
    copy, for which the backward pass is run as well; no `.grad` changes.

    A module's method, such as `model.generate`, is called as it stands if the module or parts of it are compiled.
    """
    if not callable(fn):
        raise TypeError(f"restride: explain needs a function or a module, not {type(fn).__name__}")
    if isinstance(fn, SavedModel):
        require_no_settings(dynamic, options)
        return explain_loaded(fn, args, kwargs, timed)
    call = ModuleCall.of(fn)
    as_it_stands = call is not None and call.is_set_up and dynamic is None
    fn, settings = (fn, _uncompiled(call.compiled[0])[1]) if call and call.compiled else _uncompiled(fn)
    options = settings.get("options") if options is None else options
    chosen = dataclasses.replace(parse(settings.get("mode"), options), strict=False, verify=False)
    seen: list[tuple[Outcome, dict[int, Timing], list[int], int | None]] = []
    read: set[int] = set()

    def observe(outcome: Outcome) -> None:
        metadata = traced_facts()
        weights = list(metadata.static_input_indices) if metadata else []
        returned = metadata.num_forward_returns if metadata and outcome.phase == "forward" else None
        timings: dict[int, Timing] = {}
        seen.append((outcome, timings, weights, returned))
        if timed and (compiled := outcome.compiled):
            compiled.watchers.append(lambda: Timer(compiled.fused, timings))

    def restride(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        read.update(map(id, inputs))
        return capture(module, inputs, chosen, observe)

    isolation = (
        {"isolate_recompiles": True} if "isolate_recompiles" in inspect.signature(torch.compile).parameters else {}
    )
    dynamic = settings.get("dynamic") if dynamic is None else dynamic
    compiled = fn if as_it_stands else compile_apart(fn, backend=restride, dynamic=dynamic, **isolation)
    with (
        _leaving_no_trace(restride),
        _noting_graph_breaks() as graph_breaks,
        torch.compiler.set_stance("default", force_backend=restride),  # For parts that are compiled by themselves.
        autograd_config.patch(force_non_lazy_backward_lowering=True, donated_buffer=False),
    ):
        result = compiled(*args, **kwargs)
        if timed:
            _run_backward(result, (args, kwargs))
    notes: list[str] = []
    if call and not as_it_stands:
        notes = call.notes_if_compiled_whole()
    elif call and (seen or not graph_breaks):  # Or the breaks say why there is no graph.
        notes = call.notes_as_it_stands(read if seen else None)
    return Report([describe(*facts) for facts in seen], graph_breaks, notes)


def _uncompiled(fn: Callable[..., Any]) -> tuple[Callable[..., Any], dict[str, Any]]:
    """What torch.compile wrapped, and the settings that it was given."""
    if isinstance(fn, eval_frame.OptimizedModule):
        original, callback = fn._orig_mod, fn.dynamo_ctx.callback
    elif isinstance(fn, types.FunctionType) and hasattr(fn, "get_compiler_config"):
        cells = dict(zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True))
        if "callback" not in cells:  # Another decorator's wrapper, which copied the attributes.
            return fn, {}
        original, callback = fn.__wrapped__, cells["callback"].cell_contents  # type: ignore[attr-defined]
    else:
        return fn, {}
    wrapper = eval_frame.innermost_backend(callback) if callable(callback) else None
    ours = getattr(wrapper, "compiler_name", None) == "restride"
    return original, {"dynamic": getattr(wrapper, "dynamic", None), **(getattr(wrapper, "kwargs", {}) if ours else {})}


@contextlib.contextmanager
def _leaving_no_trace(backend: Callable[..., Any]) -> Iterator[None]:
    """Dynamo keeps what it compiled on each code object, and the shapes that it has seen in a table.

    After a graph break it compiles the user's inner functions as frames of their own. Our entries there would count
    against the user's limit, and our shapes would make their next compilation dynamic.
    """
    count = getattr(frames, "_get_total_cache_entry_count", lambda code: len(frames._debug_get_cache_entry_list(code)))
    had_entries: dict[int, tuple[types.CodeType, bool]] = {}

    def note(code: types.CodeType, new_code: types.CodeType) -> None:
        had_entries.setdefault(id(code), (code, count(code) > 0))

    hook, shapes = convert_frame.register_bytecode_hook(note), pgo._CODE_STATE
    pgo._CODE_STATE = None
    try:
        with torch._dynamo.config.patch(recompile_limit=_RECOMPILES):
            yield
    finally:
        hook.remove()
        pgo._CODE_STATE = shapes
        for code, had in had_entries.values():
            if not had:
                frames.reset_code(code)
            for entry in frames._debug_get_cache_entry_list(code):
                if entry.backend is backend:
                    exempt(entry)


@contextlib.contextmanager
def _noting_graph_breaks() -> Iterator[list[GraphBreak]]:
    """A break at which Dynamo gives up a whole frame, as inside a loop, is only in its metrics."""
    found: list[GraphBreak] = []
    start, earlier = len(utils.graph_break_reasons), list(utils.get_compilation_metrics())
    yield found
    causes = [
        (cause.reason, [(frame.filename, frame.lineno or 0) for frame in cause.user_stack])
        for cause in utils.graph_break_reasons[start:]
    ]
    for metrics in utils.get_compilation_metrics():
        if metrics.fail_reason and not any(metrics is old for old in earlier):
            file, number = metrics.fail_user_frame_filename, metrics.fail_user_frame_lineno
            causes.append((metrics.fail_reason, [(file, number)] if file and number else []))
    by_place: dict[Any, GraphBreak] = {}  # A break in an inner function is met again by each frame above it.
    for message, stack in causes:
        line = users_line(stack)
        is_old_quantized = any(file.startswith(_OLD_QUANTIZED_MODULES) for file, _ in stack)
        explanation = _OLD_QUANTIZATION if is_old_quantized else _condensed(message)
        by_place.setdefault(line or message, GraphBreak(*explanation, [line] if line else []))
    found += by_place.values()


def _condensed(message: str) -> tuple[str, str]:
    """Dynamo's headline and its first hint."""
    hint = re.search(r"^\s*Hint: (.*)$", message, re.MULTILINE)
    headline = message.strip().partition("\n")[0]
    if headline.startswith(("generic_jump", "Data-dependent branching")):
        return "a branch on a tensor's value", "write it with torch.where or torch.cond"
    return headline, hint[1] if hint else ""


def _run_backward(result: Any, arguments: Any) -> None:
    """Back to the arguments and the leaves, without adding to any `.grad`."""

    def differentiable(tree: Any) -> list[torch.Tensor]:
        return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor) and x.requires_grad]

    outputs, inputs = differentiable(result), differentiable(arguments)
    visited, pending = {None, *(x.grad_fn for x in inputs)}, [x.grad_fn for x in outputs]
    while pending:
        node: Any = pending.pop()
        if node not in visited:
            visited.add(node)
            inputs += [node.variable] if hasattr(node, "variable") else []
            pending += [following for following, _ in node.next_functions]
    if outputs and inputs:
        tangents = [torch.ones_like(x) for x in outputs]
        torch.autograd.grad(outputs, list({id(x): x for x in inputs}.values()), tangents, True, allow_unused=True)
