"""Time greedy generate() of a pretrained language model, with a growing and a static cache (needs transformers).

A time is the median from one token to the next, so it leaves out the prompt. "of bandwidth" is how fast that reads the
weights, beside a plain sum over as much memory. "graphs" counts what Dynamo compiled over all the prompts.

The backend must give eager's tokens. In bfloat16, where rounding soon picks others, it must give eager's first scores.
"""

import functools
import itertools
import statistics
import time

import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters

from benchmarks import common
from torch_backend._inspect.timing import compile_apart, first_call, race

TEXT = (
    "A tensor is a function from an index to a value. Transposing, slicing or reshaping one only changes the index, "
    "and padding or joining tensors chooses between several functions. A compiler that sees this can fuse them all. "
)
WEIGHTS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "int8": torch.int8}
CACHES = {"growing": None, "static": "static"}


class Int8Linear(nn.Module):
    """Weight-only quantization, with a scale for each output. Activations stay in float32."""

    def __init__(self, linear):
        super().__init__()
        self.register_buffer("scales", linear.weight.detach().abs().amax(1).clamp(min=1e-12) / 127)
        self.register_buffer("weight", (linear.weight.detach() / self.scales[:, None]).round().to(torch.int8))
        self.bias = linear.bias

    def forward(self, x):
        y = F.linear(x, self.weight.to(x.dtype)) * self.scales
        return y if self.bias is None else y + self.bias


def add_model_argument(parser):
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")


def add_arguments(parser):
    add_model_argument(parser)
    parser.add_argument("--prompts", type=int, nargs="+", default=[7, 24, 61], metavar="LENGTH", help="in tokens")
    parser.add_argument("--tokens", type=int, default=24, help="how many to generate for each prompt")
    parser.set_defaults(rounds=3)


def run(options):
    import transformers as hf

    if options.tokens < 2:
        raise SystemExit("--tokens must be at least 2")
    text = hf.AutoTokenizer.from_pretrained(options.model)(TEXT, return_tensors="pt").input_ids.to(options.device)
    prompts = [text.repeat(1, length // text.shape[1] + 1)[:, :length].clone() for length in options.prompts]
    backends = common.backends(options)
    columns = {
        **{f"{name} ms/token": common.cell("seconds", name, 1e3, 2) for name in ("eager", *backends)},
        "vs best peer": common.versus_best_peer(options.backend),
        **{f"{name} of bandwidth": functools.partial(share_of_bandwidth, name) for name in ("eager", *backends)},
        **{f"{name} graphs": common.cell("graphs", name, 1, 0) for name in backends},
        **{f"{name} first run s": common.cell("first_run", name, 1, 1) for name in backends},
        "eager's tokens": lambda row: " ".join(name for name in backends if row["same_tokens"][name]),
    }
    table = common.Table(options, columns)
    cases = {f"{weights}_{cache}": (WEIGHTS[weights], CACHES[cache]) for weights in WEIGHTS for cache in CACHES}
    table.fill(cases, lambda case: measure(loaded(options, case[0]), prompts, case[1], options))
    return table.finish(common.speedups(table.rows, options.backend), "speed_over_eager")


def loaded(options, dtype):
    import transformers as hf

    floats = dtype if dtype.is_floating_point else torch.float32
    model = hf.AutoModelForCausalLM.from_pretrained(options.model, dtype=floats).eval().to(options.device)
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Linear) and dtype == torch.int8:
            model.set_submodule(name, Int8Linear(module))
    return model


def share_of_bandwidth(name, row):
    return f"{row['reading_seconds'] / row['seconds'][name]:.0%}"


def reading_seconds(model):
    """The time to read as many bytes as the weights of its products hold."""
    size = sum(x.weight.nbytes for x in model.modules() if isinstance(x, nn.Linear | Int8Linear))
    return race({"sum": torch.ones(size // 4, device=model.device).sum})["sum"]


def measure(model, prompts, cache, options):
    forwards = {"eager": model.forward} | {name: compiled_forward(model, name) for name in common.backends(options)}
    runs = {name: functools.partial(generate, model, f, prompts, cache, options.tokens) for name, f in forwards.items()}
    tokens, scores, first_run, graphs, gaps = {}, {}, {}, dict.fromkeys(runs, 0), {name: [] for name in runs}
    for turn, name in itertools.product(range(options.rounds + 1), runs):
        before = counters["stats"]["unique_graphs"]
        if turn == 0:
            (tokens[name], _, scores[name]), first_run[name] = first_call(runs[name])
        else:
            gaps[name] += runs[name]()[1]
        graphs[name] += counters["stats"]["unique_graphs"] - before
    same = {name: tokens[name] == tokens["eager"] for name in runs}
    if model.dtype == torch.bfloat16:
        assert (scores[options.backend] - scores["eager"]).norm() < 0.1 * scores["eager"].norm(), "the scores differ"
    elif not same[options.backend]:
        raise AssertionError(f"{options.backend} gave {tokens[options.backend]}, and eager {tokens['eager']}")
    seconds = {name: statistics.median(times) for name, times in gaps.items()}
    row = {"seconds": seconds, "graphs": graphs, "first_run": first_run, "same_tokens": same}
    return row | {"reading_seconds": reading_seconds(model)}


def compiled_forward(model, backend):
    compiled = compile_apart(model.forward, backend=backend)
    return functools.wraps(model.forward)(lambda *args, **kwargs: compiled(*args, **kwargs))  # For its signature.


def generate(model, forward, prompts, cache, count):
    """Each prompt's new tokens, the seconds from each token to the next, and the scores for each first token."""
    model.forward = forward
    vars(model).pop("_cache", None)  # generate() keeps a static cache, whose length would depend on who ran before.
    try:
        tokens, stamps, firsts = zip(*(timed_tokens(model, prompt, cache, count) for prompt in prompts))
    finally:
        del model.forward
    gaps = [after - before for each in stamps for before, after in itertools.pairwise(each)]
    return [*tokens], gaps, torch.cat(firsts)


def timed_tokens(model, prompt, cache, count):
    """The new tokens, the moment of each, and the scores for the first."""
    stamps, firsts = [], []

    def stamp(input_ids, scores):
        scores[0, 0].item()  # Waits for a GPU.
        if not stamps:
            firsts.append(scores.nan_to_num(neginf=0))
        stamps.append(time.perf_counter())
        return scores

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
    return output[0, prompt.shape[1] :].tolist(), stamps, firsts[0]
