"""Compiling blocks with oneDNN Graph, which on some patterns fails, gives a wrong result, or crashes the process.

So another process, which runs this module, compiles each saved trace first.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

from bnfold.adapters.torch.tuned.trace import LAYOUT, Trace

_WARM_UP_CALLS = 3  # The executor profiles the first call, fuses in the second, and caches weights in the third.
_GROSS_ERROR = 1e-3  # This only spares the other blocks: the whole model is verified afterwards.


def traces(arguments: Mapping[nn.Module, torch.Tensor]) -> dict[nn.Module, Trace]:
    """For each of the blocks that compiles and is then right on its argument."""
    blocks = {"_".join(map(str, (number, *x.shape))): block for number, (block, x) in enumerate(arguments.items())}
    found = {}
    # TorchScript is deprecated, and warns of each size that is read.
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        for name, block in blocks.items():
            _save(block, Path(folder, name))
        for name in _rehearsed(folder, list(blocks)):
            block, function = blocks[name], _compiled(Path(folder, name))
            if _is_right(function, block, x := arguments[block].clone(memory_format=LAYOUT)):
                found[block] = Trace(block, function, x)
    return found


def _noise(file: Path) -> torch.Tensor:
    """A file's name is a number and the shape of its argument."""
    shape = list(map(int, file.name.split("_")[1:]))
    return torch.randn(shape, dtype=torch.float32, device="cpu").clone(memory_format=LAYOUT)


def _save(block: nn.Module, file: Path) -> None:
    torch.jit.trace(lambda x: type(block).forward(block, x), _noise(file), check_trace=False).save(str(file))


def _rehearsed(folder: str, names: list[str]) -> list[str]:
    """Those that compiled in the other process, before any crash."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "OMP_NUM_THREADS": str(torch.get_num_threads()),
    }
    command = [sys.executable, "-m", __name__, *names]
    passed = subprocess.run(command, cwd=folder, env=environment, capture_output=True).stdout.split()
    return [name for name in names if name.encode() in passed]


def _compiled(file: Path) -> Callable[[torch.Tensor], torch.Tensor]:
    function, before = torch.jit.load(file).forward, torch.jit.onednn_fusion_enabled()
    torch.jit.enable_onednn_fusion(True)
    try:
        for _ in range(_WARM_UP_CALLS):
            function(_noise(file))
    finally:
        torch.jit.enable_onednn_fusion(before)
    return function


def _is_right(function: Callable[[torch.Tensor], torch.Tensor], block: nn.Module, x: torch.Tensor) -> bool:
    """The known fault is an add in place, to a tensor that is still needed."""
    given, expected = x.clone(), type(block).forward(block, x)
    is_close = (function(given) - expected).abs().max() <= _GROSS_ERROR * expected.abs().max()
    return bool(is_close) and torch.equal(given, x)


if __name__ == "__main__":
    for given in sys.argv[1:]:
        with suppress(RuntimeError), torch.no_grad():
            _compiled(Path(given))
            print(given, flush=True)
