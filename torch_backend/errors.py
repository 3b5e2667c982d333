"""The ways in which restride declines or fails, and how it tells the user."""

import warnings


class Rejected(Exception):
    """Something that restride does not compile, and that therefore runs in eager. The message is the reason."""

    def __init__(self, reason: str, advice: str = "") -> None:
        super().__init__(reason)
        self.advice = advice


class RestrideError(RuntimeError):
    """The base of the errors that reach users."""


class FallbackError(RestrideError):
    """Under `strict`, an op other than a library op would run in eager."""


class BuildError(RestrideError):
    """Kernels could not be built or loaded. The message says what to install or change."""


class VerificationError(RestrideError):
    """Under `verify`, a kernel's result differs from eager's."""


class ModelFileError(RestrideError):
    """A file is no saved model, is damaged, or has a newer format than this restride reads."""


def warn(message: str) -> None:
    warnings.warn(f"restride: {message}", stacklevel=2)
