"""Train on handwritten digits, and plot what batch norm, its statistics and the fold each do.

    pip install '.[torch]' scikit-learn matplotlib
    python examples/digits.py [--seeds 5] [--steps 300] [--out examples/digits.png]

The data is the 1,797 8x8 digits that ship with scikit-learn (Alpaydin and Kaynak, UCI).
"""

import argparse
import copy
import time
from collections import defaultdict
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.optim.swa_utils import update_bn

import bnfold
from bnfold.layers.torch import BatchNorm

RATES = (0.01, 0.2)
BATCH = 32
WIDTHS = (1, 16, 16, 32, 32)


def digits():
    """Training images and labels, then test images and labels."""
    x, y = load_digits(return_X_y=True)
    parts = train_test_split(x.reshape(-1, 1, 8, 8).astype("float32") / 16, y, test_size=500, random_state=0)
    return [torch.from_numpy(parts[index]) for index in (0, 2, 1, 3)]


def network(norm):
    net = nn.Sequential()
    for inputs, outputs in pairwise(WIDTHS):
        net.extend([nn.Conv2d(inputs, outputs, 3, padding=1), norm(outputs), nn.ReLU()])
    head = [nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(0.5), nn.Linear(16 * WIDTHS[-1], 64), norm(64), nn.ReLU()]
    for layer in net.extend(head):
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight)  # The default would handicap the net without batch norm.
    return net.append(nn.Linear(64, 10))


def train(norm, rate, seed, checkpoints, x, y):
    """A copy of the net at each checkpoint. One seed gives the same batches and the same initial weights."""
    torch.manual_seed(seed)
    net, copies = network(norm), []
    optimiser = torch.optim.SGD(net.parameters(), rate, momentum=0.9)
    for step in range(1, checkpoints[-1] + 1):
        rows = torch.randint(len(x), (BATCH,))
        optimiser.zero_grad()
        nn.functional.cross_entropy(net(x[rows]), y[rows]).backward()
        optimiser.step()
        if step in checkpoints:
            copies.append(copy.deepcopy(net).eval())
    return copies


@torch.no_grad()
def accuracy(net, x, y):
    return 100 * (net(x).argmax(1) == y).float().mean().item()


def after_update_bn(net, x):
    net = copy.deepcopy(net)
    update_bn(x.split(BATCH), net)
    return net


@torch.no_grad()
def speedup(original, folded, x, rounds=200):
    """The median ratio of CPU times, over calls that take turns."""

    def seconds(net):
        start = time.process_time()
        net(x)
        return time.process_time() - start

    return np.median([seconds(original) / seconds(folded) for _ in range(rounds)])


def measure(seeds, checkpoints):
    """Three tables, each with a row for each seed under each label."""
    x, y, test_x, test_y = digits()
    score = partial(accuracy, x=test_x, y=test_y)
    rates, statistics, folds = (defaultdict(list) for _ in range(3))
    for seed in range(seeds):
        print(f"seed {seed + 1} of {seeds}", flush=True)
        run = partial(train, seed=seed, checkpoints=checkpoints, x=x, y=y)
        trained = {rate: run(BatchNorm, rate) for rate in RATES}
        for rate in RATES:
            rates[f"batch norm, rate {rate}"].append([score(net) for net in trained[rate]])
            rates[f"none, rate {rate}"].append([score(net) for net in run(nn.Identity, rate)])

        # The schedule does not touch training, so all five have the same weights at each step.
        nets = trained[RATES[0]]
        variants = {
            "fixed, decay 0.999": run(partial(BatchNorm, averaging="fixed"), RATES[0]),
            "fixed, decay 0.9": run(partial(BatchNorm, averaging="fixed", decay=0.9), RATES[0]),
            "warm-up": nets,
            "update_bn": [after_update_bn(net, x) for net in nets],
            "recalibrated": [bnfold.recalibrate(net, x)[0] for net in nets],
        }
        for label, variant in variants.items():
            statistics[label].append([score(net) for net in variant])

        final = variants["recalibrated"][-1]
        folded, report = bnfold.fold(final, test_x[:8])
        folds["before"].append(score(final))
        folds["after"].append(score(folded))
        for size in (1, 32, 500):
            folds[size].append(speedup(final, folded, test_x[:size], rounds=2000 // size + 20))
    print(report.verdict)
    return rates, statistics, folds


def draw(checkpoints, rates, statistics, folds, path):
    figure = Figure(figsize=(13, 4.8), layout="constrained")
    first, second, third = figure.subplots(1, 3, width_ratios=(3, 3, 2))
    panels = (
        (first, rates, "With and without batch norm", ("C0-", "C7-", "C0--", "C7--")),
        (
            second,
            statistics,
            f"Five kinds of statistics\nfor the same weights (rate {RATES[0]})",
            ("C3-", "C1-", "C0-", "C4:", "C2-"),
        ),
    )
    for axes, table, title, styles in panels:
        for (label, rows), style in zip(table.items(), styles, strict=True):
            (line,) = axes.plot(checkpoints, np.mean(rows, 0), style, label=label)
            axes.fill_between(checkpoints, np.min(rows, 0), np.max(rows, 0), color=line.get_color(), alpha=0.12, lw=0)
        axes.set(title=title, xlabel="training step", ylabel="test accuracy (%)", xscale="log", ylim=(0, 101))
        axes.set_xticks(checkpoints, map(str, checkpoints))
        axes.legend(
            frameon=False,
            fontsize=9,
            ncols=3 if table is statistics else 2,
            loc="upper center",
            bbox_to_anchor=(0.5, -0.16),
        )
    sizes = [key for key in folds if isinstance(key, int)]
    bars = third.bar([str(size) for size in sizes], [np.median(folds[size]) for size in sizes], color="C2", alpha=0.6)
    third.bar_label(bars, fmt="%.2f", label_type="center")
    for position, size in enumerate(sizes):
        third.plot([position] * len(folds[size]), folds[size], "k.", markersize=3)
    third.axhline(1, color="k", lw=0.8)
    title = f"The fold: accuracy\n{np.mean(folds['before']):.2f}% before, {np.mean(folds['after']):.2f}% after"
    third.set(title=title, xlabel="batch size", ylabel="times as fast (CPU time)")
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.minorticks_off()
    figure.supxlabel(f"Lines are means of {len(folds['before'])} seeds, and bands their range.", fontsize=9)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--out", type=Path, default=Path(__file__).with_suffix(".png"))
    options = parser.parse_args()
    torch.set_num_threads(1)
    checkpoints = [step for step in (2, 5, 10, 20, 50, 100) if step < options.steps] + [options.steps]
    rates, statistics, folds = measure(options.seeds, checkpoints)
    print(f"{'mean test accuracy at step':28}", *(f"{step:5}" for step in checkpoints))
    for label, rows in {**rates, **statistics}.items():
        print(f"{label:28}", *(f"{value:5.1f}" for value in np.mean(rows, 0)))
    draw(checkpoints, rates, statistics, folds, options.out)
    print(f"Wrote {options.out}")


if __name__ == "__main__":
    main()
