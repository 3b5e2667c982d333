import logging.handlers
import runpy

import pytest
import torch
import torch.nn.functional as F
from support import compile_recorded

from torch_backend._observe import log


def fn(x, y):
    return (F.pad(x, (1, 1)) + y).softmax(-1).cummax(-1).values


def profiled_names(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    return [event.name for event in profile.events() if event.name.startswith("restride::")]


def test_kernels_have_names_in_the_profiler():
    compiled, record = compile_recorded(lambda x: F.silu(F.pad(x, (1, 1)).t()))
    x = torch.randn(40, 30, requires_grad=True)
    compiled(x).sum().backward()
    forward, backward = profiled_names(lambda: compiled(x).sum().backward())
    assert forward == f"restride::constant_pad_nd+silu ({record.tactics[0]})"
    assert backward.startswith("restride::") and "silu_backward" in backward


def test_nothing_is_recorded_while_the_profiler_is_off(monkeypatch):
    compiled, record = compile_recorded(lambda x: x + 1)
    assert len(profiled_names(lambda: compiled(torch.ones(8)))) == 1
    monkeypatch.setattr(torch._C._profiler, "_RecordFunctionFast", None)
    (graph,) = record.graphs
    assert graph.run([torch.ones(8)])[0].tolist() == [2] * 8


def test_debug_logs_every_stage(monkeypatch):
    logger, handler = logging.Logger("restride", logging.DEBUG), logging.handlers.BufferingHandler(100)
    logger.addHandler(handler)
    monkeypatch.setattr(log, "logger", logger)
    compile_recorded(fn)[0](torch.randn(40, 30), torch.randn(32))
    graph, fused, nests, sources, script, summary, fallback = (record.getMessage() for record in handler.buffer)
    assert "torch.ops.aten.constant_pad_nd.default" in graph
    assert "a kernel: constant_pad_nd, add" in fused and "in eager" in fused and "return (F.pad(x" in fused
    assert "parallel for" in nests and "registers total" in nests
    assert 'extern "C"' in sources and "def run(args):" in script
    assert "fallbacks: 1" in summary and "aten.cummax.default runs in eager" in fallback


@pytest.mark.parametrize(("value", "expected"), [("1", "==== restride: title ====\ntext\n\n"), ("0", "")])
def test_the_environment_turns_the_log_on(monkeypatch, capsys, value, expected):
    monkeypatch.setenv("RESTRIDE_LOG", value)
    monkeypatch.delitem(logging.root.manager.loggerDict, "restride")  # For a logger as a new process has it.
    runpy.run_path(log.__file__)["stage"]("title", lambda: "text")
    assert capsys.readouterr().err == expected


def test_dynamos_range_for_loading_inputs_is_left_out_for_this_backend_alone():
    def ranges(backend):
        torch._dynamo.reset()
        compiled, x = torch.compile(lambda x: x.flip(0) + 1, backend=backend), torch.randn(5)
        compiled(x)
        with torch.profiler.profile() as profile:
            compiled(x)
        return [event.name for event in profile.events()]

    assert "Pregraph bytecode" not in ranges("restride")
    assert "Pregraph bytecode" in ranges("eager")
