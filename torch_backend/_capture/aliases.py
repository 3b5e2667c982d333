"""Make outputs views of each other as they are in eager: with a `_base`, and one version counter.

AOTAutograd does that for views of inputs and for views that require grad. Dynamo's fake tensors show the others.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.multiprocessing.reductions import StorageWeakRef


@dataclass(frozen=True)
class _Link:
    """The output at `position` is a view of the one at `source`, or if `detached`, only shares its memory."""

    position: int
    source: int
    detached: bool


@dataclass(frozen=True)
class Links:
    """The caller gets the first `count` outputs."""

    links: tuple[_Link, ...]
    count: int

    def linked(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """`compiled` was traced inside `ReturnedViews.bases_returned`."""
        links, count = [(link.position, link.source, link.detached) for link in self.links], self.count

        def run(*args: Any) -> Any:
            outputs = [*compiled(*args)]
            for position, source, detached in links:
                x, base = outputs[position], outputs[source]
                if base is not None and torch._C._is_alias_of(x, base):  # type: ignore[attr-defined]
                    view = base.as_strided(x.shape, x.stride(), x.storage_offset())
                    outputs[position] = view.detach() if detached else view
                    if marks := x.__dict__:  # Which dimensions the next graph should take as symbolic.
                        outputs[position].__dict__.update(marks)
            return outputs[:count]

        return run if links else compiled


class ReturnedViews:
    def __init__(self, module: fx.GraphModule) -> None:
        self._graph = module.graph
        self._results = self._graph.output_node().args[0]
        outputs: Any = self._results if isinstance(self._results, tuple | list) else ()
        given = {_storage(x) for x in map(_example, self._graph.find_nodes(op="placeholder")) if x is not None}
        fakes = [None if x is None or _storage(x) in given else x for x in map(_example, outputs)]
        count = len(fakes)
        self._hidden: list[fx.Node] = []  # Views whose base is no output.
        position = {id(x): n for n, x in enumerate(fakes)}
        views: list[_Link] = []
        for n, x in enumerate(fakes[:]):
            if x is not None and x._base is not None and not x.requires_grad and _is_like(x._base, x):
                if position.setdefault(id(x._base), len(fakes)) == len(fakes):
                    self._hidden.append(outputs[n])
                    fakes.append(x._base)
                views.append(_Link(n, position[id(x._base)], detached=False))
        self.links = Links((*_detached(fakes), *views), count)

    @contextlib.contextmanager
    def bases_returned(self) -> Iterator[None]:
        output = self._graph.output_node()
        with self._graph.inserting_before(output):
            bases = [self._graph.call_function(getattr, (view, "_base")) for view in self._hidden]
        if bases:
            output.args = ((*self._results, *bases),)  # type: ignore[misc]
        try:
            yield
        finally:
            output.args = (self._results,)
            for base in bases:
                self._graph.erase_node(base)


def _detached(fakes: Sequence[torch.Tensor | None]) -> Iterator[_Link]:
    """Outputs that are no views, yet share memory, as `y` and `y.detach()` do."""
    owners = [(n, x) for n, x in enumerate(fakes) if x is not None and (x._base is None or x.requires_grad)]
    first: dict[StorageWeakRef, tuple[int, torch.Tensor]] = {}
    for n, x in sorted(owners, key=lambda pair: not pair[1].requires_grad):
        source, owner = first.setdefault(_storage(x), (n, x))
        if x is not owner and not x.requires_grad and _is_like(owner, x):
            yield _Link(n, source, detached=True)


def _example(node: Any) -> torch.Tensor | None:
    x = node.meta.get("example_value") if isinstance(node, fx.Node) else None
    is_plain = type(x).__name__ == "FakeTensor" and torch._C._has_storage(x) and x.layout == torch.strided  # type: ignore[arg-type, union-attr]
    return x if is_plain else None


def _storage(x: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(x.untyped_storage())


def _is_like(base: torch.Tensor, x: torch.Tensor) -> bool:
    """Whether strides alone lead from one to the other."""
    return (base.dtype, base.is_conj(), base.is_neg()) == (x.dtype, x.is_conj(), x.is_neg())
