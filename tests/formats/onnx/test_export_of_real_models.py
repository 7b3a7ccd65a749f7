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


def downloaded(name, folder):
    pytest.importorskip("huggingface_hub")
    try:
        return FROM_THE_HUB[name].file(folder)
    except OSError as error:
        pytest.skip(f"the hub does not answer: {error}")


def written(graph, weights):
    """A session for the graph, once it has gone down a pipe and its export has passed the checker."""
    data = export(read_graph(json.loads(ffcli.to_json(graph))), weights=weights).to_bytes()
    onnx.checker.check_model(data, full_check=True)
    return session_of(data)


def assert_close(found, wanted, tolerance=1e-4):
    np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance * np.abs(wanted).max())


def check_rewritten(path, inputs, rewrites=(ffcli.simplify, ffcli.decompose_ops)):
    original = session_of(path)
    expected = [original.run(None, inputs(*size)) for size in SIZES]
    with warnings.catch_warnings(action="ignore"):
        graph = ffcli.load(path)
    for rewrite in rewrites:
        session = written(rewrite(graph), path)
        for size, outputs in zip(SIZES, expected, strict=True):
            for wanted, found in zip(outputs, session.run(None, inputs(*size)), strict=True):
                assert_close(found, wanted)


@pytest.mark.parametrize("name", [name for name in FROM_THE_HUB if name != "Kokoro"])
def test_a_model_from_the_hub_keeps_its_outputs(name, tmp_path):
    check_rewritten(downloaded(name, tmp_path), FROM_THE_HUB[name].inputs)


def test_simplified_kokoro_keeps_its_waveform(tmp_path):
    check_rewritten(downloaded("Kokoro", tmp_path), FROM_THE_HUB["Kokoro"].inputs, [ffcli.simplify])


def test_decomposed_kokoro_agrees_before_and_after_the_phase_of_its_spectrum(tmp_path):
    """The phase of a bin near zero turns any change in rounding into another waveform, as onnxruntime's own optimizer
    shows. So the pitch, from which the spectrum follows, is compared, and then the waveform for the same spectrum."""
    path, inputs = downloaded("Kokoro", tmp_path), FROM_THE_HUB["Kokoro"].inputs
    pitch, spectrum = "/encoder/F0_proj/Conv_output_0", "/decoder/decoder/generator/Concat_3_output_0"
    original = onnx.load(path)
    original.graph.output.extend(onnx.ValueInfoProto(name=name) for name in (pitch, spectrum))
    reference = session_of(original)
    decomposed = ffcli.decompose_ops(ffcli.load(path))
    session = written(ffcli.extract(decomposed, inputs=spectrum, outputs=[*decomposed.outputs, pitch]), path)
    for size in SIZES:
        *expected, given = reference.run(None, inputs(*size))
        for found, wanted in zip(session.run(None, inputs(*size) | {spectrum: given}), expected, strict=True):
            assert_close(found, wanted, 1e-3)


@pytest.mark.parametrize("name", EXPORTED_HERE)
def test_an_export_of_pytorch_keeps_its_outputs(name, tmp_path):
    pytest.importorskip("torch")
    pytest.importorskip("transformers")
    pytest.importorskip("onnxscript")
    check_rewritten(EXPORTED_HERE[name].file(tmp_path), EXPORTED_HERE[name].inputs)
