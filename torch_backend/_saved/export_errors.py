"""Why torch.export refused a model, and what to do about it."""

import contextlib
import traceback
from collections.abc import Iterator

from torch._dynamo.exc import UserError
from torch.fx.experimental.symbolic_shapes import ConstraintViolationError, GuardOnDataDependentSymNode

from torch_backend._observe.lines import users_line
from torch_backend.errors import RestrideError

_ADVICE = {
    GuardOnDataDependentSymNode: (
        "Python reads a tensor's value there. Write the branch with torch.where or torch.cond, or keep it outside of "
        "the part that is saved"
    ),
    (UserError, ConstraintViolationError): (
        "Give `dynamic_shapes` the arguments' nesting, and each Dim a range that the model allows. "
        "torch.export.Dim.AUTO finds the range by itself"
    ),
    Exception: (
        "Check that the model runs on this example. If it does, replace that line with ops of torch's, save only the "
        "parts around it, or use torch.compile, which leaves such code to Python"
    ),
}
_MOST_CHARACTERS = 600


@contextlib.contextmanager
def explaining_refusals() -> Iterator[None]:
    try:
        yield
    except (RestrideError, MemoryError):
        raise
    except Exception as error:
        line = users_line(
            [(frame.filename, frame.lineno or 0) for frame in traceback.extract_tb(error.__traceback__)[1:]]
        )
        cause = str(error).strip().partition("\n\n")[0][:_MOST_CHARACTERS]
        advice = next(text for kind, text in _ADVICE.items() if isinstance(error, kind))  # type: ignore[arg-type]
        place = f"\nAt {line}" if line else ""
        raise RestrideError(
            f"restride: torch.export refuses the model. {type(error).__name__}: {cause}{place}\n{advice}."
        ) from error
