"""Time contestants in turns, each in a process of its own, since their thread pools spin."""

import multiprocessing
import os
import statistics
import time
import warnings

import torch

from benchmarks import common
from torch_backend._inspect.timing import seconds_per_call
from torch_backend._runtime import ninja

TURN_SECONDS, SPINNING_SECONDS = 0.15, 0.1


def take_turns(contestants, options):
    """Each contestant's error, and the median of each of its times.

    A contestant is a function that can be pickled. It returns its error, and a function for one turn, which returns
    times by name.
    """
    os.environ |= {"OMP_PROC_BIND": "false", "ORT_DISABLE_TELEMETRY": "1"}
    context, pipes, errors, samples = multiprocessing.get_context("spawn"), {}, {}, {}
    with ninja.unbound():
        for name, contestant in contestants.items():
            pipes[name], theirs = context.Pipe()
            context.Process(target=_serve, args=(theirs, contestant, options), daemon=True).start()
            theirs.close()
            errors[name] = pipes[name].recv()
    for _ in range(options.rounds):
        for pipe in pipes.values():
            time.sleep(SPINNING_SECONDS)
            pipe.send(True)
            for label, seconds in pipe.recv().items():
                samples.setdefault(label, []).append(seconds)
    for pipe in pipes.values():
        pipe.send(False)
    return errors, {label: statistics.median(times) for label, times in samples.items()}


def repeating(name, call):
    """A turn that gives the time of one call."""
    repeats = max(1, int(TURN_SECONDS / seconds_per_call(call, 2)))
    return lambda: {name: seconds_per_call(call, repeats)}


def quiet_inference():
    import transformers

    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)


def _serve(pipe, contestant, options):
    if not options.stock_malloc:
        common.keep_freed_memory()
    error, turn = contestant()
    pipe.send(error)
    while pipe.recv():
        pipe.send(turn())
