"""Train the model that `make demo` folds: a small RepVGG on scikit-learn's 1,797 handwritten digits.

The digits are from "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (UCI, CC BY 4.0).
Writes demo.onnx, and one held-out digit as demo.npy. Needs the `dev` extra.
"""

from collections import OrderedDict
from pathlib import Path

import numpy as np
import onnx
import torch
from sklearn.datasets import load_digits
from torch import nn

HERE = Path(__file__).parent
HELD_OUT = 360
EPOCHS = 12


class Block(nn.Module):
    """A 3x3 conv, a 1x1 conv and, where shapes allow, the input itself: each has a batch norm, and they are summed."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.conv3, self.bn3 = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs)
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 1, bias=False), nn.BatchNorm2d(outputs)
        self.bn = nn.BatchNorm2d(outputs) if inputs == outputs else None

    def forward(self, x):
        total = self.bn3(self.conv3(x)) + self.bn1(self.conv1(x))
        return torch.relu(total if self.bn is None else total + self.bn(x))


def network():
    blocks = OrderedDict(block1=Block(1, 32), block2=Block(32, 32), block3=Block(32, 32))
    return nn.Sequential(blocks | {"pool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten(), "head": nn.Linear(32, 10)})


def train(model, images, labels):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(images)).split(32):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
        schedule.step()
    model.eval()


def export(model, example, path):
    # Left to optimise, the exporter would fold the plain conv and batch norm pairs itself.
    torch.onnx.export(
        model,
        (example,),
        path,
        dynamo=False,
        do_constant_folding=False,
        input_names=["image"],
        output_names=["logits"],
        dynamic_axes={"image": {0: "batch"}, "logits": {0: "batch"}},
    )
    exported = onnx.load(path)
    for node in exported.graph.node:
        if node.op_type in ("Conv", "BatchNormalization", "Gemm"):
            node.name = node.input[1].removesuffix(".weight")
    onnx.save(exported, path)


def main():
    torch.manual_seed(0)
    digits = load_digits()
    images = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32)
    labels = torch.tensor(digits.target)
    model = network()
    train(model, images[HELD_OUT:], labels[HELD_OUT:])
    right = (model(images[:HELD_OUT]).argmax(1) == labels[:HELD_OUT]).sum()
    print(f"{right} of {HELD_OUT} held-out digits are right")
    export(model, images[:1], HERE / "demo.onnx")
    np.save(HERE / "demo.npy", images[:1].numpy())


if __name__ == "__main__":
    main()
