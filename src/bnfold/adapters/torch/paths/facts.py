"""What the exploration finds, in terms that a recording can be matched against."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from bnfold.adapters.torch.paths.bytecode import Place

if TYPE_CHECKING:
    from bnfold.adapters.torch.paths.values import Value


class Site(NamedTuple):
    """Where a primitive op runs. The two counts tell apart the uses of a shared layer, a helper or a loop's body."""

    module: str
    """The innermost module being called."""
    call: int
    """How often its caller had called it before."""
    place: Place
    turn: int
    """How often this call of the module had reached the place before."""


class Output(NamedTuple):
    site: Site
    position: int = 0
    """Among the parts of a split; -1 for all of them together."""


class Slot(NamedTuple):
    """A module's attribute that holds a tensor, or None in the place of one."""

    module: str
    name: str


Source = Output | Slot | None
"""None stands for anything else: an argument, a size, a flag."""


@dataclass
class Facts:
    sites: dict[Site, Value] = field(default_factory=dict)
    """The callee and the arguments, joined over every way to get there."""
    exposed: dict[Source, Place] = field(default_factory=dict)
    """Returned to the user, stored, or handed to code that was not followed."""
    written: dict[Hashable, Place] = field(default_factory=dict)
    """The sources and aliases of the targets of ops that may work in place."""
    touched: dict[tuple[str, str], Place] = field(default_factory=dict)
    """Modules and the attributes of theirs that are read outside their own calls."""
    irregular: dict[str, Place] = field(default_factory=dict)
    """Modules whose call is more than one fixed series of ops on one positional argument."""
    listed: dict[str, Place] = field(default_factory=dict)
    """Modules whose weights are computed with after being found by a listing, such as `parameters()`."""
    ranked: set[str] = field(default_factory=set)
    """Modules that ask for a tensor's rank."""
    counts: dict[Hashable, int] = field(default_factory=lambda: defaultdict(int))
    """The largest `Site.call` by module, and the largest `Site.turn` by module and place."""
