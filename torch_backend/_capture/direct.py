"""Skip AOTAutograd's run-time wrapper where it would only pass values along: it takes as long as a small kernel."""

from collections.abc import Callable
from typing import Any

from torch._functorch._aot_autograd import runtime_wrappers

from torch_backend._capture.autograd import traced_facts
from torch_backend._compile import Compiled

_MARKERS = ("mark_dynamo_propagated_dynamic_indices", "maybe_mark_dynamic_helper")  # Torch 2.13's name, and 2.11's.
_mark_dynamic: Any = next(filter(None, (getattr(runtime_wrappers, name, None) for name in _MARKERS)), None)


def without_wrapper(compiled: Compiled, count: int) -> Callable[..., Any] | None:
    """What Dynamo can call with its `count` inputs, if the graph in tracing now needs no wrapper."""
    facts = traced_facts()
    if not facts or not len(facts.input_info) == len(compiled.translation.inputs) == count:
        return None
    if any(info.mutates_data or info.mutates_metadata for info in facts.input_info) or facts.tokens:
        return None
    if any(info.output_type.name != "non_alias" for info in facts.output_info):
        return None
    if any(hasattr(meta, "attrs") for meta in (*facts.subclass_inp_meta, *facts.subclass_fw_graph_out_meta)):
        return None
    if facts.grad_enabled_mutation is not None:
        return None
    run = compiled.run
    dynamic = [(n, info.dynamic_dims) for n, info in enumerate(facts.output_info) if info.dynamic_dims]
    if not dynamic:
        return lambda *args: run([*args])

    def marking(*args: Any) -> Any:
        """The next graph then starts out with these dimensions symbolic."""
        outputs = run([*args])
        for n, dims in dynamic:
            _mark_dynamic(outputs[n], dims)
        return outputs

    return marking if _mark_dynamic else None
