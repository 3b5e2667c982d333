"""Share the outermost loops among threads, until they have enough indices for all.

for n in 0..4: for c in 0..64: for w: ...    =>    parallel for n in 0..4: parallel for c in 0..64: for w: ...
"""

from collections.abc import Iterator
from dataclasses import replace

from torch_backend._choices import chosen
from torch_backend._ir.kernel import Kernel
from torch_backend._ir.loops import Kind, loops_in
from torch_backend._ir.products import Dot
from torch_backend._schedule.accesses import bytes_moved, cost, repeating
from torch_backend._schedule.cpu.plan import CpuVariant
from torch_backend._schedule.cpu.tuning import TUNING
from torch_backend._schedule.primitives.mark import bind
from torch_backend._schedule.primitives.shorten import ragged_lengths
from torch_backend._symbolic.index import Extent, hint, product, total
from torch_backend._symbolic.node import axes_of, find
from torch_backend._symbolic.ranges import maximum
from torch_backend._target import CpuTarget


def bind_threads(variant: CpuVariant, target: CpuTarget) -> Iterator[CpuVariant]:
    kernel, nest = variant.kernel, variant.nest
    serial = repeating(kernel.outer, kernel.stores)
    loops = {loop.axis: loop for loop in loops_in(nest)}
    sure = likely = 1
    enough = TUNING.tasks_per_core * target.cores
    for loop in map(loops.__getitem__, variant.outer):
        if sure >= enough or likely >= TUNING.shrinking * enough or loop.axis in serial or not loop.is_whole:
            break
        nest = bind(nest, loop.axis, Kind.CPU_THREAD)
        sure *= loop.longest if isinstance(loop.longest, int) else 1
        likely *= hint(loop.longest)
    arithmetic = (product(a.extent for a in kernel.outer + stage.inner) * (cost(stage) // 2) for stage in kernel.stages)
    sums = (product(a.extent for a in (*dot.axes, *dot.over)) // TUNING.products_a_byte for dot in find(Dot, kernel))
    work = (bytes_moved(kernel.stores) + total(arithmetic) + total(sums)) // _overcount(kernel)
    grain = 2 * target.l1_bytes
    grain = chosen("grain", grain, [grain // 4, 4 * grain] if hint(work) < 4 * grain * target.cores else [])
    yield replace(variant, nest=nest, work=work, grain=grain)


def _overcount(kernel: Kernel) -> Extent:
    """The bags of a ragged reduction share its axis between them, and the loops count all of it for each."""
    lengths = [x for stage in kernel.stages for x in ragged_lengths(stage.stores, stage.inner).values()]
    return maximum(product(axis.extent for axis in axes_of(*lengths)), 1)
