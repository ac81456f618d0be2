"""Sound models with one or two faults put in. Each must run, or be refused with an `sl.Error`."""

import warnings
from contextlib import suppress

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import AttributeProto, numpy_helper

import stageline as sl

WHOLE = [-(2**63), -(2**31), -5, -2, -1, 0, 0, 1, 2, 3, 5, 2**31 - 1, 2**32, 2**40, 2**62, 2**63 - 1]
REAL = [0.0, 1.0, -1.0, 1e-30, 1e30, float("inf"), float("nan")]


def pick(random, items):
    return items[random.integers(len(items))]


def _edited(random, items, choices):
    """One changed, one fewer or one more."""
    items, way = list(items), random.integers(5)
    at = random.integers(max(len(items), 1))
    items[at : at + (way != 0)] = [] if way == 1 else [pick(random, choices)]
    return items


def _attribute(random, graph):
    node = pick(random, graph.node)
    declared = onnx.defs.get_schema(node.op_type).attributes if onnx.defs.has(node.op_type) else {}
    absent = [x for name, x in sorted(declared.items()) if all(name != each.name for each in node.attribute)]
    if absent and random.random() < 0.3:
        new = pick(random, absent)
        node.attribute.add(name=new.name, type=int(new.type))
    attribute = pick(random, node.attribute)
    match attribute.type if random.random() < 0.9 else None:
        case AttributeProto.INT:
            attribute.i = pick(random, WHOLE)
        case AttributeProto.INTS:
            attribute.ints[:] = _edited(random, attribute.ints, WHOLE)
        case AttributeProto.FLOAT:
            attribute.f = pick(random, REAL)
        case AttributeProto.STRING:
            attribute.s = b"\xff\x1b"
        case AttributeProto.TENSOR:
            _spoil(random, attribute.t)
        case AttributeProto.GRAPH:
            pick(random, FAULTS)(random, attribute.g)
        case _:
            node.attribute.remove(attribute)


def _spoil(random, tensor):
    array, name = numpy_helper.to_array(tensor), tensor.name
    if random.random() < 0.1:  # its content no longer fits its shape
        tensor.dims[:] = _edited(random, tensor.dims, WHOLE)
    elif array.size > 8 and array.dtype.kind != "i":
        shape = _edited(random, array.shape, [0, 1, 2, 3, 7])
        tensor.CopyFrom(numpy_helper.from_array(np.resize(array, shape), name))
    else:
        numbers = np.array(_edited(random, array.flat, WHOLE if array.dtype.kind == "i" else REAL)).astype(array.dtype)
        tensor.CopyFrom(
            numpy_helper.from_array(numbers.reshape(array.shape if numbers.size == array.size else -1), name)
        )


def _initializer(random, graph):
    _spoil(random, pick(random, graph.initializer))


def _input(random, graph):
    kind = pick(random, graph.input).type.tensor_type
    if random.random() < 0.15:
        kind.elem_type = random.integers(1, 17)
    sizes = _edited(random, (dim.dim_value for dim in kind.shape.dim), [0, 0, 1, 1, 2, 3, 7, 2**40, 2**62])
    kind.shape.ClearField("dim")
    kind.shape.dim.extend(onnx.TensorShapeProto.Dimension(dim_value=size) for size in sizes)


def _wiring(random, graph):
    node, names = pick(random, graph.node), ["", *(x.name for x in (*graph.input, *graph.initializer))]
    if random.random() < 0.8:
        node.input[:] = _edited(random, node.input, names)
    else:
        node.output[:] = _edited(random, node.output, ["", "extra"])


FAULTS = [_attribute, _attribute, _attribute, _initializer, _initializer, _input, _input, _wiring]


def _with_a_wrong_byte(model, random):
    while True:
        content = bytearray(model.SerializeToString())
        content[pick(random, range(-min(len(content), 400), min(len(content), 400)))] = pick(
            random, [0, 1, 8, 127, 255]
        )
        with suppress(DecodeError):
            return onnx.ModelProto.FromString(bytes(content))


def mutated(model, random):
    if random.random() < 0.1:
        return _with_a_wrong_byte(model, random)
    result, left = onnx.ModelProto.FromString(model.SerializeToString()), 1 + (random.random() < 0.3)
    while left:  # a fault may find nothing to pick, or make what ONNX cannot store
        with suppress(ValueError, TypeError, OverflowError, NotImplementedError), np.errstate(all="ignore"):
            pick(random, FAULTS)(random, result.graph)
            left -= 1
    return result


def from_gradient_case(case):
    from gradient_cases.case import builder

    b = builder(case.opset)
    return b.model({"y": case.apply(*(b.input(f"x{n}", "float32", shape) for n, shape in enumerate(case.shapes)))})


def _feeds(model, random):
    stored, feeds = {tensor.name for tensor in model.graph.initializer}, {}
    for value in (value for value in model.graph.input if value.name not in stored):
        kind = value.type.tensor_type
        shape = [dim.dim_value if dim.HasField("dim_value") else 2 for dim in kind.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type if 0 < kind.elem_type < 27 else 1)
        numbers = np.zeros(())
        if min(shape, default=0) >= 0 and np.prod([size or 1 for size in shape], dtype=float) < 1e6:
            numbers = random.choice(WHOLE if dtype.kind == "i" else [0, 1, 2], shape)
        feeds[value.name] = numbers.astype(str if dtype.hasobject else dtype)
    return feeds


def outcome(model, random, training, backend="native"):
    """Whether it ran. In training, the loss is the sum of the first output, and the floats' gradients are fetched."""
    feeds, options = _feeds(model, random), {}
    if training and model.graph.output and all(isinstance(x, str) for x in (*feeds, model.graph.output[0].name)):
        model = onnx.ModelProto.FromString(model.SerializeToString())
        model.graph.node.append(
            onnx.helper.make_node("ReduceSum", [model.graph.output[0].name], ["the loss"], keepdims=0)
        )
        gradients = [sl.grad(name) for name, array in feeds.items() if array.dtype.kind == "f"]
        options = {"loss": "the loss", "optimizer": sl.optim.SGD(0.1), "outputs": gradients}
    try:
        with warnings.catch_warnings(action="ignore"), sl.Session(model, backend=backend, **options) as session:
            session.run(feeds)
    except sl.Error:
        return False
    return True
