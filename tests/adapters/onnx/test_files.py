import collections
import random
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import AttributeProto, helper

import bnfold
from bnfold.adapters.onnx import ExternalModel, files, load_detached, open_model, wire
from bnfold.adapters.onnx.protos import all_graphs, all_tensors
from bnfold.adapters.protocol import Request
from bnfold.plan import plan
from tests.adapters.onnx.building import Net, assert_same, count, nodes_of, noise, run


def sample_model(constants="initializers"):
    net = Net(constants=constants)
    x = net.op("Relu", net.norm(net.conv(net.input("n", 8, 6, 6), 8, 8, pads=[1] * 4), 8))
    then, otherwise, body = net.inner(), net.inner(), net.inner("nodes")
    branches = {
        "then_branch": then.graph(then.norm(then.conv(x, 8, 8), 8)),
        "else_branch": otherwise.graph(otherwise.conv(x, 8, 8)),
    }
    x = net.op("If", net.input(dtype=bool), **branches)
    net.functions.append(body.function("Layer", ["x"], [body.op("Sin", body.conv("x", 8, 8))]))
    x = net.op("MaxPool", net.op("Layer", x, domain="local"), kernel_shape=[1, 1])
    x = net.op("Reshape", net.op("Slice", net.norm(x, 8), [1], [7], [1]), [0, -1])
    return net.model(net.op("Gemm", x, net.random(24, 16), net.random(16), alpha=0.5))


def save_external(model, path, location="weights.bin", **options):
    options = {"size_threshold": 100, "convert_attribute": True} | options
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    onnx.save(copy, path, save_as_external_data=True, location=location, **options)
    return path


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_ordinary_file_loads_as_a_model_proto_and_saves_as_one_file(tmp_path):
    model, path = sample_model(), tmp_path / "modèle final.ONNX"
    bnfold.save(model, path)
    assert bnfold.load(path) == model
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("constants", ["initializers", "nodes"])
@pytest.mark.parametrize("one_file", [True, False])
def test_external_data_folds_and_stays_external(tmp_path, constants, one_file):
    model = sample_model(constants)
    source = save_external(model, tmp_path / "in.onnx", all_tensors_to_one_file=one_file)
    before = contents(tmp_path)
    folded, report = bnfold.fold(bnfold.load(source))
    assert isinstance(folded, ExternalModel)
    assert len(report.removed) == 3
    (tmp_path / "out").mkdir()
    bnfold.save(folded, path := tmp_path / "out" / "résultat.onnx")
    assert sorted(file.suffix for file in path.parent.iterdir()) == [".data", ".onnx"]
    assert path.stat().st_size < model.ByteSize() / 3
    assert all((tmp_path / name).read_bytes() == data for name, data in before.items())
    onnx.checker.check_model(path)
    assert_same(model, onnx.load(path))
    assert_same(model, folded.to_proto())
    assert bnfold.verify(bnfold.load(source), bnfold.load(path)).ok


def test_result_runs_from_its_files_even_if_the_smallest_tensors_were_external(tmp_path):
    net = Net()
    model = net.model(net.op("Reshape", net.norm(net.conv(net.input("n", 4, 6, 6))), [0, -1]))
    source = save_external(model, tmp_path / "in.onnx", size_threshold=0)
    bnfold.save(bnfold.fold(bnfold.load(source))[0], tmp_path / "out.onnx")
    assert_same(model, onnx.load(tmp_path / "out.onnx"))


