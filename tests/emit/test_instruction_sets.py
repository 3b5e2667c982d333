"""What differs between instruction sets stays in their own headers, and agrees with the portable form."""

import re
import shutil
from pathlib import Path

import pytest
from aarch64_support import CLANG, GCC, QEMU, output_of, recipe_with, require_cross_tools

from torch_backend._runtime.toolchain import include_folder
from torch_backend._target import cpu_target, cpu_target_names

HEADERS = {path.name: path.read_text() for path in (include_folder() / "cpu").glob("*.h")}
INSTRUCTION_SETS = {"x86.h", "avx2.h", "avx512.h", "neon.h"}
COMPARISONS = Path(__file__).with_name("overrides.cpp")


def headers_with(pattern):
    return {name for name, text in HEADERS.items() if re.search(pattern, text, re.MULTILINE)}


def test_one_header_picks_the_instruction_set():
    conditions = {name: re.findall(r"(?m)^\s*#\s*(?:el)?if\w*([^/\n]*)", text) for name, text in HEADERS.items()}
    tested = {name: set(re.findall(r"[A-Za-z_]\w*", " ".join(lines))) for name, lines in conditions.items()}
    others = {"defined", "__clang__", "__GNUC__", "RS_STANDALONE"}
    assert {name for name, words in tested.items() if words - others} == {"isa.h"}
    assert headers_with(r"\basm\b") == INSTRUCTION_SETS
    assert not headers_with(r"RS_BYTES *[<>=!]=? *\d")


def test_only_kernels_that_sort_read_a_system_header():
    assert headers_with(r"^\s*#\s*include\s*<") == {"sort.h"} and not headers_with('include "sort.h"')


def test_every_portable_operation_is_compared():
    operations = set(re.findall(r"RS_INLINE .*?(\w+)\(", HEADERS["portable.h"])) - {"copy_short"}
    assert operations and operations <= set(re.findall(r"\w+", COMPARISONS.read_text()))


@pytest.mark.parametrize("clang", [False, True])
@pytest.mark.parametrize("name", ["avx512", "avx2", "neon"])
def test_overrides_agree_with_the_portable_form(name, clang, tmp_path):
    compiler, emulator = "clang++" if clang else "g++", ()
    if name == "neon" and name not in cpu_target_names():
        compiler, emulator = CLANG if clang else GCC, QEMU
        require_cross_tools(compiler)
    elif name not in cpu_target_names() or not shutil.which(compiler):
        pytest.skip(f"this machine cannot run {name} built by {compiler}")
    command = [word for word in recipe_with(compiler, cpu_target(name)).command if word != "-shared"]
    output_of(*command, COMPARISONS, "-o", tmp_path / "overrides")
    assert set(output_of(*emulator, tmp_path / "overrides").decode().splitlines()) == {"done"}
