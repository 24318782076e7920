"""`python -m benchmarks [SECTION ...]`: measure, then rewrite the tables and the chart of docs/speed.md."""

import argparse
import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

RESULTS = Path(__file__).parents[1] / "build" / "bench"
# Each section's module, and the thread counts that it runs with.
SECTIONS = {
    "pytorch": ("in_pytorch", (1, 2)),
    "onnx": ("in_onnx_runtime", (1, 2)),
    "keras": ("in_keras", (1, 2)),
    "tensorflow": ("in_tensorflow", (1, 2)),
    "tool": ("tool", (1,)),
    "training": ("training", (1,)),
    "growth": ("growth", (1,)),
}
THREAD_SETTINGS = ("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS")


def measure(section, threads, only):
    module = importlib.import_module(f"benchmarks.{SECTIONS[section][0]}")
    rows = []
    for row in module.measure(threads, lambda name: not only or name in only):
        print(row, flush=True)
        rows.append(row)
        if not only:
            (RESULTS / f"{section}-{threads}.json").write_text(json.dumps(rows))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", default=list(SECTIONS), help=", ".join(SECTIONS))
    parser.add_argument("--threads", type=int, help="only this thread count")
    parser.add_argument("--only", action="append", default=[], help="print this model's figures, and publish nothing")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    RESULTS.mkdir(parents=True, exist_ok=True)
    if options.worker:
        return measure(options.sections[0], options.threads, options.only)
    from benchmarks import publish  # Not in a worker, whose size would count in the peak memory of its children.

    for section in options.sections:
        for threads in [options.threads] if options.threads else SECTIONS[section][1]:
            # A process each, as frameworks fix their thread pools at start-up.
            command = [sys.executable, "-m", "benchmarks", section, "--worker", f"--threads={threads}"]
            environment = os.environ | dict.fromkeys(THREAD_SETTINGS, str(threads)) | {"TF_CPP_MIN_LOG_LEVEL": "3"}
            subprocess.run([*command, *(f"--only={name}" for name in options.only)], env=environment, check=True)
        files = sorted(RESULTS.glob(f"{section}-*.json"))
        if files and not options.only:
            publish.publish(section, [row for file in files for row in json.loads(file.read_text())])


main()
