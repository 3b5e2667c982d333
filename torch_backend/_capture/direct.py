"""Skip AOTAutograd's run-time wrapper where it would only pass values along: it takes as long as a small kernel."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

from torch import fx
from torch._functorch._aot_autograd import runtime_wrappers
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves

from torch_backend._runtime.script import Run

_MARKERS = ("mark_dynamo_propagated_dynamic_indices", "maybe_mark_dynamic_helper")  # Torch 2.13's name, and 2.11's.
_mark_dynamic: Any = next(filter(None, (getattr(runtime_wrappers, name, None) for name in _MARKERS)), None)

Marks: TypeAlias = tuple[tuple[int, set[int]], ...]  # The positions of outputs, each with its symbolic dimensions.
# The facts that give the wrapper of an inference graph no work, whatever their values. Every other one must be empty,
# so one that a later torch adds keeps the wrapper.
_HARMLESS = frozenset(
    """
    keep_input_mutations traced_tangents traced_tangents_descs traced_tangent_metas subclass_tangent_meta
    tangent_source_stack_traces deterministic static_input_indices compile_id_str is_leaf requires_grad
    requires_grad_for_backward mutations_hidden_from_autograd mutations_under_no_grad_or_inference_mode raw_type
    dynamic_dims unwrapped_idx memory_format
    """.split()
)
_PLAIN_PARTS = ("InputAliasInfo", "OutputAliasInfo", "PlainTensorMeta")


def _asks_for_nothing(facts: Any) -> bool:
    return all(_is_idle(getattr(facts, x.name)) for x in dataclasses.fields(facts) if x.name not in _HARMLESS)


def _is_idle(fact: Any) -> bool:
    if isinstance(fact, list):
        return all(part is None or (type(part).__name__ in _PLAIN_PARTS and _asks_for_nothing(part)) for part in fact)
    return not fact or getattr(fact, "name", None) == "non_alias"


def marks_alone(facts: Any, count: int) -> Marks | None:
    """If marking outputs is all that the wrapper would do for a graph of `count` inputs, those marks."""
    if not facts or len(facts.input_info) != count or not _asks_for_nothing(facts):
        return None
    if facts.grad_enabled_mutation is not None:  # Here False is a request too.
        return None
    marks = tuple((n, info.dynamic_dims) for n, info in enumerate(facts.output_info) if info.dynamic_dims)
    return None if marks and not _mark_dynamic else marks


def has_subclasses(module: fx.GraphModule) -> bool:
    """In Dynamo's graph. The wrapper takes them apart and joins them, and the facts show only their plain parts."""
    values = tree_leaves([node.meta.get("example_value") for node in module.graph.nodes])
    return any(map(is_traceable_wrapper_subclass, values))


def without_wrapper(run: Run, marks: Marks) -> Callable[..., Any]:
    """What Dynamo can call."""

    def marking(*args: Any) -> Any:
        """The next graph then starts out with these dimensions symbolic."""
        outputs = run([*args])
        for n, dims in marks:
            _mark_dynamic(outputs[n], dims)
        return outputs

    return marking if marks else lambda *args: run([*args])
