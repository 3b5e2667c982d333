"""List the hashes of the kernels that the workloads give for each target. It needs no compiler, and runs no kernel.

A refactoring changes nothing if the list is the same before and after it. The targets are fixed, so that the list does
not follow this machine's caches and cores.
"""

import argparse
import functools
from pathlib import Path

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from benchmarks.workloads import SETS
from torch_backend._capture.autograd import DECOMPOSITIONS, tracing_as_eager_runs
from torch_backend._capture.partition import partition
from torch_backend._capture.retarget import retarget
from torch_backend._compile import generate_graph
from torch_backend._context import Context
from torch_backend._target import CpuTarget, CudaTarget

KB, MB = 1 << 10, 1 << 20
TARGETS = {
    "avx512": CpuTarget(("avx512",), 48 * KB, 2 * MB, 32 * MB, cores=8, lookahead_bytes=2 * KB),
    "avx2": CpuTarget(("avx2",), 32 * KB, 512 * KB, 32 * MB, cores=8, lookahead_bytes=0),
    "neon": CpuTarget(("neon",), 64 * KB, 1 * MB, 32 * MB, cores=8, lookahead_bytes=0),
    "generic": CpuTarget(("generic",), 32 * KB, 1 * MB, 8 * MB, cores=2, lookahead_bytes=0),
    "cuda": CudaTarget(),
}
USUAL_SETS = [name for name in SETS if name != "ttc"]


def aten_graphs(workload, dynamic):
    """The forward graph, and then the backward one if an argument requires grad."""
    graphs = []

    def keep(graph, _):
        graphs.append(graph)
        return graph

    def backend(module, inputs):
        examples = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]
        trace = aot_autograd(
            fw_compiler=keep,
            partition_fn=functools.partial(partition, examples),
            decompositions=DECOMPOSITIONS,
            keep_inference_input_mutations=True,
        )
        with tracing_as_eager_runs(), config.patch(force_non_lazy_backward_lowering=True):
            trace(retarget(module), inputs)
        return module

    torch._dynamo.reset()
    with FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv()):
        fn, args = workload(1)
        torch.compile(fn, backend=backend, dynamic=dynamic, fullgraph=True)(*args)
    return graphs


def sources(graphs, target):
    context, orders = Context(targets={torch.device("cpu"): target}), None
    for graph in graphs:
        made = generate_graph(graph, context, saved=orders)
        orders = made.translation.orders
        yield from dict.fromkeys(code.source for code in made.codes.values())


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.hashes", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME_PART", help="list only the rows whose names hold one")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=USUAL_SETS)
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--dynamic", action="store_true", help="trace with symbolic sizes")
    parser.add_argument("--out", type=Path, metavar="FOLDER", help="write the sources too, for diff -r")
    options = parser.parse_args()
    if options.out:
        options.out.mkdir(parents=True, exist_ok=True)
    workloads = {f"{group}.{name}": workload for group in options.sets for name, workload in SETS[group].items()}
    for name, workload in workloads.items():
        if options.names and not any(part in name for part in options.names):
            continue
        graphs = aten_graphs(workload, options.dynamic)
        for target in options.targets:
            found = list(sources(graphs, TARGETS[target]))
            print(name, target, *(source.name for source in found), flush=True)
            if options.out:
                texts = (source.text.replace(source.name, "kernel") for source in found)
                (options.out / f"{name}.{target}.cpp").write_text("\n".join(texts))


if __name__ == "__main__":
    main()
