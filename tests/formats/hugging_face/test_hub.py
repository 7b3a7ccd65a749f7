"""`hf:` against a mock of the hub on this machine, and once against the hub itself."""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from ffcli import Error
from ffcli.formats.hugging_face.hub import fetch_config, hub_hint

hub_constants = pytest.importorskip("huggingface_hub.constants")

CONFIG = json.dumps({"model_type": "gpt2", "n_layer": 1}).encode()
REFUSALS = {
    "gated": (401, "GatedRepo"),
    "missing": (401, "RepoNotFound"),
    "bare": (404, "EntryNotFound"),
    "forbidden": (403, ""),
}


class MockHub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        _, _, name, _, revision, *_ = [*self.path.split("/"), *[""] * 4]
        self.server.paths.append(self.path)
        status, code = REFUSALS.get(name, (200, ""))
        if name == "gated" and self.headers["Authorization"] == "Bearer made-up":
            status, code = 200, ""
        if revision not in ("main", "v2"):
            status, code = 404, "RevisionNotFound"
        self.send_response(status)
        headers = {"X-Error-Code": code, "X-Repo-Commit": "a" * 40, "ETag": '"b"', "Content-Length": len(CONFIG)}
        for key, value in headers.items():
            self.send_header(key, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(CONFIG)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def mock(monkeypatch, tmp_path):
    server = HTTPServer(("127.0.0.1", 0), MockHub)
    server.paths = []
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    constants = {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_TOKEN_PATH": str(tmp_path / "token"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in constants.items():
        monkeypatch.setattr(hub_constants, name, value)
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    yield server
    server.shutdown()
    server.server_close()


def test_only_the_configuration_is_fetched(mock):
    assert fetch_config("org/open@v2") == CONFIG
    assert set(mock.paths) == {"/org/open/resolve/v2/config.json"}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("org/gated", "gated.*accept its terms at .*/org/gated"),
        ("org/missing", "no such model"),
        ("org/bare", "no config.json"),
        ("org/forbidden", "HTTP 403"),
        ("org/open@v9", '"v9"'),
        ("a/b/c", "expected a name"),
        ("", "expected a name"),
    ],
)
def test_a_refusal_names_its_cause(mock, name, message):
    with pytest.raises(Error, match=f"(?s){message}"):
        fetch_config(name)


def test_a_token_opens_a_gated_model(mock, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "made-up")
    assert fetch_config("org/gated") == CONFIG


def test_offline_mode_reads_the_cache_and_nothing_else(mock, monkeypatch):
    fetch_config("org/open")
    mock.paths.clear()
    monkeypatch.setattr(hub_constants, "HF_HUB_OFFLINE", True)
    assert fetch_config("org/open") == CONFIG
    with pytest.raises(Error, match="offline mode"):
        fetch_config("org/other")
    assert mock.paths == []


def test_without_the_extra_the_message_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(Error, match=r"ffcli\[hub\]"):
        fetch_config("org/open")


@pytest.mark.parametrize("name", ["Qwen/Qwen2.5-0.5B", "https://huggingface.co/Qwen/Qwen2.5-0.5B/"])
def test_a_name_on_the_hub_is_told_from_a_missing_file(name):
    assert hub_hint(name).endswith("hf:Qwen/Qwen2.5-0.5B")
    assert [hub_hint(path) for path in ("models/net.onnx", "./a", "a/b/c", "net")] == [None] * 4


@pytest.mark.slow
def test_gpt2_comes_from_the_hub(cli):
    result = cli("summary", "hf:openai-community/gpt2")
    if "could not be fetched" in result.err:
        pytest.skip("the hub does not answer")
    assert json.loads(result.out)["parameters"] == 124_439_808
