"""How the time and memory of `fold` grow with the number of batch norms.

`python -m benchmarks.growth FRAMEWORK SHAPE COUNT` measures one point, in a process of its own.
"""

import resource
import subprocess
import sys
import time

import bnfold

COUNTS = {"onnx": 500, "tensorflow": 500, "pytorch": 500, "keras": 50}
CHANNELS = 4
WINDOW = 16  # A dense concat joins this many outputs; joining all would make the model itself quadratic.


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
    features = [b.conv(x)] * WINDOW
    for _ in range(count):
        features.append(b.conv(b.relu(b.norm(b.concat(features[-WINDOW:])))))
    return features[-1]


SHAPES = {"chain": chain, "stream": stream, "dense": dense}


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
            for label, count in (("small", COUNTS[framework]), ("large", 10 * COUNTS[framework])):
                command = [sys.executable, "-m", __name__, framework, shape, str(count)]
                seconds, memory, removed = subprocess.check_output(command, text=True).split()[-3:]
                row |= {f"Removed, {label}": f"{removed} of {count}", f"CPU s, {label}": float(seconds)}
                row[f"MiB, {label}"] = round(float(memory))
            yield row


if __name__ == "__main__":
    point(sys.argv[1], sys.argv[2], int(sys.argv[3]))
