"""The "restride" logger: a summary of each graph at INFO, and every stage's IR at DEBUG."""

import logging
import os
from collections.abc import Callable, Sequence

logger = logging.getLogger("restride")

if os.environ.get("RESTRIDE_LOG", "") not in ("", "0"):
    logger.setLevel(logging.DEBUG)
    logger.addHandler(logging.StreamHandler())
    logger.propagate = False  # Or a program with handlers of its own would print everything twice.


def stage(title: str, text: Callable[..., str], *args: object) -> None:
    """`text(*args)` is made only if it will be seen."""
    if logger.isEnabledFor(logging.DEBUG):
        logger.debug("==== restride: %s ====\n%s\n", title, text(*args).strip())


def summary(what: str, seconds: float, lines: Sequence[str]) -> None:
    logger.info("restride: %s in %.2f s. %s", what, seconds, lines[0])
    for line in lines[1:]:
        logger.info("restride: %s", line)
