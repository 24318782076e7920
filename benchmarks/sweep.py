"""Fold a small model from each timm and torchvision family that has batch norm, and print a Markdown table.

    python benchmarks/sweep.py results.jsonl [FAMILY ...] [--device cuda]

Each family's result is appended to the file, and families that are already there are skipped, so a run can be resumed.
Weights are random, with statistics calibrated on noise and gammas of both signs. Each result is compared with its
original on another batch and image size, through `forward` and, in timm, the other public methods.
"""

import argparse
import inspect
import json
import re
import time
import warnings
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path

import timm
import torch
import torchvision

import bnfold
from bnfold.adapters.torch.arrays import named_results

SIZE_WORDS = "zepto|atto|femto|pico|nano|xxs|xxtiny|xtiny|xs|tiny|mini|lite|small|_[ts]"
CANDIDATES = 4
TOLERANCE = 1e-4
METHODS = ("forward", "forward_features", "forward_intermediates")


def families():
    found = defaultdict(dict)
    for module in timm.list_modules():
        for name in timm.list_models(module=module):
            found[f"timm/{module}"][name] = partial(timm.create_model, name)
    for name in torchvision.models.list_models():
        builder = torchvision.models.get_model_builder(name)
        module = builder.__module__.removeprefix("torchvision.models.")
        options = {"weights_backbone": None} if "weights_backbone" in inspect.signature(builder).parameters else {}
        if not module.startswith("quantization"):
            found[f"torchvision/{module}"][name] = partial(builder, **options)
    return found


def holds_statistics(module):
    variance = getattr(module, "running_var", None)
    return variance is not None and variance.numel() > 0


def norms(model):
    return list(filter(holds_statistics, model.modules()))


def smallest_with_norms(builders):
    """Of the few whose names promise the least, the one with the fewest weights."""

    def promise(name):
        return not re.search(SIZE_WORDS, name), [int(number) for number in re.findall(r"\d+", name)], name

    sizes = {}
    for name in sorted(builders, key=promise)[:CANDIDATES]:
        try:
            with torch.device("meta"):
                model = builders[name]()
        except NotImplementedError, RuntimeError:  # Its constructor reads the values of tensors.
            model = builders[name]()
        if norms(model):
            sizes[name] = sum(parameter.numel() for parameter in model.parameters())
    return min(sizes, key=sizes.get, default=None)


def example(family, batch, size, device="cpu"):
    shape = (batch, 3, 16, size, size) if "video" in family else (batch, 3, size, size)
    if "detection" in family:
        return (list(torch.rand(shape).to(device)),)
    return tuple(torch.randn(shape).to(device) for _ in range(2 if "optical_flow" in family else 1))


def sizes_that_run(family, model):
    """Two image sizes; the same one twice if the model takes only its own."""
    own = getattr(model, "pretrained_cfg", {}).get("input_size", (3, 224, 224))[-1]
    found = []
    for size in (64, 96, 128, 160, 224, 256, own):
        try:
            model(*example(family, 1, size))
        except RuntimeError, AssertionError, ValueError:
            continue
        found.append(size)
        if len(found) == 2:
            break
    return found[0], found[-1]


def give_statistics(model, arguments):
    """Statistics near those of the data, as after training, so that the signal neither dies nor explodes."""

    def calibrate(norm, inputs):
        values = inputs[0].transpose(0, 1).flatten(1)
        spread = values.var() + 1e-6
        norm.running_mean.copy_(values.mean() + 0.2 * spread.sqrt() * torch.randn(len(values)))
        norm.running_var.copy_(spread * (0.7 + torch.rand(len(values))))

    for norm in norms(model):
        if norm.weight is not None:
            norm.weight.uniform_(0.4, 1.0)[::3] *= -1
            norm.bias.normal_(0, 0.2)
    handles = [norm.register_forward_pre_hook(calibrate) for norm in norms(model)]
    model(*arguments)
    for handle in handles:
        handle.remove()


