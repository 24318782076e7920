"""ONNX models, read and edited as protobuf messages and run in ONNX Runtime."""

from bnfold.adapters.onnx.files import load, save
from bnfold.adapters.onnx.subject import open_model
from bnfold.adapters.onnx.weights import ExternalModel

__all__ = ["ExternalModel", "load", "open_model", "save"]
