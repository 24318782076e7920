"""From a built wheel and from a git URL, outside the checkout, each extra alone does its main job.

Each test makes a venv that holds bnfold and only what its metadata asks for. Those dependencies are links to the ones
installed here, as downloading them would take gigabytes.
"""

import shlex
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from importlib.metadata import distribution, distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
DEMO = ROOT / "examples" / "demo.onnx"
STATISTICS = "[numpy.linspace(0.5, 2, 4, dtype='float32') ** power for power in (1, 2, -1, 3)]"
# A script that makes a model, and the arguments of the command that then folds it.
JOBS = {
    "onnx": ("", (DEMO, "-o", "fast.onnx", "--html", "report.html")),
    "keras": (
        f"""
import keras, numpy
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4), keras.layers.BatchNormalization()])
model.layers[1].set_weights({STATISTICS})
model.save("model.h5")
""",
        ("model.h5", "-o", "fast.keras"),
    ),
    "tensorflow": (
        f"""
import numpy, tensorflow as tf
with tf.Graph().as_default() as graph:
    x = tf.nn.conv2d(tf.compat.v1.placeholder("float32", (1, 3, 3, 4)), numpy.eye(4)[None, None], 1, "VALID")
    tf.identity(tf.compat.v1.nn.fused_batch_norm(x, *{STATISTICS}, is_training=False)[0])
tf.io.write_graph(graph, ".", "model.pb", as_text=False)
""",
        ("model.pb", "-o", "fast.pb"),
    ),
}
TORCH_JOB = """
import bnfold, torch
model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4))
model(torch.randn(8, 3, 8, 8))
print(bnfold.fold(model.eval(), torch.randn(1, 3, 8, 8))[1])
"""


def build(source, folder):
    command = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--no-index", "-w", folder]
    subprocess.run([*command, source], check=True, capture_output=True)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return build(ROOT, tmp_path_factory.mktemp("wheel"))


def needs(package, extras):
    for requirement in map(Requirement, package.requires or ()):
        if not requirement.marker or any(requirement.marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            yield requirement


def install(wheel, extra, folder):
    """Returns a function that runs one of the new venv's programs in an empty folder."""
    environment, work = folder / "venv", folder / "work"
    venv.create(environment, symlinks=True)
    work.mkdir()
    pip = [sys.executable, "-m", "pip", "--python", environment / "bin" / "python"]
    subprocess.run([*pip, "install", "--no-deps", "--no-index", wheel], check=True, capture_output=True)

    site = Path(sysconfig.get_path("purelib", vars={"base": environment}))
    pending, seen = list(needs(next(distributions(name="bnfold", path=[str(site)])), [extra])), set()
    while pending:
        if (requirement := pending.pop()) in seen:
            continue
        seen.add(requirement)
        package = distribution(requirement.name)
        pending += needs(package, requirement.extras)
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(package.locate_file(top))

    def run(program, *arguments):
        return subprocess.run([environment / "bin" / program, *arguments], cwd=work, capture_output=True, text=True)

    return run


def test_the_wheel_is_typed_and_holds_only_the_package(wheel):
    with zipfile.ZipFile(wheel) as archive:
        assert "bnfold/py.typed" in archive.namelist()
        assert all(name.startswith(("bnfold/", "bnfold-")) for name in archive.namelist())


@pytest.mark.parametrize("extra", JOBS)
def test_an_extra_alone_folds_a_file_without_noise(wheel, extra, tmp_path):
    run = install(wheel, extra, tmp_path)
    script, arguments = JOBS[extra]
    made = run("python", "-c", script)
    assert made.returncode == 0, made.stderr
    folded = run("bnfold", "fold", *arguments)
    assert (folded.returncode, folded.stderr) == (0, "")
    assert folded.stdout.startswith("Removed ")


def test_the_torch_extra_alone_folds_a_module(wheel, tmp_path):
    folded = install(wheel, "torch", tmp_path)("python", "-c", TORCH_JOB)
    assert "Removed 1 of 1" in folded.stdout, folded.stderr


def test_a_missing_extra_gets_its_install_command(wheel, tmp_path):
    run = install(wheel, "", tmp_path)
    for name, extra in [("m.onnx", "onnx"), ("m.keras", "keras"), ("m.pb", "tensorflow")]:
        (tmp_path / name).write_text("contents")
        refused = run("bnfold", "inspect", tmp_path / name)
        assert refused.returncode == 2 and name in refused.stderr and f"pip install '.[{extra}]'" in refused.stderr
        packages = shlex.split(refused.stderr.rpartition("pip install")[2])
        assert set(map(Requirement, packages)) == set(map(Requirement, PROJECT["optional-dependencies"][extra]))


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="not a git checkout")
def test_the_last_commit_installs_from_a_git_url(tmp_path):
    run = install(build(f"git+{ROOT.as_uri()}", tmp_path), "onnx", tmp_path)
    folded = run("python", "-m", "bnfold", "fold", *JOBS["onnx"][1])
    assert (folded.returncode, folded.stderr) == (0, "")
