"""Small random changes to ONNX models, guided by the protocol buffer's types and the operators' schemas."""

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from tests.fuzz.mutation import FORMULAS, REALS, integer, mutate_bytes, mutate_list

SCHEMAS = sorted(onnx.defs.get_all_schemas(), key=lambda schema: (schema.domain, schema.name))
_WORDS = ["", "é", "a\nb", "0", "SAME_UPPER", "VALID", "reflect", "bidirectional", "ij,jk->ik", "...i,i", *FORMULAS]


def mutate_onnx(data, random):
    try:
        model = onnx.ModelProto.FromString(data)
    except DecodeError:
        return mutate_bytes(data, random)
    if random.random() < 0.04:
        return mutate_bytes(data, random)
    for _ in range(random.choice([1, 1, 2, 3])):
        random.choice([_field, _field, _field, _attribute, _operand, _operand, _operator, _shape])(model, random)
    return model.SerializeToString()


def _messages(model):
    found = [model]
    for message in found:
        for field, value in message.ListFields():
            if field.message_type:
                found.extend([value] if hasattr(value, "ListFields") else value)
    return found


def _names(model):
    values = [value.name for value in (*model.graph.input, *model.graph.initializer)]
    return [name for name in (*values, *(o for node in model.graph.node for o in node.output), "") if type(name) is str]


def _scalar(field, model, random):
    if field.enum_type:
        return random.choice(field.enum_type.values).number
    if field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE):
        return random.choice(REALS)
    if field.type == field.TYPE_STRING:
        return random.choice(random.choice([_names(model), _WORDS]))
    if field.type == field.TYPE_BYTES:
        return random.choice([random.choice(_WORDS).encode(), random.randbytes(random.choice([1, 4, 8, 16]))])
    if field.type == field.TYPE_INT32:
        return random.randint(-1, 30)
    return abs(integer(random)) if field.type == field.TYPE_UINT64 else integer(random)


def _field(model, random):
    """Any field of any message."""
    message = random.choice(_messages(model))
    present = [field for field, _ in message.ListFields()]
    field = random.choice(present if present and random.random() < 0.8 else list(message.DESCRIPTOR.fields))
    value = getattr(message, field.name)
    if random.random() < 0.15:
        message.ClearField(field.name)
    elif field.message_type and hasattr(value, "add"):
        if value and random.random() < 0.4:
            del value[random.randrange(len(value))]
        else:
            _copy_another(value.add(), model, random)
    elif field.message_type:
        _copy_another(value, model, random)
    elif not hasattr(value, "append"):
        setattr(message, field.name, _scalar(field, model, random))
    elif value and random.random() < 0.5:
        value[random.randrange(len(value))] = _scalar(field, model, random)
    elif not any(isinstance(item, bytes) for item in value):
        value[:] = mutate_list(value, random, lambda: _scalar(field, model, random))


def _copy_another(message, model, random):
    message.SetInParent()
    other = random.choice([each for each in _messages(model) if type(each) is type(message)])
    message.ParseFromString(other.SerializeToString())


def _tensor(random, name):
    shape = random.choice([(), (0,), (1,), (1,), (2,), (2,), (3,), (4,), (2, 2), (8,)])
    real = random.random() < 0.2
    values = [random.choice(REALS) if real else integer(random) for _ in range(int(np.prod(shape)))]
    dtype = random.choice(["float32", "float64", "float16"] if real else ["int64"] * 6 + ["int32", "bool", "float32"])
    with np.errstate(all="ignore"):
        return numpy_helper.from_array(np.array(values).astype(dtype).reshape(shape), name)


def _node(model, random):
    nodes = [message for message in _messages(model) if isinstance(message, onnx.NodeProto)]
    return random.choice(nodes) if nodes else model.graph.node.add()


def _attribute(model, random, node=None):
    """One that the node's operator has, mostly with a value of the right type."""
    node = _node(model, random) if node is None else node
    schema = next((schema for schema in SCHEMAS if schema.name == node.op_type), None)
    if schema and schema.attributes:
        name = random.choice(sorted(schema.attributes))
        values = {
            "INT": integer(random),
            "INTS": [integer(random) for _ in range(random.choice([1, 2, 2, 3, 4]))],
            "FLOAT": random.choice([0.5, 0.0, -1.0, 1e30, float("inf"), float("nan")]),
            "STRING": random.choice(_WORDS),
            "TENSOR": _tensor(random, ""),
        }
        kind = schema.attributes[name].type.name
        value = values[kind if kind in values and random.random() < 0.9 else random.choice(list(values))]
        old = next((each for each in node.attribute if each.name == name), None)
        (node.attribute.add() if old is None else old).CopyFrom(helper.make_attribute(name, value))


def _operand(model, random):
    """A constant in place of an operand, or after the last."""
    node, name = _node(model, random), f"c{len(model.graph.initializer)}"
    model.graph.initializer.append(_tensor(random, name))
    if (at := random.randint(0, len(node.input))) < len(node.input):
        node.input[at] = name
    else:
        node.input.append(name)


def _operator(model, random):
    """A new node of any operator, on tensors that are there."""
    schema, names = random.choice(SCHEMAS), _names(model)
    inputs = [random.choice(names) for _ in range(random.randint(schema.min_input, min(schema.max_input, 9)))]
    count = random.randint(schema.min_output, min(schema.max_output, schema.min_output + 2))
    outputs = [f"t{len(model.graph.node)}_{i}" for i in range(count)]
    model.graph.node.append(helper.make_node(schema.name, inputs, outputs, domain=schema.domain))
    for _ in schema.attributes:
        _attribute(model, random, model.graph.node[-1])


def _shape(model, random):
    """Another size for an input, with nothing declared of the outputs to contradict it."""
    for value in model.graph.output:
        value.ClearField("type")
    if sizes := [size for value in model.graph.input for size in value.type.tensor_type.shape.dim]:
        if random.random() < 0.5:
            random.choice(sizes).dim_param = random.choice(FORMULAS)
        else:
            random.choice(sizes).dim_value = integer(random)
