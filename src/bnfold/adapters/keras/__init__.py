"""Keras 3, on any back end, and tf_keras."""

from bnfold.adapters.keras.files import load, save
from bnfold.adapters.keras.subject import open_model

__all__ = ["load", "open_model", "save"]
