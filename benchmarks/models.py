"""Run torch_backend.benchmark over a suite of models (needs transformers).

"compile" is the first call's time above that of backend="aot_eager", which only traces; add --cold to empty the caches.
The sets "main" and "others" have random weights, and "pretrained" downloads distilgpt2 and ResNet-50.
"""

import torch

import torch_backend
from benchmarks import common
from torch_backend._inspect.benchmark import benchmark


def add_arguments(parser):
    parser.add_argument("--set", choices=("main", "others", "pretrained"), default="main", help="(default: main)")
    parser.add_argument("--train", action="store_true", help="time the backward pass too")
    parser.add_argument("--dynamic", action="store_true", help="compile with symbolic sizes")
    parser.add_argument("--frozen", action="store_true", help="let both backends treat weights as constants")


def run(options):
    from benchmarks import architectures

    backends, ours = common.backends(options), options.backend
    columns = {
        **{f"{name} ms": common.cell("seconds", name, 1e3, 1) for name in ("eager", *backends)},
        "vs best peer": common.versus_best_peer(ours),
        **{f"compile {name} s": common.cell("compile", name, 1, 1) for name in backends},
        **{f"peak {name} MB": common.cell("peak_bytes", name, 1e-6, 1) for name in ("eager", ours)},
        "difference": lambda row: f"{row['difference']:.0e}",
        "left to ATen": lambda row: " ".join(row["left"]),
    }
    table = common.Table(options, columns)
    suite = getattr(architectures, options.set.upper())
    table.fill({build.__name__: build for build in suite}, lambda build: measure(*build(), options))
    summary = common.speedups(table.rows, ours)
    if both := [row["compile"] for row in table.rows.values() if "inductor" in row["compile"]]:
        summary["compile_share_of_inductor"] = sum(t[ours] for t in both) / sum(t["inductor"] for t in both)
    return table.finish(summary, "speed_over_eager")


def measure(model, x, options):
    model, x = model.eval().to(options.device), x.to(options.device)  # Without dropout, gradients can be compared.
    if options.set != "pretrained":
        shift_weights(model)
    comparison = benchmark(
        FirstOutput(model),
        x,
        backends=common.backends(options),
        train=options.train,
        dynamic=options.dynamic,
        options={"freezing": True} if options.frozen else None,
        rounds=options.rounds,
    )
    for note in comparison.notes:
        print(note)
    found, ours = comparison.measurements, comparison.measurements[options.backend]
    if ours.difference is None:
        raise AssertionError("the results could not be checked")
    row = {
        "seconds": {name: m.seconds for name, m in found.items()},
        "compile": {n: m.first_call_seconds - comparison.tracing_seconds for n, m in found.items() if n != "eager"},
        "peak_bytes": {name: m.peak_bytes for name, m in found.items()},
        "difference": ours.difference,
        "left": common.left_to_aten(ours.run),
    }
    if options.set == "pretrained" and options.backend == "restride":
        with torch.no_grad():
            row["kernels"] = len(torch_backend.explain(FirstOutput(model), x).kernels)
        if not row["kernels"]:
            raise AssertionError("no kernel of ours ran")
    return row


class FirstOutput(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x)[0]


def shift_weights(model):
    """Fresh biases are 0 and scales 1 or 1e-6, which would hide wrong results."""
    for weight in model.state_dict().values():
        if weight.is_floating_point():
            weight.add_(torch.rand_like(weight) * 0.1 if weight.dim() == 1 else torch.randn_like(weight) * 1e-3)
