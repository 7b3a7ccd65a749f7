"""Every operator, written at any opset, passes ONNX's checker and gives its own numbers in onnxruntime."""

import numpy as np
import pytest
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st

from ffcli.formats.onnx.export import to_onnx
from ffcli.formats.onnx.reader import read_onnx
from ffcli.formats.onnx.writing.emitter import NeedsOpset
from ffcli.ir.op import OPERATORS
from ffcli.ops.onnx.table import TABLE
from tests import strategies
from tests.formats.onnx.writing.exports import check_export
from tests.ops.test_every_operator import as_symbol
from tests.rewrite.graphs import ops

FEW = settings(max_examples=max(2, settings.default.max_examples // 40), phases=[Phase.generate])
OPSETS = st.sampled_from([23, 11, 20, 9, 17, 13, 18, 7, 10, 21, 15, 24, 26])
#: Complex numbers are written only inside a graph, since onnxruntime has no such tensors.
COMPLEX = ("complex", "real", "imag", "fft")
#: These have a size that ONNX must be told, or that the nodes are repeated for.
UNROLLED = ("rnn", "gru", "lstm", "solve_triangular", "grouped_matmul")
NAMES = [name for name in strategies.NAMES if OPERATORS[name].family != "parallel" and name not in COMPLEX]


def check_from(opset, model, dims, given=None):
    """At the first opset from this one on that has all that the graph needs."""
    try:
        return check_export(model, dims, opset=opset, given=given)
    except NeedsOpset as needed:
        later = needed.opset
    assert later > opset
    return check_from(later, model, dims, given)


def is_valid(op):
    """PyTorch and onnxruntime both refuse an output padding that reaches the stride."""
    if op.name == "conv_transpose":
        return all(extra < stride for extra, stride in zip(op.output_padding, op.stride, strict=True))
    return True


def lengths_for(layer):
    """Lengths for a recurrent layer, which cannot be drawn as other integers are."""
    if "lengths" not in layer.op.optional or len(layer.operands) < 5:
        return None
    steps = layer.operands[0][0][layer.op.batch_first]
    return {"x4": 1 + np.arange(layer.operands[4][0][0]) % steps}


@pytest.mark.parametrize("name", NAMES)
@FEW
@given(data=st.data(), opset=OPSETS, symbolic=st.booleans())
def test_an_operator_gives_its_numbers_in_onnxruntime(name, data, opset, symbolic):
    layer = data.draw(strategies.layers(name))
    assume(is_valid(layer.op))
    model = layer.graph()
    # onnxruntime interpolates only images, so any other axis needs a matrix of a fixed size.
    if symbolic and name not in UNROLLED and getattr(layer.op, "mode", "") not in ("linear", "cubic"):
        free = layer._replace(operands=[(tuple(map(as_symbol, shape)), dtype) for shape, dtype in layer.operands])
        stored = [node for node in free.graph().nodes if node.op.name == "weight"]
        if not any(node.op.symbols() for node in stored):
            model = free.graph()
    check_from(opset, model, {size: int(size[1:]) for size in model.symbols}, lengths_for(layer))


# On floats, mod is written with fmod, which has no operator here.
@pytest.mark.parametrize("name", sorted(set(TABLE) & set(NAMES) - {"mod"}))
@settings(FEW, max_examples=1)
@given(data=st.data())
def test_what_the_table_writes_is_read_back_as_our_operators(name, data):
    written = to_onnx(data.draw(strategies.layers(name)).graph(), opset=26, random_weights=True)
    assert "onnx" not in ops(read_onnx(written.SerializeToString()))
