"""Time the wait for a pretrained model's first results in a new process, with empty caches and with full ones.

Each job compiles its model as a user would, and meets two input sizes. The wait includes tracing, and excludes what
eager takes for the same calls. The backend "eager" is Dynamo's tracing alone. The models are downloaded.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks import common
from torch_backend._runtime.ninja import unbound


def add_arguments(parser):
    """The common ones are all."""


def embed(hf):
    model = hf.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
    inputs = [torch.randint(999, 9999, shape) for shape in ((2, 19), (5, 40))]
    return model, lambda: [model(x)[0] for x in inputs]


def classify(hf):
    model = hf.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    inputs = [torch.randn(batch, 3, 224, 224) for batch in (1, 2)]
    return model, lambda: [model(x).logits for x in inputs]


def generate(hf):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, num_hidden_layers=8).eval()
    inputs = [torch.randint(999, 9999, (1, length)) for length in (7, 24)]
    return model, lambda: [model.generate(x, do_sample=False, min_new_tokens=4, max_new_tokens=4) for x in inputs]


JOBS = {job.__name__: job for job in (embed, classify, generate)}


def run(options):
    backends, states = ["eager", *common.backends(options)], ("cold", "warm")

    def measure(job):
        row = {state: {} for state in states}
        for backend in backends:
            with tempfile.TemporaryDirectory() as scratch:
                for state in states:
                    row[state][backend] = in_new_process("restart", [job, backend], common.caches_in(scratch))
        return row

    table = common.Table(options, {f"{b} {s}": common.cell(s, b, 1, 1) for b in backends for s in states})
    table.fill({name: name for name in JOBS}, measure)
    rows = table.rows.values()
    return table.finish(
        {
            f"{state}_share_of_{peer}": statistics.geometric_mean(
                r[state][options.backend] / r[state][peer] for r in rows
            )
            for state in states
            for peer in backends[:-1]
            if rows
        }
    )


def in_new_process(module, arguments, variables):
    """The number that the module prints last."""
    command = [sys.executable, "-m", f"benchmarks.{module}", *arguments]
    with unbound():
        return float(
            subprocess.check_output(command, env=os.environ | variables, cwd=Path(__file__).parents[1]).split()[-1]
        )


@torch.no_grad()
def wait(job, backend):
    import transformers as hf

    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    torch.manual_seed(0)
    model, calls = JOBS[job](hf)
    expected, start = calls(), time.perf_counter()
    calls()
    middle = time.perf_counter()
    model.forward = torch.compile(model.forward, backend=backend)
    got, end = calls(), time.perf_counter()
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-3)
    return (end - middle) - (middle - start)


if __name__ == "__main__":
    print(wait(*sys.argv[1:]))
