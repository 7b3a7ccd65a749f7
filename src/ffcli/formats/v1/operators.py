"""The table of V1's operators. Any other operator, or one with an attribute that its row lacks, is ffcli's own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ffcli.errors import Error, unknown, within
from ffcli.formats.v1 import fields as f
from ffcli.formats.v1.fields import Field, Site, axes, axis, computed, derived, only_if, same
from ffcli.formats.v1.values import (
    DATA_TYPE,
    DATA_TYPES,
    FLOAT,
    Json,
    NotInV1,
    as_is,
    integer,
    member,
    need,
    optional,
    read_dims,
    read_shape,
    tagged,
    word,
    words,
    write_dims,
    write_shape,
)
from ffcli.ir.op import Op, make_op

#: The `type` of a node that V1 cannot say.
OWN = "ffcli"
#: What a default build of FlexFlow holds.
MAX_AXES = 5
MAX_NAME_BYTES = 128


class Form(NamedTuple):
    """One of our operators as a V1 struct."""

    type: str
    struct: str
    fields: Sequence[Field] = ()
    #: The slots, in the order of our inputs and outputs. Where there are none, they are numbered.
    inputs: Sequence[str] = ("INPUT",)
    outputs: Sequence[str] = ("OUTPUT",)
    #: The key and the word that tell this operator from others of the same struct.
    selector: tuple[str, str] | None = None


class Layer(NamedTuple):
    """A node's operator in V1: its `type` and `value`, and its slots."""

    type: str
    value: Json
    inputs: Sequence[str]
    outputs: Sequence[str]


def _unary(kind: str, scalar: Field) -> Form:
    return Form("element_unary", "ElementUnaryAttrs", [scalar], selector=("op_type", kind))


def _broadcasts(site: Site, index: int) -> bool:
    return site.operands[index].shape != site.outputs[0].shape


def _binary(kind: str) -> Form:
    fields = [
        only_if(lambda site: not (_broadcasts(site, 0) and _broadcasts(site, 1))),
        derived("should_broadcast_lhs", lambda site: _broadcasts(site, 0)),
        derived("should_broadcast_rhs", lambda site: _broadcasts(site, 1)),
        derived("compute_type", _data_type),
    ]
    return Form("element_binary", "ElementBinaryAttrs", fields, ("LHS_INPUT", "RHS_INPUT"), selector=("type", kind))


def _reduce(kind: str, over: Field) -> Form:
    return Form("reduce", "ReduceAttrs", [over, same("keepdims")], selector=("op_type", f"REDUCE_{kind.upper()}"))


def _pool(kind: str, *more: Field) -> Form:
    return Form("pool2d", "Pool2DAttrs", [f.WINDOW, f.ACTIVATION, *more], selector=("pool_type", kind))


def _parallel(kind: str, name: str, *more: Field) -> Form:
    placed = only_if(lambda site: True, "mesh_axes")  # the annex has them
    return Form(f"{kind}_distributed", f"{name.title()}Attrs", [same("degree", key=f"{name}_degree"), placed, *more])


def _data_type(site: Site) -> Any:
    return DATA_TYPE.write(site.outputs[0].dtype)


def _unpadded(site: Site) -> bool:
    return not any(sweep.before for sweep in site.op.sweeps(site.operands[0].dims))


_UNARY = ("relu", "identity", "gelu", "sigmoid", "tanh", "elu", "exp", "log", "sqrt", "rsqrt", "sin", "cos", "ceil")
_SCALAR = {"add": "SCALAR_ADD", "sub": "SCALAR_SUB", "mul": "SCALAR_MULTIPLY", "div": "SCALAR_TRUE_DIV", "pow": "POW"}
_NORM_SLOTS = ("INPUT", "GAMMA", "BETA")

