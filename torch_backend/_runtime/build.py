"""Sources to binaries: from the cache where it has them, and the rest through one ninja run."""

import logging
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from torch_backend._emit.source import Source
from torch_backend._runtime import ninja, toolchain
from torch_backend._runtime.cache import Cache, make_key
from torch_backend._target import CpuTarget, usable_cores
from torch_backend.errors import BuildError

Loaded = TypeVar("Loaded")
_BATCH_CHARACTERS = 256 << 10  # Keeps a compiler's time and memory bounded, however large the graph.
_CPU_FLAGS = (
    *("-std=c++17", "-O2", "-pipe", "-fPIC", "-shared"),
    "-w",  # Warnings would crowd an error out of its message.
    *("-ffp-contract=off", "-fwrapv", "-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing"),
    *("-fno-exceptions", "-fno-rtti", "-fno-threadsafe-statics"),
    *("-fno-tree-vectorize", "-fno-tree-slp-vectorize"),  # Vector code is explicit.
)
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Recipe:
    """How to build: `command FILE -o OUTPUT libraries`, where FILE ends in `suffix` and holds one or more sources."""

    command: tuple[str, ...]
    suffix: str
    libraries: tuple[str, ...] = ()


def cpu_recipe(target: CpuTarget) -> Recipe:
    command = toolchain.cxx_command((*_CPU_FLAGS, *target.flags, f"-I{toolchain.include_folder()}"))
    # Python has libc and libm loaded already, and linking against them doubles a small kernel's build time.
    bare = sys.platform == "linux" and not any(word.startswith("-fsanitize") for word in command)
    return Recipe(command, ".cpp", ("-nostdlib", "-lgcc") if bare else ())


def build(recipe: Recipe, sources: Sequence[Source], load: Callable[[bytes, str], Loaded]) -> list[Loaded]:
    """`load(binary, source.name)` for each source. Sources may share a binary. One that fails to load is not kept."""
    cache, identity = Cache(), toolchain.identity((*recipe.command, *recipe.libraries))
    keys = {source: make_key(identity, source.name, source.text) for source in sources}
    loaded = {source: load(binary, source.name) for source, key in keys.items() if (binary := cache.fetch(key))}
    if missing := [source for source in keys if source not in loaded]:
        for batch, binary in compile_sources(recipe, missing):
            loaded |= {source: load(binary, source.name) for source in batch}
            cache.store([keys[source] for source in batch], binary)
    return [loaded[source] for source in sources]


def compile_sources(recipe: Recipe, sources: Sequence[Source]) -> list[tuple[list[Source], bytes]]:
    """Binaries that hold these sources and no others, each with those that it holds."""
    start, batches = time.perf_counter(), _batches(sources)
    texts = ["\n".join(source.text for source in batch) for batch in batches]
    try:
        binaries = ninja.compile_texts(recipe.command, texts, recipe.suffix, recipe.libraries)
    except BuildError as error:
        if "internal compiler error" not in str(error):  # GCC 12's optimizer crashes on a rare kernel.
            raise
        logging.getLogger("restride").warning("restride: the compiler crashed, so some kernels are built with -O1")
        binaries = ninja.compile_texts((*recipe.command, "-O1"), texts, recipe.suffix, recipe.libraries)
    _log.debug("built %d kernels in %d files in %.2f s", len(sources), len(batches), time.perf_counter() - start)
    return list(zip(batches, binaries, strict=True))


def _batches(sources: Sequence[Source]) -> list[list[Source]]:
    """About one file a core, of even length: a compiler's start and the headers cost more than a small kernel."""
    total = sum(len(source.text) for source in sources)
    count = min(len(sources), max(usable_cores(), -(-total // _BATCH_CHARACTERS)))
    batches: list[list[Source]] = [[] for _ in range(count)]
    lengths = [0] * count
    for source in sorted(sources, key=lambda source: -len(source.text)):
        shortest = lengths.index(min(lengths))
        batches[shortest].append(source)
        lengths[shortest] += len(source.text)
    return batches
