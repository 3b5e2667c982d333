"""Numbers that the environment may set."""

import math
import os

from torch_backend.errors import BuildError


def positive_number(variable: str, default: float) -> float:
    text = os.environ.get(variable) or default
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise BuildError(f"{variable}={text} is not a positive number; unset it to get {default}")


def tuning_seconds() -> float:
    return positive_number("RESTRIDE_TUNE_SECONDS", 120)
