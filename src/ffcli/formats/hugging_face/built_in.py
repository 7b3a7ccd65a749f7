"""Turning a config.json into the settings of a built-in model.

A file's keys are mostly the built-in's own. What differs from family to family is in the built-in's module, as a
`Family`. This module deals with what all have in common: transformers 4 and 5 spell some keys differently, and
published files carry many keys that are not the built-in's. Such a key has one of four fates. It is ignored if it is
known to change nothing. The model is traced instead if transformers would act on it. The file is refused if the key
asks for another architecture and transformers would pass over it. Any other key gets a warning.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, get_args

from ffcli.builder.builtin import build_model, built_in_models, hugging_face_families
from ffcli.errors import Error, Notice
from ffcli.ir.graph import Graph
from ffcli.text import listing, quote

if TYPE_CHECKING:
    from ffcli_models.parts.family import Family

_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "longrope")
_ACTIVATION_KEYS = ("hidden_act", "hidden_activation", "activation_function", "pooler_act")

#: The keys for which null is not the same as leaving them out.
_NULLABLE = (
    *("num_key_value_heads", "head_dim", "sliding_window", "rope_scaling"),
    *("q_lora_rank", "n_shared_experts", "attn_logit_softcapping", "final_logit_softcapping"),
)

#: Keys with which transformers makes what no built-in does, unless they are null or have the value given here.
_TRACED_UNLESS: Mapping[str, object] = {
    "add_cross_attention": False,
    "is_causal": True,
    "per_layer_config": {},
    "router_jitter_noise": 0,
    "use_bidirectional_attention": False,
}
#: Keys that ask for something that transformers would leave out in silence, unless they have the value given here.
_REFUSED_UNLESS: Mapping[str, object] = {
    "auto_map": {},
    "is_encoder_decoder": False,
    "no_rope_layers": [],
    "partial_rotary_factor": 1,
    "position_embedding_type": None,
    "pruned_heads": {},
    "rotary_pct": 1,
}
#: Keys from related architectures, which ask for the same unless they are null, false or 0.
_REFUSED_WORDS = re.compile(
    r"expert|moe|lora_rank|softcap|alibi|_multiplier|clip_qkv|interleave|mrope|qk_(layer)?norm|parallel_(attn|residual)"
    r"|multi_query|attention_chunk|vision_config|text_config|register_tokens"
)

#: Keys about tokens, generation, training, kernels and the file itself.
_IGNORED = re.compile(
    r"_.*|.*_token_ids?|.*_version|.*_penalty|.*_ids|(output|summary|num_beam|chunk_size|top|out|return_dict)_?.*"
    r"|(min|max)_(length|new_tokens)|.*suppress_tokens|.*no_repeat_ngram_size|.*_implementation|unsloth.*"
    r"|architectures|model_type|id2label|label2id|problem_type|use_cache|initializer_range|pretraining_tp|n_ctx"
    r"|reorder_and_upcast_attn|task_specific_params|gradient_checkpointing|encoder_stride|stage_names|do_sample"
    r"|temperature|typical_p|early_stopping|num_return_sequences|remove_invalid_values|is_decoder|torchscript"
    r"|tie_encoder_decoder|tie_word_embeddings|tf_legacy_loss|use_bfloat16|tokenizer_class|finetuning_task|prefix"
    r"|transformers\.js_config|is_llama_config|router_aux_loss_coef|n_special|predict_special_tokens"
)


class NoBuiltIn(Error):
    """A configuration asks for something that transformers has and no built-in does, so it must be traced."""


def build_from_config(document: Mapping[str, Any], settings: Mapping[str, Any]) -> Graph:
    """The built-in that `document` describes, with `settings` in place of its keys. Raises `NoBuiltIn` if none does."""
    document, settings = _language_model(document, settings)
    family = _family(document)
    class_name = _class_name(document, family)
    declared = built_in_models()[family.model].load().Config.model_fields
    known_keys = declared.keys() - {"head", *family.unread_keys}

    chosen, others = {}, {}
    for key, value in _normalized(document, family, known_keys).items():
        if key not in known_keys:
            others[key] = value
        elif value is not None or key in _NULLABLE:
            chosen[key] = value
    changes = {}
    for key, value in settings.items():
        if key in others and is_null(value):  # `--set KEY=null` sets aside a key that would be refused
            del others[key]
        else:
            changes[key] = value
    changes = _without_aliases(changes, family)

    _check_other_keys(others, family)
    for key in _ACTIVATION_KEYS:
        name = None if key in changes else chosen.get(key)
        if isinstance(name, str) and name.strip().lower() not in get_args(declared[key].annotation):
            raise NoBuiltIn(f"{key}: no built-in has the activation {quote(name)}")
    graph = build_model(family.model, {**family.defaults, "head": family.classes[class_name], **chosen, **changes})
    return graph if "head" in changes else replace(graph, name=class_name)


def is_null(setting: object) -> bool:
    """Whether a setting, which may be text from a command line, is null."""
    return str(setting).strip().lower() in ("none", "null")


def _language_model(
    document: Mapping[str, Any], settings: Mapping[str, Any]
) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    """Gemma 3 of 4B and more is published with a vision tower, around a language model that is a built-in."""
    text = document.get("text_config")
    if document.get("model_type") != "gemma3" or not isinstance(text, dict):
        return document, settings
    if _architecture(document) not in (None, "Gemma3ForConditionalGeneration"):
        return document, settings
    warnings.warn("reading the language model alone: the vision tower and its projector are left out", Notice, 2)
    shared = {key: document[key] for key in ("dtype", "torch_dtype", "tie_word_embeddings") if key in document}
    part = {**shared, **text, "model_type": "gemma3_text", "architectures": None}
    return part, {key.removeprefix("text_config."): value for key, value in settings.items()}


def _family(document: Mapping[str, Any]) -> Family:
    families, model_type = hugging_face_families(), document.get("model_type")
    if model_type is None:
        name = _architecture(document) or ""
        for family in families.values():
            if name.lower() in map(str.lower, family.classes):
                return family
        raise NoBuiltIn(f"there is no model_type, and the architecture {quote(name)} has no built-in")
    word = str(model_type).strip().lower()
    if word not in families:
        raise NoBuiltIn(f"the model_type {quote(model_type)} has no built-in")
    return families[word]


def _architecture(document: Mapping[str, Any]) -> str | None:
    """The first class that the file names."""
    names = document.get("architectures")
    if not names:
        return None
    name = names[0] if isinstance(names, list) else names
    if name is not None and not isinstance(name, str):
        raise Error(f"expected architectures to be a list of class names, found {quote(names)}")
    return name and name.strip()


def _class_name(document: Mapping[str, Any], family: Family) -> str:
    wanted = _architecture(document)
    for name in family.classes:
        if not wanted or name.lower() == wanted.lower():
            return name
    raise NoBuiltIn(f"architectures: {quote(wanted)} has no built-in, as {listing(family.classes)} have")


def _normalized(document: Mapping[str, Any], family: Family, known_keys: Collection[str]) -> dict[str, Any]:
    """The file's keys, spelt as the built-in spells them."""
    keys = family.normalize(_without_aliases(document, family))
    labels = keys.get("id2label")
    if labels is not None and not isinstance(labels, dict | list):
        raise Error(f"expected id2label to be an object, found {quote(labels)}")
    if labels and keys.get("num_labels") is None:
        keys["num_labels"] = len(labels)
    if "classifier_dropout" in known_keys and "hidden_dropout" in keys:
        rate = keys.pop("hidden_dropout")
        if keys.get("classifier_dropout") is None:
            keys["classifier_dropout"] = rate
    if "rope_local_base_freq" in known_keys:
        keys = _with_local_rope(keys)
    if "rope_scaling" in known_keys:
        keys = _with_rope(keys)
    if not keys.get("use_sliding_window", True) and _all_full(keys.get("layer_types")):
        del keys["layer_types"]  # it says nothing, and would stand in the way of setting the number of layers
    return keys


