"""Write the manual's tables and chart from the records in benchmarks/results/.

`python -m benchmarks.manual build/benchmarks` first takes the records that `make bench` left in that folder.
A page has a table between the lines `<!-- table NAME -->` and `<!-- end -->`, where NAME is one of the functions here.
"""

import json
import re
import shutil
import statistics
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results"
PAGES = [ROOT / "README.md", ROOT / "docs" / "performance.md", ROOT / "docs" / "precision.md"]
RUNTIMES = ("openvino", "onnxruntime")
MODELS = {
    "minilm_query": "MiniLM, 19 tokens",
    "minilm_batch": "MiniLM, 16 x 50 tokens",
    "distilbert": "DistilBERT, 128 tokens",
    "dinov2_small": "DINOv2 small",
    "whisper_tiny_encoder": "Whisper tiny's encoder",
    "resnet50_backbone": "ResNet-50",
    "resnet50": "ResNet-50",
    "unet": "UNet, random weights",
}


def record(name):
    return json.loads((RESULTS / f"{name}.json").read_text())


def times(name):
    return {key: row["seconds"] for key, row in record(name)["rows"].items()}


def speedup(seconds, way, peers=RUNTIMES):
    return min(seconds[peer] for peer in peers if peer in seconds) / seconds[way]


def speedups(name, way, peers=RUNTIMES):
    return [speedup(seconds, way, peers) for seconds in times(name).values()]


def mean(ratios):
    return f"{statistics.geometric_mean(ratios):.2f}x"


def spread(ratios):
    return f"{mean(ratios)} ({min(ratios):.2f} to {max(ratios):.2f})"


def ms(seconds):
    return f"{seconds * 1e3:.1f}" if seconds >= 1e-3 else f"{seconds * 1e3:.2f}"


def beside(seconds, way, peers=RUNTIMES):
    return f"{ms(seconds[way])} ({speedup(seconds, way, peers):.2f}x)"


def headline():
    yield "", "Speed over eager", "Over the faster of OpenVINO and ONNX Runtime"
    for label, way in (("by default", "live"), ("with `freezing`", "restride"), ("from a saved file", "saved")):
        over = (spread(speedups("runtimes", way, peers)) for peers in (["eager"], RUNTIMES))
        yield f"Seven models in float32, {label}", *over
    yield 'Five of them with `precision="int8"`', "", f"{spread(speedups('int8', 'option'))}, theirs in int8"
    from_file, generating = (speedup(times("tokens")["int8"], loop, ["llama.cpp"]) for loop in ("saved", "generate"))
    over_llama = f"{from_file:.2f}x llama.cpp; {generating:.2f}x through `generate()`"
    yield "A token of SmolLM2-135M in int8, from a saved file", "", over_llama
    yield "28 subgraphs of pads, resizes and transposes", spread(speedups("kernels", "restride", ["eager"])), ""


def float32():
    peers, ways = ("eager", "inductor", *RUNTIMES), ("live", "restride", "saved")
    yield "Model", "Eager", "Inductor", "OpenVINO", "ONNX Runtime", "Default", "`freezing`", "Saved file"
    for name, seconds in times("runtimes").items():
        yield MODELS[name], *(ms(seconds[peer]) for peer in peers), *(beside(seconds, way, peers) for way in ways)
    yield "Geometric mean", *[""] * len(peers), *(mean(speedups("runtimes", way, peers)) for way in ways)


def int8():
    names = *RUNTIMES, "option", "graph"
    yield "Model", "OpenVINO", "ONNX Runtime", '`precision="int8"`', "Quantized by torchao"
    for name, row in record("int8")["rows"].items():
        yield MODELS[name], *(f"{ms(row['seconds'][each])} ({row['error'][each]:.1%})" for each in names)
    yield "Against best peer", "", "", *(mean(speedups("int8", way)) for way in names[2:])


def tokens():
    yield "`precision`", "Prompt of 256 tokens", "A token: `generate()`", "Bare loop", "Saved file", "Error"
    for name, row in record("tokens")["rows"].items():
        seconds, error = row["seconds"], row["error"]
        prompt = f"{seconds['generate prompt'] * 1e3:.0f} ({seconds['llama.cpp prompt'] * 1e3:.0f})"
        each = (f"{ms(seconds[loop])} ({ms(seconds['llama.cpp'])})" for loop in ("generate", "step", "saved"))
        yield f'`"{name}"`', prompt, *each, f"{abs(error['restride']) * 1e3:.1f} ({abs(error['llama.cpp']) * 1e3:.1f})"


