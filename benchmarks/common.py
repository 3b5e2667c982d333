"""What the benchmarks share: progress, tables, summaries and output files."""

import ctypes
import gc
import json
import math
import os
import platform
import statistics
import sys
import traceback
from pathlib import Path

import torch

from torch_backend._target import cpu_info, target_for

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
PEERS = ("eager", "inductor", "openvino", "onnxruntime")
TUNED = "max-autotune"
FREE_OPS = {
    "empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided", "as_strided", "view",
    "_unsafe_view", "_reshape_alias", "reshape", "alias", "detach", "permute", "transpose", "t", "expand", "slice",
    "select", "narrow", "squeeze", "unsqueeze", "split", "split_with_sizes", "unbind", "unfold", "diagonal", "set_",
    "item", "_local_scalar_dense", "lift_fresh", "detach_", "to", "contiguous", "resolve_conj", "resolve_neg",
}  # fmt: skip


def keep_freed_memory():
    """Make glibc behave as tcmalloc and jemalloc do, so that rows compare kernels and not page faults."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "mallopt"):
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def release_freed_memory():
    """What earlier rows left would otherwise pile up, as blocks of slightly different sizes fragment the heap."""
    gc.collect()
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


def caches_in(folder):
    """The environment that puts every compile cache under `folder`."""
    return {f"{name}_CACHE_DIR": os.path.join(folder, name) for name in ("RESTRIDE", "TORCHINDUCTOR", "TRITON")}


def backends(options):
    return list(dict.fromkeys(["inductor"] * options.inductor + [options.backend]))


def add_tuning_argument(parser):
    parser.add_argument("--tuned", action="store_true", help=f"also time the backend with mode={TUNED}")


def tuned(options):
    return [TUNED] if getattr(options, "tuned", False) else []


def left_to_aten(call):
    """The outermost ATen ops, other than views and allocations, that run during `call`."""

    def computes(event):
        return event.name.startswith("aten::") and event.name.removeprefix("aten::") not in FREE_OPS

    def nested(event):
        return event.cpu_parent is not None and (computes(event.cpu_parent) or nested(event.cpu_parent))

    with torch.autograd.profiler.profile() as profile:
        call()
    return sorted({e.name.removeprefix("aten::") for e in profile.function_events if computes(e) and not nested(e)})


def speedups(rows, backend):
    """Geometric means over `rows` of the backend's speed against each peer's, and its worst row."""
    times, summary = [row["seconds"] for row in rows.values()], {}
    for peer, label in (
        *((peer, f"vs_{peer}") for peer in PEERS),
        ("copy", "share_of_copy"),
        (TUNED, "share_of_tuned"),
    ):
        if ratios := [t[peer] / t[backend] for t in times if peer in t]:
            summary[label] = statistics.geometric_mean(ratios)
    best = [min(t.get(peer, math.inf) for peer in PEERS) / t[backend] for t in times]
    return summary | {"vs_best_peer": statistics.geometric_mean(best), "worst_vs_best_peer": min(best)}


class Table:
    """Measures rows one by one under a progress bar, prints each, and saves them. A row that fails stops no other."""

    def __init__(self, options, columns):
        """`columns` maps each heading to a function from a row to its text."""
        self.options, self.columns, self.rows, self.failures = options, columns, {}, {}

    def fill(self, cases, measure):
        names = [name for name in cases if any(part in name for part in self.options.names or [""])]
        if not names:
            sys.exit(f"No row matches {' or '.join(self.options.names)}. The rows are: {', '.join(cases)}")
        width = max(map(len, names)) + 1
        self._print(" " * width, self.columns)
        for name in _with_progress(names):
            torch.manual_seed(0)
            torch._dynamo.reset()
            release_freed_memory()
            try:
                row = self.rows[name] = measure(cases[name])
            except Exception as error:
                traceback.print_exc(limit=-3)
                self.failures[name] = f"{type(error).__name__}: {error}"
                print(f"{name:{width}}FAILED", flush=True)
            else:
                self._print(name.ljust(width), [cell(row) for cell in self.columns.values()])
        if not self.rows:
            sys.exit("Every row failed.")

    def finish(self, summary, chart=None):
        """Print the summary, write NAME.json and NAME.svg, and return the exit status."""
        print(", ".join(f"{key} {value:.2f}" for key, value in summary.items()))
        if self.failures:
            print("FAILED, and not in the summary:", *self.failures)
        if self.options.out:
            path = Path(self.options.out)
            path.parent.mkdir(parents=True, exist_ok=True)
            record = {"command": sys.argv[1:], "machine": machine(self.options.device), "backend": self.options.backend}
            record |= {"rows": self.rows, "failures": self.failures, "summary": summary}
            Path(f"{path}.json").write_text(json.dumps(record, indent=1))
            if chart:
                _draw(chart, record, f"{path}.svg")
        return int(bool(self.failures))

    def _print(self, label, cells):
        print(label, *(cell.rjust(max(9, len(heading))) for heading, cell in zip(self.columns, cells)), flush=True)


def cell(field, key, factor, digits):
    """A column that shows `row[field][key] * factor`."""
    return lambda row: f"{row[field][key] * factor:.{digits}f}" if key in row[field] else "-"


def versus_best_peer(backend):
    return lambda row: f"{speedups({'': row}, backend)['vs_best_peer']:.2f}x"


def machine(device):
    if device == "cuda":
        name = torch.cuda.get_device_name()
    else:
        name = f"{cpu_info('model name') or platform.machine()}, {torch.get_num_threads()} threads"
    return f"{name}, {target_for(torch.device(device)).name}, torch {torch.__version__}"


def _draw(chart, record, path):
    try:
        from benchmarks import charts
    except ModuleNotFoundError as error:
        print(f'No chart: {error.name} is missing (pip install ".[benchmark]")')
    else:
        charts.save(getattr(charts, chart), record, path)


def _with_progress(names):
    """The bar has no thread of its own, which would disturb the timings. A GPU machine may have no rich."""
    try:
        from rich.console import Console
        from rich.progress import track
    except ModuleNotFoundError:
        return names
    console = Console(soft_wrap=True)
    return track(
        names, "Measuring", auto_refresh=False, console=console, transient=True, disable=not sys.stdout.isatty()
    )
