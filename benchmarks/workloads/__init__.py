"""Sets of kernel workloads.

A workload takes a factor `n` for its batch size and returns `(fn, args)`. Its name starts with its family. If an
argument requires grad, the backward pass is timed too.
"""

from benchmarks.workloads import backward, jobs, main, others, products, ttc

FAMILIES = ("pad_", "resize_", "broadcast_", "transpose_", "job_", "product_")


def _workloads_in(module):
    return {name: value for name, value in vars(module).items() if name.startswith(FAMILIES)}


SETS = {
    "main": _workloads_in(main),
    "others": _workloads_in(others),
    "backward": _workloads_in(backward),
    "jobs": _workloads_in(jobs),
    "products": _workloads_in(products),
    "ttc": ttc.WORKLOADS,
}
