"""What the training layers and recalibration cost, in interleaved CPU time."""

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
    """Forward and backward, over the native layer's time."""

    def row(name, shape, in_torch, in_keras, rounds):
        native = nn.BatchNorm2d if len(shape) == 4 else nn.BatchNorm1d
        torch_steps = (torch_step(in_torch(norm), shape) for norm in (TorchBatchNorm, native))
        keras_steps = (keras_step(in_keras(norm), shape) for norm in (KerasBatchNorm, keras.layers.BatchNormalization))
        return {"Model": name, "PyTorch": ratio(*torch_steps, rounds), "Keras": ratio(*keras_steps, rounds)}

    yield row("a six-layer convnet, batches of 32", (32, 3, SIZE, SIZE), torch_net, keras_net, 40)
    for shape in ((32, 64, 32, 32), (256, 1024), (32, 64)):
        name = f"the layer alone, on {'x'.join(map(str, shape))}"
        yield row(name, shape, lambda norm, width=shape[1]: norm(width), lambda norm: norm(), 200)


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
    """The whole call, over the time of one inference pass in the same batches."""
    x = images(1024)
    dense = [nn.Linear(256, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Linear(256, 256), nn.BatchNorm1d(256), nn.ReLU()]
    large = x[::32].repeat(7, 2).repeat(7, 3)
    nets = {
        "the convnet, 1,024 images": (chain(torch_runtimes(torch_net().eval(), x), keras_runtimes(x)), (64, 1)),
        "MobileNetV2, 32 images": (torch_runtimes(torchvision.models.mobilenet_v2().eval(), large), (4,)),
        "two dense layers, 12,288 rows": (torch_runtimes(nn.Sequential(*dense).eval(), x.reshape(-1, 256)), (64,)),
    }
    for net, (runtimes, sizes) in nets.items():
        blank = dict.fromkeys(("PyTorch", "ONNX", "Keras", "TensorFlow"), "")
        rows = [{"Model and data": net, "Batch": size, **blank} for size in sizes]
        for name, model, data, infer in runtimes:
            for row in rows:
                batches = np.split(data, len(data) // row["Batch"])
                row[name] = ratio(partial(bnfold.recalibrate, model, batches), partial(each, infer, batches), 3)
        yield from rows


def each(call, batches):
    for batch in batches:
        call(batch)


def streaming():
    """2,048 sorted images, whose run in one batch takes 1 GiB."""
    model, batches = torch_net(), np.split(images(2048), 64)
    truth = bnfold.recalibrate(model, batches)[0][1::3]
    for mebibytes, exact in ((128, False), (32, False), (32, True)):
        fresh, report = bnfold.recalibrate(model, batches, memory=mebibytes << 20, exact=exact)
        error = max((a.running_var / b.running_var - 1).abs().max() for a, b in zip(fresh[1::3], truth, strict=True))
        yield {
            "Budget": f"{mebibytes} MiB" + ", `exact=True`" * exact,
            "Passes": report.passes,
            "Residual": f"{report.residual:.1e}",
            "Worst variance, against the exact result": f"{error:.1e}",
        }


def measure(threads, wanted):
    for table in (layers, recalibration, streaming):
        if wanted(table.__name__):
            yield from ({"table": table.__name__, **row} for row in table())
