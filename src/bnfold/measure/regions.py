"""Comparing one changed region on its own, fed with noise."""

from dataclasses import replace

from bnfold.adapters.protocol import Input, Sample, Subject
from bnfold.errors import CannotRun
from bnfold.graph import Affine, Linear, Shape, Tensor
from bnfold.measure import running
from bnfold.measure.comparing import Baseline, Label, Run, Values, compare, is_erratic
from bnfold.measure.distance import Value
from bnfold.measure.results import Comparison
from bnfold.measure.samples import REGION_SIZES
from bnfold.plan import Region


def compare_region(original: Subject, folded: Subject, region: Region, coarsest: float) -> dict[Label, Comparison]:
    sources = {str(index): tensor for index, tensor in enumerate(region.sources)}

    def runner(subject: Subject) -> Run:
        run = subject.region_runner(region.sources, region.checks)

        def values(sample: Sample) -> Values:
            results = run({sources[name]: array for name, array in sample.arrays.items()})
            return {Label.of(tensor, "region"): Value.thinned(array) for tensor, array in results.items()}

        return values

    run = runner(original)
    inputs = [Input(name, _source_shape(tensor), tensor.dtype) for name, tensor in sources.items()]
    baseline = Baseline.of(run, running.run_generated(inputs, run, REGION_SIZES), coarsest)
    found = compare(baseline, map(runner(folded), baseline.samples), lambda: run)
    if len(found) < len(region.checks) or any(each.ok and is_erratic(each) for each in found.values()):
        raise CannotRun("its result cannot be observed, or is random")
    return {label: replace(comparison, informative=True) for label, comparison in found.items()}


def _source_shape(tensor: Tensor) -> Shape:
    """The tensor's shape, with the channel count that its readers' weights fix."""
    if tensor.shape is None:
        raise CannotRun(f"the rank of {tensor.name} is unknown")
    shape = list(tensor.shape)
    for op in (reader.op for reader in tensor.readers):
        if isinstance(op, Linear) and len(op.in_axes) == 1:
            shape[op.in_axes[0]] = op.kernel.shape[0] * op.kernel.shape[2]
        elif isinstance(op, Affine):
            for axis, size in enumerate(op.scale.shape, len(shape) - op.scale.ndim):
                shape[axis] = size if size > 1 else shape[axis]
    return tuple(shape)
