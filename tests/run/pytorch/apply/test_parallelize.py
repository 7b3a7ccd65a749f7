import math

import pytest

import ffcli
from ffcli.run.pytorch.verification.launch import launch
from tests.run.pytorch import plans

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
transformers = pytest.importorskip("transformers", reason="transformers is not installed")

from tests.run.pytorch.apply import modules  # noqa: E402
from tests.run.pytorch.apply.modules import (  # noqa: E402
    assert_close,
    batch,
    build,
    config_of,
    loss_fn,
    sgd,
    train_beside,
    whole,
)


def plan(name, workload=(), **pins):
    degrees = {"data": 1, "context": 1, "tensor": 1, "pipeline": 1}
    degrees |= {axis: pins[axis] for axis in degrees.keys() & pins}
    workload = {"precision": "fp32"} | dict(workload)
    return plans.plan(modules.graph_of(name), math.prod(degrees.values()), workload, **degrees | pins)


def on_four_processes(function, *arguments):
    launch(4, f"{modules.__name__}:with_traceback", (f"{function.__module__}:{function.__name__}", arguments), 1800)


FSDP_TP = {"data": 2, "tensor": 2, "shard_weights": True, "microbatch": 4}
SLICED = {"sequence_parallel": True, "loss_parallel": True}
STAGES = {"pipeline": 2, "data": 2, "microbatch": 2}
RING = {"context": 2, "context_style": "ring"}
PLANS = {
    "llama-dp": {"data": 4, "microbatch": 1},
    "llama-hsdp": {"data": 4, "microbatch": 1, "shard_weights": True, "shard_group": 2},
    "llama-tp": {"tensor": 4, "loss_parallel": True, "microbatch": 8},
    "llama-ring": RING | {"context": 4, "microbatch": 4, "shard_optimizer": True},
    "llama-ulysses-sp": {"context": 2, "context_style": "ulysses", "tensor": 2, **SLICED, "microbatch": 8},
    "llama-fsdp-sp": FSDP_TP | {"sequence_parallel": True, "recompute": "full"},
    "deep-pp": {"pipeline": 4, "microbatch": 2},
    "deep-interleaved": STAGES | {"interleave": 2, "shard_optimizer": True},
    "moe-fsdp-ep": {"data": 4, "expert": 2, "shard_weights": True, "microbatch": 2},
    "moe-tp-ring-ep": RING | {"tensor": 2, "expert": 4, "microbatch": 8},
    "moe-pp-ep": STAGES | {"expert": 2, "recompute": "full"},
    "gpt2-dp-ring": RING | {"data": 2, "microbatch": 2, "recompute": "selective"},
    "gpt2-pp-sp": {"pipeline": 2, "tensor": 2, **SLICED, "microbatch": 4},
    "gpt2-fsdp-sp": FSDP_TP | {"sequence_parallel": True, "recompute": "full"},
    "cnn-fsdp": {"data": 4, "microbatch": 2, "shard_weights": True, "recompute": "full"},
    "cnn-dp-tp": {"data": 2, "tensor": 2, "microbatch": 4},
    "cnn-dp-pp": STAGES | {"microbatch": 4},
}
OTHER_FAMILIES = {
    "gemma2": RING | {"tensor": 2, "sequence_parallel": True, "microbatch": 4},
    "phi3": {"tensor": 2, "pipeline": 2, "microbatch": 4},
    "llama4": FSDP_TP | {"sequence_parallel": True, "expert": 4},
    "gpt_oss": FSDP_TP | {"expert": 2},
    "deepseek": RING | {"tensor": 2, "sequence_parallel": True, "expert": 2, "microbatch": 4},
}


@pytest.mark.slow
@pytest.mark.parametrize("case", PLANS)
def test_ten_steps_are_those_of_one_process(case):
    name = case.partition("-")[0]
    on_four_processes(modules.trains_as_one_process, name, plan(name, **PLANS[case]), 10)


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHER_FAMILIES)
def test_other_families_train_as_one_process_does(name):
    on_four_processes(modules.trains_as_one_process, name, plan(name, **OTHER_FAMILIES[name]), 2)


def meta(name):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config_of(name))


def adam(module):
    return torch.optim.AdamW(module.parameters(), lr=1e-2, eps=1e-4)


def loads_and_resumes_under_another_plan(name, first, second, folder):
    single, parallel = build(name), ffcli.apply_plan(meta(name), first)
    with pytest.raises(ffcli.Error, match="no value has been loaded"):
        parallel.train_step(batch(name, 0)[0], loss_fn)
    parallel.load_pretrained(folder / "pretrained")
    optimizers = [adam(parallel), adam(single)]
    train_beside(parallel, single, name, range(2), optimizers)
    parallel.save_checkpoint(folder / "step 2", optimizers[0])

    parallel = ffcli.apply_plan(meta(name), second)
    optimizers[0] = adam(parallel)
    assert parallel.load_checkpoint(folder / "step 2", optimizers[0]) == 2
    train_beside(parallel, single, name, range(2, 4), optimizers)
    parallel.save_pretrained(folder / "tuned")
    assert transformers.AutoConfig.from_pretrained(folder / "tuned").use_cache
    for key, tensor in transformers.AutoModelForCausalLM.from_pretrained(folder / "tuned").state_dict().items():
        assert_close(tensor, single.state_dict()[key], key)