def _without_aliases(keys: Mapping[str, Any], family: Family) -> dict[str, Any]:
    """As in transformers, a family's alias wins over the key itself, and `dtype` wins over its old name."""
    renamed = dict(keys)
    if "torch_dtype" in renamed:
        dtype = renamed.pop("torch_dtype")
        if renamed.get("dtype") is None:
            renamed["dtype"] = dtype
    for alias, name in family.aliases.items():
        if alias in renamed:
            renamed[name] = renamed.pop(alias)
    return renamed


def _with_local_rope(keys: dict[str, Any]) -> dict[str, Any]:
    """Gemma 3's `rope_parameters` has an entry for each type of layer. Spell it in transformers 4's keys."""
    by_type = keys.get("rope_parameters")
    if not isinstance(by_type, dict) or not by_type.keys() & {"full_attention", "sliding_attention"}:
        return keys
    result = {**keys, "rope_parameters": by_type.get("full_attention")}
    local = by_type.get("sliding_attention") or {}
    if not isinstance(local, dict) or local.get("rope_type", "default") != "default":
        raise NoBuiltIn("rope_parameters: no built-in has scaling in the layers that have a window")
    if "rope_theta" in local:
        result["rope_local_base_freq"] = local["rope_theta"]
    return result


def _with_rope(keys: dict[str, Any]) -> dict[str, Any]:
    """Take `rope_parameters` (transformers 5) or `rope_scaling` (4) apart into the built-in's keys."""
    source = "rope_scaling" if keys.get("rope_scaling") else "rope_parameters"
    given = keys.get(source) or {}
    if not isinstance(given, dict):
        raise Error(f"expected {source} to be an object, found {quote(given)}")
    result = {name: value for name, value in keys.items() if name not in ("rope_scaling", "rope_parameters")}
    rope = {name: value for name, value in given.items() if value is not None}
    for name in ("rope_theta", "partial_rotary_factor"):
        if name in rope:
            result[name] = rope.pop(name)
    if any(isinstance(value, dict) for value in rope.values()):
        raise NoBuiltIn(f"{source} differs by the type of layer, as it does in no built-in of this family")

    rope_type = str(rope.pop("rope_type", rope.pop("type", "default"))).strip().lower()
    if rope_type not in _ROPE_TYPES:
        raise NoBuiltIn(f"{source}: no built-in has the type {quote(rope_type)}, only {listing(_ROPE_TYPES)}")
    original = result.pop("original_max_position_embeddings", None)
    if original is not None:
        rope["original_max_position_embeddings"] = original
    rope.pop("finetuned", None)  # some YaRN checkpoints note this; transformers does not read it
    if given:
        result["rope_scaling"] = None if rope_type == "default" else rope | {"rope_type": rope_type}
    return result


