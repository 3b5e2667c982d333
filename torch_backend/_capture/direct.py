"""Skip AOTAutograd's run-time wrapper where it would only pass values along: it takes as long as a small kernel."""

from collections.abc import Callable
from typing import Any, TypeAlias

from torch._functorch._aot_autograd import runtime_wrappers

from torch_backend._runtime.script import Run

_MARKERS = ("mark_dynamo_propagated_dynamic_indices", "maybe_mark_dynamic_helper")  # Torch 2.13's name, and 2.11's.
_mark_dynamic: Any = next(filter(None, (getattr(runtime_wrappers, name, None) for name in _MARKERS)), None)

Marks: TypeAlias = tuple[tuple[int, set[int]], ...]  # The positions of outputs, each with its symbolic dimensions.


def marks_alone(facts: Any, count: int) -> Marks | None:
    """If marking outputs is all that the wrapper would do for a graph of `count` inputs, those marks."""
    if not facts or len(facts.input_info) != count:
        return None
    if any(info.mutates_data or info.mutates_metadata for info in facts.input_info) or facts.tokens:
        return None
    if any(info.output_type.name != "non_alias" for info in facts.output_info):
        return None
    if any(hasattr(meta, "attrs") for meta in (*facts.subclass_inp_meta, *facts.subclass_fw_graph_out_meta)):
        return None
    if facts.grad_enabled_mutation is not None:
        return None
    marks = tuple((n, info.dynamic_dims) for n, info in enumerate(facts.output_info) if info.dynamic_dims)
    return None if marks and not _mark_dynamic else marks


def without_wrapper(run: Run, marks: Marks) -> Callable[..., Any]:
    """What Dynamo can call."""

    def marking(*args: Any) -> Any:
        """The next graph then starts out with these dimensions symbolic."""
        outputs = run([*args])
        for n, dims in marks:
            _mark_dynamic(outputs[n], dims)
        return outputs

    return marking if marks else lambda *args: run([*args])
