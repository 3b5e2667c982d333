"""The `options=` and `mode=` of torch.compile."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

_TUNING_MODES = ("max-autotune", "max-autotune-no-cudagraphs")
_MODES = ("default", "lite", "reduce-overhead", *_TUNING_MODES)  # Inductor's. The first three change nothing here.


@dataclass(frozen=True)
class Options:
    strict: bool = False
    freezing: bool = False
    verify: bool = False
    winograd: bool = True
    max_autotune: bool = False


def parse(mode: str | None, options: Mapping[str, Any] | None) -> Options:
    if mode is not None and mode not in _MODES:
        raise ValueError(f"restride: unknown mode {mode!r}; the modes are {', '.join(_MODES)}")
    known = [field.name for field in fields(Options)]
    for name, value in (options or {}).items():
        if name not in known:
            raise ValueError(f"restride: unknown option {name!r}; the options are {', '.join(known)}")
        if value not in (True, False):
            raise ValueError(f"restride: the option {name!r} must be True or False, not {value!r}")
    return Options(**{"max_autotune": mode in _TUNING_MODES, **(options or {})})
