"""Train a small llama with data and tensor parallelism, and check its losses against a single process's.

    ffcli parallelize llama ... --machine a100:4 --pin data=2 --pin tensor=2 -o plan.json
    torchrun --nproc-per-node 4 examples/train_llama.py plan.json

docs/pytorch.md has the whole first command. A plan with pipeline stages or sharded weights needs no change here.
"""

import sys

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy

import ffcli

STEPS = 5
SETTINGS = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 96,
}
BATCH, SEQ = 8, 16


def next_token_loss(logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return cross_entropy(logits.flatten(0, 1), target.flatten())


def train(graph: ffcli.Graph) -> list[float]:
    """Learn to count. Every process draws the same batches, and the module takes its own samples from them."""
    model = ffcli.PlanModule(graph, seed=0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    random = torch.Generator().manual_seed(0)
    losses = []
    for _ in range(STEPS):
        starts = torch.randint(SETTINGS["vocab_size"], (BATCH, 1), generator=random)
        tokens = (starts + torch.arange(SEQ + 1)) % SETTINGS["vocab_size"]
        loss = model.train_step({"input_ids": tokens[:, :-1]}, next_token_loss, tokens[:, 1:])
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main() -> None:
    losses = train(ffcli.load(sys.argv[1]))
    is_first = dist.get_rank() == 0
    dist.destroy_process_group()
    if is_first:
        expected = train(ffcli.load("llama", settings=SETTINGS, dims={"batch": BATCH, "seq": SEQ}))
        for step, (found, alone) in enumerate(zip(losses, expected, strict=True)):
            print(f"step {step}: loss {found:.4f}, in a single process {alone:.4f}")
        torch.testing.assert_close(losses, expected, rtol=1e-4, atol=0)


if __name__ == "__main__":
    main()
