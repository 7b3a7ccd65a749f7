"""Matching a plan's weights with a module's parameters: which stages read each, and how it is sliced."""

from __future__ import annotations

from typing import NamedTuple

from torch import nn

from ffcli.analysis.transformers_names import WeightLocation, checkpoint_names
from ffcli.errors import Error
from ffcli.ir.tensor import Shape, spell_shape
from ffcli.ops.indexing import Lookup
from ffcli.ops.source import Weight
from ffcli.step.mesh import TENSOR
from ffcli.step.step import Step
from ffcli.text import listing, quote

_SAME_MODEL = "make the plan from this module, with `ffcli.load(module, inputs=...)`, or from its config.json"


class ParameterUse(NamedTuple):
    """How a plan uses one of a module's parameters."""

    #: The stage of each node that reads it, in order. A tied weight has several, and an unused one has none.
    stages: tuple[int, ...] = ()
    #: The dimension that the tensor axis slices.
    sliced: int | None = None


def match_parameters(step: Step, module: nn.Module) -> dict[nn.Parameter, ParameterUse]:
    """The use of each parameter that the plan has. Others, such as LoRA's adapters, are left out."""
    plan = step.model.graph
    named = dict(module.named_parameters(remove_duplicate=False))
    tensors = {without_peft(name): x for name, x in (dict(module.named_buffers()) | named).items()}
    weights = {node.outputs[0].name: node.op for node in plan.nodes if isinstance(node.op, Weight)}
    locations = checkpoint_names(plan, tensors)
    unknown = [name for name, op in weights.items() if name not in locations and op.trainable]
    if unknown:
        names = listing(map(quote, unknown), 3)
        raise Error(f"the plan has weights that the module lacks: {names}", hint=_SAME_MODEL)

    uses: dict[nn.Parameter, ParameterUse] = {}
    readers = _readers(step)
    for name, location in locations.items():
        parameter = tensors[location.name]
        _check_shape(name, weights[name].shape, location, parameter)
        if isinstance(parameter, nn.Parameter) and parameter not in uses:  # of a fused one's parts, the first counts
            dims = [dim for _, dim in readers.get(name, ()) if dim is not None]
            sliced = parameter.ndim - 1 - dims[0] if dims and location.transposed else next(iter(dims), None)
            uses[parameter] = ParameterUse(tuple(stage for stage, _ in readers.get(name, ())), sliced)
    if extra := [name for name, p in named.items() if p not in uses and "lora_" not in name and "_to_save" not in name]:
        names = listing(map(quote, extra), 3)
        raise Error(f"the module has parameters that the plan lacks: {names}", hint=_SAME_MODEL)
    return uses


def without_peft(name: str) -> str:
    """A parameter's name from before peft wrapped its module, which a plan from a configuration has."""
    return name.removeprefix("base_model.model.").replace(".base_layer.", ".").replace(".original_module.", ".")


def _check_shape(name: str, shape: Shape, location: WeightLocation, parameter: nn.Parameter) -> None:
    found = tuple(location.part_of(parameter.detach()).shape)
    if found != shape:
        cause = f"{quote(name)} is {spell_shape(shape)} in the plan, but {spell_shape(found)} in the module"
        raise Error(cause, hint=_SAME_MODEL)


def _readers(step: Step) -> dict[str, list[tuple[int, int | None]]]:
    """For each weight, the stage of each node that applies it to data, and the dimension that it reads in slices.

    A weight may be transposed or cut up on the way, so whatever is made of weights alone is followed.
    """
    model, pipeline = step.model, step.pipeline
    readers: dict[str, list[tuple[int, int | None]]] = {}
    #: For a tensor that no input affects, its weights, each with whether it has been transposed.
    made_of = {name: {node.outputs[0].name: False} for name, node in model.weights.items()}
    for node_id, node in enumerate(model.nodes):
        is_lookup = isinstance(node.op, Lookup) and model.kinds[node_id].is_layer
        if (
            model.info[node.outputs[0].name].from_weights
            and not is_lookup
            and node.outputs[0].name not in model.results
        ):
            flips = node.op.name == "transpose"
            weights = {w: flipped != flips for x in node.operands for w, flipped in made_of.get(x, {}).items()}
            made_of.update((tensor.name, weights) for tensor in node.outputs)
            continue
        stage = pipeline.stage_of_node(node_id)
        for name, layout in zip(node.operands, step.sharding.nodes[node_id].inputs, strict=True):
            dim = next((layout.roles[axis] for axis in step.mesh.of(TENSOR) if axis in layout.roles), None)
            for weight, flipped in made_of.get(name, {}).items():
                rank = len(model.info[weight].shape)
                if not isinstance(dim, int) or len(layout.shard) != rank or (flipped and rank != 2):
                    readers.setdefault(weight, []).append((stage, None))
                else:
                    readers.setdefault(weight, []).append((stage, 1 - dim if flipped else dim))
    return readers
