"""Time a whole training step, with a compiled AdamW, of three models in examples/."""

import copy

import torch

from benchmarks import common
from examples import fourier_operator, graph_network, recommender
from torch_backend._inspect.timing import compile_apart, first_call, race

EXAMPLES = {"graph_network": graph_network, "recommender": recommender, "fourier_operator": fourier_operator}


def add_arguments(parser):
    """The common ones are all."""


def run(options):
    def measure(example):
        model, batch = example.build()
        batch = [x.to(options.device) for x in batch]
        steps = {name: stepper(copy.deepcopy(model).to(options.device), batch, name) for name in names}
        losses = {name: [first_call(step)[0] for _ in range(3)] for name, step in steps.items()}
        torch.testing.assert_close(losses[options.backend], losses["eager"], rtol=1e-3, atol=1e-4)
        return {"seconds": race(steps, options.rounds)}

    names = ["eager", *common.backends(options)]
    columns = {f"{name} ms": common.cell("seconds", name, 1e3, 1) for name in names}
    table = common.Table(options, columns | {"vs best peer": common.versus_best_peer(options.backend)})
    table.fill(EXAMPLES, measure)
    return table.finish(common.speedups(table.rows, options.backend))


def stepper(model, batch, backend):
    optimizer = torch.optim.AdamW(model.parameters())
    loss_of, update = model, optimizer.step
    if backend != "eager":
        loss_of, update = compile_apart(model, backend=backend), torch.compile(optimizer.step, backend=backend)

    def step():
        optimizer.zero_grad()
        (loss := loss_of(*batch)).backward()
        update()
        return loss.detach()

    return step