def accuracy():
    yield "`precision`", "Passage of 256 tokens", "Saved file", "Error", "Accuracy", "Perplexity"
    for name, row in record("accuracy")["rows"].items():
        cost = f"{row['seconds'] * 1e3:.0f} ms", f"{row['file_bytes'] / 1e6:.0f} MB"
        yield (
            f'`"{name}"`',
            *cost,
            f"{abs(row['error']) * 1e3:.1f}",
            f"{row['accuracy']:.1%}",
            f"{row['perplexity']:.2f}",
        )


def subgraphs():
    cases = {
        "kernels": "28 of pads, resizes, broadcasts and transposes",
        "kernels-dynamic": "The same, with symbolic sizes",
        "kernels-jobs": "Twelve jobs on graphs, bags, photos, signals and optimizers",
    }
    yield "Subgraphs", "Against eager", "Against Inductor", "Share of copy"
    for name, label in cases.items():
        summary = record(name)["summary"]
        inductor = spread(speedups(name, "restride", ["inductor"])) if "vs_inductor" in summary else ""
        yield label, spread(speedups(name, "restride", ["eager"])), inductor, f"{summary['share_of_copy']:.0%}"


def single_ops():
    summary = record("cliffs")["summary"]
    yield "Against eager", "Rows under 0.9x", "Worst row"
    yield f"{summary['vs_eager']:.2f}x", f"{summary['share_slower']:.1%}", f"{summary['worst']:.2f}x"


def training():
    yield "Model", "Eager", "restride"
    for name, seconds in times("models-train").items():
        yield f"`{name}`", ms(seconds["eager"]), beside(seconds, "restride", ["eager"])
    yield "Geometric mean", "", mean(speedups("models-train", "restride", ["eager"]))


def restart():
    jobs = {"embed": "MiniLM", "classify": "ResNet-50", "generate": "Eight layers of SmolLM2, generating"}
    cells = [("warm", "eager"), *((state, name) for state in ("cold", "warm") for name in ("inductor", "restride"))]
    yield "Model", "Dynamo's tracing alone", "Inductor, cold", "restride, cold", "Inductor, warm", "restride, warm"
    for name, row in record("restart")["rows"].items():
        yield jobs[name], *(f"{row[state][backend]:.1f}" for state, backend in cells)


def saved():
    (row,) = record("saved")["rows"].values()
    yield "", "ONNX Runtime", "restride"
    for label, figures, keys in (
        (
            "Seconds from importing the runtime, in a process that has torch",
            row["seconds"],
            ("onnxruntime", "restride"),
        ),
        ("Memory that this adds, over the file's size", row["memory"], ("onnxruntime", "restride")),
        ("Seconds for a whole process, in Python and in C", row["seconds"], ("Python process", "C process")),
    ):
        yield label, *(f"{figures[key]:.2f}" for key in keys)


TABLES = headline, float32, int8, tokens, accuracy, subgraphs, single_ops, training, restart, saved


def with_tables(page):
    def table(match):
        head, *rows = {each.__name__: each for each in TABLES}[match[1]]()
        lines = (f"| {' | '.join(row)} |\n" for row in (head, ["---"] * len(head), *rows))
        return f"<!-- table {match[1]} -->\n{''.join(lines)}<!-- end -->"

    return re.sub(r"<!-- table (\w+) -->.*?<!-- end -->", table, page, flags=re.DOTALL)


def chart():
    from benchmarks import charts

    ways = {
        "float32, freezing": ("runtimes", "restride"),
        "float32, saved file": ("runtimes", "saved"),
        "int8": ("int8", "option"),
    }
    rows = {}
    for label, (name, way) in ways.items():
        for model, seconds in times(name).items():
            rows.setdefault(MODELS[model], {"speedups": {}})["speedups"][label] = speedup(seconds, way)
    drawn = {"rows": rows, "machine": record("runtimes")["machine"]}
    charts.save(charts.speed_over_peers, drawn, ROOT / "docs" / "models.svg")


if __name__ == "__main__":
    for folder in sys.argv[1:]:
        for old in RESULTS.glob("*.json"):
            shutil.copyfile(Path(folder, old.name), old)
    for path in PAGES:
        path.write_text(with_tables(path.read_text("utf-8")), "utf-8")
    chart()
