"""What bnfold itself costs, through the command and through Python."""

import compileall
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
# Each job has a process of its own, started from this small one, so that its peak memory is its own.
MAKE_FILES = """
import keras, numpy, onnx, torch, torchvision
from benchmarks import in_keras, torch_models
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2
import tensorflow as tf
for name, in_keras_applications in [("resnet50", "ResNet50"), ("inception_v3", "InceptionV3")]:
    module = torch_models.build(name)
    torch.save(module, f"{name}.pt")
    onnx.save(torch_models.export(module), f"{name}.onnx")
    model = in_keras.build(in_keras_applications)
    model.save(f"{name}.keras")
    function = tf.function(model).get_concrete_function(tf.TensorSpec([None, 224, 224, 3]))
    graph = convert_variables_to_constants_v2(function).graph.as_graph_def()
    open(f"{name}.pb", "wb").write(graph.SerializeToString())
layers = keras.layers
keras.Sequential([keras.Input((8, 8, 1)), layers.Conv2D(4, 3), layers.BatchNormalization()]).save("tiny.keras")
torch.save(torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4)).eval(), "tiny.pt")
numpy.save("first.npy", torch_models.images(8).numpy())
numpy.save("last.npy", in_keras.images(8))
for name, shape in {"tiny-first": (8, 3, 8, 8), "tiny-last": (8, 8, 8, 1), "digits": (8, 28, 28, 1)}.items():
    numpy.save(name, numpy.random.default_rng(0).random(shape, "float32"))
"""
TIME_CALLS = """
import sys, time, numpy, bnfold
path, data = sys.argv[1], numpy.load(sys.argv[2])
options = {"feed": {"keep": 1}, "outputs": "logits"} if path.endswith("frozen.pb") else {}
if path.endswith(".pt"):
    import torch
    model, data = torch.load(path, weights_only=False), torch.from_numpy(data)
    examples = (data[:1],)
else:
    model, examples = bnfold.load(path), ()
bnfold.fold, bnfold.recalibrate
def timed(call, *arguments):
    start = time.process_time()
    result = call(*arguments, **options)
    print("cpu", time.process_time() - start)
    return result
folded = timed(bnfold.fold, model, *examples)[0]
timed(bnfold.inspect, model, *examples)
timed(bnfold.verify, model, folded, *examples)
timed(bnfold.recalibrate, model, data)
"""
CALLS = ("fold", "inspect", "verify", "recalibrate")
# Each model's file, and data to recalibrate it on.
MODELS = {
    "PyTorch, tiny": ("tiny.pt", "tiny-first.npy"),
    "PyTorch, ResNet-50": ("resnet50.pt", "first.npy"),
    "PyTorch, Inception v3": ("inception_v3.pt", "first.npy"),
    "ONNX, tiny": (ROOT / "examples/demo.onnx", ROOT / "examples/demo.npy"),
    "ONNX, ResNet-50": ("resnet50.onnx", "first.npy"),
    "ONNX, Inception v3": ("inception_v3.onnx", "first.npy"),
    "Keras, tiny": ("tiny.keras", "tiny-last.npy"),
    "Keras, ResNet-50": ("resnet50.keras", "last.npy"),
    "Keras, Inception v3": ("inception_v3.keras", "last.npy"),
    "TensorFlow, tiny": (ROOT / "tests/data/tf1/frozen.pb", "digits.npy"),
    "TensorFlow, ResNet-50": ("resnet50.pb", "last.npy"),
    "TensorFlow, Inception v3": ("inception_v3.pb", "last.npy"),
}


def run(folder, *command):
    """CPU seconds, peak MiB and standard output."""
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    child = subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True)
    output = child.stdout.read()
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise RuntimeError(f"{command} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, output


def beside_peers(folder):
    """Medians of five interleaved rounds."""
    jobs = [
        'python -c "import bnfold"',
        "bnfold --help",
        "bnfold fold resnet50.onnx -o fast.onnx --force",
        "onnxslim resnet50.onnx slim.onnx",
        "onnxslim resnet50.onnx slim.onnx --model-check",
        "bnfold fold inception_v3.onnx -o fast.onnx --force",
        "onnxslim inception_v3.onnx slim.onnx",
        "onnxslim inception_v3.onnx slim.onnx --model-check",
    ]
    results = {job: [] for job in jobs}
    for job in jobs * 5:
        program, *arguments = shlex.split(job)
        start = time.perf_counter()
        seconds, memory, _ = run(folder, BIN / program, *arguments)
        results[job].append((seconds, time.perf_counter() - start, memory))
    for job, figures in results.items():
        seconds, wall, memory = map(median, zip(*figures, strict=True))
        yield {"Command": f"`{job}`", "CPU s": seconds, "Wall s": wall, "Peak MiB": round(memory)}


def as_commands(folder, model, data):
    output = f"out{Path(model).suffix}"
    options = ["--feed=keep=1", "--outputs=logits"] if Path(model).name == "frozen.pb" else []
    writing = ["-o", output, "--force"]
    arguments = {"fold": writing, "inspect": [], "verify": [output], "recalibrate": ["--data", data, *writing]}
    figures = {call: run(folder, BIN / "bnfold", call, model, *arguments[call], *options) for call in CALLS}
    return {call: seconds for call, (seconds, _, _) in figures.items()} | {
        "Peak MiB of fold": round(figures["fold"][1])
    }


def as_calls(folder, model, data):
    output = run(folder, sys.executable, "-c", TIME_CALLS, model, data)[2]
    return dict(zip(CALLS, (float(line[4:]) for line in output.splitlines() if line.startswith("cpu ")), strict=True))


def measure(threads, wanted):
    compileall.compile_dir(ROOT / "src", quiet=1)  # As pip does for a wheel, and did for the peers.
    with tempfile.TemporaryDirectory() as folder:
        run(folder, sys.executable, "-c", MAKE_FILES)
        if wanted("peers"):
            yield from ({"table": "peers", **row} for row in beside_peers(folder))
        for name in filter(wanted, MODELS):
            if not name.startswith("PyTorch"):
                yield {"table": "commands", "Model": name, **as_commands(folder, *MODELS[name])}
        for name in filter(wanted, MODELS):
            yield {"table": "calls", "Model": name, **as_calls(folder, *MODELS[name])}
