"""What bnfold itself costs, through the command and through Python."""

import os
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
module = torch_models.build("resnet50")
torch.save(module, "resnet50.pt")
onnx.save(torch_models.export(module), "resnet50.onnx")
model = in_keras.build("ResNet50")
model.save("resnet50.keras")
function = tf.function(model).get_concrete_function(tf.TensorSpec([None, 224, 224, 3]))
open("resnet50.pb", "wb").write(convert_variables_to_constants_v2(function).graph.as_graph_def().SerializeToString())
layers = keras.layers
keras.Sequential([keras.Input((8, 8, 1)), layers.Conv2D(4, 3), layers.BatchNormalization()]).save("tiny.keras")
torch.save(torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4)).eval(), "tiny.pt")
numpy.save("first.npy", torch_models.images(8).numpy())
numpy.save("last.npy", in_keras.images(8))
"""
TIME_CALLS = """
import sys, time, numpy, bnfold
path, data = sys.argv[1:3]
options = {"feed": {"keep": 1}, "outputs": "logits"} if path.endswith("frozen.pb") else {}
data = numpy.load(data) if data.endswith(".npy") else numpy.random.default_rng(0).random(eval(data), "float32")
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


def run(folder, *command):
    """CPU seconds, peak MiB and standard output."""
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    child = subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True)
    output = child.stdout.read()
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise RuntimeError(f"{command} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, output


def commands(folder, jobs, rounds):
    """Medians of interleaved rounds."""
    results = {name: [] for name in jobs}
    for _ in range(rounds):
        for name, command in jobs.items():
            start = time.perf_counter()
            seconds, memory, _ = run(folder, *command)
            results[name].append((seconds, time.perf_counter() - start, memory))
    for name, figures in results.items():
        seconds, wall, memory = map(median, zip(*figures, strict=True))
        yield {"table": "commands", "Command": f"`{name}`", "CPU s": seconds, "Wall s": wall, "Peak MiB": round(memory)}


def measure(threads, wanted):
    bnfold, python = BIN / "bnfold", sys.executable
    with tempfile.TemporaryDirectory() as folder:
        run(folder, python, "-c", MAKE_FILES)

        def fold(name):
            return bnfold, "fold", name, "-o", f"out-{Path(name).name}", "--force"

        quick = {
            'python -c "import bnfold"': (python, "-c", "import bnfold"),
            "bnfold --help": (bnfold, "--help"),
            "bnfold fold demo.onnx": fold(ROOT / "examples/demo.onnx"),
            "bnfold fold resnet50.onnx": fold("resnet50.onnx"),
            "onnxslim resnet50.onnx": (BIN / "onnxslim", "resnet50.onnx", "slim.onnx"),
            "onnxslim resnet50.onnx --model-check": (BIN / "onnxslim", "resnet50.onnx", "slim.onnx", "--model-check"),
            "bnfold inspect resnet50.onnx": (bnfold, "inspect", "resnet50.onnx"),
            "bnfold verify resnet50.onnx folded.onnx": (bnfold, "verify", "resnet50.onnx", "out-resnet50.onnx"),
        }
        if wanted("commands"):
            yield from commands(folder, quick, rounds=5)
            slow = {f"bnfold fold {name}": fold(name) for name in ("tiny.keras", "resnet50.keras", "resnet50.pb")}
            yield from commands(folder, slow, rounds=1)
        models = {
            "PyTorch, tiny": ("tiny.pt", "8,3,8,8"),
            "PyTorch, ResNet-50": ("resnet50.pt", "first.npy"),
            "ONNX, tiny": (ROOT / "examples/demo.onnx", ROOT / "examples/demo.npy"),
            "ONNX, ResNet-50": ("resnet50.onnx", "first.npy"),
            "Keras, tiny": ("tiny.keras", "8,8,8,1"),
            "Keras, ResNet-50": ("resnet50.keras", "last.npy"),
            "TensorFlow, tiny": (ROOT / "tests/data/tf1/frozen.pb", "8,28,28,1"),
            "TensorFlow, ResNet-50": ("resnet50.pb", "last.npy"),
        }
        for name in filter(wanted, models):
            output = run(folder, python, "-c", TIME_CALLS, *models[name])[2]
            seconds = [float(line[4:]) for line in output.splitlines() if line.startswith("cpu ")]
            yield {"table": "calls", "Model": name, **dict(zip(CALLS, seconds, strict=True))}
