"""How closely each tensor that the program did not allocate must match the trace, which depends on what reads it."""

from torch_backend._ir.expr import Buffer
from torch_backend._ir.graph import EagerCall, FusedGraph, FusedKernel, Operand, buffers_in, leaves


def checks_for(graph: FusedGraph) -> dict[Buffer, str]:
    """For the results of calls and the unchecked inputs, the name of a function in `_runtime/conform.py`."""
    calls = [step for step in graph.steps if isinstance(step, EagerCall)]
    operands = [leaf for call in calls for leaf in call.inputs]
    passed_on = set(buffers_in(operands))
    addressed = {buffer for step in graph.steps if isinstance(step, FusedKernel) for buffer in step.kernel.buffers}
    addressed |= {x.memory.buffer for x in operands + leaves(graph.outputs) if isinstance(x, Operand) and x.geometry}
    addressed |= set(buffers_in([call.inputs for call in calls if call.into]))

    checks = {memory.buffer: "with_traced_strides" for memory in graph.signature.unchecked}
    for call in calls:
        for result, memory in call.results:
            # Tracing often misjudges what ATen hands from an op to its backward, such as a recurrent net's workspace.
            if result.items[-1:] not in ((), (0,)) and _runs_aten(call):
                checks[memory.buffer] = "with_traced_strides"
            elif call.as_in_eager and memory.buffer not in passed_on:
                checks[memory.buffer] = "of_traced_shape"
            else:
                checks[memory.buffer] = "as_traced"
    return {buffer: "as_traced" if buffer in addressed else check for buffer, check in checks.items()}


def _runs_aten(call: EagerCall) -> bool:
    """Directly, or as the argument of a call that replays a generator's state."""
    return any(getattr(op, "namespace", "") == "aten" for op in (call.target, *call.args))
