"""Check this machine's set-up, manage the kernel cache, or turn a saved model into a C library."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from torch_backend._inspect.doctor import describe_cache, examine
from torch_backend._runtime.cache import Cache
from torch_backend.errors import RestrideError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m torch_backend", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="check the toolchain, target, cache and GPU, and run a test kernel")
    cache = commands.add_parser("cache", help="show the kernel cache's size, or clear it")
    cache.add_argument("action", nargs="?", choices=("size", "clear"), default="size")
    library = commands.add_parser("library", help="turn a saved model into a shared library, a C header and weights")
    library.add_argument("model", type=Path, help="a file from torch_backend.save")
    library.add_argument("folder", type=Path)
    library.add_argument("--name", help="it starts the files' and the functions' names (default: the model file's)")
    library.add_argument("--targets", nargs="+", help="instruction sets to build for (default: the model file's)")
    options = parser.parse_args(arguments)
    try:
        if options.command == "library":
            return _library(options)
        return _doctor() if options.command == "doctor" else _cache(options.action)
    except (OSError, RestrideError, ValueError) as error:
        print(f"restride: {str(error).removeprefix('restride: ')}", file=sys.stderr)
        return 1


def _library(options: argparse.Namespace) -> int:
    from torch_backend._standalone.make_library import make_library  # It imports the whole compiler.

    print(*make_library(options.model, options.folder, options.name, options.targets), sep="\n")
    return 0


def _doctor() -> int:
    healthy = True
    for finding in examine():
        label = f"{'ok' if finding.ok else 'FAIL':6}{finding.subject:10}"
        print(label + finding.text.replace("\n", "\n" + " " * len(label)), flush=True)
        healthy &= finding.ok
    return 0 if healthy else 1


def _cache(action: str) -> int:
    cache = Cache()
    if action == "clear":
        kernels, size = cache.usage()
        cache.clear()
        print(f"Removed {kernels} kernels ({size / 2**20:.1f} MB) from {cache.folder}")
    else:
        print(describe_cache(cache))
    return 0


if __name__ == "__main__":
    sys.exit(main())