# fmt: off
FORMS: dict[str, Form] = {
    # The annex has an input's default, and a size that is bound has no more use for its name.
    "input": Form("input", "InputAttrs", [f.SOURCE, only_if(lambda site: True, "default", "size_names")]),
    "weight": Form("weight", "WeightAttrs", [f.SOURCE, f.INITIALIZER]),
    "linear": Form("linear", "LinearAttrs", [
        same("out_features", key="out_channels"), same("use_bias"), f.ACTIVATION, f.REGULARIZER,
        derived("data_type", _data_type),
    ], ("INPUT", "WEIGHT", "BIAS")),
    "conv": Form("conv2d", "Conv2DAttrs", [
        same("out_channels"), f.WINDOW, same("groups"), same("use_bias"), f.ACTIVATION,
    ], ("INPUT", "FILTER", "BIAS")),
    "max_pool": _pool("MAX"),
    "avg_pool": _pool("AVG", only_if(lambda site: site.op.count_include_pad or _unpadded(site), "count_include_pad")),
    "embedding": Form("embedding", "EmbeddingAttrs", [
        same("num_embeddings", key="num_entries"), same("embedding_dim", key="out_channels"),
        same("aggregation", optional(words({"sum": "SUM", "mean": "AVG"})), key="aggr"),
        computed("dtype", "data_type", _data_type),
    ], ("INPUT", "WEIGHT")),
    "multi_head_attention": Form("multi_head_attention", "MultiHeadAttentionAttrs", [
        same("embed_dim"), same("num_heads"), same("dropout", FLOAT), same("use_bias", key="bias"),
        computed("kdim", "kdim", lambda site: site.op.head_sizes[1]),
        computed("vdim", "vdim", lambda site: site.op.head_sizes[2]),
        same("add_bias_kv"), same("add_zero_attn"),
    ], ("QUERY", "KEY", "VALUE", "WEIGHT", "INPUT_BIAS", "OUTPUT_BIAS")),
    "layer_norm": Form("layer_norm", "LayerNormAttrs", [
        axes(lambda site: site.op.affine_axes(site.rank)), same("eps", FLOAT), same("affine", key="elementwise_affine"),
    ], _NORM_SLOTS),
    "batch_norm": Form("batch_norm", "BatchNormAttrs", [
        same("eps", FLOAT), same("momentum", optional(FLOAT)), same("affine"), f.FUSED_RELU,
        only_if(lambda site: site.op.activation in (None, "relu")),
    ], _NORM_SLOTS),
    "softmax": Form("softmax", "SoftmaxAttrs", [axis("dim")]),
    "dropout": Form("dropout", "DropoutAttrs", [same("rate", FLOAT), same("seed")]),
    "cast": Form("cast", "CastAttrs", [same("dtype", DATA_TYPE)]),
    "noop": Form("noop", "NoopAttrs"),
    **{name: _unary(name.upper(), derived("scalar", lambda site: None)) for name in _UNARY},
    **{f"scalar_{name}": _unary(kind, same("value", FLOAT, key="scalar")) for name, kind in _SCALAR.items()},
    **{name: _binary(f"EW_{name.upper()}") for name in ("add", "sub", "mul", "div", "max", "min")},
    **{f"reduce_{name}": _reduce(name, axes(lambda site: site.op.reduced(site.rank)))
       for name in ("sum", "mean", "prod", "max", "min")},
    **{name: _reduce(name, f.ONE_AXIS) for name in ("argmax", "argmin")},
    "topk": Form("topk", "TopKAttrs", [
        same("k"), same("sorted"), only_if(lambda site: site.axis(site.op.axis) == site.rank - 1, "axis"),
    ], outputs=("OUTPUT", "INDEX")),
    "concat": Form("concat", "ConcatAttrs", [
        axis("axis"), derived("num_inputs", lambda site: len(site.operands)),
        only_if(lambda site: 2 <= len(site.operands) <= 8),
    ], inputs=()),
    "split": Form("split", "SplitAttrs", [
        axis("axis"), same("sizes", key="splits"), only_if(lambda site: len(site.outputs) <= 6),
    ], outputs=()),
    "flatten": Form("flat", "FlatAttrs", [f.FLAT]),
    "reshape": Form("reshape", "ReshapeAttrs", [
        computed("shape", "shape", lambda site: write_shape(site.outputs[0]), lambda value: read_shape(value).shape),
    ]),
    "broadcast": Form("broadcast", "BroadcastAttrs", [
        computed("shape", "target_dims", lambda site: write_dims(site.outputs[0].shape), read_dims),
    ]),
    "transpose": Form("transpose", "TransposeAttrs", [f.PERMUTATION]),
    "reverse": Form("reverse", "ReverseAttrs", [axis("axis")]),
    "gather": Form("gather", "GatherAttrs", [axis("dim")], ("INPUT", "INDEX")),
    "repartition": _parallel("partition", "repartition", axis("repartition_dim")),
    "combine": _parallel("combine", "combine", axis("combine_dim")),
    "replicate": _parallel("replicate", "replicate"),
    "reduction": _parallel("reduce", "reduction"),
}
# fmt: on


