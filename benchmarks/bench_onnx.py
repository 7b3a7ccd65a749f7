"""Reading ONNX: time against onnx's and onnxruntime's shape inference, growth with size, and memory."""

from __future__ import annotations

import contextlib
import gc
import logging
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.shape_inference import infer_shapes
from onnxruntime.tools.symbolic_shape_infer import SymbolicShapeInference

from benchmarks.measure import Row, call, ffcli, reference_data
from ffcli.formats.graph_file import to_json
from ffcli.formats.onnx.reader import import_model, read_onnx
from ffcli.ir import constraints, dim, solutions


def rows(folder: Path) -> Iterator[Row]:
    with warnings.catch_warnings(action="ignore"):
        if data := reference_data():
            paths = sorted((data.resolve() / "onnx" / "models").glob("*.onnx"))
            yield _against_onnx(paths)
            with contextlib.chdir(folder):  # where onnxruntime fails, it leaves a file in the working folder
                found = list(_against_onnxruntime(paths))
            yield from found
        yield _growth()
    yield from _memory(folder)


def _against_onnx(paths: list[Path]) -> Row:
    """Both sides go from a file's bytes to a model with shapes. onnx's inference is in C++, and propagates values."""
    ours = theirs = 0.0
    for path in paths:
        data = path.read_bytes()
        ours += _cold(lambda data=data: read_onnx(data), _forget_formulas)
        theirs += _cold(lambda data=data: infer_shapes(onnx.load_from_string(data), data_prop=True), _forget_formulas)
    return Row(f"ONNX reading with inference / onnx's own, over {len(paths)} models", ours, theirs, "s", at_most=7)


def _against_onnxruntime(paths: list[Path]) -> Iterator[Row]:
    """Both sides start from a parsed model, and with empty caches of formulas."""
    from sympy.core.cache import clear_cache

    logging.disable(logging.CRITICAL)
    theirs = inferring = whole = 0.0
    finished = 0
    for path in paths:
        data, model = path.read_bytes(), onnx.load(path, load_external_data=False)
        try:
            theirs += _cold(
                lambda model=model: SymbolicShapeInference.infer_shapes(model, auto_merge=True), clear_cache, 1
            )
        except Exception:  # it fails on some models, which are left out on both sides
            continue
        finished += 1
        inferring += _cold(lambda model=model: import_model(model), _forget_formulas, 1)
        whole += _cold(lambda data=data: to_json(read_onnx(data)), _forget_formulas, 1)
    over = f"over the {finished} models that it finishes"
    yield Row(f"ONNX inference / onnxruntime's, {over}", inferring, theirs, "s", at_most=1 / 5)
    yield Row(f"ONNX reading, inference and writing / onnxruntime's inference, {over}", whole, theirs, "s", at_most=1)


def _cold(function: Callable[[], object], forget: Callable[[], None], repeats: int = 3) -> float:
    """The collector is off for both sides, as it all but is in the command."""
    gc.disable()
    try:
        return call(lambda: (forget(), function()), repeats=repeats)
    finally:
        gc.enable()


def _forget_formulas() -> None:
    for module in (dim, constraints, solutions):
        for function in vars(module).values():
            getattr(function, "cache_clear", lambda: None)()


def _growth() -> Row:
    small, large = (_layers(count, 8).SerializeToString() for count in (1_000, 10_000))
    seconds = [_cold(lambda data=data: to_json(read_onnx(data)), _forget_formulas) for data in (large, small)]
    return Row("ONNX, 70,000 nodes / 7,000 nodes", *seconds, "s", at_most=13)


def _memory(folder: Path) -> Iterator[Row]:
    path = folder / "large.onnx"
    path.write_bytes(_layers(60, 2048).SerializeToString())
    for command, bound in (("infer-shapes", 0.25), ("export-onnx", 2.5)):
        peak = ffcli(command, path, repeats=1).peak_bytes
        yield Row(
            f"{command} of a 1 GB ONNX file, peak memory / the file",
            peak / 1e6,
            path.stat().st_size / 1e6,
            "MB",
            at_most=bound,
        )
    path.unlink()


def _layers(count: int, width: int) -> onnx.ModelProto:
    """Layers that each compute a shape, as exported ones do, and have a weight of their own."""
    x = helper.make_tensor_value_info("x0", TensorProto.FLOAT, ["batch", "seq", width])
    y = helper.make_tensor_value_info(f"x{count}", TensorProto.FLOAT, None)
    model = helper.make_model(helper.make_graph([], "layers", [x], [y]), opset_imports=[helper.make_opsetid("", 20)])
    model.graph.initializer.append(numpy_helper.from_array(np.array([-1]), "rest"))
    weight = np.zeros((width, width), np.float32)
    for i in range(count):
        model.graph.initializer.append(numpy_helper.from_array(weight, f"layers.{i}.weight"))
        model.graph.node.extend(
            [
                helper.make_node("Shape", [f"x{i}"], [f"lead{i}"], end=2),
                helper.make_node("Concat", [f"lead{i}", "rest"], [f"shape{i}"], axis=0),
                helper.make_node("MatMul", [f"x{i}", f"layers.{i}.weight"], [f"h{i}"]),
                helper.make_node("Reshape", [f"h{i}", f"shape{i}"], [f"r{i}"]),
                helper.make_node("Relu", [f"r{i}"], [f"a{i}"]),
                helper.make_node("Softmax", [f"a{i}"], [f"s{i}"]),
                helper.make_node("Add", [f"s{i}", f"x{i}"], [f"x{i + 1}"]),
            ]
        )
    return model
