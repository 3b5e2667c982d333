"""The tactics for kernels with products. Each picks its numbers, and describes a task to the driver in `task.py`."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

from torch_backend._choices import chosen
from torch_backend._ir.kernel import Kernel
from torch_backend._ir.products import Attention, Window, WindowForm, products_in
from torch_backend._ir.recurrence import Recurrence
from torch_backend._ir.schedule import THREADS
from torch_backend._ir.tiles import FLOAT_TILE
from torch_backend._schedule.cpu.plan import Plan
from torch_backend._schedule.cpu.products.along_sums import along_sums, choose_streaming
from torch_backend._schedule.cpu.products.attention import attention
from torch_backend._schedule.cpu.products.convolution import direct
from torch_backend._schedule.cpu.products.depthwise import depthwise
from torch_backend._schedule.cpu.products.multiply import multiply
from torch_backend._schedule.cpu.products.terms import take_apart
from torch_backend._schedule.cpu.products.tiling import choose_tiling
from torch_backend._schedule.cpu.products.time_steps import through_time
from torch_backend._schedule.cpu.products.winograd import winograd
from torch_backend._symbolic.index import Extent
from torch_backend._target import CpuTarget

_WINDOW_TACTICS = {WindowForm.DEPTHWISE: depthwise, WindowForm.DIRECT: direct, WindowForm.WINOGRAD: winograd}


def plan_products(kernel: Kernel, target: CpuTarget) -> Iterator[tuple[tuple[Extent, ...], Plan]]:
    """A plan for each of the target's pools that needs other blocks than the next, and when a launch takes it."""
    tactic, pools = _tactic(kernel, target), target.pools or (target.cores,)
    plans = [tactic(replace(target, cores=threads)) for threads in pools]
    for threads, plan, following in zip(pools, plans, plans[1:]):
        if plan.numbers != following.numbers:
            yield (threads - THREADS,), plan
    yield (), plans[-1]


def _tactic(kernel: Kernel, target: CpuTarget) -> Callable[[CpuTarget], Plan]:
    """It settles the order of each sum, so that results do not depend on the threads that the blocks are cut for."""
    match products_in(kernel)[0]:
        case Attention():
            return functools.partial(attention, take_apart(kernel))
        case Recurrence():
            return functools.partial(through_time, kernel)
        case Window(form=form):
            return functools.partial(_WINDOW_TACTICS[form], kernel)
    products = take_apart(kernel)
    ways = products.terms(target)
    tiled, tiling, terms = min(((*choose_tiling(products, x, target), x) for x in ways), key=lambda found: found[0])
    floats = ways[-1]
    if all(term.tile is FLOAT_TILE for term in floats):
        streamed = choose_streaming(products, floats, target)[0]
        if not chosen("in tiles", tiled <= streamed, [tiled > streamed] if streamed < 2 * tiled else []):
            return lambda pool: along_sums(products, floats, choose_streaming(products, floats, pool)[1], pool)

    def in_tiles(pool: CpuTarget) -> Plan:
        numbers = tiling if pool.cores == target.cores else choose_tiling(products, terms, pool, tiling.slabs)[1]
        return multiply(products, terms, numbers, pool)

    return in_tiles
