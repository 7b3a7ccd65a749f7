"""How soon input past a limit is refused under a 2 GB memory cap, and how each command grows below the limits."""

import json
import resource
import subprocess

from benchmarks.measure import FFCLI, Row, ffcli

CAP = 2 * 10**9
GROWING = [
    "export-json",
    "export-dot --expand",
    "export-html",
    "simplify",
    "verify",
    "parallelize --machine a100:8",
]


def refusal_seconds(*arguments):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (CAP, CAP))

    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run([*FFCLI, *map(str, arguments)], capture_output=True, text=True, preexec_fn=cap)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode not in (1, 3) or "Traceback" in done.stderr or "out of memory" in done.stderr:
        raise RuntimeError(f"{arguments} was not refused cleanly: {done.stderr}")
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def rows(folder):
    def written(name, text):
        (folder / name).write_text(text)
        return folder / name

    with (huge := folder / "huge.json").open("wb") as file:
        file.truncate(3 << 30)
    node = {"name": "x", "op": "input", "attrs": {"shape": ["*".join(f"(s{i}+1)" for i in range(40))]}}
    refused = [
        ["infer-shapes", huge],
        ["infer-shapes", "/dev/zero"],
        ["infer-shapes", written("nodes.json", json.dumps({"nodes": [{"name": "x", "op": "relu"}] * 1_000_001}))],
        ["infer-shapes", written("deep.json", "[" * 10**6)],
        ["infer-shapes", written("formula.json", json.dumps({"nodes": [node]}))],
        ["infer-shapes", "llama", "--set=num_hidden_layers=1000000000"],
        ["parallelize", "split_test", "--machine=h100:1000000000"],
        ["verify", "llama"],
    ]
    yield Row("the slowest refusal of input past a limit / 2 s", max(refusal_seconds(*r) for r in refused), 2, "s", 1)

    tiny = ["gpt2", "--set=n_embd=16", "--set=n_head=2", "--set=vocab_size=32", "--dim=batch=8", "--dim=seq=4"]
    for command in GROWING:
        small, large = (ffcli(*command.split(), *tiny, f"--set=n_layer={n}", repeats=1) for n in (30, 300))
        yield Row(f"`{command}`, 300 / 30 layers: time", large.seconds, small.seconds, "s", 13)
        yield Row(f"`{command}`, 300 / 30 layers: memory", large.peak_bytes / 1e6, small.peak_bytes / 1e6, "MB", 13)
