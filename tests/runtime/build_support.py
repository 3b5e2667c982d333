"""Tiny kernels and stand-in programs for tests of the build system."""

import subprocess

import pytest

from torch_backend._emit.source import Source
from torch_backend._runtime import cache, cpu, host
from torch_backend._target import cpu_target

GENERIC = cpu_target("generic")
PRELUDE = '#include "cpu/host.h"\n'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """An empty cache, and a temporary folder that the test must leave empty."""
    host.runtime()  # So that what a test counts does not depend on whether it is the first.
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    monkeypatch.setenv("RESTRIDE_CACHE_DIR", str(tmp_path / "cache"))
    yield tmp_path / "cache"
    assert list(scratch.iterdir()) == []


def kernel(body, before=""):
    return Source.named_by_content(f'{PRELUDE}{before}extern "C" int RESTRIDE_KERNEL(const long long* a) {{{body}}}\n')


def call(function, *args):
    return function(*args)


def add_to_100(*numbers):
    """Load a kernel for each number, which adds it to its argument, and call it on 100."""
    return [call(function, 100) for function in cpu.load([kernel(f"return a[0] + {n};") for n in numbers], GENERIC)]


def forget():
    """Remember as little as a new process does."""
    cpu._functions.clear()
    cache._unsaved.clear()
    cache._swept.clear()


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


def record_processes(monkeypatch):
    started, start = [], subprocess.Popen

    def record(command, **options):
        started.append(command)
        return start(command, **options)

    monkeypatch.setattr(subprocess, "Popen", record)
    return started
