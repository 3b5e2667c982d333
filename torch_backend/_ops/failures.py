"""Errors found in data, as the eager forms of our ops raise them."""

import torch
from torch import Tensor


def require(ok: Tensor, kind: type[Exception], message: str, *details: Tensor) -> None:
    """On the CPU, raise with the `details` of the first element that fails. Elsewhere, assert without waiting."""
    if ok.device.type != "cpu":
        torch._assert_async(ok.all(), message.replace("{}", "?"))
    elif not ok.all():
        raise kind(message.format(*(detail.expand(ok.shape)[~ok][0].item() for detail in details)))
