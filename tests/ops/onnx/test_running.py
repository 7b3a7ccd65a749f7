"""Every version of ONNX's operators against onnxruntime, with onnxruntime at hand and without it."""

import itertools
import warnings

import numpy as np
import pytest
from onnx import defs, helper, numpy_helper

from ffcli import GraphBuilder
from ffcli.errors import CannotRun
from ffcli.formats.onnx.reader import import_model
from ffcli.formats.onnx.values import onnx_values
from ffcli.ops.onnx import onnxruntime as backend
from tests.formats.onnx.oracle import feeds, model, observed
from tests.ops.onnx.test_node_tests import as_array
from tests.run.evaluation import evaluate

OLDEST = 7
RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int64)


def floats(*values):
    return np.array(values, np.float32)


def grid(**choices):
    """Every combination of attributes. None leaves one at its default."""
    for values in itertools.product(*choices.values()):
        yield {name: value for name, value in zip(choices, values, strict=True) if value is not None}


X, IMAGE, ODD = normal(2, 3, 4, 5), normal(1, 4, 10, 6), normal(2, 2, 7, 5)
EMPTY, SEQUENCE = floats(), normal(4, 3, 2)
PADDING = [{"auto_pad": mode} for mode in ("SAME_UPPER", "SAME_LOWER", "VALID")] + [{"pads": [1, 0, 2, 1]}, {}]
GRIDS = [None, "asymmetric", "align_corners", "pytorch_half_pixel", "tf_half_pixel_for_nn", "half_pixel_symmetric"]


