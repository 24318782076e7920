"""The graph drawn like a commit log: one row for each layer, and a lane for each value that is still to be read.

Its height is linear in the layers and no label can overlap another, however large the model.
"""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

from bnfold.report.data import Layer

ROW = 24
_LANE = 16
_WIDEST = 192
_MARGIN = 14


@dataclass(frozen=True)
class Diagram:
    width: float
    height: int
    dots: Sequence[tuple[float, int]]
    edges: str
    """The data of one SVG path."""


def draw(layers: Sequence[Layer]) -> Diagram:
    last_reader = {source: row for row, layer in enumerate(layers) for source in layer.inputs}
    lanes = _lanes(layers, last_reader)
    widest = max(lanes, default=0)
    pitch = min(_LANE, _WIDEST / max(widest, 1))
    dots = [(round(_MARGIN + lane * pitch, 1), row * ROW + ROW // 2) for row, lane in enumerate(lanes)]

    # A value runs down its lane to the row above its last reader, and bends from there to each reader.
    edges = [f"M{dots[source][0]} {dots[source][1]}V{dots[row - 1][1]}" for source, row in last_reader.items()]
    for layer, (x, y) in zip(layers, dots, strict=True):
        starts = (dots[source][0] for source in layer.inputs)
        edges.extend(f"M{start} {y - ROW}Q{start} {y} {x} {y}" for start in starts)
    return Diagram(round(2 * _MARGIN + widest * pitch), len(layers) * ROW, dots, "".join(edges))


def _lanes(layers: Sequence[Layer], last_reader: dict[int, int]) -> list[int]:
    """A layer continues the lane of an input that ends with it, or else takes the first free one."""
    lanes: list[int] = []
    free: list[int] = []
    opened = 0
    for row, layer in enumerate(layers):
        ended = sorted(lanes[source] for source in layer.inputs if last_reader[source] == row)
        if ended:
            lanes.append(ended.pop(0))
        elif free:
            lanes.append(heapq.heappop(free))
        else:
            lanes.append(opened)
            opened += 1
        for lane in ended if row in last_reader else [*ended, lanes[row]]:
            heapq.heappush(free, lane)
    return lanes