def test_saving_over_the_input_leaves_its_data_file_as_it_was(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_MAPPED_FROM_BYTES", 1)
    model = sample_model()
    path = save_external(model, tmp_path / "model.onnx", "model.onnx.data")
    for keep in ("*", ()):
        data_files = {name: data for name, data in contents(tmp_path).items() if name != path.name}
        bnfold.save(bnfold.fold(bnfold.load(path), keep=keep)[0], path)
        assert data_files.items() < contents(tmp_path).items()
    assert count(onnx.load(path)) == 0
    assert_same(model, path, noise(model))


def test_model_too_large_for_one_file_is_saved_with_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_GRAPH_BYTES", files._PROTOBUF_BYTES - 1000)
    model = sample_model()
    bnfold.save(model, path := tmp_path / "large.onnx")
    assert len(contents(tmp_path)) == 2
    assert_same(model, path)


@pytest.mark.parametrize("bits", [4, 8])
def test_packed_external_weights_are_carried_over(tmp_path, bits):
    net = Net(21)
    dtype = helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, f"INT{bits}"))
    levels = net.constant(net.rng.integers(-7, 7, (33, 17)), dtype=dtype)
    x = net.op("Tanh", net.norm(net.op("MatMul", net.input("n", 4), net.random(4, 33)), 33))
    model = net.model(net.op("MatMul", x, net.op("DequantizeLinear", levels, 0.1)))
    folded, report = bnfold.fold(bnfold.load(save_external(model, tmp_path / "in.onnx")))
    assert report.verification.inputs
    bnfold.save(folded, tmp_path / "out.onnx")
    assert_same(model, tmp_path / "out.onnx")


def test_model_whose_data_was_never_loaded_is_refused(tmp_path):
    model = onnx.load(save_external(sample_model(), tmp_path / "in.onnx"), load_external_data=False)
    with pytest.raises(bnfold.InputError, match=r"bnfold\.load"):
        bnfold.fold(model)
    with pytest.raises(bnfold.InputError, match=r"bnfold\.load"):
        bnfold.save(model, tmp_path / "out.onnx")


