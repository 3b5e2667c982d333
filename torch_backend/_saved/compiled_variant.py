"""A compiled form of a saved graph. It is disposable: a restride with another kernel interface makes it again."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch_backend._ir.executable import Executable
from torch_backend._ir.names import Global
from torch_backend._ir.program import Call
from torch_backend._saved.domain import evaluate
from torch_backend._saved.returned_views import ReturnedView

_SCALAR_BITS = Global("torch_backend._ops.helper_calls:scalar_bits")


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
    """The `executable` takes the symbols' values, the weights and the inputs. It uses the target's `extensions`.

    `weights_read` are the positions of the weights that it reads as they are, and not only once prepared.
    """

    conditions: tuple[str, ...]
    executable: Executable
    effects: Effects
    extensions: frozenset[str]
    weights_read: frozenset[int]

    @property
    def calls_torch(self) -> bool:
        """In every run. What is kept of the weights is computed in the first."""
        return any(isinstance(step, Call) and step.op != _SCALAR_BITS for step in self.executable.program.steps)

    def serves(self, symbols: Mapping[str, int]) -> bool:
        return all(evaluate(condition, symbols) for condition in self.conditions)
