"""Time greedy generate() of a pretrained language model, with a growing and a static cache (needs transformers).

Each backend must give eager's tokens for every prompt length. A time is the median from one token to the next, so it
leaves out the prompt. "graphs" counts what Dynamo compiled over all the prompts.
"""

import functools
import itertools
import statistics
import time

import torch
from torch._dynamo.utils import counters

from benchmarks import common
from torch_backend._inspect.timing import compile_apart, first_call

TEXT = (
    "A tensor is a function from an index to a value. Transposing, slicing or reshaping one only changes the index, "
    "and padding or joining tensors chooses between several functions. A compiler that sees this can fuse them all. "
)


def add_arguments(parser):
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--prompts", type=int, nargs="+", default=[7, 24, 61], metavar="LENGTH", help="in tokens")
    parser.add_argument("--tokens", type=int, default=24, help="how many to generate for each prompt")
    parser.set_defaults(rounds=3)


def run(options):
    import transformers as hf

    if options.tokens < 2:
        raise SystemExit("--tokens must be at least 2")
    model = hf.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).eval().to(options.device)
    text = hf.AutoTokenizer.from_pretrained(options.model)(TEXT, return_tensors="pt").input_ids.to(options.device)
    prompts = [text.repeat(1, length // text.shape[1] + 1)[:, :length].clone() for length in options.prompts]
    backends = common.backends(options)
    columns = {
        **{f"{name} ms/token": common.cell("seconds", name, 1e3, 2) for name in ("eager", *backends)},
        "vs best peer": common.versus_best_peer(options.backend),
        **{f"{name} graphs": common.cell("graphs", name, 1, 0) for name in backends},
        **{f"{name} first run s": common.cell("first_run", name, 1, 1) for name in backends},
        "eager's tokens": lambda row: " ".join(name for name in backends if row["same_tokens"][name]),
    }
    table = common.Table(options, columns)
    table.fill({"growing": None, "static": "static"}, lambda cache: measure(model, prompts, cache, options))
    return table.finish(common.speedups(table.rows, options.backend), "speed_over_eager")


def measure(model, prompts, cache, options):
    forwards = {"eager": model.forward} | {name: compiled_forward(model, name) for name in common.backends(options)}
    runs = {name: functools.partial(generate, model, f, prompts, cache, options.tokens) for name, f in forwards.items()}
    tokens, first_run, graphs, gaps = {}, {}, dict.fromkeys(runs, 0), {name: [] for name in runs}
    for turn, name in itertools.product(range(options.rounds + 1), runs):
        before = counters["stats"]["unique_graphs"]
        if turn == 0:
            (tokens[name], _), first_run[name] = first_call(runs[name])
        else:
            gaps[name] += runs[name]()[1]
        graphs[name] += counters["stats"]["unique_graphs"] - before
    same = {name: tokens[name] == tokens["eager"] for name in runs}
    if not same[options.backend]:
        raise AssertionError(f"{options.backend} gave {tokens[options.backend]}, and eager {tokens['eager']}")
    seconds = {name: statistics.median(times) for name, times in gaps.items()}
    return {"seconds": seconds, "graphs": graphs, "first_run": first_run, "same_tokens": same}


def compiled_forward(model, backend):
    compiled = compile_apart(model.forward, backend=backend)
    return functools.wraps(model.forward)(lambda *args, **kwargs: compiled(*args, **kwargs))  # For its signature.


def generate(model, forward, prompts, cache, count):
    """Each prompt's new tokens, and the seconds from each token to the next."""
    tokens, gaps, stamps = [], [], []

    def stamp(input_ids, scores):
        scores[0, 0].item()  # Waits for a GPU.
        stamps.append(time.perf_counter())
        return scores

    model.forward = forward
    vars(model).pop("_cache", None)  # generate() keeps a static cache, whose length would depend on who ran before.
    try:
        for prompt in prompts:
            stamps.clear()
            output = model.generate(
                prompt,
                attention_mask=torch.ones_like(prompt),
                do_sample=False,
                min_new_tokens=count,
                max_new_tokens=count,
                cache_implementation=cache,
                disable_compile=True,  # Or transformers would bring in Inductor by itself.
                logits_processor=[stamp],
                pad_token_id=0,
            )
            tokens.append(output[0, prompt.shape[1] :].tolist())
            gaps += [after - before for before, after in itertools.pairwise(stamps)]
    finally:
        del model.forward
    return tokens, gaps
