"""How long planning takes, and how much memory."""

from benchmarks.measure import MINIMAL_TYPER, Row, ffcli, process

LLAMA_405B = {
    "hidden_size": 16384,
    "intermediate_size": 53248,
    "num_hidden_layers": 126,
    "num_attention_heads": 128,
}


def text_model(name, batch, seq, machine, *flags, repeats=3):
    arguments = [f"--dim=batch={batch}", f"--dim=seq={seq}", f"--machine={machine}", *flags]
    return ffcli("parallelize", name, *arguments, repeats=repeats)


def dlrm(batch, devices):
    return ffcli("parallelize", "dlrm", f"--set=batch_size={batch}", f"--machine=a100:{devices}", repeats=2)


def rows(folder):
    start_up = process(*MINIMAL_TYPER, repeats=7).seconds
    small = text_model("llama", 512, 8192, "h100:64")
    yield Row("`parallelize llama` on h100:64 / a minimal Typer command", small.seconds, start_up, "s", 15)

    settings = [f"--set={key}={value}" for key, value in LLAMA_405B.items()]
    large = text_model("llama", 2048, 8192, "h100:16384", *settings, repeats=2)
    yield Row("Llama 405B on h100:16384 / 8B on h100:64", large.seconds, small.seconds, "s", 5)

    for stack in ("pytorch", "megatron"):
        experts = text_model("deepseek_v3", 15360, 4096, "h100:2048", f"--stack={stack}", repeats=1)
        yield Row(
            f"DeepSeek V3 on h100:2048 under {stack} / a minimal Typer command", experts.seconds, start_up, "s", 100
        )
        yield Row("its peak memory / 1 GB", experts.peak_bytes / 1e6, 1000, "MB", 1)

    many, few = dlrm(69120, 120), dlrm(65536, 128)
    yield Row("dlrm at a batch of 69,120 on 120 devices / 65,536 on 128", many.seconds, few.seconds, "s", 3)
    many, few = text_model("llama", 5040, 8192, "h100:120"), text_model("llama", 4096, 8192, "h100:128")
    yield Row("Llama 8B at a batch of 5,040 on 120 devices / 4,096 on 128", many.seconds, few.seconds, "s", 3)