def native_layer(site: Site, inputs: int) -> Layer | None:
    """The V1 operator that says exactly the same as a node with that many inputs, if there is one."""
    op: Op = site.op
    if (form := FORMS.get(op.name)) is None or inputs != len(site.operands):
        return None
    carried = {attr for field in form.fields for attr in field.attrs}
    value = tagged(form.struct, **dict([form.selector] if form.selector else []))
    try:
        for tensor in (*site.operands, *site.outputs):
            need(tensor.dtype in DATA_TYPES and tensor.shape is not None and 0 not in tensor.shape)
            need(len(tensor.dims) <= MAX_AXES and _fits_32_bits(tensor.dims))
        for name, declared in type(op).model_fields.items():
            need(name in carried or getattr(op, name) == declared.default)
        for field in form.fields:
            value |= field.write(site)
        need(_fits_32_bits(value))
    except NotInV1:
        return None
    return Layer(form.type, value, *_slots(form, op, inputs))


def _fits_32_bits(value: object) -> bool:
    """Whether FlexFlow, which reads sizes and seeds as `int`, can read every integer in a JSON value."""
    if isinstance(value, dict):
        # A constant initializer's number has a type of its own.
        return value.get("__type") == "DataTypeValue" or all(map(_fits_32_bits, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_fits_32_bits, value))
    return not isinstance(value, int) or -(2**31) <= value < 2**31


def own_layer(op: Op, inputs: int) -> Layer:
    """The `"type": "ffcli"` form of an operator that V1 cannot say."""
    return Layer(OWN, tagged("FfcliAttrs", op=op.name, attrs=op.attrs()), *_slots(None, op, inputs))


def read_layer(op_attrs: Any, inputs: int) -> tuple[Op, Layer]:
    """The operator of a node with that many inputs."""
    kind, value = member(op_attrs, "type", word).lower(), member(op_attrs, "value", as_is)
    names = [name for name, form in FORMS.items() if form.type == kind]
    if not names and kind != OWN:
        raise unknown("V1 operator", kind, dict.fromkeys(form.type for form in FORMS.values()))
    with within(kind):
        if kind == OWN:
            form, op = None, make_op(member(value, "op", word), member(value, "attrs", as_is))
        else:
            form = FORMS[name := _selected(names, value)]
            op = make_op(name, {attr: v for field in form.fields for attr, v in field.read(value).items()})
        if form and op.variadic and (count := member(value, "num_inputs", integer)) != inputs:
            raise Error(f"num_inputs is {count}, but the edges give it {inputs}")
    return op, Layer(kind, value, *_slots(form, op, inputs))


def _selected(names: Sequence[str], value: Any) -> str:
    selectors = {name: selector for name in names if (selector := FORMS[name].selector)}
    if not selectors:
        return names[0]
    choices = words({name: choice for name, (_, choice) in selectors.items()})
    return str(member(value, selectors[names[0]][0], choices.read))


def _slots(form: Form | None, op: Op, inputs: int) -> tuple[Sequence[str], Sequence[str]]:
    named = form.inputs[: len(op.operands) + len(op.weight_names())] if form and form.inputs else None
    outputs = form.outputs if form else ("OUTPUT",) * (op.output_count == 1)
    return (
        [f"INPUT_{index}" for index in range(inputs)] if named is None else named,
        outputs or [f"OUTPUT_{index}" for index in range(op.output_count)],
    )
