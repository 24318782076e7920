"""Writing measured rows into the marked tables of docs/speed.md, and drawing its chart."""

import re
from itertools import groupby
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"


def publish(section, rows):
    if "speedups" not in rows[0]:
        for marker, part in groupby(rows, lambda row: row.pop("table")):
            _replace(marker, _table(list(part)))
        return
    first = [row for row in rows if (row["batch"], row["threads"]) == (rows[0]["batch"], rows[0]["threads"])]
    settings = {}
    for row in rows:
        settings.setdefault((row["batch"], row["threads"]), []).append(row)
    models = [{"Model": row["model"], "ms": f"{row['ms']:.3g}", **row["speedups"]} for row in first]
    means = [{"Batch": batch, "Threads": threads, **_means(part)} for (batch, threads), part in settings.items()]
    _replace(section, f"{_table(models)}\n\nGeometric means:\n\n{_table(means)}")
    _replace(f"{section} left", _table([{"Model": row["model"], **row["left"]} for row in first]))
    if section == "pytorch":
        _chart(first)


def _means(rows):
    """A contender that fails leaves the original, at a speed-up of 1."""
    columns = {name: [row["speedups"][name] for row in rows] for name in rows[0]["speedups"]}
    return {name: geometric_mean(1 if isinstance(x, str) else x for x in column) for name, column in columns.items()}


def _table(rows):
    cells = [[f"{value:.2f}" if isinstance(value, float) else str(value) for value in row.values()] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in [rows[0], ["---"] * len(rows[0]), *cells])


def _replace(marker, text):
    page = DOCS / "speed.md"
    pattern = re.compile(f"(<!-- {marker} -->\n).*?(<!-- end -->)", re.DOTALL)
    page.write_text(pattern.sub(lambda found: f"{found[1]}{text}\n{found[2]}", page.read_text()))


def _chart(rows):
    colours = {"fx fuse": "#d0d0d0", "jit": "#a0a0a0", "Inductor": "#606060", "bnfold": "#7fb2e5", "tune": "#1660a8"}
    labels = {"jit": "jit.optimize_for_inference", "tune": "bnfold, tune=True"}
    speedups = [row["speedups"] for row in rows] + [_means(rows)]
    figure = Figure(figsize=(11, 4), layout="constrained")
    axes, places = figure.subplots(), np.arange(len(speedups))
    for offset, (name, colour) in enumerate(colours.items(), -2):
        values = np.array([1 if isinstance(row[name], str) else row[name] for row in speedups])
        axes.bar(places + offset * 0.17, values - 1, 0.16, bottom=1, color=colour, label=labels.get(name, name))
    axes.set_yscale("log")
    axes.set_yticks([1, 1.5, 2, 3, 4, 6, 8], ["1", "1.5", "2", "3", "4", "6", "8"])
    axes.minorticks_off()
    axes.set_xticks(places, [row["model"] for row in rows] + ["geometric mean"], fontsize=8, rotation=12)
    axes.set(ylabel="times as fast as the original", title="PyTorch, batch 1, one thread")
    axes.axhline(1, color="black", linewidth=0.6)
    axes.legend(frameon=False, loc="upper left")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "images" / "speed.png", dpi=100)
