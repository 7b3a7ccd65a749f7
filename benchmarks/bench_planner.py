"""How long planning takes, and how much memory."""

from benchmarks.measure import MINIMAL_TYPER, Row, ffcli, process

LLAMA_405B = {
    "hidden_size": 16384,
    "intermediate_size": 53248,
    "num_hidden_layers": 126,
    "num_attention_heads": 128,
}


def rows(folder):
    start_up = process(*MINIMAL_TYPER, repeats=7)
    small = ffcli("parallelize", "llama", "--dim=batch=512", "--dim=seq=8192", "--machine=h100:64")
    yield Row("`parallelize llama` on h100:64 / a minimal Typer command", small.seconds, start_up.seconds, "s", 40)
    yield Row("its peak memory / 1 GB", small.peak_bytes / 1e6, 1000, "MB", 1)
    settings = [f"--set={key}={value}" for key, value in LLAMA_405B.items()]
    large = ffcli(
        "parallelize", "llama", *settings, "--dim=batch=2048", "--dim=seq=8192", "--machine=h100:16384", repeats=2
    )
    yield Row("Llama 405B on h100:16384 / 8B on h100:64", large.seconds, small.seconds, "s", 5)
