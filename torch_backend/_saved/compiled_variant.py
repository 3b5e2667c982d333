"""A compiled form of a saved graph. It is disposable: another restride or torch makes it again."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch_backend._ir.executable import Executable
from torch_backend._saved.domain import evaluate


@dataclass(frozen=True, eq=False)
class CompiledVariant:
    """The `executable` takes the symbols' values, the weights and the inputs."""

    conditions: tuple[str, ...]
    executable: Executable

    def serves(self, symbols: Mapping[str, int]) -> bool:
        return all(evaluate(condition, symbols) for condition in self.conditions)
