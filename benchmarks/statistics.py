"""What the training layers and recalibration cost, in interleaved CPU time on one thread.

python -m benchmarks.statistics [layers] [recalibration] [streaming]
"""

import os

os.environ.update(OMP_NUM_THREADS="1", TF_NUM_INTRAOP_THREADS="1", TF_NUM_INTEROP_THREADS="1", TF_CPP_MIN_LOG_LEVEL="2")

import sys
import time
from functools import partial
from itertools import chain

import keras
import numpy as np
import onnxruntime
import tensorflow as tf
import torch
import torchvision
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2
from torch import nn

import bnfold
from bnfold.layers.keras import BatchNorm as KerasBatchNorm
from bnfold.layers.torch import BatchNorm as TorchBatchNorm

WIDTHS = (3, 32, 32, 64, 64, 128, 128)
SIZE = 32


def ratio(call, baseline, rounds):
    """The median over rounds of one's CPU time over the other's. They take turns to go first."""
    times = np.zeros((rounds + 1, 2))
    for index, row in enumerate(times):
        for which in (index % 2, 1 - index % 2):
            start = time.process_time()
            (call, baseline)[which]()
            row[which] = time.process_time() - start
    return np.median(times[1:, 0] / times[1:, 1])


def images(count):
    """Ten classes, one after another, which differ in their pattern and contrast."""
    rng = np.random.default_rng(0)
    patterns = rng.normal(0, 1, (10, 3, 4, 4)).repeat(SIZE // 4, 2).repeat(SIZE // 4, 3) * rng.uniform(
        0.3, 2, (10, 1, 1, 1)
    )
    return (patterns[np.arange(count) * 10 // count] + rng.normal(0, 1, (count, 3, SIZE, SIZE))).astype(np.float32)


def torch_net(norm=nn.BatchNorm2d):
    torch.manual_seed(0)
    net = nn.Sequential()
    for depth, width in enumerate(WIDTHS[1:]):
        net.extend([nn.Conv2d(WIDTHS[depth], width, 3, 2 if depth in (2, 4) else 1, 1), norm(width), nn.ReLU()])
    return net


def keras_net(norm=keras.layers.BatchNormalization):
    net = keras.Sequential([keras.Input((SIZE, SIZE, 3))])
    for depth, width in enumerate(WIDTHS[1:]):
        for layer in (keras.layers.Conv2D(width, 3, 2 if depth in (2, 4) else 1, "same"), norm(), keras.layers.ReLU()):
            net.add(layer)
    return net


def torch_step(model, shape):
    x = torch.randn(shape, requires_grad=True)
    gradient = torch.randn_like(model(x))
    return lambda: torch.autograd.grad(model(x), [x, *model.parameters()], gradient)


def keras_step(model, shape):
    x = tf.random.normal(np.roll(shape[1:], -1).tolist())[None] * tf.ones([shape[0]] + [1] * (len(shape) - 1))
    gradient = tf.random.normal(model(x).shape)

    @tf.function
    def step(x, gradient):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = model(x, training=True)
        return tape.gradient(y, [x, *model.trainable_weights], gradient)

    return partial(step, x, gradient)


def layers():
    print("Forward and backward, over the native layer's time")
    for shape in ((32, 64, 32, 32), (256, 1024), (32, 64)):
        native = (nn.BatchNorm2d if len(shape) == 4 else nn.BatchNorm1d)(shape[1])
        in_torch = ratio(torch_step(TorchBatchNorm(shape[1]), shape), torch_step(native, shape), 200)
        in_keras = ratio(keras_step(KerasBatchNorm(), shape), keras_step(keras.layers.BatchNormalization(), shape), 200)
        print(f"  the layer alone on {shape}: PyTorch {in_torch:.3f}, Keras {in_keras:.3f}")
    shape = (32, 3, SIZE, SIZE)
    in_torch = ratio(torch_step(torch_net(TorchBatchNorm), shape), torch_step(torch_net(), shape), 40)
    in_keras = ratio(keras_step(keras_net(KerasBatchNorm), shape), keras_step(keras_net(), shape), 40)
    print(f"  a six-layer convnet, batches of 32: PyTorch {in_torch:.3f}, Keras {in_keras:.3f}")


def torch_runtimes(module, x):
    """Each framework's model, its data, and one call as it would be deployed."""
    yield "PyTorch", module, x, torch.no_grad()(lambda batch: module(torch.from_numpy(batch)))
    example, axes = (torch.from_numpy(x[:2]),), [{0: "batch"}]
    proto = torch.onnx.export(module, example, input_names=["x"], dynamic_shapes=axes, optimize=False, verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(proto.model_proto.SerializeToString(), options)
    yield "ONNX", proto.model_proto, x, lambda batch: session.run(None, {"x": batch})


def keras_runtimes(x):
    model, x = keras_net(), np.ascontiguousarray(np.moveaxis(x, 1, -1))
    yield "Keras", model, x, model.predict_on_batch
    function = tf.function(model).get_concrete_function(tf.TensorSpec((None, SIZE, SIZE, 3)))
    frozen = convert_variables_to_constants_v2(function)
    yield "TensorFlow", frozen.graph.as_graph_def(), x, lambda batch: frozen(tf.constant(batch))


def recalibration():
    print("Recalibrating, over the time of one inference pass in the same batches")
    x = images(1024)
    dense = [nn.Linear(256, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Linear(256, 256), nn.BatchNorm1d(256), nn.ReLU()]
    large = x[::32].repeat(7, 2).repeat(7, 3)
    nets = {
        "the convnet, 1,024 images": (chain(torch_runtimes(torch_net().eval(), x), keras_runtimes(x)), (64, 1)),
        "MobileNetV2, 32 images": (torch_runtimes(torchvision.models.mobilenet_v2().eval(), large), (4,)),
        "two dense layers, 12,288 rows": (torch_runtimes(nn.Sequential(*dense).eval(), x.reshape(-1, 256)), (64,)),
    }
    for net, (runtimes, sizes) in nets.items():
        for name, model, data, infer in runtimes:
            for size in sizes:
                batches = np.split(data, len(data) // size)
                cost = ratio(partial(bnfold.recalibrate, model, batches), partial(each, infer, batches), 3)
                print(f"  {net}, {name}, batches of {size}: {cost:.2f}")


def each(call, batches):
    for batch in batches:
        call(batch)


def streaming():
    print("2,048 sorted images, whose run in one batch takes 1 GiB")
    model, batches = torch_net(), np.split(images(2048), 64)
    truth = bnfold.recalibrate(model, batches)[0][1::3]
    for options in ({"memory": 128 << 20}, {"memory": 32 << 20}, {"memory": 32 << 20, "exact": True}):
        fresh, report = bnfold.recalibrate(model, batches, **options)
        error = max((a.running_var / b.running_var - 1).abs().max() for a, b in zip(fresh[1::3], truth, strict=True))
        print(f"  {options}: {report.passes} passes, residual {report.residual:.1e}, worst variance off by {error:.1e}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (layers, recalibration, streaming)}
    for name in sys.argv[1:] or parts:
        parts[name]()