def cases():
    """`(type, operands, attributes, outputs)`, each tried in every version of the operator that takes it."""
    for kind, attributes in itertools.product(["Softmax", "LogSoftmax", "Hardmax"], grid(axis=[None, 0, 1, 2, -1])):
        yield kind, [X], attributes, 1
    for kind, attributes in itertools.product(["ArgMax", "ArgMin"], grid(axis=[None, 2], select_last_index=[None, 1])):
        yield kind, [X.round()], attributes, 1
    for kind in "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare".split():  # noqa: SIM905
        for attributes in grid(axes=[None, [1, -1]], keepdims=[None, 0], noop_with_empty_axes=[None, 1]):
            yield f"Reduce{kind}", [np.abs(X)], attributes, 1
        yield f"Reduce{kind}", [np.abs(X), ints(0, 2)], {}, 1
    yield from resizes()
    yield from windows()
    yield from recurrent()
    rois = floats([0.5, 1, 4, 7.5], [-1, 0, 3, 3], [2, 2, 2.2, 2.4])
    modes = {"mode": [None, "max"], "coordinate_transformation_mode": [None, "output_half_pixel"]}
    for attributes in grid(output_height=[2], sampling_ratio=[None, 2], **modes):
        yield "RoiAlign", [IMAGE[:, :2], rois, ints(0, 0, 0)], attributes, 1
    modes = [None, "bilinear", "bicubic", "linear", "cubic", "nearest"]
    for attributes in grid(mode=modes, padding_mode=[None, "border", "reflection"], align_corners=[None, 1]):
        yield "GridSample", [ODD[:1], normal(1, 2, 3, 2)], attributes, 1
    statistics = [normal(3), normal(3), normal(3), np.abs(normal(3))]
    yield "BatchNormalization", [X, *statistics], {}, 1
    yield "BatchNormalization", [X, *statistics], {"training_mode": 1, "momentum": 0.7}, 3
    yield "BatchNormalization", [X, *(np.abs(normal(3, 4, 5)) for _ in range(4))], {"spatial": 0}, 1
    for count in (2, 4):
        yield "GroupNormalization", [IMAGE, normal(count), normal(count)], {"num_groups": 2}, 1
    yield "MeanVarianceNormalization", [X], {}, 1
    for attributes in grid(min=[None, -0.5], max=[None, 0.3]):
        yield "Clip", [X], attributes, 1
    yield "Clip", [X, None, np.float32(0.2)], {}, 1
    for mode in ("constant", "reflect", "edge", "wrap"):
        yield "Pad", [X], {"pads": [0, 0, 1, 2, 0, 0, 2, 1], "value": 1.5, "mode": mode}, 1
        yield "Pad", [X, ints(0, 0, 1, -1, 0, 0, 2, 1), np.float32(1.5)], {"mode": mode}, 1
        yield "Pad", [X, ints(1, 2), None, ints(-1)], {"mode": mode}, 1
    yield "Slice", [X], {"starts": [1, -3], "ends": [9, -1], "axes": [1, 3]}, 1
    yield "Slice", [X, ints(-1, 0), ints(-99, 4), ints(3, 2), ints(-2, 3)], {}, 1
    for attributes in [{}, {"axis": 3, "split": [2, 3]}, {"axis": 3, "num_outputs": 2}]:
        yield "Split", [X], attributes, 2
    yield "Split", [X, ints(1, 3)], {"axis": -2}, 2
    for kind in ("Squeeze", "Unsqueeze"):
        yield kind, [IMAGE[..., :1]], {"axes": [3, 0]}, 1
        yield kind, [IMAGE[..., :1], ints(-1, 0)], {}, 1
    yield "Squeeze", [IMAGE[..., :1]], {}, 1
    yield "TopK", [X], {"k": 2, "axis": 1}, 2
    for attributes in grid(axis=[None, 2], largest=[None, 0]):
        yield "TopK", [X.round(), ints(2)], attributes, 2
    for attributes in grid(blocksize=[2], mode=[None, "CRD"]):
        yield "DepthToSpace", [normal(1, 8, 2, 3)], attributes, 1
        yield "SpaceToDepth", [IMAGE], attributes, 1
    for attributes in grid(axis=[None, 2], onesided=[None, 1], inverse=[None, 1]):
        yield "DFT", [normal(2, 4, 6, 1 + ("inverse" in attributes))], attributes, 1
    yield "STFT", [normal(2, 16, 1), np.int64(3), normal(6)], {}, 1
    yield "STFT", [normal(2, 16, 1), np.int64(3), None, np.int64(5)], {"onesided": 0}, 1
    places = ints([1, 0, 1], [0, 2, 0])
    for attributes in grid(axis=[1], reduction=[None, "add", "mul", "max"]):
        for kind in ("Scatter", "ScatterElements"):
            yield kind, [X[0, 0, :2], places, normal(2, 3)], attributes, 1
    for attributes in grid(reduction=[None, "add", "min"]):
        yield "ScatterND", [X, places, normal(2, 5)], attributes, 1
    for attributes in grid(batch_dims=[None, 1]):
        yield "GatherND", [X, places[:, :2] % 2], attributes, 1
    yield "Gather", [X, -places], {"axis": 2}, 1
    yield "OneHot", [ints(1, -1, 7, 0), np.int64(4), floats(2, 5)], {"axis": 0}, 1
    yield "Gemm", [normal(3, 2), normal(4, 3), normal(4)], {"transA": 1, "transB": 1, "alpha": 2.0, "beta": 0.5}, 1
    yield "Gemm", [normal(2, 3), normal(3, 4)], {}, 1
    yield "Reshape", [X, ints(0, -1, 0)], {}, 1
    yield "Reshape", [X[:0], ints(3, 0)], {"allowzero": 1}, 1
    for attributes in grid(start=[None, 1], end=[None, -1]):
        yield "Shape", [X], attributes, 1
    for attributes in grid(axis=[None, 0, -1]):
        yield "Flatten", [X], attributes, 1
    for scale, zero in [(np.float32(0.02), np.uint8(120)), (floats(0.1, 0.02, 0.3), np.int8([1, -4, 0]))]:
        yield "QuantizeLinear", [X, scale, zero], {}, 1
        yield "DequantizeLinear", [(X * 30).astype(zero.dtype), scale, zero], {}, 1
    yield "DynamicQuantizeLinear", [X], {}, 3
    for attributes in grid(ratio=[None, 0.3]):
        yield "Dropout", [X], attributes, 1
    yield "Dropout", [X, np.float32(0.3), np.False_], {}, 2
    for attributes in grid(axis=[None, 0, 1], p=[None, 1]):
        yield "LpNormalization", [X], attributes, 1


