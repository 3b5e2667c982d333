"""Benchmarks of restride beside eager and Inductor. Each checks the results before it times them."""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile

# Before torch loads OpenMP. Two spinning threads on one core would cost milliseconds a call.
os.environ.setdefault("OMP_PROC_BIND", "true")
os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Keeps the profiler quiet.

import torch  # noqa: E402

from benchmarks import (  # noqa: E402
    accuracy,
    cliffs,
    common,
    cores,
    generate,
    int8,
    kernels,
    models,
    restart,
    runtimes,
    saved,
    startup,
    sweep,
    tokens,
    training,
)
from torch_backend._runtime import ninja  # noqa: E402
from torch_backend._target import usable_cores  # noqa: E402

MODULES = (
    *(runtimes, int8, tokens, accuracy, kernels, cliffs, sweep, cores),
    *(startup, restart, saved, models, training, generate),
)
BENCHMARKS = {module.__name__.rpartition(".")[2]: module for module in MODULES}
HEADLINES = {  # Those in the manual.
    "runtimes": "runtimes --live --saved",
    "int8": "int8 --ways option graph",
    "tokens": "tokens",
    "accuracy": "accuracy",
    "kernels": "kernels",
    "kernels-dynamic": "kernels --dynamic --no-inductor",
    "kernels-jobs": "kernels --set jobs --no-inductor",
    "cliffs": "cliffs",
    "models-train": "models --train --no-inductor",
    "restart": "restart",
    "saved": "saved resnet",
}
LONG = {
    "runtimes-zoo": "runtimes --set zoo --saved --no-inductor",
    "kernels-others": "kernels --set others",
    "kernels-backward": "kernels --set backward",
    "kernels-ttc": "kernels --set ttc --no-inductor --rounds 5",
    "kernels-tuned": "kernels --tuned --no-inductor",
    "sweep": "sweep",
    "cores": "cores",
    "startup": "startup",
    "training": "training",
    "generate": "generate",
    "runtimes-tuned": "runtimes --tuned --no-inductor",
    "models": "models --cold",
    "models-pretrained": "models --set pretrained",
    "models-dynamic": "models --dynamic",
    "models-frozen": "models --frozen",
    "models-stock-malloc": "models --stock-malloc",
    "models-others": "models --set others",
}


def parse():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    every = commands.add_parser("all", help="Run the benchmarks in turn, passing on any other options.")
    every.add_argument("--long", action="store_true", help=f"add {', '.join(LONG)}")
    every.add_argument("--out", default="build/benchmarks", metavar="FOLDER", help="(default: %(default)s)")
    for name, module in BENCHMARKS.items():
        command = commands.add_parser(
            name,
            help=module.__doc__.partition("\n")[0],
            description=module.__doc__,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.add_argument("names", nargs="*", metavar="NAME_PART", help="run only the rows whose names hold one")
        command.add_argument("--backend", default="restride")
        command.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
        command.add_argument("--inductor", action=argparse.BooleanOptionalAction, default=True, help="time it too")
        command.add_argument("--rounds", type=int, default=9, help="turns that each backend takes")
        command.add_argument("--cold", action="store_true", help="start with empty compile caches")
        command.add_argument("--stock-malloc", action="store_true", help="let glibc give freed memory back")
        command.add_argument("--out", metavar="PATH", help="write PATH.json, and a chart to PATH.svg")
        module.add_arguments(command)
    options, rest = parser.parse_known_args()
    if rest and options.command != "all":
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    return options, rest


def run_all(options, rest):
    """A process for each, so that none inherits another's heap or compiled code."""
    failed = []
    for name, words in (HEADLINES | LONG if options.long else HEADLINES).items():
        arguments = ["-m", "benchmarks", *words.split(), *rest, "--out", os.path.join(options.out, name)]
        print("\n$ python", shlex.join(arguments), flush=True)
        with ninja.unbound():
            if subprocess.run([sys.executable, *arguments]).returncode:
                failed.append(name)
    print(f"\nFigures and charts are in {options.out}")
    return f"Failed: {', '.join(failed)}" if failed else 0


def main():
    options, rest = parse()
    if options.command == "all":
        return run_all(options, rest)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(usable_cores()))
    if "OMP_NUM_THREADS" not in os.environ and torch.get_num_threads() > usable_cores():  # Torch ignores a quota.
        os.environ["OMP_NUM_THREADS"] = str(usable_cores())  # For the processes that time a first call.
        torch.set_num_threads(usable_cores())
    if not options.stock_malloc:
        common.keep_freed_memory()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        if options.cold:
            os.environ.update(common.caches_in(scratch))
        print(common.machine(options.device))
        return BENCHMARKS[options.command].run(options)


if __name__ == "__main__":
    sys.exit(main())
