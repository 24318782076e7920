"""Why a fold also holds for the calls that the examples did not make.

A recording shows where each tensor went once. The exploration lists everywhere it can go, in any call of any public
method. A tensor is *sealed* if the two agree: whatever its site makes goes only to the readers that were recorded, and
they get nothing else in its place. Any call that enters a region of sealed tensors therefore meets the recorded region
again, or a part of it, for which the edits were planned. Every other tensor is pinned to its value.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from bnfold.adapters.torch.paths import Facts, Output, Place, Site, Slot, values
from bnfold.adapters.torch.paths.facts import Source
from bnfold.adapters.torch.paths.values import BATCH, Items, Known, Open, is_fixed, leaves
from bnfold.adapters.torch.recording import Op, Recording, Value
from bnfold.graph import Refusal

_TRUST = "pass trust_examples=True if the examples show every path"
_COVER = f"add an example that runs it, or {_TRUST}"


class Proof:
    def __init__(self, recording: Recording, facts: Facts, *, trusting: bool) -> None:
        self.facts, self.trusting = facts, trusting
        self.ops_at: dict[Site, list[Op]] = defaultdict(list)
        self._instances: dict[Source, list[Value]] = defaultdict(list)
        self._reads: dict[Value, list[tuple[Op, int]]] = defaultdict(list)
        for op in recording.ops:
            self.ops_at[self.site(op)].append(op)
            for position, value in enumerate(op.inputs):
                self._reads[value].append((op, position))
            for value in op.outputs:
                self._instances[self.source(value)].append(value)
        self._operands = {site: _varying(given) for site, given in facts.sites.items()}
        self._uses: dict[Source, list[tuple[Site, int]]] = defaultdict(list)
        self._slot_uses: dict[Slot, set[Site]] = defaultdict(set)
        self._unrun: dict[str, Site] = {}
        for site, operands in self._operands.items():
            for position, operand in enumerate(operands):
                for source in values.sources(operand):
                    self._uses[source].append((site, position))
            for source in values.sources(facts.sites[site]):
                if isinstance(source, Slot):
                    self._slot_uses[source].add(site)
            if site not in self.ops_at and any(map(values.sources, operands)):
                self._unrun.setdefault(site.module, site)
        self._leaks: dict[Source, Refusal | None] = {}
        self._forks: dict[Value, bool] = {}
        unrun = (operand for site, given in self._operands.items() if site not in self.ops_at for operand in given)
        read_unseen = {identity for operand in unrun for identity in values.identities(operand)}
        places = {site.place for site in self.ops_at}
        self._written_unseen = {
            key for key, place in facts.written.items() if key in read_unseen or place not in places
        }
        for site, given in reversed(self._operands.items()):  # What a path that no example took makes may be a view.
            if site not in self.ops_at and Output(site) in self._written_unseen:
                self._written_unseen.update(*map(values.identities, given[:1]))

    def site(self, op: Op) -> Site:
        """Turns that the exploration cannot tell apart, as in a loop over the inputs, share one site."""
        module, call, place, turn = op.site
        counts = self.facts.counts
        return Site(module, min(call, counts.get(module, 0)), place, min(turn, counts.get((module, place), 0)))

    def source(self, value: Value) -> Source:
        return Output(self.site(value.producer), value.position) if value.producer else None

    def leak(self, value: Value) -> Refusal | None:
        """Why the tensor is not sealed."""
        if value.is_returned:
            return Refusal(f"{value.name} is an output of the model")
        if value.producer is None:
            return Refusal(f"{value.name} is an input of the model")
        source = self.source(value)
        if not self.trusting and source not in self._leaks:
            assert source is not None and not isinstance(source, Slot)
            self._leaks[source] = next(self._disagreements(source, value.name), None)
        stored = Refusal(f"{value.name} is stored for use after the call") if value.is_kept else None
        return self._leaks.get(source) or stored

    def _disagreements(self, source: Output, name: str) -> Iterator[Refusal]:
        whole = Output(source.site, -1)
        if source.site not in self.facts.sites:
            yield Refusal(f"{name} comes from {source.site.place}, whose callers cannot be followed", _TRUST)
        if place := self.facts.exposed.get(source) or self.facts.exposed.get(whole):
            yield Refusal(f"{place} can return or keep {name}", _TRUST)
        for site, position in (*self._uses.get(source, ()), *self._uses.get(whole, ())):
            if site not in self.ops_at:
                yield Refusal(f"{name} can also be read in {site.place}, on a path that no example took", _COVER)
            elif self._only_source(site, position) != source or any(
                position >= len(op.inputs) or self.source(op.inputs[position]) != source for op in self.ops_at[site]
            ):
                yield Refusal(f"{_reader(site)} can be given {name} or something else", _TRUST)
        for op, position in (read for instance in self._instances[source] for read in self._reads[instance]):
            if self._only_source(self.site(op), position) != source:
                yield Refusal(f"the way of {name} to {_reader(op.site)} cannot be followed", _TRUST)

    def _operand(self, site: Site, position: int) -> values.Value:
        operands = self._operands.get(site, [])
        return operands[position] if position < len(operands) else values.UNBOUND

    def _only_source(self, site: Site, position: int) -> Source:
        operand = self._operand(site, position)
        return next(iter(operand.sources)) if isinstance(operand, Open) and len(operand.sources) == 1 else None

    def is_sure(self, op: Op, position: int) -> bool:
        """Whether the op never gets another tensor, which might have other sizes, in the place of this input."""
        value, found = op.inputs[position], values.sources(self._operand(self.site(op), position))
        return self.trusting or (found == {self.source(value)} and (value.producer is not None or self.is_fork(value)))

    def is_fork(self, value: Value) -> bool:
        """Whether the tensor's readers get one and the same tensor in every call. A merge needs it even if pinned."""
        if self.trusting or len(value.readers) < 2:
            return True
        if value not in self._forks:
            given = [values.identities(self._operand(self.site(op), at)) for op, at in self._reads[value]]
            views = {self.source(alias) for alias in value.aliases if alias.producer}
            is_written = not self._written_unseen.isdisjoint(views.union(*given))
            self._forks[value] = bool(set.intersection(*given)) and not is_written
        return self._forks[value]

    def open_arguments(self, op: Op) -> set[int | str] | None:
        """Which arguments, besides the first and the tensors, may differ between calls; None if anything may."""
        given = self.facts.sites.get(self.site(op))
        if not isinstance(given, Items) or not given.values or not _is_call_of(given.values[0], op):
            return set() if self.trusting else None
        if len(self._operands[self.site(op)]) == len(op.inputs):
            return set()
        if self.trusting and op.name in ("batch_norm", "dropout", "cat"):
            return set()
        positional, keywords = _arguments(given)
        if positional is None or keywords is None or keywords.rest:
            return None
        named = dict((*enumerate(positional.values), *zip(keywords.keys or (), keywords.values, strict=True)))
        found = {key for key, value in named.items() if key != 0 and isinstance(key, int | str) and not is_fixed(value)}
        # The number of widths says which axes are padded.
        if op.name == "pad" and not self.trusting and not all(_has_one_length(named.get(key)) for key in found):
            return None
        return found | ({len(positional.values)} if positional.rest else set()) or None

    def sizes(self, op: Op) -> list[str]:
        """For each size that a reshape is given: "fixed", "batch" (the first size of some tensor) or "open"."""
        given, rank = self.facts.sites.get(self.site(op)), len(op.outputs[0].shape)
        positional = _arguments(given)[0] if isinstance(given, Items) else None
        sizes = list(leaves(Items(positional.values[1:], positional.rest), split=False)) if positional else []
        if len(sizes) != rank:
            return ["open"] * rank
        return ["fixed" if isinstance(size, Known) else "batch" if size == BATCH else "open" for size in sizes]

    def is_given(self, op: Op, slot: Slot) -> bool:
        """Whether the op gets this attribute, even if it is None."""
        site = self.site(op)
        return site in self._slot_uses.get(slot, ()) or (self.trusting and site not in self.facts.sites)

    def other_use(self, slot: Slot, sites: set[Site]) -> Place | None:
        """Where else than at these sites the attribute's value may be used."""
        others = (site.place for site in self._slot_uses.get(slot, ()) if site not in sites)
        return self.facts.exposed.get(slot) or next(others, None)

    def irregularity(self, module: str) -> Refusal | None:
        """Why other calls of the module may not be the recorded series of ops."""
        if self.trusting:
            return None
        place = self.facts.irregular.get(module) or (self._unrun[module].place if module in self._unrun else None)
        return place and Refusal(f"{module} may do something else in other calls, at {place}", _TRUST)

    def listing(self, modules: Iterable[str]) -> Refusal | None:
        """Why none of these modules' weights may change, even in a stand-in."""
        for module in () if self.trusting else modules:
            if place := self.facts.listed.get(module):
                return Refusal(f"{place} computes with the weights of {module}, which it finds by listing them", _TRUST)
        return None

    def may_be_written(self, value: Value) -> bool:
        return self.source(value) in self.facts.written


def _varying(given: values.Value) -> list[values.Value]:
    return [leaf for leaf in leaves(given, split=False) if not is_fixed(leaf)]


def _has_one_length(value: values.Value | None) -> bool:
    return isinstance(value, Items) and not value.rest


def _is_call_of(callee: values.Value, op: Op) -> bool:
    """A method, an operator or the very function: not some other function that happened to run this op."""
    if not isinstance(callee, Known):
        return False
    return isinstance(callee.item, str) or getattr(callee.item, "__name__", "").strip("_") == op.name


def _arguments(given: Items) -> tuple[Items | None, Items | None]:
    """The positional arguments, with a method's receiver first, and the keywords. An operator has neither."""
    *receiver, positional, keywords = given.values[1:] if len(given.values) > 2 else (None, None)
    if not isinstance(positional, Items) or not isinstance(keywords, Items) or keywords.keys is None:
        return None, None
    return Items((*filter(None, receiver), *positional.values), positional.rest), keywords


def _reader(site: Site) -> str:
    return site.module if "torch/nn/modules" in site.place.file.replace("\\", "/") and site.module else str(site.place)
