"""The flags that the commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

# Typer's own check that a path is readable is off: each bad file gets bnfold's message.
Model = Annotated[
    Path,
    Argument(
        metavar="MODEL",
        readable=False,
        help=".onnx, .keras, .h5, .hdf5, .pb, .pbtxt, a SavedModel folder or a TensorFlow checkpoint.",
    ),
]
Original = Annotated[Path, Argument(metavar="A", readable=False, help="The original model.")]
Candidate = Annotated[Path, Argument(metavar="B", readable=False, help="The model to compare with it.")]
Out = Annotated[Path, Option("--output", "-o", metavar="OUT", readable=False, help="Where to write the new model.")]
Data = Annotated[
    Path, Option("--data", metavar="X.npy|X.npz", readable=False, help="Real inputs, stacked along the first axis.")
]
Samples = Annotated[
    list[Path] | None,
    Option("--sample", metavar="X.npy|X.npz", readable=False, help="One call's input; an .npz holds several by name."),
]
Shapes = Annotated[
    list[str] | None,
    Option("--shape", metavar="NAME=1,3,224,224", help="The size of a generated input. A sole input needs no name."),
]
Feeds = Annotated[
    list[str] | None,
    Option("--feed", metavar="NAME=VALUE", help="Pin an input to true, false, a number, a list or an .npy file."),
]
Outputs = Annotated[list[str] | None, Option("--outputs", metavar="NAME", help="A tensor to keep as an output.")]
Keep = Annotated[list[str] | None, Option("--keep", metavar="GLOB", help="Batch norms to leave.")]
Exhaustive = Annotated[bool, Option("--exhaustive", help="Also remove batch norms where that saves no time.")]
Tune = Annotated[bool, Option("--tune", help="Time the alternatives here, and take the fastest that verifies.")]
Bench = Annotated[bool, Option("--bench", help="Time the result against the original.")]
Exact = Annotated[bool, Option("--exact", help="On large data, take more passes to reach 1e-4, not 1%.")]
Imports = Annotated[
    list[str] | None, Option("--import", metavar="MODULE", help="A module or .py file that defines custom layers.")
]
TrustCode = Annotated[bool, Option("--trust-code", help="Load a file that carries code of its own, and run that code.")]
Json = Annotated[Path | None, Option("--json", metavar="FILE", readable=False, help="Write the report as JSON.")]
Html = Annotated[Path | None, Option("--html", metavar="FILE", readable=False, help="Write the report as a page.")]
Force = Annotated[bool, Option("--force", help="Replace outputs that exist.")]
Verbose = Annotated[bool, Option("--verbose", help="Show the frameworks' own logs, and tracebacks.")]
