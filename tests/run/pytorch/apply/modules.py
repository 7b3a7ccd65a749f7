"""Users' modules, and training them beside a single process. Shared by the tests of `apply_plan`."""

import json
import pkgutil
import tempfile
import traceback
from functools import cache
from pathlib import Path

import torch
import transformers
from torch import nn
from torch.nn import functional as F

import ffcli

BATCH, SEQ, VOCABULARY = 8, 8, 31
TEXT = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.1}
LLAMA = TEXT | {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "head_dim": 4}
LATENT = {"num_key_value_heads": 4, "q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 2, "qk_nope_head_dim": 4}
LATENT |= {"v_head_dim": 4, "first_k_dense_replace": 1, "n_routed_experts": 4, "n_group": 2, "topk_group": 1}
LATENT |= {"num_experts_per_tok": 2, "moe_intermediate_size": 8}
CONFIGS = {
    "llama": ("llama", LLAMA),
    "deep": ("llama", LLAMA | {"num_hidden_layers": 4, "tie_word_embeddings": True, "vocab_size": 32}),
    "moe": ("qwen3_moe", LLAMA | EXPERTS),
    "gemma2": ("gemma2", LLAMA | {"head_dim": 4, "sliding_window": 3, "attn_logit_softcapping": 2.0}),
    "phi3": ("phi3", LLAMA),
    "llama4": ("llama4_text", LLAMA | {"head_dim": 4, "num_local_experts": 4, "intermediate_size_mlp": 32}),
    "gpt_oss": (
        "gpt_oss",
        LLAMA | {"head_dim": 4, "sliding_window": 3, "num_local_experts": 4, "num_experts_per_tok": 2},
    ),
    "deepseek": ("deepseek_v3", LLAMA | LATENT),
    "gpt2": (
        "gpt2",
        TEXT
        | {
            "n_embd": 16,
            "n_layer": 2,
            "n_head": 4,
            "n_positions": SEQ,
            "resid_pdrop": 0,
            "embd_pdrop": 0,
            "attn_pdrop": 0,
        },
    ),
}


class CNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8)
        self.second, self.third = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1)
        self.head = nn.Linear(32, 4)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.norm(self.first(x)), inplace=True), 2)
        y = self.third(F.relu(self.second(x)))
        y += x
        return self.head(F.avg_pool2d(y, 2).flatten(1))


def config_of(name, **changes):
    kind, settings = CONFIGS[name]
    config = transformers.AutoConfig.for_model(kind, **settings | changes)
    config._experts_implementation = "eager"
    if name == "gemma2":
        config._attn_implementation = "eager"  # for its capped scores
    return config


def build(name, seed=0, **changes):
    torch.manual_seed(seed)
    return CNN() if name == "cnn" else transformers.AutoModelForCausalLM.from_config(config_of(name, **changes))


@cache
def graph_of(name):
    if name == "cnn":
        return ffcli.load(build(name), inputs=(batch(name, 0)[0]["x"],))
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "config.json").write_text(json.dumps(config_of(name).to_dict()))
        return ffcli.load(path, dims={"batch": BATCH, "seq": SEQ})


def batch(name, step):
    """Inputs and targets. Samples have different numbers of targets, and the first two have none."""
    random = torch.Generator().manual_seed(step)
    if name == "cnn":
        target = torch.randint(4, (BATCH,), generator=random)
        target[:3] = -100
        return {"x": torch.randn(BATCH, 3, 8, 8, generator=random)}, target
    tokens = torch.randint(VOCABULARY, (BATCH, SEQ + 1), generator=random)
    mask = torch.arange(SEQ) < torch.randint(3, SEQ + 1, (BATCH, 1), generator=random)
    target = tokens[:, 1:].masked_fill(~mask, -100)
    target[:2] = -100
    # With no mask, transformers asks for causal attention in place of giving one.
    return {"input_ids": tokens[:, :-1]} | ({"attention_mask": mask.long()} if step % 2 else {}), target


def loss_fn(output, target):
    logits = getattr(output, "logits", output)
    return F.cross_entropy(logits.flatten(0, -2), target.flatten())


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def assert_close(found, expected, what, tolerance=1e-4):
    scale = max(expected.abs().max().item(), 1e-3)
    error = (whole(found).to(expected.dtype) - expected).abs().max().item() / scale
    assert error < tolerance, f"{what} is off by {error:.2g}"


def sgd(module):
    return torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.9, foreach=True)


def train_beside(parallel, single, name, steps, optimizers=None):
    """Train both, and compare the loss, the norm and every gradient at each step, and the state at the end."""
    optimizers = optimizers or [sgd(parallel), sgd(single)]
    expected = dict(single.named_parameters())
    for step in steps:
        inputs, target = batch(name, step)
        (loss := loss_fn(single(**inputs), target)).backward()
        assert_close(parallel.train_step(inputs, loss_fn, target), loss.detach(), f"the loss of step {step}")
        norm = nn.utils.clip_grad_norm_(single.parameters(), 0.5)
        found = parallel.clip_grad_norm_(0.5)
        for key, parameter in parallel.named_parameters():
            assert (parameter.grad is None) == (expected[key].grad is None), key
            if parameter.grad is not None:
                assert_close(parameter.grad, expected[key].grad, f"in step {step}, the gradient of {key}")
        assert_close(found, norm, f"the norm of step {step}")
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for key, tensor in parallel.state_dict().items():
        assert_close(tensor, single.state_dict()[key], key)


def trains_as_one_process(name, plan, steps):
    single = build(name)
    # Every process starts from its own weights, and the first one's count.
    parallel = ffcli.apply_plan(build(name, seed=torch.distributed.get_rank()), plan)
    train_beside(parallel, single, name, range(steps))


def with_traceback(function, arguments):
    """`launch` would report a failure's last line alone."""
    try:
        pkgutil.resolve_name(function)(*arguments)
    except Exception:
        raise ffcli.Error(traceback.format_exc()[-3000:]) from None
