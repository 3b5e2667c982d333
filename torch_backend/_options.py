"""The `options=` and `mode=` of torch.compile."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

_TUNING_MODES = ("max-autotune", "max-autotune-no-cudagraphs")
_MODES = ("default", "lite", "reduce-overhead", *_TUNING_MODES)  # Inductor's. The first three change nothing here.
_PRECISIONS = ("float32", "bfloat16", "int8", "int4")


@dataclass(frozen=True)
class Options:
    strict: bool = False
    freezing: bool = False
    verify: bool = False
    winograd: bool = True
    max_autotune: bool = False
    precision: str = "float32"
    keep_float32: tuple[str, ...] = ()


def parse(mode: str | None, options: Mapping[str, Any] | None) -> Options:
    if mode is not None and mode not in _MODES:
        raise ValueError(f"restride: unknown mode {mode!r}; the modes are {', '.join(_MODES)}")
    given: dict[str, Any] = {"max_autotune": mode in _TUNING_MODES} | {
        name: _checked(name, x) for name, x in (options or {}).items()
    }
    if given.get("precision", "float32") != "float32" and not given.setdefault("freezing", True):
        raise ValueError("restride: 'precision' quantizes the weights once, and so cannot do without 'freezing'")
    return Options(**given)


def _checked(name: str, value: Any) -> Any:
    known = [field.name for field in fields(Options)]
    if name not in known:
        raise ValueError(f"restride: unknown option {name!r}; the options are {', '.join(known)}")
    if name == "keep_float32":
        if not (isinstance(value, list | tuple | set) and all(isinstance(each, str) and each for each in value)):
            raise ValueError(f"restride: the option 'keep_float32' must be a list of modules' names, not {value!r}")
        return tuple(sorted(value))
    choices = _PRECISIONS if name == "precision" else (True, False)
    if value not in choices:
        raise ValueError(f"restride: the option {name!r} must be {' or '.join(map(repr, choices))}, not {value!r}")
    return value
