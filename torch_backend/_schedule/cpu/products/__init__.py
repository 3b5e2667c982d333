"""The tactics for kernels with products. Each fills local buffers, calls microkernels, and ends in an epilogue."""

from torch_backend._choices import chosen
from torch_backend._ir.kernel import Kernel
from torch_backend._ir.products import Attention, Window, products_in
from torch_backend._schedule.cpu.plan import Plan
from torch_backend._schedule.cpu.products.along_sums import along_sums, choose_streaming
from torch_backend._schedule.cpu.products.attention import attention
from torch_backend._schedule.cpu.products.multiply import multiply
from torch_backend._schedule.cpu.products.terms import take_apart
from torch_backend._schedule.cpu.products.tiling import choose_tiling
from torch_backend._schedule.cpu.products.window_blocks import depthwise, winograd
from torch_backend._target import CpuTarget


def plan_products(kernel: Kernel, target: CpuTarget) -> Plan:
    match products_in(kernel)[0]:
        case Attention():
            return attention(take_apart(kernel), target)
        case Window(transformed=transformed):
            return (depthwise if transformed is None else winograd)(kernel, target)
    products = take_apart(kernel)
    (tiled, tiling), (streamed, streaming) = choose_tiling(products, target), choose_streaming(products, target)
    if chosen("in tiles", tiled <= streamed, [tiled > streamed] if streamed < 2 * tiled else []):
        return multiply(products, tiling, target)
    return along_sums(products, streaming, target)