def resizes():
    for mode, scales in itertools.product(["nearest", "linear"], [(1, 1, 2, 3), (1, 1, 1.5, 2.3), (1, 1, 0.7, 0.3)]):
        yield "Upsample", [IMAGE], {"mode": mode, "scales": list(map(float, scales))}, 1
        yield "Upsample", [IMAGE, floats(*scales)], {"mode": mode}, 1
        yield "Resize", [IMAGE, floats(*scales)], {"mode": mode}, 1
    ways = [{"mode": "linear"}, {"mode": "cubic"}, {"mode": "cubic", "exclude_outside": 1, "cubic_coeff_a": -0.5}]
    ways += grid(nearest_mode=[None, "floor", "ceil", "round_prefer_ceil"])
    for way, attributes in itertools.product(ways, grid(coordinate_transformation_mode=GRIDS)):
        yield "Resize", [IMAGE, EMPTY, floats(1, 1, 0.7, 2.5)], way | attributes, 1
        yield "Resize", [IMAGE, EMPTY, EMPTY, ints(1, 4, 15, 1)], way | attributes, 1
    for mode in ("nearest", "linear"):
        crop = {"mode": mode, "coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0}
        yield "Resize", [IMAGE, floats(0, 0, 0.2, 0.1, 1, 1, 1.3, 0.8), EMPTY, ints(1, 4, 5, 4)], crop, 1
        for attributes in grid(keep_aspect_ratio_policy=[None, "not_larger", "not_smaller"], antialias=[None, 1]):
            yield "Resize", [IMAGE, None, None, ints(4, 7)], {"mode": mode, "axes": [3, 2]} | attributes, 1


def windows():
    for padding, window in itertools.product(PADDING, grid(strides=[None, [2, 3]], dilations=[None, [2, 1]])):
        for attributes in grid(kernel_shape=[[3, 2]], ceil_mode=[None, 1]):
            attributes |= padding | window
            if "dilations" in window and "SAME" in padding.get("auto_pad", ""):
                continue  # onnxruntime departs from the specification here; ONNX's own node tests have such pools
            yield "MaxPool", [ODD], attributes, 1
            yield "MaxPool", [ODD], attributes | {"storage_order": len(window) % 2}, 2
            yield "LpPool", [ODD], attributes | {"p": 3}, 1
            yield "AveragePool", [ODD], attributes, 1
            yield "AveragePool", [ODD], attributes | {"count_include_pad": 1}, 1
        yield "Conv", [ODD, normal(4, 1, 3, 2), normal(4)], padding | window | {"group": 2}, 1
        yield "ConvTranspose", [ODD, normal(2, 2, 3, 4), normal(4)], padding | window | {"group": 2}, 1
    for attributes in grid(strides=[[2, 2]], output_shape=[[14, 11], [16, 10]], output_padding=[None, [1, 1]]):
        yield "ConvTranspose", [ODD, normal(2, 3, 3, 3)], attributes, 1
    yield "GlobalLpPool", [ODD], {"p": 3}, 1


def recurrent():
    options = {"RNN": {}, "GRU": {"linear_before_reset": [None, 1]}, "LSTM": {"input_forget": [None, 1]}}
    for kind, gates in [("RNN", 1), ("GRU", 3), ("LSTM", 4)]:
        for attributes in grid(direction=[None, "reverse", "bidirectional"], clip=[None, 0.8], **options[kind]):
            ways = 1 + (attributes.get("direction") == "bidirectional")
            weights = [normal(ways, 2 * gates, 2), normal(ways, 2 * gates, 2), normal(ways, 4 * gates)]
            states = [normal(ways, 3, 2), normal(ways, 3, 2), normal(ways, 6)][: 3 if kind == "LSTM" else 1]
            attributes["hidden_size"], outputs = 2, 2 + (kind == "LSTM")
            yield kind, [SEQUENCE, *weights[:2]], attributes, outputs
            yield kind, [SEQUENCE, *weights, np.int32([4, 1, 3]), *states], attributes, outputs
    yield "RNN", [SEQUENCE, normal(1, 2, 2), normal(1, 2, 2)], {"hidden_size": 2, "activations": ["Relu"]}, 1


def versions(kind):
    """The opsets from `OLDEST` on in which an operator begins or changes."""
    known = [s for s in defs.get_all_schemas_with_history() if s.name == kind and not s.domain]
    return sorted({max(schema.since_version, OLDEST) for schema in known})


def one_node(kind, operands, attributes, outputs, opset):
    """A model whose first operand is an input, and its feeds. The others are stored, as exporters have them."""
    names = ["" if x is None else f"x{index}" for index, x in enumerate(operands)]
    given = {name: np.asarray(x) for name, x in zip(names, operands, strict=True) if name}
    first = helper.make_tensor_value_info("x0", helper.np_dtype_to_tensor_dtype(given["x0"].dtype), given["x0"].shape)
    node = helper.make_node(kind, names, [f"y{place}" for place in range(outputs)], **attributes)
    stored = [numpy_helper.from_array(array, name) for name, array in given.items() if name != "x0"]
    graph = helper.make_graph([node], kind, [first], map(helper.make_empty_tensor_value_info, node.output), stored)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)]), given


