"""What a graph is compiled under. An entry point makes one of these, and each stage is given it."""

from dataclasses import dataclass, field

import torch

from torch_backend._options import Options
from torch_backend._target import Target, target_for


@dataclass(frozen=True)
class Context:
    """A device that is not among the `targets` gets this machine's when it is first asked for, and then keeps it.

    A graph that `owns_weights`, as a saved one does, has their packed forms in their place, and not beside them.
    """

    options: Options = Options()
    targets: dict[torch.device, Target] = field(default_factory=dict)
    owns_weights: bool = False

    def target(self, device: torch.device) -> Target:
        if device not in self.targets:
            self.targets[device] = target_for(device)
        return self.targets[device]
