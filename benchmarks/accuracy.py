"""Give a language model's accuracy at each precision, with its speed and the size of its saved file.

The task is to predict the next token in passages of Python's manual. "accuracy" is how often the likeliest token is the
right one, and "agreement" how often it is float32 eager's. "error" is the mean Kullback-Leibler divergence from float32
eager's predictions, in thousandths. The manual changes a little with Python's version.
"""

import math
import os
import statistics
import tempfile

import torch
import torch.nn.functional as F

import torch_backend
from benchmarks import common, generate, samples, turns
from benchmarks.models import FirstOutput
from torch_backend._inspect.timing import seconds_per_call

PRECISIONS = ("float32", "bfloat16", "int8", "int4")


def add_arguments(parser):
    generate.add_model_argument(parser)
    parser.add_argument("--passages", type=int, default=16)
    parser.add_argument("--length", type=int, default=256, help="of a passage, in tokens")


def run(options):
    turns.quiet_inference()
    model = generate.loaded(options, torch.float32)
    model.config.use_cache = False
    passages = [x.clone() for x in samples.manual(options.model, options.passages, options.length).split(1)]
    columns = {
        "passage ms": lambda row: f"{row['seconds'] * 1e3:.0f}",
        "file MB": lambda row: f"{row['file_bytes'] / 1e6:.0f}",
        "error": lambda row: f"{row['error'] * 1e3:.1f}",
        "agreement": lambda row: f"{row['agreement']:.1%}",
        "accuracy": lambda row: f"{row['accuracy']:.1%}",
        "perplexity": lambda row: f"{row['perplexity']:.2f}",
    }
    table = common.Table(options, columns)
    table.fill({name: name for name in PRECISIONS}, lambda name: measure(FirstOutput(model), passages, name, options))
    return table.finish({f"{name}_perplexity": row["perplexity"] for name, row in table.rows.items()})


def measure(model, passages, precision, options):
    settings = {"freezing": True, "precision": precision}
    compiled = torch.compile(model, backend=options.backend, options=settings)
    each = [judged(compiled(tokens)[0], model(tokens)[0], tokens[0]) for tokens in passages]
    row = {key: statistics.fmean(figures[key] for figures in each) for key in each[0]}
    row["perplexity"] = math.exp(row.pop("loss"))
    times = [seconds_per_call(lambda: compiled(passages[0]), 1) for _ in range(options.rounds)]
    with tempfile.TemporaryDirectory() as folder:
        torch_backend.save(model, passages[0], f"{folder}/model", targets=[], options=settings)
        return row | {"seconds": statistics.median(times), "file_bytes": os.path.getsize(f"{folder}/model")}


def judged(scores, expected, tokens):
    """`scores` and `expected` have a row after each of the `tokens`."""
    guesses = scores.argmax(-1)
    return {
        "error": samples.divergence(scores, expected),
        "agreement": float((guesses == expected.argmax(-1)).float().mean()),
        "accuracy": float((guesses[:-1] == tokens[1:]).float().mean()),
        "loss": float(F.cross_entropy(scores[:-1], tokens[1:])),
    }