def onnxruntimes(proto, given):
    """Its results, or None for a model that it does not take."""
    try:
        return observed(proto, {value.name: given[value.name] for value in proto.graph.input})
    except Exception:  # its exceptions share no other base
        return None


def outcome(proto, given, expected):
    """How our results differ, or else "ok" or "refused"."""
    try:
        found = evaluate(import_model(proto), dict(onnx_values(proto.SerializeToString(), None)) | given)
    except CannotRun as error:
        return "refused" if "ffcli[onnxruntime]" in str(error) else str(error)
    for name in found.keys() & expected.keys():
        ours, theirs = np.asarray(found[name]), expected[name]
        if ours.shape != theirs.shape:
            return f"{name} is {ours.shape}, not {theirs.shape}"
        if theirs.dtype.kind != "f" or theirs.itemsize == 1:
            agree = np.array_equal(ours, theirs, equal_nan=theirs.dtype.kind in "fV")
        else:
            slack = 200 * np.finfo(theirs.dtype).eps if theirs.itemsize == 2 else 2e-4
            agree = np.allclose(ours, theirs, slack, slack, equal_nan=True)
        if not agree:
            return f"{name} differs"
    return "ok"


def outcomes(proto, given, monkeypatch, expected=None):
    """With onnxruntime and without. Empty for a model that onnxruntime does not run."""
    if (expected := expected or onnxruntimes(proto, given)) is None:
        return []
    found = [outcome(proto, given, expected)]
    with monkeypatch.context() as patch:
        patch.setattr(backend, "is_installed", lambda: False)
        return [*found, outcome(proto, given, expected)]


CASES = {}
for case in cases():
    CASES.setdefault(case[0], []).append(case)
QUICK = ("Softmax", "LogSoftmax", "Hardmax", "RoiAlign", "Upsample")


@pytest.mark.parametrize("kind", [k if k in QUICK else pytest.param(k, marks=pytest.mark.slow) for k in CASES])
def test_each_version_of_an_operator_gives_onnxruntimes_results(kind, monkeypatch):
    ran, wrong = 0, []
    for opset, case in itertools.product(versions(kind), CASES[kind]):
        found = outcomes(*one_node(*case, opset), monkeypatch)
        ran += bool(found)
        may_refuse = "cubic" in case[2].get("mode", "") and case[2].get("padding_mode") == "border"
        if found not in ([], ["ok", "ok"]) and not (may_refuse and found == ["ok", "refused"]):
            wrong.append((opset, len(case[1]), case[2], found))
    assert ran
    assert wrong == []


