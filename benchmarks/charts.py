"""Draw a benchmark's record. `python -m benchmarks.charts KIND RECORD.json CHART.svg` draws a saved one again."""

import json
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

COLORS = {"eager": "#b4b4b4", "inductor": "#e69f00", "openvino": "#009e73", "onnxruntime": "#cc79a7", "copy": "#222222"}
OURS = "#0072b2"
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "restride",  # The same figures give the same file.
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e4e4e4",
    "legend.frameon": False,
}


def save(draw, record, path):
    with matplotlib.rc_context(STYLE):
        figure = Figure(layout="constrained")
        draw(figure, record)
        figure.supxlabel(record["machine"], fontsize=8, color="#666666")
        figure.savefig(path, metadata={"Date": None})


def share_of_copy(figure, record):
    axes = _bars(figure, record, "copy", "Speed, as a share of a plain copy of the same bytes")
    axes.xaxis.set_major_formatter(PercentFormatter(1))


def speed_over_eager(figure, record):
    _bars(figure, record, "eager", "Speed, as a multiple of eager's").xaxis.set_major_formatter("{x:.1f}x")


def speed_over_peers(figure, record):
    """Each row has `speedups`, by the way in which restride ran."""
    rows = record["rows"]
    ways = list(dict.fromkeys(way for row in rows.values() for way in row["speedups"]))
    figure.set_size_inches(7.5, 1.3 + 0.42 * len(rows))
    axes, height = figure.subplots(), 0.8 / len(ways)
    for number, (way, color) in enumerate(zip(ways, (OURS, "#56b4e9", "#e69f00"))):
        found = {n: row["speedups"][way] for n, row in enumerate(rows.values()) if way in row["speedups"]}
        places = [n + (number + 0.5) * height - 0.4 for n in found]
        axes.bar_label(
            axes.barh(places, found.values(), height, label=way, color=color), fmt="%.2fx", padding=2, size=7
        )
    axes.axvline(1, color=COLORS["copy"], linewidth=0.8, linestyle="--", zorder=0)
    axes.set_yticks(range(len(rows)), rows)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.set_xlabel("Speed over the faster of OpenVINO and ONNX Runtime, at the same precision")
    axes.xaxis.set_major_formatter("{x:.1f}x")
    figure.legend(loc="outside upper center", ncols=len(ways))


def _bars(figure, record, baseline, title):
    times = [row["seconds"] for row in record["rows"].values()]
    names = list(dict.fromkeys(name for t in times for name in t if name != baseline))
    figure.set_size_inches(8, 1.3 + 0.27 * len(times))
    axes, height = figure.subplots(), 0.8 / len(names)
    for number, name in enumerate(names):
        places = [row + (number + 0.5) * height - 0.4 for row in range(len(times))]
        speeds = [t[baseline] / t[name] if name in t else 0 for t in times]
        axes.barh(places, speeds, height, label=name, color=COLORS.get(name, OURS))
    axes.axvline(1, color=COLORS["copy"], linewidth=0.8, linestyle="--")
    axes.set_yticks(range(len(times)), record["rows"])
    axes.set_ylim(len(times) - 0.5, -0.5)
    axes.set_xlabel(title)
    axes.grid(axis="x")
    figure.legend(loc="outside upper center", ncols=len(names))
    return axes


def bandwidth(figure, record):
    rows = list(record["rows"].values())
    families, threads = (list(dict.fromkeys(row[key] for row in rows)) for key in ("family", "threads"))
    figure.set_size_inches(max(7, 2.7 * len(families)), 1 + 2.3 * len(threads))
    grid, lines = figure.subplots(len(threads), len(families), sharex=True, sharey=True, squeeze=False), {}
    for count, panels in zip(threads, grid):
        panels[0].set_ylabel("GB/s")
        for family, axes in zip(families, panels):
            axes.set_title(f"{family}, {count} thread{'s' * (count > 1)}")
            axes.grid()
            for extents, style in (("even", ".-"), ("odd", ".:")):
                series = [r for r in rows if (r["family"], r["threads"], r["extents"]) == (family, count, extents)]
                for name in series[0]["seconds"] if series else ():
                    sizes = [row["kilobytes"] for row in series]
                    speeds = [row["bytes"] / row["seconds"][name] / 1e9 for row in series]
                    (lines[f"{name}, {extents}"],) = axes.loglog(sizes, speeds, style, color=COLORS.get(name, OURS))
            axes.set_xticks([1, 2**10, 2**20], ["1 KB", "1 MB", "1 GB"])
    figure.legend(lines.values(), lines, loc="outside upper center", ncols=6)


if __name__ == "__main__":
    kinds = {draw.__name__: draw for draw in (share_of_copy, speed_over_eager, bandwidth)}
    if len(sys.argv) != 4 or sys.argv[1] not in kinds:
        sys.exit(f"{__doc__}\nKIND is one of {', '.join(kinds)}.")
    save(kinds[sys.argv[1]], json.loads(Path(sys.argv[2]).read_text()), sys.argv[3])