def keeps_tied_copies_equal_when_each_stage_clips_its_own(made):
    parallel = ffcli.apply_plan(build("deep"), made)
    optimizer = sgd(parallel)
    inputs, target = batch("deep", 0)
    parallel.train_step(inputs, loss_fn, target)
    torch.nn.utils.clip_grad_norm_(parallel.parameters(), 0.01)
    optimizer.step()
    copies = [None] * 4
    torch.distributed.all_gather_object(copies, whole(parallel.model.embed_tokens.weight).detach())
    assert torch.equal(copies[0], copies[3])


def accumulates_freezes_and_evaluates(made):
    single, parallel = build("deep"), ffcli.apply_plan(meta("deep"), made)
    parallel.load_state_dict(single.state_dict())
    for length in (8, 5):  # as with padding to each batch's longest sample
        inputs, target = batch("deep", 1)
        inputs, target = {key: x[:, :length] for key, x in inputs.items()}, target[:, :length]
        (loss := loss_fn(single(**inputs), target)).backward()
        with torch.no_grad():
            assert_close(parallel.train_step(inputs, loss_fn, target), loss.detach(), "the loss alone")
        parallel.train_step(inputs, loss_fn, target)
    train_beside(parallel, single, "deep", range(1))
    for module in (single, parallel):
        for name, parameter in module.named_parameters():
            parameter.requires_grad_("layers.3" in name)
    train_beside(parallel, single, "deep", range(2))
    assert parallel.train_step(inputs, loss_fn, torch.full_like(target, -100)) == 0


def trains_adapters(made):
    import peft

    def adapted():
        config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(build("llama"), config)

    train_beside(ffcli.apply_plan(adapted(), made), adapted(), "llama", range(2))


def trains_adapters_on_meta_weights(made, folder):
    import peft

    config = peft.LoraConfig(r=2, target_modules="all-linear", modules_to_save=["lm_head"])
    parallel = ffcli.apply_plan(peft.get_peft_model(meta("llama"), config), made)
    parallel.load_pretrained(folder / "pretrained")
    (inputs, target), optimizer = batch("llama", 1), sgd(parallel)
    untuned = loss_fn(build("llama")(**inputs), target).detach()
    assert_close(parallel.train_step(inputs, loss_fn, target), untuned, "the first loss")
    optimizer.step()
    parallel.save_pretrained(folder / "adapters")
    tuned = peft.PeftModel.from_pretrained(build("llama"), folder / "adapters")
    assert all(p.any() for name, p in tuned.named_parameters() if "lora_" in name)
    assert_close(parallel.train_step(inputs, loss_fn, target), loss_fn(tuned(**inputs), target).detach(), "the loss")


def keeps_master_weights(made):
    parallel = ffcli.apply_plan(build("llama").bfloat16(), made)
    before = [whole(p).detach().clone() for p in parallel.parameters()]
    optimizer, seen = torch.optim.AdamW(parallel.parameters(), lr=1e-5), []
    inputs, target = batch("llama", 0)
    parallel.train_step(inputs, lambda logits, target: seen.append(logits.dtype) or loss_fn(logits, target), target)
    optimizer.step()
    assert set(seen) <= {torch.bfloat16}
    assert all(
        p.dtype == torch.float32 and whole(p).ne(old).any()
        for p, old in zip(parallel.parameters(), before, strict=True)
    )


def drops_out_in_training_alone(made):
    rates = {"resid_pdrop": 0.3, "embd_pdrop": 0.3, "attn_pdrop": 0.3}
    single, parallel = build("gpt2").eval(), ffcli.apply_plan(build("gpt2", **rates), made)
    (inputs, target), optimizer, state = batch("gpt2", 0), sgd(parallel), torch.get_rng_state()
    losses = [parallel.train_step(inputs, loss_fn, target).item() for _ in range(2)]
    assert losses[0] != losses[1] and torch.equal(state, torch.get_rng_state())
    copies = [None] * 4
    torch.distributed.all_gather_object(copies, whole(parallel.transformer.ln_f.weight.grad))
    assert all(torch.equal(copy, copies[0]) for copy in copies)
    optimizer.zero_grad()
    logits = whole(parallel.eval()(**inputs).logits)
    assert_close(logits, single(**inputs).logits.detach(), "the logits")
    for loss in (loss_fn(logits, target), loss_fn(single(**inputs), target)):
        loss.backward()
    assert_close(parallel.transformer.wte.weight.grad, single.transformer.wte.weight.grad, "a gradient")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "first", "second"), [("gpt2", FSDP_TP, STAGES), ("moe", STAGES | {"expert": 2}, FSDP_TP | {"expert": 2})]
)
def test_safetensors_load_on_meta_weights_and_training_resumes_under_another_plan(name, first, second, tmp_path):
    # GPT-2's checkpoint is of the base model, and the other has a tensor for each expert.
    model = build(name)
    getattr(model, "transformer", model).save_pretrained(tmp_path / "pretrained")
    on_four_processes(loads_and_resumes_under_another_plan, name, plan(name, **first), plan(name, **second), tmp_path)