@pytest.mark.slow
def test_onnxs_own_node_tests_give_onnxruntimes_results_in_every_version_that_takes_them(monkeypatch):
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        single = [case for case in collect_testcases() if len(case.model.graph.node) == 1]
    ran, wrong = 0, []
    for case in single:
        proto, (node,) = case.model, case.model.graph.node
        arrays = list(map(as_array, case.data_sets[0][0]))
        plain = all(value.type.HasField("tensor_type") for value in proto.graph.input)
        if (
            node.domain
            or not plain
            or node.op_type.startswith(("Random", "Bernoulli"))
            or "training_dropout" in case.name
        ):
            continue
        given = {value.name: np.asarray(x) for value, x in zip(proto.graph.input, arrays, strict=True)}
        recorded = dict(
            zip([value.name for value in proto.graph.output], map(as_array, case.data_sets[0][1]), strict=True)
        )
        proto.ir_version = 10
        for opset in versions(node.op_type):
            proto.opset_import[0].version = opset
            found = outcomes(proto, given, monkeypatch)
            ran += bool(found)
            if found not in ([], ["ok", "ok"], ["ok", "refused"]):
                # Where onnxruntime and the specification part, either is right.
                specified = outcomes(proto, given, monkeypatch, recorded)
                if not all("ok" in pair for pair in zip(found, specified, strict=True)):
                    wrong.append((case.name, opset, found))
    assert wrong == []
    assert ran > 2000


BRANCHES = """(float[2, 3] x, bool c) => (float[?, ?] y) {
    y = If(c) <then_branch = a () => (float[2, 3] s) { s = Softmax<axis = 0>(x) },
               else_branch = b () => (float[4, 3] t) { t = Concat<axis = 0>(x, x) }>
}"""
LOOP = """(float[2, 3] x) => (float[2, 3] y, float[?, 2, 3] steps) {
    y, steps = Loop(count, "", x) <body = b (int64 i, bool c, float[2, 3] s) => (bool d, float[2, 3] t, float[2, 3] u) {
        d = Identity(c) p = Softmax<axis = 0>(s) t = Add(p, x) u = Neg(t) }>
}"""
SCAN = """(float[2, 3] x, float[2] first) => (float[2] y, float[2, 3] steps) {
    y, steps = Scan(first, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
        scan_output_axes = [1],
        body = b (float[2] s, float[2] v) => (float[2] t, float[2] u) { t = Sub(v, s) u = Neg(t) }>
}"""


@pytest.mark.parametrize("opset", [11, 13])
def test_a_subgraph_runs_with_its_own_opsets_meaning(opset, monkeypatch):
    for text, more in [(BRANCHES, {"c": np.array(True)}), (BRANCHES, {"c": np.array(False)}), (LOOP, {}), (SCAN, {})]:
        proto = model(text, opset, count=np.int64(3))
        assert outcomes(proto, feeds(proto, {}) | more, monkeypatch) == ["ok", "ok"]


def test_an_operator_that_only_onnxruntime_has_says_what_to_install(monkeypatch):
    proto = model("(float[2, 3] x) => (float[2, 3] y) { y = com.microsoft.QuickGelu(x) }")
    assert outcomes(proto, feeds(proto, {}), monkeypatch) == ["ok", "refused"]


@pytest.mark.parametrize(("kind", "expected"), [("reduce_max", -np.inf), ("reduce_min", np.inf)])
def test_the_extreme_of_no_elements_is_infinite(kind, expected):

    b = GraphBuilder()
    graph = b.build(getattr(b, kind)(b.input([2, 0], name="x"), [1], name="y"))
    assert evaluate(graph, {"x": np.zeros((2, 0))})["y"].tolist() == [expected] * 2
