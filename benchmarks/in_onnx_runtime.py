"""ONNX Runtime on the CPU. The original runs with the runtime's own optimiser on, as does every contender."""

import copy
from functools import partial

import onnxruntime
import onnxscript.optimizer
import onnxsim
import onnxslim

import bnfold
from benchmarks import torch_models
from benchmarks.contest import BATCHES, CEILING, contest, prepared

PEERS = {
    "onnxslim": onnxslim.slim,
    "onnxsim": lambda model: onnxsim.simplify(model)[0],
    "onnxscript": onnxscript.optimizer.optimize,
}


def session(model, threads, optimise=True):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    # A waiting thread that spins would take a core from the next contender.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def first_output(running, x):
    return running.run(None, {"x": x})[0]


def count(model):
    return "fails" if model is None else sum(node.op_type == "BatchNormalization" for node in model.graph.node)


def measure(threads, wanted):
    for name in filter(wanted, torch_models.MODELS):
        module = torch_models.build(name)
        model = torch_models.export(module)
        models = prepared({label: partial(peer, copy.deepcopy(model)) for label, peer in PEERS.items()})
        models["bnfold"] = bnfold.fold(model, shape=(1, 3, 224, 224))[0]
        left = {label: count(other) for label, other in ({"original": model} | models).items()}
        left["exhaustive"] = len(bnfold.inspect(model, exhaustive=True).kept)
        models = {CEILING: torch_models.export(torch_models.without_norms(module))} | models
        sessions = {"optimiser off": session(model, threads, optimise=False)}
        sessions |= {label: other and session(other, threads) for label, other in models.items()}
        for batch in BATCHES:
            x = torch_models.images(batch).numpy()
            sessions["tune"] = session(bnfold.fold(model, x, tune=True)[0], threads)
            calls = {label: other and partial(first_output, other, x) for label, other in sessions.items()}
            result = contest(partial(first_output, session(model, threads), x), calls)
            yield {"model": name, "batch": batch, "threads": threads, "left": left, **result}
