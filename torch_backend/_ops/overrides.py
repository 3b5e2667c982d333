"""The kernels and autocast rules that a program has put in the place of torch's, through `torch.library`."""

import os
import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch

_TORCH = os.path.dirname(torch.__file__) + os.sep
_GENERAL_KEYS = ("", "Autograd", "ADInplaceOrView", "BackendSelect")
_WITH_AUTOCAST = ("prims", "restride", "quantized", "mkldnn", "_c10d_functional")


class Override(NamedTuple):
    op: torch._ops.OpOverload
    key: str  # The dispatch key.

    @property
    def is_autocast_rule(self) -> bool:
        return self.key.startswith("Autocast")

    @property
    def is_device_kernel(self) -> bool:
        return self.key in ("CPU", "CUDA")


def overrides() -> frozenset[Override]:
    """Those that dense tensors on the CPU, or on a GPU that is in use, can meet."""
    found, devices = set(), "CPU|CUDA" if torch.cuda.is_initialized() else "CPU"
    for registration in [*torch.library._impls]:
        if registration.endswith("/Meta"):
            continue
        namespace, name, key = registration.split("/")
        applies = key in _GENERAL_KEYS or key.startswith("Composite") or re.fullmatch(f"(Auto.*)?({devices})", key)
        is_ours_to_compile = namespace == "aten" or (namespace in _WITH_AUTOCAST and key.startswith("Autocast"))
        if applies and is_ours_to_compile and not _is_torchs_own(f"{namespace}::{name}", key):
            packet, _, overload = name.partition(".")
            op = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
            found.add(Override(op, key))
    return frozenset(found)


def _is_torchs_own(name: str, key: str) -> bool:
    """Torch registers a few kernels from Python too. What passes through `library.py` is a user's."""
    place = re.search(rf"^{key}(?:\[alias\])?: registered at (.*?):\d+ ", torch._C._dispatch_dump(name), re.MULTILINE)
    return bool(place and place[1].startswith(_TORCH) and place[1] != f"{_TORCH}library.py")


def has_only_torchs_kernel(op: torch._ops.OpOverload) -> bool:
    """For an op that torch defines in Python, with one kernel for all devices."""
    has_others = any(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in ("CPU", "CUDA"))
    return not has_others and _is_torchs_own(op.name(), "CompositeExplicitAutograd")


def may_reach(op: Any, replaced: Collection[Override]) -> bool:
    """Whether eager may run one of the `replaced` kernels for `op`. One with no kernel of its own calls others."""
    packets = {each.op.overloadpacket for each in replaced if each.is_device_kernel}
    if not packets or not isinstance(op, torch._ops.OpOverload) or op.is_view:
        return False
    return op.overloadpacket in packets or not op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CPU)


def watcher(known: frozenset[Override]) -> Callable[[], bool]:
    """A function that tells whether the overrides differ from the `known` ones. It is quick until they do."""
    registrations, count, differ = torch.library._impls, -1, False
    present = {f"{each.op.namespace}/{each.op.name().partition('::')[2]}/{each.key}" for each in known}

    def have_changed() -> bool:
        nonlocal count, differ
        if len(registrations) != count or not present <= registrations:
            count, differ = len(registrations), overrides() != known
        return differ

    return have_changed
