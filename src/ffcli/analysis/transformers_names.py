"""Where transformers keeps each weight of a built-in: under which name, and in what layout.

A built-in's names are transformers' own, less the base model's prefix, but its layouts are those of our operators:
every matrix is `[outputs, inputs]`, and projections that transformers fuses are apart. The graph's name tells the
family, and its weights' shapes tell where a fused tensor is cut, so a saved graph or plan needs no configuration.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

from ffcli.ir.graph import Graph
from ffcli.ir.tensor import Shape
from ffcli.lazy import Array, np, torch
from ffcli.ops.source import Weight


class Stored(NamedTuple):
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


class _Family(NamedTuple):
    #: The attribute that holds the base model, in a class with a head.
    prefix: str = "model"
    #: Each fused tensor's last name, and the last names of its parts in order.
    fused: Mapping[str, tuple[str, ...]] = {}
    #: The parts alternate, in place of following one another.
    interleaved: bool = False
    #: A pattern for transformers' names of the transposed tensors.
    transposed: str | None = None
    #: Patterns for our names, and what transformers has in their place.
    renamed: Mapping[str, str] = {}


_QKV = ("q_proj", "k_proj", "v_proj")
_EXPERTS = {"experts.gate_up_proj": ("experts.gate_proj", "experts.up_proj")}
#: By a pattern for the start of a built-in's or a class's name, in lower case and with no underscores.
_FAMILIES = {
    "gpt2": _Family("transformer", {"c_attn": _QKV}, transposed=r"\.c_\w+\.weight$"),
    "gptoss": _Family(
        fused=_EXPERTS | {"experts.gate_up_proj_bias": ("experts.gate_proj_bias", "experts.up_proj_bias")},
        interleaved=True,
        transposed=r"experts\.\w+_proj$",
        renamed={r"attention\.sinks$": "sinks"},
    ),
    "phi3": _Family(fused={"qkv_proj": _QKV, "gate_up_proj": ("gate_proj", "up_proj")}),
    "llama|mistral|mixtral|qwen2|qwen3(moe)?|deepseekv[23]|gemma[23](text)?": _Family(fused=_EXPERTS),
    "vit": _Family("vit"),
    "resnet(50)?": _Family(
        "resnet", renamed={"^embedder": "embedder.embedder", "^stages": "encoder.stages", "^classifier": "classifier.1"}
    ),
}
_CLASS_ENDINGS = "(model|lmheadmodel|forcausallm|for(sequence|token|image)classification)?"
_HEADS = ("lm_head", "score", "classifier")

#: Checkpoints keep names that transformers 5 changes as it loads them: today's, and the checkpoint's.
_IN_CHECKPOINTS = {
    "mixtral": {
        r"\.mlp\.": ".block_sparse_moe.",
        r"\*\.gate_proj": "*.w1",
        r"\*\.down_proj": "*.w2",
        r"\*\.up_proj": "*.w3",
    },
    "vit": {
        r"\blayers\.": "encoder.layer.",
        "q_proj": "attention.query",
        "k_proj": "attention.key",
        "v_proj": "attention.value",
        "o_proj": "output.dense",
        r"mlp\.fc1": "intermediate.dense",
        r"mlp\.fc2": "output.dense",
    },
}


def transformers_names(graph: Graph) -> dict[str, Stored]:
    """For each weight's tensor, where it is in the `state_dict()` of transformers' module.

    A graph that is not one of those built-ins, such as a traced one, has the module's own names already.
    """
    shapes = _weight_shapes(graph)
    family = _family(graph)
    if family is None or any(name.startswith(f"{family.prefix}.") for name in shapes):
        return {name: Stored(name) for name in shapes}
    has_head = any(node.name in _HEADS for node in graph.nodes)
    found = {}
    for name in shapes:
        stored = _in_fused(name, family, shapes)
        theirs = _renamed(stored.name, family.renamed)
        if has_head and name.split(".")[0] not in _HEADS:
            theirs = f"{family.prefix}.{theirs}"
        transposed = bool(family.transposed and re.search(family.transposed, theirs))
        found[name] = stored._replace(name=theirs, transposed=transposed)
    return found


def checkpoint_names(graph: Graph, available: Collection[str]) -> dict[str, Stored]:
    """The same among the tensors of a checkpoint or a module, leaving out each weight that it does not have.

    It may have been saved with or without a head, with a tensor for each expert, or under our own names.
    """
    shapes, family = _weight_shapes(graph), _family(graph)
    if all(name in available for name in shapes):
        return {name: Stored(name) for name in shapes}
    found = {}
    for name, stored in transformers_names(graph).items():
        for spelling in _spellings(name, stored, shapes[name], family or _Family()):
            if spelling.name.replace("*", "0") in available:
                found[name] = spelling
                break
    return found


def _spellings(ours: str, stored: Stored, shape: Shape, family: _Family) -> Iterator[Stored]:
    layouts = [stored]
    if (match := re.search(r"\.experts\.(\w+)$", ours)) and isinstance(shape[0], int):
        path = stored.name.rpartition(".")[0]
        layouts.append(Stored(f"{path}.*.{match[1]}.weight", experts=shape[0]))
    for layout in layouts:
        for renamed in ({}, *_IN_CHECKPOINTS.values()):
            name = _renamed(layout.name, renamed)
            bare = name.removeprefix(f"{family.prefix}.")
            # The last two are those of a vision-language model's checkpoint and of its module.
            for spelt in (
                name,
                bare,
                f"{family.prefix}.{bare}",
                f"language_model.{name}",
                f"model.language_model.{bare}",
            ):
                yield layout._replace(name=spelt)


def _weight_shapes(graph: Graph) -> dict[str, Shape]:
    return {node.outputs[0].name: node.op.shape for node in graph.nodes if isinstance(node.op, Weight)}


def _family(graph: Graph) -> _Family | None:
    name = graph.name.lower().replace("_", "")
    for pattern, family in _FAMILIES.items():
        if re.fullmatch(f"({pattern}){_CLASS_ENDINGS}", name):
            return family
    return None


def _in_fused(name: str, family: _Family, shapes: Mapping[str, Shape]) -> Stored:
    for whole, parts in family.fused.items():
        for place, part in enumerate(parts):
            if not (match := re.fullmatch(rf"(.*\.){re.escape(part)}(\.weight|\.bias|)", name)):
                continue
            before, after = match.groups()
            axis = 1 if whole.startswith("experts") else 0
            sizes = [int(shapes[before + each + after][axis]) for each in parts]  # type: ignore[arg-type]
            fused = Stored(before + whole + after, axis=axis)
            if family.interleaved:
                return fused._replace(start=place, stop=sum(sizes), step=len(parts))
            return fused._replace(start=sum(sizes[:place]), stop=sum(sizes[: place + 1]))
    return Stored(name)


def _renamed(name: str, patterns: Mapping[str, str]) -> str:
    for pattern, replacement in patterns.items():
        name = re.sub(pattern, replacement, name)
    return name
