"""Software stacks, as data: what each one fuses and saves, how it keeps gradients, and what it overlaps."""

from __future__ import annotations

from typing import NamedTuple


class Constants(NamedTuple):
    """What a stack achieves in whole runs. docs/cost-model.md says which are fitted, and on what."""

    #: The speed of its flash attention, as a share of the device's best kernel's.
    attention_speed: float
    #: The shares of the traffic that could run beside computation, and does: for weights, and for activations.
    weight_overlap: float
    activation_overlap: float
    #: The seconds that the host takes to issue a kernel. A device that runs them faster waits.
    launch_seconds: float
    #: The seconds that a device idles in each pass of a mixture of experts, while the host counts tokens.
    routing_seconds: float
    #: The seconds that it idles once a step, while the host reads the gradients' norm and the loss.
    step_seconds: float


class Stack(NamedTuple):
    """One way to write a training step."""

    name: str
    #: The operators that are written as chains of small kernels. `eager.py` has each chain.
    unfused: frozenset[str]
    #: Whether an activation function is one kernel with the product that follows it, as in SwiGLU.
    fuses_activations: bool
    #: Whether linear layers that read one tensor are one product, as queries, keys and values then are.
    merges_linears: bool
    #: Whether a weight's gradient is added into its buffer by the product that makes it. The buffers then always exist.
    accumulates_in_place: bool
    #: Whether what sequence parallelism gathered is dropped, and gathered again in the backward pass.
    regathers_sequence: bool
    #: Whether a layer's input gradient is reduced while its weight's gradient is computed.
    overlaps_input_gradients: bool
    #: Whether it can cut tensor parallelism's collectives up to run beside the products: the choice `tensor_overlap`.
    has_tensor_overlap: bool
    #: Whether recomputation stops at the last tensor that the backward pass needs.
    stops_recomputing_early: bool
    #: Whether sharded weights have a 16-bit copy beside their master, as against being cast as they are gathered.
    shards_narrow_weights: bool
    #: Whether the gradients of sharded weights are reduced in 16 bits, and only then added to their float32 shards.
    reduces_narrow_gradients: bool
    #: Whether LoRA's adapters are float32 whatever the precision.
    has_wide_adapters: bool
    #: Whether a token crosses to another node once, however many of its experts are there, as with DeepEP.
    dispatches_by_node: bool
    constants: Constants


PYTORCH = Stack(
    name="pytorch",
    unfused=frozenset({"rms_norm", "rotary_embedding", "cross_entropy"}),
    fuses_activations=False,
    merges_linears=False,
    accumulates_in_place=False,
    regathers_sequence=False,
    overlaps_input_gradients=False,
    has_tensor_overlap=False,
    stops_recomputing_early=True,
    shards_narrow_weights=False,
    reduces_narrow_gradients=False,
    has_wide_adapters=True,
    dispatches_by_node=False,
    constants=Constants(
        attention_speed=1.0,
        weight_overlap=0.49,
        activation_overlap=0.22,
        launch_seconds=8e-6,
        routing_seconds=1.35e-3,
        step_seconds=8e-6,
    ),
)

MEGATRON = Stack(
    name="megatron",
    unfused=frozenset(),
    fuses_activations=True,
    merges_linears=True,
    accumulates_in_place=True,
    regathers_sequence=True,
    overlaps_input_gradients=True,
    has_tensor_overlap=True,
    stops_recomputing_early=False,
    shards_narrow_weights=True,
    reduces_narrow_gradients=True,
    has_wide_adapters=False,
    dispatches_by_node=True,
    constants=Constants(
        attention_speed=0.86,
        weight_overlap=1.0,
        activation_overlap=0.22,
        launch_seconds=1.04e-4,
        routing_seconds=1.35e-3,
        step_seconds=0.027,
    ),
)

STACKS = {stack.name: stack for stack in (PYTORCH, MEGATRON)}
