import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

EXAMPLES = Path(__file__).parent.parent / "examples"


def test_the_json_model_gets_its_weights_and_shapes(cli):
    nodes = cli("infer-shapes", EXAMPLES / "mlp.json").json["nodes"]
    shapes = {tensor["name"]: tensor["shape"] for node in nodes for tensor in node["outputs"]}
    assert shapes["fc.weight"] == [128, 256]
    assert shapes["y"] == ["batch", 64]


def test_the_python_model_prints_a_graph_that_commands_read(cli):
    printed = subprocess.run([sys.executable, EXAMPLES / "mixer.py"], capture_output=True, check=True).stdout
    block = 2 * 2 * 512 + (2 * 196 * 256 + 256 + 196) + (2 * 512 * 2048 + 2048 + 512)
    assert cli("summary", "-", stdin=printed).json["parameters"] == 8 * block + 2 * 512 + 513 * 1000


def test_the_python_model_is_a_built_in_once_it_is_registered(tmp_path):
    (info := tmp_path / "mixer-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: mixer\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[ffcli.models]\nmixer = mixer\n")
    env = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{EXAMPLES}", "PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, "-m", "ffcli", "infer-shapes", "mixer", "--set", "classes=7"]
    graph = json.loads(subprocess.run(command, capture_output=True, check=True, env=env).stdout)
    assert graph["nodes"][-1]["outputs"][0]["shape"] == ["batch", 7]


def test_the_pipeline_ends_in_an_image(tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(["sh", EXAMPLES / "picture.sh"], cwd=tmp_path, check=True, env=os.environ | {"PATH": path})
    image = ElementTree.parse(tmp_path / "mixer.svg").getroot()
    assert image.tag.endswith("svg")
    assert "head" in "".join(image.itertext())


def test_a_folder_with_a_configuration_is_a_model(cli):
    summary = cli("summary", EXAMPLES / "qwen3").json
    assert summary["parameters"] == 596_049_920
    assert summary["weight_bytes"] == 2 * summary["parameters"]
