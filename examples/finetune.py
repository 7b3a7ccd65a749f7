"""Fine-tune SmolLM2 on chats, from its configuration to a saved checkpoint. Only the plan knows how it is split.

torchrun --nproc-per-node 2 examples/finetune.py runs/smol
"""

import os
import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import ffcli

NAME, MACHINE = "HuggingFaceTB/SmolLM2-135M-Instruct", f"a100:{os.environ.get('WORLD_SIZE', 1)}"
CHATS = [
    ("What does FSDP shard?", "Weights, gradients and the optimizer's state."),
    ("Name a pipeline schedule.", "1F1B."),
    ("What does tensor parallelism slice in attention?", "The heads."),
    ("Which target does the loss ignore?", "Any that is -100."),
]
LENGTH, STEPS = 64, 3


def encode(tokenizer, question, answer):
    """One chat's tokens, padding mask and targets. Each target is the next token, and only the answer's count."""
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    tokens = (prompt + tokenizer(answer + tokenizer.eos_token)["input_ids"])[: LENGTH + 1]
    real, padding = len(tokens) - 1, LENGTH + 1 - len(tokens)
    targets = [-100] * (len(prompt) - 1) + tokens[len(prompt) :] + [-100] * padding
    return tokens[:-1] + [tokenizer.pad_token_id] * padding, [1] * real + [0] * padding, targets[:LENGTH]


def loss_fn(logits, targets):
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


plan = ffcli.parallelize(ffcli.load(f"hf:{NAME}", dims={"batch": len(CHATS), "seq": LENGTH}), MACHINE)
with torch.device("meta"):  # no process ever holds all the weights
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(NAME), dtype=torch.float32)
model = ffcli.apply_plan(model, plan)
model.load_pretrained(NAME)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)

# Every process gives the whole batch, and the module takes its own share.
tokenizer = AutoTokenizer.from_pretrained(NAME)
input_ids, attention_mask, targets = map(torch.tensor, zip(*(encode(tokenizer, *chat) for chat in CHATS), strict=True))
for step in range(STEPS):
    loss = model.train_step({"input_ids": input_ids, "attention_mask": attention_mask}, loss_fn, targets)
    norm = model.clip_grad_norm_(1.0)
    optimizer.step()
    optimizer.zero_grad()
    if os.environ.get("RANK", "0") == "0":
        print(f"step {step}: loss {loss:.2f}, gradient norm {norm:.1f}")

model.save_checkpoint(f"{sys.argv[1]}/step-{STEPS}", optimizer)  # load_checkpoint resumes it, under any plan
model.save_pretrained(f"{sys.argv[1]}/model")  # for from_pretrained
