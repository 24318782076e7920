"""A seeded fuzzer: valid graphs, and small changes to their nodes or their bytes."""

import tensorflow as tf

import bnfold
from tests.adapters.tensorflow.graphs import TF1, build, v1

NUMBERS = (-2, -1, 0, 1, 2, 3, 7, 1 << 33)
WORDS = (b"", b"SAME", b"VALID", b"EXPLICIT", b"NCHW", b"NDHWC", b"\xff")


def seed_graphs():
    def layers(b):
        x = b.norm(b.conv(b.pad(b.input(4), "reflect"), 4, stride=2, pad=True))
        left, right = b.split(b.hand_norm(b.deconv(b.relu(x), 4)))
        x = b.concat(b.norm(b.conv(left, 4, groups=2, pad=True)), right[..., ::-1])
        return b.dense(b.flatten(b.norm(b.swap(b.avg_pool(x)))), 2)

    def functions(b):
        x, training = b.conv(b.input(3), 4), v1.placeholder(tf.bool, (), "training")
        mean, variance, gamma, beta = b.statistics(4)
        x = tf.cond(
            training,
            lambda: v1.nn.fused_batch_norm(x, gamma, beta)[0],
            lambda: v1.nn.fused_batch_norm(x, gamma, beta, mean, variance, is_training=False)[0],
        )
        return tf.function(lambda x: b.norm(b.dense(b.dropout(b.global_pool(x)), 2)))(x)

    return [bnfold.load(TF1 / "frozen.pb"), build(layers), build(functions)]


def mutated(graph_def, rng):
    if rng.random() < 0.15:
        content = bytearray(graph_def.SerializeToString(deterministic=True))
        for position in rng.integers(min(len(content), 4000), size=2):
            content[position] = rng.integers(256)
        return bytes(content)
    mutant = v1.GraphDef()
    mutant.CopyFrom(graph_def)
    functions = sorted(mutant.library.function, key=lambda function: function.signature.name)
    nodes = [*mutant.node, *(node for function in functions for node in function.node_def)]
    for _ in range(rng.integers(1, 3)):
        _mutate_node(_pick(nodes, rng), _pick(nodes, rng), rng)
    return mutant.SerializeToString()


def _pick(items, rng):
    return items[rng.integers(len(items))]


def _mutate_node(node, other, rng):
    choice = rng.integers(8)
    if choice == 0:
        node.op = other.op
    elif choice == 1:
        node.input.append(_pick(("", "^"), rng) + other.name)
    elif choice == 2 and node.input:
        node.input[rng.integers(len(node.input))] = other.name + _pick(("", "", ":1"), rng)
    elif choice == 3:
        node.input[:] = node.input[::-1]
    elif node.attr:
        key = _pick(sorted(node.attr), rng)
        if choice == 4:
            del node.attr[key]
        else:
            _mutate_value(node.attr[key], rng)


def _mutate_value(value, rng):
    number, field = _pick(NUMBERS, rng), value.WhichOneof("value")
    if field == "tensor" and value.tensor.dtype == tf.int32 and rng.random() < 0.7:
        array = tf.make_ndarray(value.tensor)
        array.flat[rng.integers(array.size)] = min(number, 9)
        value.tensor.CopyFrom(tf.make_tensor_proto(array))
    elif field in ("tensor", "shape"):
        dims = (value.tensor.tensor_shape if field == "tensor" else value.shape).dim
        (_pick(dims, rng) if dims and rng.random() < 0.7 else dims.add()).size = number
    elif field == "list":
        if value.list.i and rng.random() < 0.7:
            value.list.i[rng.integers(len(value.list.i))] = number
        else:
            value.list.i.append(number)
    elif field in ("i", "f", "b"):
        setattr(value, field, not value.b if field == "b" else number)
    elif field == "type":
        value.type = int(rng.integers(25))
    else:
        value.s = _pick(WORDS, rng)
