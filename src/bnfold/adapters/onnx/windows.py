"""Where the window of a conv or pool lies on its input. `taps` are the kernel's spatial sizes."""

from collections.abc import Sequence

from bnfold.adapters.onnx.step import Step
from bnfold.graph import Window


def may_pad(step: Step, taps: Sequence[int]) -> bool:
    if step.pads_to_same:
        return any(most > 0 for _, most in _shortfalls(step, taps))
    return any(step.attributes.get("pads", ()))


def exact(step: Step, taps: Sequence[int]) -> Window | None:
    """None where it depends on a size that is not known, or on the runtime."""
    mode = step.attributes.get("auto_pad")
    if step.pads_to_same:
        pads = []
        for least, most in _shortfalls(step, taps):
            total = max(most, 0)
            # With three or more elements to spare, ONNX Runtime may start inside the input, as if it padded by -1.
            if least < -2 or max(least, 0) != total:
                return None
            before = total // 2 if mode == b"SAME_UPPER" else total - total // 2
            pads.append((before, total - before))
    else:
        amounts = step.attributes.get("pads") or [0, 0] * len(taps)
        if mode == b"VALID" and any(amounts):
            return None
        pads = list(zip(amounts[: len(taps)], amounts[len(taps) :], strict=True))
    return Window(_per_axis(step, "strides", taps), _per_axis(step, "dilations", taps), tuple(pads))


def _shortfalls(step: Step, taps: Sequence[int]) -> list[tuple[int, int]]:
    """For each axis, the least and the most by which the input may be too short for the last window."""
    strides, dilations = _per_axis(step, "strides", taps), _per_axis(step, "dilations", taps)
    found = []
    for size, count, stride, dilation in zip(step.shape()[2:], taps, strides, dilations, strict=True):
        extent = (count - 1) * dilation + 1
        longest, shortest = (size % stride or stride,) * 2 if isinstance(size, int) else (stride, 1)
        found.append((extent - longest, extent - shortest))
    return found


def _per_axis(step: Step, name: str, taps: Sequence[int]) -> tuple[int, ...]:
    return tuple(step.attributes.get(name) or [1] * len(taps))
