"""Deployed models, simplified or decomposed and written back, give the original's outputs in onnxruntime."""

import json
import warnings

import numpy as np
import onnx
import pytest

import ffcli
from benchmarks.deployed import EXPORTED_HERE, FROM_THE_HUB, SIZES
from ffcli.formats.graph_file import read_graph
from ffcli.formats.onnx.export import export
from tests.formats.onnx.writing.exports import session_of

pytestmark = pytest.mark.slow


def check_rewritten(path, inputs):
    original = session_of(path)
    expected = [original.run(None, inputs(*size)) for size in SIZES]
    with warnings.catch_warnings(action="ignore"):
        graph = ffcli.load(path)
    for rewrite in (ffcli.simplify, ffcli.decompose_ops):
        piped = read_graph(json.loads(ffcli.to_json(rewrite(graph))))
        data = export(piped, weights=path).to_bytes()
        onnx.checker.check_model(data, full_check=True)
        session = session_of(data)
        for size, outputs in zip(SIZES, expected, strict=True):
            for wanted, found in zip(outputs, session.run(None, inputs(*size)), strict=True):
                np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-4 * np.abs(wanted).max())


@pytest.mark.parametrize("name", FROM_THE_HUB)
def test_a_model_from_the_hub_keeps_its_outputs(name, tmp_path):
    pytest.importorskip("huggingface_hub")
    try:
        path = FROM_THE_HUB[name].file(tmp_path)
    except OSError as error:
        pytest.skip(f"the hub does not answer: {error}")
    check_rewritten(path, FROM_THE_HUB[name].inputs)


@pytest.mark.parametrize("name", EXPORTED_HERE)
def test_an_export_of_pytorch_keeps_its_outputs(name, tmp_path):
    pytest.importorskip("torch")
    pytest.importorskip("transformers")
    pytest.importorskip("onnxscript")
    check_rewritten(EXPORTED_HERE[name].file(tmp_path), EXPORTED_HERE[name].inputs)