def largest_error(expected, actual):
    pairs = zip(named_results(expected), named_results(actual), strict=True)
    tensors = [(a.double(), b.double()) for (_, a), (_, b) in pairs if isinstance(a, torch.Tensor) and a.numel()]
    return max((((a - b).abs().max() / a.abs().max().clamp_min(1e-30)).item() for a, b in tensors), default=0.0)


def unseen_error(family, model, folded, arguments):
    if "detection" in family:  # Which boxes survive is decided by rounding, so compare what they are chosen from.
        arguments, model, folded = (torch.stack(*arguments),), model.backbone, folded.backbone
    methods = [name for name in METHODS if hasattr(model, name)]
    return max(largest_error(getattr(model, name)(*arguments), getattr(folded, name)(*arguments)) for name in methods)


@torch.no_grad()
def measure(family, name, build, device):
    torch.manual_seed(0)
    model = build().eval()
    if hasattr(model, "transform") and not model.transform.fixed_size:
        model.transform.min_size, model.transform.max_size = (128,), 160
        if hasattr(model, "rpn"):
            model.rpn._post_nms_top_n["testing"] = 8
    first, second = sizes_that_run(family, model)
    give_statistics(model, example(family, 2, first))
    started = time.process_time()
    folded, report = bnfold.fold(model.to(device), example(family, 1, first, device))
    seconds = time.process_time() - started
    names = {path for path, module in model.named_modules() if holds_statistics(module)}
    kept = {entry.name: entry.reason for entry in report.kept if entry.name in names}
    left = len(norms(folded))
    error = unseen_error(family, model, folded, example(family, 2, second, device))
    return {"model": name, "norms": len(names), "left": left, "kept": kept, "error": error, "seconds": seconds}


def why(reason):
    if "no example runs" in reason:
        return "runs only in training"
    before = reason.partition("; after it")[0]
    if re.search(r"\.forward_\w+ \S+( can return|, on a path)", before):
        return "another public method can return its input"
    if "does not keep its channels apart" in reason:
        return "a reshape with computed sizes lies next to it"
    if "pads with zeros" in reason:
        return "no layer before it can take it, and the next one pads"
    if "lets no scale or shift through" in before:
        return "no layer next to it can take it"
    return reason if len(reason) < 100 else reason[:97] + "..."


def table(results):
    rows = [(family, result) for family, result in sorted(results.items()) if result.get("model")]
    yield "| Family | Model | Batch norms | Left | Error | Why they stay |\n|---|---|--:|--:|--:|---|"
    for family, result in rows:
        if "crash" in result:
            yield f"| {family} | {result['model']} | | | | **{result['crash'][:100]}** |"
        else:
            reasons = "; ".join(
                f"{count}: {text}" for text, count in Counter(map(why, result["kept"].values())).items()
            )
            cells = family, result["model"], result["norms"], result["left"], f"{result['error']:.0e}", reasons
            yield f"| {' | '.join(map(str, cells))} |"
    done = [result for _, result in rows if "crash" not in result]
    total, left = (sum(result[key] for result in done) for key in ("norms", "left"))
    wrong = sum(not result["error"] <= TOLERANCE for result in done)
    yield (
        f"\n{len(rows)} families: {total - left:,} of {total:,} batch norms removed ({1 - left / max(total, 1):.1%}), "
        f"{len(rows) - len(done)} crashes, {wrong} errors above {TOLERANCE:.0e}."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("families", nargs="*", help="run just these, again; such as timm/resnet")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    torch.backends.cudnn.allow_tf32 = False  # Its rounding is above the tolerance.
    warnings.simplefilter("ignore")
    lines = options.results.read_text().splitlines() if options.results.exists() else []
    results = dict(map(json.loads, lines))
    for family, builders in families().items():
        if family in options.families or not (options.families or family in results):
            name = results[family]["model"] if family in results else smallest_with_norms(builders)
            try:
                results[family] = measure(family, name, builders[name], options.device) if name else {"model": None}
            except Exception as error:
                results[family] = {"model": name, "crash": f"{type(error).__name__}: {error}"}
            with options.results.open("a") as file:
                print(json.dumps([family, results[family]]), file=file)
    print(*table(results), sep="\n")


if __name__ == "__main__":
    main()
