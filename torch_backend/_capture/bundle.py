"""AOTAutograd's run-time wrappers as bytes, with our code inside them.

Torch makes such a bundle for its own cache, whose key knows nothing of us. So the bundle is taken on its way there.
"""

import contextlib
import functools
import pickle
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch import fx
from torch._functorch import config
from torch._inductor.output_code import OutputCode
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.utils._python_dispatch import _disable_current_modes

from torch_backend._capture.fallback import OVERRIDDEN, TRANSFORMED, LazyModule, announced
from torch_backend._capture.modes import amend_autograd_function, gradient_positions, unless_transformed
from torch_backend._ir import pickling
from torch_backend._ir.executable import Executable
from torch_backend._ops.overrides import overrides, watcher
from torch_backend._ops.usage import Reach
from torch_backend._runtime.link import link
from torch_backend._runtime.script import Run


class HeldCode(OutputCode):
    """A forward or inference graph, as AOTAutograd holds it."""

    def __init__(self, executable: Executable | None, run: Run | None) -> None:
        self.executable, self.run = executable, run
        self._boxed_call = True  # On the instance, where wrappers copy it from.

    def __call__(self, inputs: Any) -> Any:
        return self.run(inputs)  # type: ignore[misc]

    def __getstate__(self) -> dict[str, Any]:
        return {"executable": self.executable, "run": None, "_boxed_call": True}

    def post_compile(self, *_: Any, **__: Any) -> None:
        """Torch calls this on what it has read."""
        self.run = link(self.executable) if self.executable else None


class HeldBackward(HeldCode):
    """It is compiled when it is first needed, which may be in a later process than its forward graph."""

    def __init__(self, graph: fx.GraphModule, orders: dict[str, tuple[int, ...]]) -> None:
        super().__init__(None, None)
        self.graph, self.orders, self.gradients = graph, orders, gradient_positions(graph.graph)
        written = {node.args[0] for node in graph.graph.nodes if node.target is torch.ops.aten.copy_.default}
        self.written = [n for n, node in enumerate(graph.graph.find_nodes(op="placeholder")) if node in written]

    def attach(self, compile: "BackwardCompiler", source: LazyModule) -> None:
        self._compile = compile
        eager = announced(lambda: self.graph, source, TRANSFORMED)
        self._checked = unless_transformed(lambda args: (self.run or self.finish())(args), eager, self.gradients)
        self._overrides_changed = watcher(overrides())
        self._overridden = announced(lambda: self.graph, source, OVERRIDDEN)

    def finish(self) -> Run:
        with _disable_current_modes(), unset_fake_temporarily(), torch.no_grad(), torch._C._DisableAutocast():
            self.executable, self.run = self._compile(self)
        return self.run

    def __call__(self, inputs: Any) -> Any:
        if self.written:
            torch.autograd.graph.increment_version([inputs[n] for n in self.written])
        return self._overridden(*inputs) if self._overrides_changed() else self._checked(inputs)

    @functools.cached_property
    def graph(self) -> fx.GraphModule:
        return pickle.loads(self.pickled_graph)

    @functools.cached_property
    def pickled_graph(self) -> bytes:
        if self.executable is None and not pickling.can_keep_values(self.graph):
            raise pickle.PicklingError("the backward graph is not compiled, and could not be later")
        return pickling.dumps(self.graph, None if self.executable else self.graph)

    def __getstate__(self) -> dict[str, Any]:
        names = "pickled_graph", "orders", "gradients", "written"
        return super().__getstate__() | {name: getattr(self, name) for name in names}


BackwardCompiler = Callable[[HeldBackward], tuple[Executable | None, Run]]


@contextlib.contextmanager
def bundling(take: Callable[[Any], None] | None) -> Iterator[None]:
    """Have AOTAutograd give `take` its bundle, and keep it away from its own cache."""
    if take is None:
        with config.patch(force_autograd_cache=False):
            yield
        return
    from torch._functorch._aot_autograd import autograd_cache

    cache = autograd_cache.AOTAutogradCache
    switches = "enable_autograd_cache force_autograd_cache bundled_autograd_cache force_non_lazy_backward_lowering"
    with (
        config.patch(dict.fromkeys(switches.split(), True)),
        patch.object(autograd_cache, "autograd_cache_key", lambda *_, **__: ("restride", [])),
        patch.object(cache, "_lookup", lambda *_, **__: None),
        patch.object(cache, "generate_guards_expression", lambda *_, **__: None),
        patch.object(cache, "save", lambda key, entry, remote: take(entry)),
    ):
        yield


def bundle_bytes(entry: Any, reach: Reach | None) -> bytes:
    if entry.runtime_metadata.tokens:
        raise pickle.PicklingError("torch does not restore the wrapper for ops with side effects")
    entry.aot_joint_graph_str = entry.aot_forward_graph_str = entry.aot_backward_graph_str = None
    return pickling.dumps((entry, reach, torch._C._is_any_autocast_enabled()))


def unbundle(data: bytes, compile: BackwardCompiler, source: LazyModule) -> Callable[..., Any]:
    entry, reach, autocast = pickle.loads(data)
    if entry.compiled_bw:
        entry.compiled_bw.result.attach(compile, source)
    context = torch._guards.TracingContext.try_get() or torch._guards.TracingContext(FakeTensorMode())
    # The wrappers turn autocast off around our code only if it is on as they are made.
    with torch._guards.tracing(context), torch.autocast("cpu") if autocast else contextlib.nullcontext():
        wrapped = entry.wrap_post_compile([], entry.sanitized_aot_config, {})
    if entry.compiled_bw:
        amend_autograd_function(entry.runtime_metadata, reach)
    return lambda *args: wrapped([*args])