@pytest.mark.slow
def test_tied_copies_stay_equal_when_each_stage_clips_its_own():
    on_four_processes(keeps_tied_copies_equal_when_each_stage_clips_its_own, plan("deep", **STAGES))


@pytest.mark.slow
def test_a_pipeline_accumulates_gradients_evaluates_and_takes_frozen_layers():
    on_four_processes(accumulates_freezes_and_evaluates, plan("deep", **STAGES))


@pytest.mark.slow
def test_lora_adapters_train():
    pytest.importorskip("peft")
    on_four_processes(trains_adapters, plan("llama", tensor=2, pipeline=2, sequence_parallel=True, microbatch=4))


@pytest.mark.slow
def test_lora_adapters_on_meta_weights_are_initialized_and_saved_for_peft(tmp_path):
    pytest.importorskip("peft")
    build("llama").save_pretrained(tmp_path / "pretrained")
    on_four_processes(trains_adapters_on_meta_weights, plan("llama", {"lora": 2}, **STAGES), tmp_path)


@pytest.mark.slow
def test_a_16_bit_module_gets_master_weights():
    on_four_processes(keeps_master_weights, plan("llama", {"precision": "mixed"}, **FSDP_TP))


@pytest.mark.slow
def test_dropout_is_on_in_training_alone():
    on_four_processes(drops_out_in_training_alone, plan("gpt2", context=2, tensor=2, recompute="full", microbatch=4))


@pytest.mark.slow
def test_a_chunked_loss_is_the_whole_loss():
    made = plan("deep", {"loss": "chunked"}, tensor=2, loss_parallel=True, pipeline=2, microbatch=4)
    on_four_processes(modules.trains_as_one_process, "deep", made, 2)


def test_one_device_needs_no_process_group(tmp_path):
    made = plan("gpt2", microbatch=2, recompute="full")
    module = meta("gpt2")
    assert ffcli.apply_plan(module, made) is module and isinstance(module, transformers.GPT2LMHeadModel)
    single = build("gpt2")
    single.save_pretrained(tmp_path / "pretrained")
    module.load_pretrained(tmp_path / "pretrained")
    train_beside(module, single, "gpt2", range(2))
    module.save_checkpoint(tmp_path / "saved")
    with pytest.raises(ffcli.Error, match="has a checkpoint already"):
        module.save_checkpoint(tmp_path / "saved")
    with pytest.raises(ffcli.Error, match="no optimizer's state"):
        module.load_checkpoint(tmp_path / "saved", sgd(module))
    with pytest.raises(ffcli.Error, match="read by load_pretrained"):
        module.load_checkpoint(tmp_path / "pretrained")
    keeps_master_weights(plan("llama", {"precision": "mixed"}, microbatch=4))


def test_what_cannot_be_applied_is_refused_with_the_remedy():
    for module, made, message in [
        (build("llama"), modules.graph_of("llama"), "not a plan"),
        (build("llama"), plan("llama", tensor=2, mixed=True), "--pin mixed=false"),
        (build("llama"), plan("llama", data=2), "torchrun --nproc-per-node 2"),
        (build("gpt2"), plan("llama"), "weights that the module lacks"),
        (build("deep", vocab_size=31), plan("llama"), "parameters that the plan lacks"),
        (build("llama", intermediate_size=8), plan("llama"), r"\[32, 16\] in the plan, but \[8, 16\] in the module"),
    ]:
        with pytest.raises(ffcli.Error, match=message):
            ffcli.apply_plan(module, made)
    inputs, target = batch("llama", 0)
    with pytest.raises(ffcli.Error, match="the inputs have `labels`"):
        ffcli.apply_plan(build("llama"), plan("llama")).train_step(inputs | {"labels": target}, lambda y, _: y.loss)
    with pytest.raises(ffcli.Error, match="a multiple of 4 samples, but the batch has 6"):
        ffcli.apply_plan(build("llama"), plan("llama", microbatch=4)).train_step(inputs["input_ids"][:6], loss_fn)
