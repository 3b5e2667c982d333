"""Time a language model's tokens beside llama.cpp, at each precision, and give each one's error.

llama.cpp has the same weights as F32, Q8_0 and Q4_0. The backend compiles `forward` of the stock transformers model.
"generate" is transformers' own loop and growing cache, as most users write it. "step" is a bare greedy loop over a
static cache, which does as little Python as llama.cpp's side does. "saved" is that loop on a file from `save`.
A token's time is the median from one to the next.
The error is the mean Kullback-Leibler divergence from float32 eager's predictions along the prompt, in thousandths.
"""

import argparse
import functools
import itertools
import statistics
import tempfile
import time

import torch

import torch_backend
from benchmarks import common, generate, samples, turns

PRECISIONS, PEER, LOOPS = ("float32", "int8", "int4"), "llama.cpp", ("step", "generate", "saved")
MOST_ERROR = 1.0  # Beyond this, a result is wrong and not merely rough.


def add_arguments(parser):
    generate.add_model_argument(parser)
    parser.add_argument("--prompt", type=int, default=256, metavar="LENGTH", help="in tokens")
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate")
    parser.add_argument("--llama-cpp", action=argparse.BooleanOptionalAction, default=True, help="time it too")
    parser.set_defaults(rounds=5)


def run(options):
    if options.tokens < 2:
        raise SystemExit("--tokens must be at least 2")
    columns = {
        **{f"{name} ms/token": common.cell("seconds", name, 1e3, 1) for name in (PEER, *LOOPS)},
        **{f"{name} prompt ms": common.cell("seconds", f"{name} prompt", 1e3, 0) for name in (PEER, "generate")},
        **{f"{name} error": common.cell("error", name, 1e3, 1) for name in (PEER, options.backend)},
    }
    table = common.Table(options, columns)
    table.fill({name: name for name in PRECISIONS}, lambda precision: measure(precision, options))
    return table.finish(summary(table.rows, options.backend) if options.llama_cpp else {})


def summary(rows, backend):
    """Speeds and errors over llama.cpp's."""
    figures = {}
    for precision, row in rows.items():
        seconds = row["seconds"]
        figures |= {f"{precision}_{loop}": seconds[PEER] / seconds[loop] for loop in LOOPS}
        figures[f"{precision}_prompt"] = seconds[f"{PEER} prompt"] / seconds["generate prompt"]
        if precision != "float32":
            figures[f"{precision}_error_over_peer"] = row["error"][backend] / row["error"][PEER]
    return figures


def measure(precision, options):
    names = [PEER, options.backend] if options.llama_cpp else [options.backend]
    with tempfile.TemporaryDirectory() as folder:
        contestants = {name: functools.partial(contestant, name, precision, folder, options) for name in names}
        errors, seconds = turns.take_turns(contestants, options)
    assert errors[options.backend] < MOST_ERROR, f"the errors are {errors}"
    return {"seconds": seconds, "error": errors}


def contestant(name, precision, folder, options):
    turns.quiet_inference()
    model, prompt = generate.loaded(options, torch.float32), samples.manual(options.model, 1, options.prompt)
    expected = model(prompt).logits[0]
    if name == PEER:
        scores, loops = in_llama_cpp(model, precision, prompt, options.tokens, f"{folder}/model.gguf")
    else:
        from_a_file = saved(model, precision, prompt, options.tokens, f"{folder}/model.restride")
        scores, loops = compiled(model, precision, prompt, options.tokens, name)
        loops["saved"] = from_a_file

    def turn():
        seconds = {}
        for label, loop in loops.items():
            start, stamps = time.perf_counter(), loop()
            seconds[label] = statistics.median(after - before for before, after in itertools.pairwise(stamps))
            seconds[f"{label} prompt"] = stamps[0] - start
        return seconds

    for _ in range(2):  # A second prompt meets a cache that has been used, and may be compiled again.
        turn()
    return samples.divergence(scores, expected), turn


def compiled(model, precision, prompt, count, backend):
    """The scores along the prompt, and functions that generate and return the moment of each token."""
    import transformers as hf

    torch._dynamo.config.recompile_limit = 32
    model.forward = torch.compile(model.forward, backend=backend, options={"freezing": True, "precision": precision})
    cache = hf.StaticCache(config=model.config, max_cache_len=prompt.shape[1] + count)

    def step():
        cache.reset()
        tokens, stamps = prompt, []
        for _ in range(count):
            scores = model(tokens, cache=cache, logits_to_keep=1).logits
            tokens = torch.tensor([[scores.numpy().argmax()]])
            stamps.append(time.perf_counter())
        return stamps

    loops = {"step": step, "generate": lambda: generate.timed_tokens(model, prompt, None, count)[1]}
    return model(prompt, use_cache=False).logits[0], loops


def saved(model, precision, prompt, count, path):
    import transformers as hf

    cache = hf.StaticCache(config=model.config, max_cache_len=prompt.shape[1] + count)
    model(prompt[:, :1], cache=cache)
    cache.reset()

    def next_token(tokens):
        return model(tokens, cache=cache, logits_to_keep=1).logits

    shapes = ({1: torch.export.Dim("length", min=1, max=prompt.shape[1])},)
    torch_backend.save(next_token, prompt, path, shapes, options={"precision": precision})
    loaded = torch_backend.load(path)

    def step():
        conversation, tokens, stamps = loaded.fresh(), prompt, []
        for _ in range(count):
            tokens = torch.tensor([[conversation(tokens).numpy().argmax()]])
            stamps.append(time.perf_counter())
        return stamps

    return step


def in_llama_cpp(model, precision, prompt, count, path):
    """As for `compiled`."""
    from benchmarks import llama_peer

    llama_peer.write_gguf(model, precision, path)
    decode = llama_peer.decoder(path, model.config.vocab_size, prompt.shape[1] + count)

    def step():
        tokens, start, stamps = prompt[0].tolist(), 0, []
        for _ in range(count):
            tokens, start = [int(decode(tokens, start).numpy().argmax())], start + len(tokens)
            stamps.append(time.perf_counter())
        return stamps

    return decode(prompt[0].tolist(), 0, prompt.shape[1]).clone(), {PEER: step}
