"""`explain` and `benchmark` for a model from `load`. Neither changes its state."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torch_backend._capture.capture import Outcome
from torch_backend._compile import compile_graph
from torch_backend._inspect.report.facts import Timing, describe
from torch_backend._inspect.report.report import Report
from torch_backend._inspect.report.timer import Timer
from torch_backend._options import Options
from torch_backend._runtime.conform import as_traced
from torch_backend._saved.domain import choose_graph, given
from torch_backend._saved.graph_call import layout_of
from torch_backend._saved.model import SavedModel
from torch_backend._saved.retrace import compilation, retrace
from torch_backend._saved.tracing_state import plain_inference
from torch_backend._target import target_for
from torch_backend.errors import Rejected

_CPU = torch.device("cpu")


def require_no_settings(dynamic: bool | None, options: Mapping[str, Any] | None, train: bool = False) -> None:
    if dynamic is not None or options or train:
        raise ValueError(
            "restride: a loaded model is for inference, with the shapes and options that it was saved with"
        )


def explain_loaded(model: SavedModel, args: Sequence[Any], kwargs: Mapping[str, Any], timed: bool) -> Report:
    """A file has no account of its kernels, so the graph that these inputs choose is compiled again."""
    file, inputs = model._file, model._inputs(args, kwargs)
    number, symbols = choose_graph(file.manifest["graphs"], [*map(given, inputs)])
    graph, timings = file.manifest["graphs"][number], dict[int, Timing]()
    try:
        trace = retrace(file.code.read(number), graph, file.weights.described, symbols)
    except Rejected as refusal:
        outcome = Outcome("inference", file.code.eager(number).module, None, str(refusal))
        return Report([describe(outcome, timings, (), None)], [])
    options = Options(**file.manifest["options"])
    with plain_inference():
        compiled = compile_graph(*compilation(trace, file.weights.described, options, target_for(_CPU)))
        if timed:
            state = model.fork()._state
            laid_out = [
                as_traced(x.clone(), *layout_of(described, symbols), _CPU, "An input") if "dtype" in described else x
                for x, described in zip(inputs, graph["inputs"], strict=True)
            ]
            compiled.watchers.append(lambda: Timer(compiled.fused, timings))
            compiled.run([*symbols.values(), *map(state.tensor, graph["weights"]), *laid_out])
    return Report([describe(Outcome("inference", trace.module, compiled), timings, trace.weights, None)], [])


def contestant(model: SavedModel, backend: str) -> SavedModel:
    """A fork that runs its kernels, its graphs in eager, or its graphs through another backend."""
    state = model.fork()._state
    return SavedModel(model._file if backend == "restride" else model._file.through(backend), state)


def has_codes(model: Any) -> bool:
    """Whether it is a loaded model with narrow weights. Its codes may then round either way, in eager too."""
    weights = model._file.weights.described if isinstance(model, SavedModel) else ()
    return any(each["dtype"] in ("int8", "uint8", "bfloat16") for each in weights)
