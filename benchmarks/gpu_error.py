"""The estimates' error on one GPU: `python -m benchmarks.gpu_error h100`. It needs PyTorch with CUDA, and transformers.

Each model is planned for one device, and trained for some steps through `ffcli.apply_plan`.
"""

import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
import transformers

import ffcli

LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_key_value_heads": 8}
#: A family, its settings, the batch and the sequence.
RUNS = [("gpt2", {}, 16, 1024), ("llama", LLAMA_1B, 4, 2048), ("llama", LLAMA_1B, 1, 8192)]
WARM_UP, STEPS = 3, 7


def loss_fn(logits, target):
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), target.flatten())


def measure(config, plan, tokens):
    """The median seconds of a step, and the most bytes allocated."""
    model = ffcli.apply_plan(transformers.AutoModelForCausalLM.from_config(config), plan)
    optimizer, seconds = torch.optim.AdamW(model.parameters(), fused=True), []
    torch.cuda.reset_peak_memory_stats()
    for _ in range(WARM_UP + STEPS):
        start = time.perf_counter()
        model.train_step({"input_ids": tokens}, loss_fn, tokens)
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return median(seconds[WARM_UP:]), torch.cuda.max_memory_allocated()


def main(device):
    torch.set_default_device("cuda")
    print("model  batch    seq  seconds   error     GiB   error")
    for family, settings, batch, seq in RUNS:
        config = transformers.AutoConfig.for_model(family, **settings)
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder) / "config.json").write_text(json.dumps(config.to_dict()))
            plan = ffcli.parallelize(ffcli.load(path, dims={"batch": batch, "seq": seq}), f"{device}:1")
        seconds, peak = measure(config, plan, torch.randint(config.vocab_size, (batch, seq)))
        errors = plan.plan["step_seconds"] / seconds - 1, plan.plan["peak_bytes"] / peak - 1
        print(f"{family:6} {batch:5} {seq:6} {seconds:8.3f} {errors[0]:+7.1%} {peak / 2**30:7.1f} {errors[1]:+7.1%}")


if __name__ == "__main__":
    if len(sys.argv) != 2 or not torch.cuda.is_available():
        sys.exit("usage, on a machine with a GPU: python -m benchmarks.gpu_error PRESET")
    main(sys.argv[1])
