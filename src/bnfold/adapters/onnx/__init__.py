"""ONNX models, read and edited as protobuf messages and run in ONNX Runtime."""

from bnfold.adapters.onnx.files import load, load_detached, save
from bnfold.adapters.onnx.subject import open_model
from bnfold.adapters.onnx.weights import ExternalModel

__all__ = ["ExternalModel", "load", "load_detached", "open_model", "save"]
