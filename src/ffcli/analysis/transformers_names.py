"""Where transformers keeps each weight of a built-in: under which name, and in what layout.

A built-in's names are transformers' own, less the base model's prefix, but its layouts are those of our operators:
every matrix is `[outputs, inputs]`, and projections that transformers fuses are apart. The graph's name tells the
family, and its weights' shapes tell where a fused tensor is cut, so a saved graph or plan needs no configuration.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from ffcli.builder.builtin import hugging_face_families
from ffcli.ir.graph import Graph
from ffcli.ir.tensor import Shape
from ffcli.lazy import Array, np, torch
from ffcli.ops.source import Weight

if TYPE_CHECKING:
    from ffcli_models.parts.family import WeightLayout

#: The layers that transformers keeps outside the base model.
_HEADS = ("lm_head", "score", "classifier")


class WeightLocation(NamedTuple):
    """One of our weights, as a part of one of transformers' tensors."""

    name: str
    #: Its last two axes are the other way round there.
    transposed: bool = False
    #: Ours is this slice, along this axis of ours. The default is all of it.
    axis: int = 0
    start: int = 0
    stop: int | None = None
    step: int = 1
    #: If not 0, a checkpoint has a tensor for each of so many experts, and `name` has a `*` for the number.
    experts: int = 0

    def part_of(self, whole: Array) -> Array:
        """Our weight, as a view of transformers' array or tensor."""
        if self.transposed:
            whole = whole.swapaxes(-1, -2)
        if self.stop is None:
            return whole
        return whole[(*[slice(None)] * self.axis, slice(self.start, self.stop, self.step))]

    def read(self, load: Callable[[str], Array]) -> Array:
        """Our weight, given a function that reads a checkpoint's tensor by name."""
        if not self.experts:
            return self.part_of(load(self.name))
        each = [load(self.name.replace("*", str(expert))) for expert in range(self.experts)]
        return np.stack(each) if isinstance(each[0], np.ndarray) else torch.stack(each)


def transformers_names(graph: Graph) -> dict[str, WeightLocation]:
    """For each weight's tensor, where it is in the `state_dict()` of transformers' module.

    A graph that is not one of those built-ins, such as a traced one, has the module's own names already.
    """
    shapes, layout = _weight_shapes(graph), _layout(graph)
    if layout is None or _is_traced(shapes, layout):
        return {name: WeightLocation(name) for name in shapes}
    has_head = any(node.name in _HEADS for node in graph.nodes)
    found = {}
    for name in shapes:
        location = _in_fused_tensor(name, layout, shapes)
        theirs = _renamed(location.name, layout.renamed)
        if has_head and name.split(".")[0] not in _HEADS:
            theirs = f"{layout.base_model}.{theirs}"
        transposed = bool(layout.transposed and re.search(layout.transposed, theirs))
        found[name] = location._replace(name=theirs, transposed=transposed)
    return found


def checkpoint_names(graph: Graph, available: Collection[str]) -> dict[str, WeightLocation]:
    """For each weight's tensor, where it is among the names of a checkpoint or a module, if it is there.

    A checkpoint may have been saved with or without a head, with a tensor for each expert, or under our own names.
    """
    shapes, layout = _weight_shapes(graph), _layout(graph)
    if all(name in available for name in shapes):
        return {name: WeightLocation(name) for name in shapes}
    found = {}
    for name, in_module in transformers_names(graph).items():
        for candidate in _candidates(name, shapes[name], in_module, layout):
            if candidate.name.replace("*", "0") in available:
                found[name] = candidate
                break
    return found


def _candidates(
    name: str, shape: Shape, in_module: WeightLocation, layout: WeightLayout | None
) -> Iterator[WeightLocation]:
    """The places where a checkpoint may have one of our weights, the likeliest first."""
    locations = [in_module]
    of_experts = re.search(r"\.experts\.(\w+)$", name)
    if of_experts and isinstance(shape[0], int):
        module = in_module.name.rpartition(".")[0]
        locations.append(WeightLocation(f"{module}.*.{of_experts[1]}.weight", experts=shape[0]))
    base_model = layout.base_model if layout else "model"
    for location in locations:
        for full in (location.name, _renamed(location.name, layout.renamed_in_checkpoints if layout else {})):
            bare = full.removeprefix(f"{base_model}.")
            in_vision_language_models = (f"language_model.{full}", f"model.language_model.{bare}")
            for spelling in (full, bare, f"{base_model}.{bare}", *in_vision_language_models):
                yield location._replace(name=spelling)


def _weight_shapes(graph: Graph) -> dict[str, Shape]:
    return {node.outputs[0].name: node.op.shape for node in graph.nodes if isinstance(node.op, Weight)}


def _layout(graph: Graph) -> WeightLayout | None:
    """That of the family whose built-in, `model_type` or class has the graph's name."""
    for family in hugging_face_families().values():
        if graph.name.lower() in map(str.lower, (family.model, family.model_type, *family.classes)):
            return family.weights
    return None


def _is_traced(names: Collection[str], layout: WeightLayout) -> bool:
    """A traced model has its class's name too. But no built-in's weight is fused, or starts with the base model."""
    for name in names:
        if name.startswith(f"{layout.base_model}.") or name.removesuffix(".weight").endswith(tuple(layout.fused)):
            return True
    return False


def _in_fused_tensor(name: str, layout: WeightLayout, shapes: Mapping[str, Shape]) -> WeightLocation:
    """Which slice a weight is of the tensor that transformers fuses it into; all of itself if there is none."""
    for whole, parts in layout.fused.items():
        for place, part in enumerate(parts):
            match = re.fullmatch(rf"(.*\.){re.escape(part)}(\.weight|\.bias|)", name)
            if match is None:
                continue
            before, after = match.groups()
            if any(before + each + after not in shapes for each in parts):
                break  # only some of the model is here, so the cut is not known
            axis = 1 if whole.startswith("experts") else 0
            sizes = [int(shapes[before + each + after][axis]) for each in parts]  # type: ignore[arg-type]
            fused = WeightLocation(before + whole + after, axis=axis)
            if layout.interleaved:
                return fused._replace(start=place, stop=sum(sizes), step=len(parts))
            return fused._replace(start=sum(sizes[:place]), stop=sum(sizes[: place + 1]))
    return WeightLocation(name)


def _renamed(name: str, patterns: Mapping[str, str]) -> str:
    for pattern, replacement in patterns.items():
        name = re.sub(pattern, replacement, name)
    return name
