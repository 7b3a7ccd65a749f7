"""How a built-in stands for a family of transformers' models: its classes, its config.json, and its weights' names.

The facts are those of the configuration and model classes of transformers 4 and 5.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

#: The endings of class names that most language models have, and the built-in's `head` for each.
CLASSIFIERS = {
    "ForSequenceClassification": "sequence_classification",
    "ForTokenClassification": "token_classification",
    "Model": None,
}
TEXT_HEADS = {"ForCausalLM": "lm", **CLASSIFIERS}

FUSED_EXPERTS = {"experts.gate_up_proj": ("experts.gate_proj", "experts.up_proj")}


@dataclass(frozen=True, kw_only=True)
class WeightLayout:
    """Where transformers' weights differ from the built-in's, in name or in layout."""

    #: The attribute that holds the base model, in a class with a head.
    base_model: str = "model"
    #: The end of each fused tensor's name, and those of our weights that are its parts, in order.
    fused: Mapping[str, tuple[str, ...]] = field(default_factory=lambda: FUSED_EXPERTS)
    #: The parts' rows alternate, in place of following one another.
    interleaved: bool = False
    #: A regular expression for transformers' names of the matrices that it keeps as `[inputs, outputs]`.
    transposed: str | None = None
    #: Regular expressions for our names, and what the module has in their place.
    renamed: Mapping[str, str] = field(default_factory=dict)
    #: The same from the module's names to a checkpoint's, which transformers 5 changes as it loads them.
    renamed_in_checkpoints: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Family:
    """One `model_type` of a config.json. A key of the file sets the key of that name in the built-in's `Config`."""

    model_type: str
    #: What the names of its classes start with, such as `Llama`.
    class_prefix: str
    #: The built-in's `head` for each ending of a class's name. The first is for a file that names no class.
    heads: Mapping[str, str | None] = field(default_factory=lambda: TEXT_HEADS)
    #: transformers' values for keys that a file leaves out, where the built-in's defaults differ.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    #: Other names of keys, and the built-in's name for each.
    aliases: Mapping[str, str] = field(default_factory=dict)
    #: The built-in's keys that transformers does not read for this family.
    unread_keys: tuple[str, ...] = ()
    #: Keys of published files that change nothing, and so get no warning.
    ignored_keys: tuple[str, ...] = ()
    #: Keys that only the makers' own code reads, and the values that transformers takes for granted.
    assumed_values: Mapping[str, object] = field(default_factory=dict)
    #: Rewrites a file's keys first, for what the fields above cannot say.
    normalize: Callable[[dict[str, Any]], dict[str, Any]] = dict
    weights: WeightLayout = WeightLayout()
    #: The name of the built-in whose module lists it. ffcli fills this in.
    model: str = ""

    @property
    def classes(self) -> dict[str, str | None]:
        """The built-in's `head` for each of transformers' classes."""
        return {self.class_prefix + ending: head for ending, head in self.heads.items()}
