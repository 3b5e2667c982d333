"""What capturing made of one of Dynamo's graphs, as data. Another process gets the same function from it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch_backend._capture.aliases import Links
from torch_backend._capture.direct import Marks, without_wrapper
from torch_backend._capture.fallback import DUAL, OVERLAP, OVERRIDDEN, LazyModule, announced, say_once
from torch_backend._capture.modes import has_tangents
from torch_backend._capture.overlap import Watch, guarded
from torch_backend._ir.executable import Executable
from torch_backend._ops.overrides import overrides, watcher
from torch_backend._runtime.link import link

if TYPE_CHECKING:
    from torch_backend._capture.bundle import BackwardCompiler


@dataclass(frozen=True)
class Captured:
    """`body` is an executable that needs no wrapper, or AOTAutograd's bundle, or None if it cannot be stored.

    The `notices` are warnings for each process that uses it.
    """

    body: tuple[Executable, Marks] | bytes | None
    links: Links
    watch: Watch | None
    summary: tuple[str, ...]
    notices: tuple[str, ...]

    def around(self, compiled: Callable[..., Any], source: LazyModule) -> Callable[..., Any]:
        """`compiled` is the body as a function, and `source` is Dynamo's graph."""
        for notice in self.notices:
            say_once(notice)
        compiled = guarded(self.links.linked(compiled), announced(source, source, OVERLAP), self.watch)
        dual, overridden = announced(source, source, DUAL), announced(source, source, OVERRIDDEN)
        overrides_changed = watcher(overrides())

        def run(*args: Any) -> Any:
            if has_tangents(args):
                return dual(*args)
            return overridden(*args) if overrides_changed() else compiled(*args)

        return run

    def revived(self, compile: "BackwardCompiler", source: LazyModule) -> Callable[..., Any]:
        if isinstance(self.body, tuple):
            return self.around(without_wrapper(link(self.body[0]), self.body[1]), source)
        from torch_backend._capture.bundle import unbundle  # Which imports much of Inductor.

        assert self.body is not None
        return self.around(unbundle(self.body, compile, source), source)