def test_lost_or_short_data_file_is_named(tmp_path):
    path, data = save_external(sample_model(), tmp_path / "in.onnx"), tmp_path / "weights.bin"
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(bnfold.InputError, match=r"in\.onnx.*weights\.bin.*too short"):
        bnfold.load(path)
    data.unlink()
    with pytest.raises(bnfold.InputError, match=r"in\.onnx.*weights\.bin.*missing"):
        bnfold.load(path)


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_data_outside_the_model_s_folder_is_refused(tmp_path, way):
    model = onnx.load(save_external(sample_model(), tmp_path / "in.onnx"), load_external_data=False)
    (folder := tmp_path / "inner").mkdir()
    (folder / "link.bin").symlink_to(tmp_path / "weights.bin")
    location = {"parent": "../weights.bin", "absolute": str(tmp_path / "weights.bin"), "link": "link.bin"}[way]
    for tensor in all_tensors(model):
        for entry in tensor.external_data[:1]:
            entry.value = location
    (folder / "in.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(bnfold.InputError, match="outside its folder"):
        bnfold.load(folder / "in.onnx")


def test_model_and_data_linked_from_a_download_cache_load(tmp_path):
    for name in ("blobs", "snapshot"):
        (tmp_path / name).mkdir()
    save_external(sample_model(), tmp_path / "blobs" / "in.onnx")
    for name in ("in.onnx", "weights.bin"):
        (tmp_path / "snapshot" / name).symlink_to(tmp_path / "blobs" / name)
    assert len(bnfold.inspect(bnfold.load(tmp_path / "snapshot" / "in.onnx")).removed) == 3


@pytest.fixture(params=["whole", "detached"])
def load(request, monkeypatch):
    """Each way to read a file. Detached, even these small weights stay outside the message."""
    if request.param == "whole":
        return bnfold.load
    monkeypatch.setattr(wire, "_DETACHED_FROM_BYTES", 16)
    return load_detached


@pytest.mark.parametrize("constants", ["initializers", "nodes"])
def test_each_way_of_loading_saves_the_same_models(tmp_path, load, constants):
    model, path = sample_model(constants), tmp_path / "model.onnx"
    model.doc_string = "A model."
    for tensor in model.graph.initializer:
        tensor.doc_string = "A field that follows the data."
    onnx.save(model, path)
    bnfold.save(load(path), path)
    assert onnx.load(path) == model
    bnfold.save(bnfold.fold(load(path))[0], path)
    assert onnx.load(path) == bnfold.fold(model)[0]
    assert list(tmp_path.iterdir()) == [path]


def test_detached_weights_are_in_aligned_arrays_and_not_in_the_message(tmp_path):
    net = Net()
    model = net.model(net.op("MatMul", net.input("n", 200), net.random(200, 100)))
    onnx.save(model, tmp_path / "model.onnx")
    loaded = load_detached(tmp_path / "model.onnx")
    (data,) = loaded.data.values()
    assert data.tobytes() == model.graph.initializer[0].raw_data
    assert data.view(np.float32).flags.aligned
    assert loaded.proto.ByteSize() < 1000


def test_file_with_weights_both_inside_and_beside_it_stays_external(tmp_path, load):
    model = sample_model()
    source = save_external(model, tmp_path / "in.onnx", size_threshold=2000)
    (tmp_path / "out").mkdir()
    bnfold.save(bnfold.fold(load(source))[0], path := tmp_path / "out" / "out.onnx")
    assert len(contents(path.parent)) == 2
    assert_same(model, path)


def test_file_cut_anywhere_gets_a_clear_error(tmp_path, load):
    net = Net()
    whole = net.model(net.norm(net.conv(net.input("n", 4, 3, 3), size=1))).SerializeToString()
    for length in range(len(whole)):
        (path := tmp_path / "cut.onnx").write_bytes(whole[:length])
        with pytest.raises(bnfold.InputError, match=r"cut\.onnx.*(truncated|empty)"):
            load(path)


def mutate_bytes(model, rng):
    data = bytearray(model.SerializeToString())
    # Weights fill most of a file, but names and structure are where a change does harm.
    places = [place for place in range(len(data) - 8) if sum(byte < 128 for byte in data[place : place + 8]) == 8]
    for place in rng.sample(places, rng.randint(1, 3)):
        data[place] = rng.choice([0, 1, 255, data[place] ^ 1 << rng.randrange(8)])
    return bytes(data)


def mutate_fields(model, rng):
    model = onnx.ModelProto.FromString(model.SerializeToString())
    node, other = rng.choice(nodes_of(model)), rng.choice(nodes_of(model))
    tensor, graph = rng.choice(list(all_tensors(model))), rng.choice(all_graphs(model.graph))
    number = rng.choice([-(2**40), -5, -1, 0, 1, 2, 3, 7, 2**40])
    ops = ["Conv", "ConvTranspose", "Gemm", "LSTM", "Pad", "Resize", "Split", "Clip", "Loop", "If", "Expand", "Shape"]
    names = ["axis", "axes", "group", "pads", "strides", "perm", "epsilon", "transA", "kernel_shape", "auto_pad"]
    value = rng.choice([number, float(number), [number] * rng.randint(1, 4), "SAME_UPPER", float("nan")])
    dims = rng.choice([*graph.input, *graph.output]).type.tensor_type.shape.dim
    rng.choice(
        [
            lambda: setattr(node, "op_type", rng.choice([*ops, other.op_type])),
            lambda: node.input.append(rng.choice(["", *other.output])),
            lambda: node.input and node.input.pop(),
            lambda: (
                node.input and node.input.__setitem__(rng.randrange(len(node.input)), rng.choice(["", *other.output]))
            ),
            lambda: node.output.append(rng.choice(["", "extra"])),
            lambda: node.attribute.append(helper.make_attribute(rng.choice(names), value)),
            lambda: node.attribute and node.attribute.pop(),
            lambda: (
                node.attribute and setattr(node.attribute[0], "type", rng.choice(AttributeProto.AttributeType.values()))
            ),
            lambda: tensor.dims.append(number),
            lambda: tensor.dims.reverse(),
            lambda: setattr(tensor, "data_type", rng.randrange(40)),
            lambda: setattr(
                tensor, "raw_data", rng.choice([b"", np.int64(number).tobytes(), b"\xff" * len(tensor.raw_data)])
            ),
            lambda: setattr(model.opset_import[0], "version", rng.choice([number, rng.randrange(35)])),
            lambda: setattr(dims[0] if dims and rng.random() < 0.5 else dims.add(), "dim_value", number),
        ]
    )()
    return model.SerializeToString()


def test_random_bytes_as_weights_fail_verification_only_where_the_results_really_differ():
    """Near 1e30, a last bit decides what Sin gives, or whether a sum overflows."""
    outcomes = collections.Counter()
    for seed in range(80):
        rng, model = random.Random(seed), sample_model()
        tensor = rng.choice(list(all_tensors(model)))
        tensor.raw_data = rng.randbytes(len(tensor.raw_data))
        try:
            folded, outcome = bnfold.fold(model)[0], "same"
        except bnfold.InputError:
            continue
        except bnfold.VerificationError:
            subject = open_model(model, Request())
            folded, outcome = subject.write(plan(subject.read([])).edits).model, "different"
        outcomes[outcome] += 1
        if outcome == "different":
            assert gap(model, folded) > 1e-4, seed
        else:
            # Unless the original itself is as far off when its input moves by a few last bits.
            assert gap(model, folded) < 1e-4 + 100 * gap(model, model, 1 + 1e-6), seed
    assert min(outcomes["same"], outcomes["different"]) > 5


def gap(model, other, gain=1):
    """The largest relative difference on either branch; 1 where just one of the two overflows."""
    (image, pixels), (flag, _) = noise(model).items()
    gaps = []
    for value in (True, False):
        expected, found = (
            run(each, {image: pixels * np.float32(factor), flag: np.array(value)})[0].astype(float)
            for each, factor in ((model, 1), (other, gain))
        )
        finite = np.isfinite(expected) & np.isfinite(found)
        gaps.append(float(not np.array_equal(expected[~finite], found[~finite], equal_nan=True)))
        gaps.append(np.abs(expected[finite] - found[finite]).max(initial=0) / np.abs(expected[finite]).max(initial=1))
    return max(gaps)


@pytest.mark.parametrize("mutate", [mutate_bytes, mutate_fields])
@pytest.mark.parametrize("constants", ["initializers", "nodes"])
def test_mutated_files_give_results_or_clear_errors(tmp_path, load, mutate, constants):
    model, path, outcomes = sample_model(constants), tmp_path / "mutant.onnx", collections.Counter()
    for seed in range(150):
        path.write_bytes(mutate(model, random.Random(seed)))
        try:
            folded, report = bnfold.fold(load(path))
            bnfold.save(folded, path)
        except bnfold.InputError:
            outcomes["refused"] += 1
        else:
            assert report.to_json() and str(report)
            outcomes["folded"] += 1
    assert min(outcomes["refused"], outcomes["folded"]) > 10


PEAK_GROWTH = """
import re, sys, bnfold, bnfold.adapters.onnx
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+) kB", open("/proc/self/status").read())[1]) * 1024
start = peak()
folded, report = bnfold.fold(bnfold.load(sys.argv[1]))
bnfold.save(folded, sys.argv[1])
print(len(report.removed), peak() - start)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_external_model_folds_in_less_than_two_and_a_half_times_its_size(tmp_path):
    net = Net()
    x, kernel = net.input("n", 2048), net.random(2048, 2048)
    for _ in range(16):
        x = net.op("Tanh", net.norm(net.op("MatMul", x, kernel), 2048))
    path = save_external(net.model(x), tmp_path / "large.onnx")
    printed = subprocess.run([sys.executable, "-c", PEAK_GROWTH, path], capture_output=True, check=True).stdout
    removed, growth = map(int, printed.split())
    assert removed == 16
    assert growth < 2.5 * (tmp_path / "weights.bin").stat().st_size
