"""Which plans a stack can launch: Megatron-LM's own checks, and what `ffcli.apply_plan` does to a user's module."""

from __future__ import annotations

from ffcli.ops.attention import Attention
from ffcli.ops.experts import Experts
from ffcli.step.choices import Choices
from ffcli.step.model import Model
from ffcli.step.stacks import MEGATRON, STACKS


def refusal(model: Model, choices: Choices) -> str | None:
    """Why the workload's stack cannot launch a strategy, or None if it can.

    A choice that is still at its default is no cause, so this can be asked of a strategy that is partly chosen.
    """
    stack = STACKS[model.workload.stack]
    if choices.mixed:
        return "its layers use the tensor axis in different ways"
    if choices.branches:
        return "it runs branches side by side"
    if choices.data > 1 and model.mixing_node:
        return f"{model.mixing_node} computes across the batch, which replicas share out"
    if choices.tensor_overlap and not stack.has_tensor_overlap:
        return "eager code cannot overlap tensor parallelism's collectives"
    if model.is_transformer:
        if choices.pipeline * choices.interleave > len(model.bounds) - 1:
            return "its stages end within layers"
        if cause := _uneven_heads(model, choices, copies_for_ulysses=stack is not MEGATRON):
            return cause
    if choices.context > 1 and model.sequence.size % (2 * choices.context):
        return "the sequence cannot be cut into two parts for each device of the context axis"
    return _megatron_refusal(model, choices) if stack is MEGATRON else None


def _uneven_heads(model: Model, choices: Choices, *, copies_for_ulysses: bool) -> str | None:
    by_context = choices.context if choices.context_style == "ulysses" else 1
    degree = choices.tensor * by_context
    for kind in model.distinct_kinds if degree > 1 else ():
        if isinstance(kind.op, Attention):
            heads, key_heads = kind.operands[0].shape[-3], kind.operands[1].shape[-3]
            if heads % degree:
                return f"{degree} does not divide the {heads} attention heads"
            may_copy = degree % key_heads == 0 and (by_context == 1 or copies_for_ulysses)
            if key_heads % degree and not may_copy:
                return f"{degree} does not divide the {key_heads} key heads"
        elif kind.op.name == "linear" and not (kind.traits.in_head or kind.traits.stays_whole):
            width = max(kind.operands[1].shape)
            if width % choices.tensor:
                return f"{choices.tensor} does not divide a layer's {width} features"
    return None


def _megatron_refusal(model: Model, choices: Choices) -> str | None:
    has_experts = any(isinstance(kind.op, Experts) for kind in model.distinct_kinds)
    if has_experts and choices.tensor > 1 and not choices.sequence_parallel:
        return "a mixture of experts under tensor parallelism needs sequence parallelism"
    if choices.tensor > 1 and model.is_language_model and model.logits and not choices.loss_parallel:
        return "its loss is always on a sliced vocabulary"
    if choices.shard_weights and choices.pipeline > 1:
        return "it shards weights only with no pipeline"
    if choices.is_hybrid and choices.expert > choices.tensor * (choices.shard_group or 1):
        return "a shard group must hold whole groups of experts"
    return None
