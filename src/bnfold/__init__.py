"""Fold batch norms into neighbouring weights, prove the result equal, and show the time saved."""

from bnfold.errors import CannotRun, Error, InputError, VerificationError

__all__ = ["CannotRun", "Error", "InputError", "VerificationError"]
