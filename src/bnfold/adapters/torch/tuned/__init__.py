"""Faster ways to run a folded module on this machine. Each gives a module of the same class."""

from bnfold.adapters.torch.tuned.variants import channels_last, compiled, packed

__all__ = ["channels_last", "compiled", "packed"]
