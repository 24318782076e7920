import numpy as np
import onnx.parser
from onnx import numpy_helper

import bnfold
from tests.topologies import random_statistics


def test_an_example_of_zeros_measures_the_rounding_that_a_deep_model_amplifies():
    depth, width, rng = 5, 32, np.random.default_rng(0)
    layers = "".join(
        f"a{n} = MatMul (x{n}, w{n}) b{n} = BatchNormalization (a{n}, g{n}, s{n}, m{n}, v{n}) x{n + 1} = Sin (b{n}) "
        for n in range(depth)
    )
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : 18]> net (float[1, {width}] x0) => (float[1, {width}] x{depth})'
        f"{{ {layers} }}"
    )
    for n in range(depth):
        weights = (rng.normal(0, 0.4, (width, width)), *random_statistics(rng, width))
        for name, values in zip("wmvgs", weights, strict=True):
            model.graph.initializer.append(numpy_helper.from_array(values.astype(np.float32), f"{name}{n}"))
    report = bnfold.fold(model, np.zeros((1, width)))[1]
    assert len(report.removed) == depth


def test_a_mask_of_zeros_beside_real_values_leaves_the_output_as_evidence():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 18]>
        net (float[4, 2] x, float[4, 2] mask) => (float[4, 2] y) <float[2] s = {0.5, 2}> {
            normal = BatchNormalization (x, s, s, s, s)
            hidden = Cast <to = 9> (mask)
            y = Where (hidden, s, normal)
        }
    """)
    example = np.random.default_rng(0).normal(size=(4, 2)), np.zeros((4, 2))
    assert "the outputs differ" in bnfold.verify(model, model, example).explanation