def _all_full(layer_types: object) -> bool:
    return isinstance(layer_types, list) and all(kind == "full_attention" for kind in layer_types)


def _check_other_keys(keys: Mapping[str, Any], family: Family) -> None:
    """Raise for a key that asks for another architecture, and warn of those that might."""
    doubtful = []
    allowed = {**_TRACED_UNLESS, **_REFUSED_UNLESS, **family.assumed_values}
    for key, value in keys.items():
        if value is None or value == family.defaults.get(key) or key in family.ignored_keys or _IGNORED.fullmatch(key):
            continue
        if key in allowed and value == allowed[key]:
            continue
        if key in _TRACED_UNLESS:
            raise NoBuiltIn(f"the key {quote(key)} is {quote(value, 60)}, which no built-in has")
        if key in allowed or (value and _REFUSED_WORDS.search(key)):
            raise Error(
                f"the key {quote(key)} is {quote(value, 60)}, which changes the architecture, "
                f"but transformers does not read it for {family.class_prefix}",
                hint=f"add --set {key}=null to read it without, or build the module and call ffcli.load(module, ...)",
            )
        if value not in (False, [], {}):
            doubtful.append(key)
    if doubtful:
        text = f"ignoring {listing(map(quote, doubtful))}, which transformers does not read for {family.class_prefix}"
        warnings.warn(text, Notice, 2)
