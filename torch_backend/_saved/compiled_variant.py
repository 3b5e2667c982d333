"""A compiled form of a saved graph. It is disposable: another restride or torch makes it again."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch_backend._ir.executable import Executable
from torch_backend._ir.program import Call
from torch_backend._saved.domain import evaluate
from torch_backend._saved.returned_views import ReturnedView


@dataclass(frozen=True)
class Effects:
    """What a graph does to its arguments, which are its weights and then its inputs.

    `views` are by output. The last outputs take the places of the `assigned` weights.
    The strides of the `layout_bound` decide whether the graph changes or returns them, or a copy.
    """

    changed: frozenset[int]
    views: Mapping[int, ReturnedView]
    assigned: tuple[int, ...]
    layout_bound: frozenset[int]

    @property
    def unsettled(self) -> set[int]:
        """The arguments that may differ in the next call."""
        return {*self.changed, *self.assigned, *(view.base for view in self.views.values())}


@dataclass(frozen=True, eq=False)
class CompiledVariant:
    """The `executable` takes the symbols' values, the weights and the inputs. It uses the target's `extensions`."""

    conditions: tuple[str, ...]
    executable: Executable
    effects: Effects
    extensions: frozenset[str]

    @property
    def calls_torch(self) -> bool:
        """In every run. What is kept of the weights is computed in the first."""
        return any(isinstance(step, Call) for step in self.executable.program.steps)

    def serves(self, symbols: Mapping[str, int]) -> bool:
        return all(evaluate(condition, symbols) for condition in self.conditions)
