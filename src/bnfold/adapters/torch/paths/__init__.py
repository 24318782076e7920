"""Where values can flow in any call of a model, found by running its bytecode on unknown inputs.

Attributes of modules are known, so branches and loops on them are followed exactly; any other branch is taken both
ways. The result is a list of sites, the places where a primitive op may run, each with everything it may be given.
"""

from bnfold.adapters.torch.paths.bytecode import Place
from bnfold.adapters.torch.paths.entries import explore
from bnfold.adapters.torch.paths.facts import Facts, Output, Site, Slot

__all__ = ["Facts", "Output", "Place", "Site", "Slot", "explore"]
