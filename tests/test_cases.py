"""Everyday jobs, and cases on which other compilers have failed. Each is right and fully fused on every target."""

import inspect

import pytest
from cases import cases_degenerate, cases_jobs, cases_reported
from support import DEVICE, agrees_on_calls

from torch_backend._target import cpu_target_names

TARGETS = (*cpu_target_names(), "cuda-emulator") if DEVICE == "cpu" else (DEVICE,)
CASES = {
    name: case
    for module in (cases_degenerate, cases_reported, cases_jobs)
    for name, case in inspect.getmembers(module, inspect.isfunction)
}


@pytest.mark.optimized
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", CASES)
def test_case(name, target, monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setenv("RESTRIDE_TARGET", target)
    fn, calls, *options = CASES[name]()
    agrees_on_calls(fn, calls, dynamic=options[0].get("dynamic") if options else None)
