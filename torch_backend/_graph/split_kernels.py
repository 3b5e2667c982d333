"""Replace a fused kernel by several, where no one loop nest would be fast."""

import torch

from torch_backend._graph.crossed_operands import align_operands
from torch_backend._graph.deep_products import share_deep_products
from torch_backend._graph.long_reductions import share_long_reductions
from torch_backend._graph.ragged_ends import split_ragged_end
from torch_backend._graph.wide_scatters import share_scatter
from torch_backend._ir.expr import Buffer, Reduce
from torch_backend._ir.graph import FusedGraph, FusedKernel, Memory
from torch_backend._ir.kernel import Kernel
from torch_backend._ir.products import products_in
from torch_backend._symbolic.index import Extent
from torch_backend._symbolic.node import find
from torch_backend._target import CpuTarget


def split_kernels(graph: FusedGraph) -> FusedGraph:
    memory = dict(graph.memory)

    def parts(step: FusedKernel) -> list[Kernel]:
        def allocate(length: Extent, dtype: torch.dtype) -> Buffer:
            buffer = Buffer(f"partial{len(memory)}", dtype, None)
            memory[buffer] = Memory(buffer, (length,), (1,), step.device)
            return buffer

        kernel, target, first = step.kernel, step.target, step.kernel.stores[0]
        if not isinstance(target, CpuTarget):
            return share_long_reductions(kernel, target, allocate)
        if products_in(kernel):
            return share_deep_products(kernel, target, allocate)
        if find(Reduce, kernel):
            return [
                x for each in align_operands(kernel, allocate) for x in share_long_reductions(each, target, allocate)
            ]
        if first.accumulates:
            return share_scatter(kernel, memory[first.buffer], target, allocate)
        return split_ragged_end(kernel)

    def steps(step: FusedKernel) -> list[FusedKernel]:
        *first, last = parts(step)
        launches = [*((kernel, {}) for kernel in first), (last, step.stored)]
        return [FusedKernel(kernel, step.device, step.target, step.views, stored) for kernel, stored in launches]

    new = [new for step in graph.steps for new in (steps(step) if isinstance(step, FusedKernel) else [step])]
    return FusedGraph(graph.signature, new, memory, graph.outputs)
