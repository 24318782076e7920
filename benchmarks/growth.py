"""How the time and memory of `fold` grow with the number of batch norms.

`python -m benchmarks.growth FRAMEWORK SHAPE COUNT` measures one point, in a process of its own.
"""

import math
import resource
import subprocess
import sys
import time

import bnfold

COUNTS = {"onnx": 500, "tensorflow": 500, "pytorch": 500, "keras": 50}
CHANNELS = 4
WINDOW = 16


def chain(b, x, count):
    for _ in range(count):
        x = b.relu(b.norm(b.conv(x)))
    return x


def stream(b, x, count):
    x = b.conv(x)
    for _ in range(count):
        x = b.add(x, b.conv(b.relu(b.norm(x))))
    return b.conv(x)


def dense(b, x, count):
    """Each layer reads the last few, so the weights grow with the number of layers."""
    features = [b.conv(x)] * WINDOW
    for _ in range(count):
        features.append(b.conv(b.relu(b.norm(b.concat(features[-WINDOW:])))))
    return features[-1]


def full(b, x, count):
    """Each layer reads all before it, so the weights grow with the square of their number."""
    features = [b.conv(x), b.conv(x)]
    for _ in range(count):
        features.append(b.conv(b.relu(b.norm(b.concat(features[:])))))
    return features[-1]


def wide(b, x, count):
    x = b.relu(x)
    return b.conv(b.concat([b.norm(x) for _ in range(count)]))


SHAPES = {"chain": chain, "stream": stream, "dense": dense, "full": full, "wide": wide}


def counts(framework, shape):
    """Of batch norms, in a small model and in one with ten times the weights."""
    sizes = {"small": COUNTS[framework], "large": 10 * COUNTS[framework]}
    return {label: math.isqrt(8 * size) if shape == "full" else size for label, size in sizes.items()}


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def point(framework, shape, count):
    from benchmarks import growth_models

    model, *examples = getattr(growth_models, f"in_{framework}")(lambda b, x: SHAPES[shape](b, x, count))
    fold, memory, start = bnfold.fold, peak(), time.process_time()
    report = fold(model, *examples, exhaustive=True)[1]
    print(time.process_time() - start, peak() - memory, len(report.removed))


def measure(threads, wanted):
    for framework in filter(wanted, COUNTS):
        for shape in SHAPES:
            row = {"table": "growth", "Framework": framework, "Shape": shape}
            for label, count in counts(framework, shape).items():
                command = [sys.executable, "-m", __name__, framework, shape, str(count)]
                seconds, memory, removed = subprocess.check_output(command, text=True).split()[-3:]
                row |= {f"Removed, {label}": f"{removed} of {count}", f"CPU s, {label}": float(seconds)}
                row[f"MiB, {label}"] = round(float(memory))
            yield row


if __name__ == "__main__":
    point(sys.argv[1], sys.argv[2], int(sys.argv[3]))
