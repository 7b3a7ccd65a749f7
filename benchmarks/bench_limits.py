"""How soon input past a limit is refused under a 2 GB memory cap, and how each command grows below the limits."""

import json
import os
import resource
import subprocess
import zipfile

from benchmarks import wide
from benchmarks.measure import FFCLI, Row, ffcli
from ffcli.formats.onnx.wire import header

CAP = 2 * 10**9
GROWING = [
    "export-json",
    "export-dot --expand",
    "export-html",
    "simplify",
    "verify",
    "substitute --rule parallelize",
    "parallelize --machine a100:8",
]
ON_PLANS = ["cost", "export-placements"]
#: For each way in which a graph can be wide, the command that has most to do on it.
WIDE = {
    "all layers on one tensor": (wide.fan_out, "parallelize --machine a100:2"),
    "a split into as many parts": (wide.many_outputs, "substitute --rule parallelize"),
    "a symbol for each input": (wide.free_symbols, "export-html"),
    "those symbols tied together": (wide.tied_symbols, "verify"),
}


def refusal_seconds(*arguments):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (CAP, CAP))

    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run([*FFCLI, *map(str, arguments)], capture_output=True, text=True, preexec_fn=cap)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode not in (1, 3) or "Traceback" in done.stderr or "out of memory" in done.stderr:
        raise RuntimeError(f"{arguments} was not refused cleanly: {done.stderr}")
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def refusals(folder):
    def written(name, data):
        (folder / name).write_bytes(data)
        return folder / name

    def graph_file(name, nodes, encoding="utf-8"):
        return written(name, json.dumps({"nodes": nodes}).encode(encoding))

    def sparse(name, start):
        os.truncate(written(name, start), 3 << 30)
        return folder / name

    huge, large_onnx = sparse("huge.json", b""), sparse("huge.onnx", b"\x08\x08" + header(7, 3 << 30))
    large_header = written("header.safetensors", (200 << 20).to_bytes(8, "little") + b"{")
    with zipfile.ZipFile(zip_bomb := folder / "bomb.pt2", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("bomb/archive_format", "pt2")
        archive.writestr("bomb/models/model.json", bytes(600 << 20))
    alternatives = " or ".join(f"n == {i}" for i in range(1000))
    relus, empty = [{"name": "x", "op": "relu"}] * 1_000_001, header(1, 0) * 1_000_001
    formula = wide.node("x", "input", shape=["*".join(f"(s{i}+1)" for i in range(40))])
    layers = [wide.node(f"x{i + 1}", "linear", [f"x{i}"], out_features=2) for i in range(340_000)]
    refused = [
        ["infer-shapes", huge],
        ["infer-shapes", "/dev/zero"],
        ["infer-shapes", graph_file("nodes.json", relus)],
        ["infer-shapes", graph_file("utf16.json", relus, "utf-16")],
        ["infer-shapes", graph_file("weights.json", [wide.node("x0", "input", shape=[2]), *layers])],
        ["infer-shapes", written("nodes.onnx", b"\x08\x02" + header(7, len(empty)) + empty)],
        ["infer-shapes", written("deep.json", b"[" * 10**6)],
        ["infer-shapes", graph_file("formula.json", [formula])],
        ["infer-shapes", "llama", "--set=num_hidden_layers=1000000000"],
        ["parallelize", "split_test", "--machine=h100:1000000000"],
        ["verify", "llama"],
        ["summary", large_onnx],
        ["summary", zip_bomb],
        ["verify", "split_test", "--weights", large_header],
        ["summary", written("layers.json", b'{"model_type": "deepseek_v3", "num_hidden_layers": 1000000}')],
        ["summary", written("or.json", json.dumps({"nodes": [], "constraints": [alternatives]}).encode())],
        ["parallelize", "split_test", "--machine", written("machine.json", b'{"preset": "h100:1000000000"}')],
    ]
    slowest = max(refusal_seconds(*arguments) for arguments in refused)
    yield Row("the slowest refusal of input past a limit / 2 s", slowest, 2, "s", 1)


def growth(what, small, large):
    yield Row(f"{what}: time", large.seconds, small.seconds, "s", 13)
    yield Row(f"{what}: memory", large.peak_bytes / 1e6, small.peak_bytes / 1e6, "MB", 13)


def rows(folder):
    yield from refusals(folder)
    tiny = ["gpt2", "--set=n_embd=16", "--set=n_head=2", "--set=vocab_size=32", "--dim=batch=8", "--dim=seq=4"]
    results = {n: folder / f"{n}.out" for n in (30, 300)}  # the last command leaves plans there
    for command in GROWING:
        runs = (ffcli(*command.split(), *tiny, f"--set=n_layer={n}", "-o", results[n], repeats=1) for n in results)
        yield from growth(f"`{command}`, 300 / 30 layers", *runs)
    for command in ON_PLANS:
        runs = (ffcli(command, plan, repeats=1) for plan in results.values())
        yield from growth(f"`{command}`, 300 / 30 layers", *runs)
    for kind, (make, command) in WIDE.items():
        runs = []
        for n in (2000, 20_000):
            (path := folder / "wide.json").write_text(json.dumps({"nodes": make(n)}))
            runs.append(ffcli(*command.split(), path, repeats=1))
        yield from growth(f"`{command}`, 20,000 / 2,000 nodes with {kind}", *runs)
