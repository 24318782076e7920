"""Eager PyTorch."""

import copy
import warnings
from functools import partial

import torch
from torch.fx.experimental.optimization import fuse
from torch.jit._freeze import optimize_for_inference
from torch.jit._trace import trace

import bnfold
from benchmarks import torch_models
from benchmarks.contest import BATCHES, CEILING, contest, prepared


def inductor(model, x):
    compiled = torch.compile(copy.deepcopy(model), dynamic=False)
    with torch._inductor.config.patch(freezing=True), torch.no_grad():
        compiled(x)
    return compiled


def jit(model, x):
    """PyTorch 2.16 has these two only under private names."""
    return optimize_for_inference(trace(copy.deepcopy(model), x))


def norms_in_trace(traced):
    """Tracing turns a subclass of batch norm into a function call."""
    calls = sum(node.target is torch.nn.functional.batch_norm for node in traced.graph.nodes)
    return calls + len(torch_models.norms(traced))


def tuned(model, x):
    result, report = bnfold.fold(model, x, tune=True)
    print({trial.name: trial.speedup or trial.outcome for trial in report.trials})
    return result


def measure(threads, wanted):
    warnings.simplefilter("ignore")
    for name in filter(wanted, torch_models.MODELS):
        model = torch_models.build(name)
        plain = prepared({CEILING: partial(torch_models.without_norms, model), "fx fuse": partial(fuse, model)})
        folded, report = bnfold.fold(model, torch_models.images(1))
        left = {
            "original": len(torch_models.norms(model)),
            "fx fuse": norms_in_trace(plain["fx fuse"]) if plain["fx fuse"] else "fails",
            "bnfold": len(report.kept),
            "exhaustive": len(bnfold.inspect(model, torch_models.images(1), exhaustive=True).kept),
        }
        for batch in BATCHES:
            torch.compiler.reset()
            x = torch_models.images(batch)
            peers = prepared({"jit": partial(jit, model, x), "Inductor": partial(inductor, model, x)})
            models = plain | peers | {"bnfold": folded, "tune": tuned(model, x)}
            with torch.no_grad():
                calls = {label: None if other is None else partial(other, x) for label, other in models.items()}
                result = contest(partial(model, x), calls)
            yield {"model": name, "batch": batch, "threads": threads, "left": left, **result}
