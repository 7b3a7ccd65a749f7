"""Hypothesis strategies for dimensions, shapes, operators with operands that fit them, layouts and whole graphs.

An operator needs no entry here if its operands broadcast and its attributes can be drawn from their types.
Other entries are here, or under `ENTRIES` in a file of `tests/ops/entries`.
"""

import itertools
import math
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, get_args, get_origin

from hypothesis import strategies as st

import ffcli.ops  # noqa: F401
from ffcli.builder.assembler import Assembler
from ffcli.errors import Error
from ffcli.ir.dim import maximum, minimum, symbol
from ffcli.ir.graph import MeshAxis
from ffcli.ir.op import OPERATORS, make_op
from ffcli.ops.parallel import ParallelOp, parallel_op
from ffcli.ops.pointwise import Pointwise

#: A foreign operator stands for those of another specification, and is tested against that one's runtime.
#: The shape that `nonzero` gives depends on data, so it has tests of its own.
NAMES = [name for name, kind in OPERATORS.items() if kind.family != "foreign" and name != "nonzero"]
#: Those that have operands, and run on them piece by piece.
COMPUTING = [name for name in NAMES if OPERATORS[name].operands and not issubclass(OPERATORS[name], ParallelOp)]

sizes = st.sampled_from([4, 6, 2, 12, 1, 3])
symbols = st.sampled_from(["batch", "seq", "past"]).map(symbol)
dims = st.recursive(
    sizes | symbols,
    lambda inner: st.one_of(
        st.builds(lambda a, b: a + b, inner, inner),
        st.builds(lambda a, b: a * b, inner, inner),
        st.builds(lambda a, b: (a + b - 1) // b, inner, sizes),
        st.builds(minimum, inner, inner),
        st.builds(maximum, inner, inner),
    ),
    max_leaves=3,
)


def shapes(least=0, most=3, of=sizes):
    """Higher ranks come first, since even a property's first example should have something to split."""
    return st.sampled_from(range(most, least - 1, -1)).flatmap(lambda rank: st.tuples(*[of] * rank))


class Fixed(int):
    """A size that an operator needs to be an integer, so that no test makes a symbol of it."""


class Layer(NamedTuple):
    """An operator, and the shape and type of each operand but its weights."""

    op: object
    operands: list

    def graph(self, mesh=(), layouts=None):
        """`layouts` has, for each operand and perhaps each weight, a list of (role, degree, mesh axis)."""
        assembler, inputs = Assembler(mesh), []
        for i, (shape, dtype) in enumerate(self.all_operands()[: len(layouts)] if layouts else self.operands):
            assembler.add(f"x{i}", make_op("input", {"shape": shape, "dtype": dtype}))
            parts = layouts[i] if layouts else ()
            steps = [parallel_op(role, degree, [axis] * bool(mesh), raises=True) for role, degree, axis in parts]
            inputs.append(assembler.redistribute(f"x{i}", steps))
        node = assembler.add("y", self.op, inputs)
        return assembler.finish("layer", [tensor.name for tensor in node.outputs])

    def all_operands(self):
        specs = self.op.weights(*(shape for shape, _ in self.operands)) if self.op.weight_names() else ()
        return [*self.operands, *((spec.shape, spec.dtype or self.operands[0][1]) for spec in specs)]


def _field(name, kind, x):
    """A strategy for an attribute, from its type and its name, for an input of shape `x`."""
    while get_origin(kind) is Annotated:
        kind = get_args(kind)[0]
    options = [option for option in get_args(kind) if option is not type(None)]
    if len(options) < len(get_args(kind)):
        return st.none() | _field(name, options[0], x)
    axis = st.integers(-len(x), len(x) - 1) if x else st.just(0)
    by_name = {
        "axis": axis,
        "axes": st.lists(axis, min_size=1, unique_by=lambda a: a % max(len(x), 1)),
        "dtype": st.sampled_from(["float32", "int64", "float16", "bool"]),
        "diagonal": st.integers(-2, 2),
        "value": st.sampled_from([3, 0.5, -2]),
    }
    by_type = {bool: st.booleans(), float: st.sampled_from([0.25, 0.5, 1e-3]), int: sizes}
    if get_origin(kind) is Literal:
        return st.sampled_from(get_args(kind))
    plain = options[0] if options and get_origin(kind) is not tuple else kind
    return by_name.get(name, by_type.get(plain, st.nothing()))


def _attributes(draw, kind, x, given):
    drawn = {}
    for name, field in kind.model_fields.items():
        if name not in given and not (strategy := _field(name, field.annotation, x)).is_empty:
            drawn[name] = draw(strategy)
    return drawn | given


def _shrunk(draw, shape):
    """A shape that broadcasts to `shape`."""
    kept = shape[draw(st.integers(0, len(shape))) :]
    return tuple(size if draw(st.integers(0, 3)) < 3 else 1 for size in kept)


def _window(draw, kind):
    rank, groups = draw(st.sampled_from([2, 1, 3])), draw(st.sampled_from([1, 2, 4]))
    each = lambda *values: [draw(st.sampled_from(values)) for _ in range(rank)]  # noqa: E731
    kernel = each(2, 1, 3)
    attrs = {"kernel": kernel, "stride": each(2, 1, 3), "dilation": each(1, 1, 2)}
    attrs["padding"] = [min(pad, size // 2) for pad, size in zip(each(0, 1), kernel, strict=True)]
    if "groups" in kind.model_fields:
        attrs |= {"groups": groups, "out_channels": groups * draw(st.sampled_from([2, 1, 3]))}
        attrs |= {"padding_end": each(0, 1)} if draw(st.booleans()) else {}
    if "output_padding" in kind.model_fields:
        attrs["output_padding"] = each(0, 1)
    return attrs, [(draw(st.sampled_from([2, 1])), groups * draw(st.sampled_from([2, 1])), *each(6, 5, 8))]


def _matmul(draw, kind):
    batch, (m, k, n) = draw(shapes(0, 2)), draw(shapes(3, 3))
    left, right = (*_shrunk(draw, batch), m, k), (*_shrunk(draw, batch), k, n)
    return {}, [draw(st.sampled_from([left, left, (k,)])), draw(st.sampled_from([right, right, (k,)]))]


def _multi_head_attention(draw, kind):
    batch, (queries, keys, *features), heads = draw(shapes(0, 1)), draw(shapes(5, 5)), draw(st.sampled_from([2, 1, 4]))
    operands = [(*batch, n, f) for n, f in zip((queries, keys, keys), features, strict=True)]
    return {"num_heads": heads, "embed_dim": heads * draw(st.sampled_from([2, 1, 3]))}, operands


def _gather(draw, kind):
    x = draw(shapes(1))
    axis = draw(st.integers(0, len(x) - 1))
    picks = tuple(draw(sizes if i == axis else st.sampled_from([n, n, (n + 1) // 2])) for i, n in enumerate(x))
    return {"axis": axis}, [x, (picks, "int64")]


def _concat(draw, kind):
    x = draw(shapes(1))
    axis = draw(st.integers(0, len(x) - 1))
    return {"axis": axis}, [(*x[:axis], size, *x[axis + 1 :]) for size in draw(shapes(1))]


def _grouped(draw, kind):
    groups = draw(st.sampled_from([2, 1, 4]))
    return {"num_groups": groups}, [(draw(sizes), groups * draw(st.sampled_from([2, 3])), *draw(shapes(0, 2)))]


def _constant(draw, kind):
    values = draw(st.lists(st.sampled_from([0.5, -1.0, math.inf, math.nan]), min_size=1, max_size=4))
    return {"shape": [len(values)], "value": values, "dtype": "float32"}, []


def _given(attributes, least=1, most=3):
    """An entry for one operand, with the attributes that `attributes(draw, shape)` gives."""

    def entry(draw, kind):
        x = draw(shapes(least, most))
        return attributes(draw, x), [x]

    return entry


def _reshaped(draw, x):
    left, shape = math.prod(x), []
    for size in draw(shapes(0, 3)):
        shape.append(math.gcd(size, left))
        left //= shape[-1]
    return {"shape": draw(st.permutations([*shape, draw(st.sampled_from([left, -1]))]))}


def _along(name, value):
    def attributes(draw, x):
        axis = draw(st.integers(-len(x), len(x) - 1))
        return {"axis": axis, name: value(draw, x[axis])}

    return _given(attributes)


def _sliced(draw, x):
    axes = draw(st.lists(st.integers(0, len(x) - 1), min_size=1, unique=True))
    bound, step = st.none() | st.integers(-7, 7), st.sampled_from([1, 2, -1, -3])
    return {"axes": axes} | {
        k: [draw(s) for _ in axes] for k, s in (("starts", bound), ("ends", bound), ("steps", step))
    }


def _padded(draw, x):
    before, after = ([draw(st.sampled_from([0, 1, 2, -1][: n if n < 4 else 4])) for n in x] for _ in "ba")
    return {"before": before, "after": after, "value": draw(st.sampled_from([0, 1.5]))}


def _flattened(draw, x):
    start = draw(st.integers(0, len(x) - 1))
    return {"start_axis": start, "end_axis": draw(st.integers(start - len(x), -1))}


def _squeezed(draw, kind):
    x = draw(shapes())
    axis = draw(st.integers(0, len(x)))
    return {"axes": [axis]}, [(*x[:axis], 1, *x[axis:])]


def _broadcast(draw, kind):
    shape = draw(shapes())
    return {"shape": _shrunk(draw, shape)}, [_shrunk(draw, shape)]


def _source(draw, kind):
    return {"shape": draw(shapes()), "dtype": draw(st.sampled_from(["float32", "int64"])), **_filling(kind)}, []


def _filling(kind):
    return {"value": 3} if "value" in kind.model_fields else {}


def _plain(least, most=3):
    return _given(lambda draw, x: {}, least, most)


def _any(draw, kind):
    """The entry for an operator that has none."""
    if not issubclass(kind, Pointwise):
        return {}, [draw(shapes(1))] * len(kind.operands)
    x = draw(shapes())
    dtype = draw(st.sampled_from(["float32", "float32", "int64"])) if len(kind.operands) == 2 else "float32"
    operands = draw(st.permutations([x, *(_shrunk(draw, x) for _ in kind.operands[1:])]))
    return {}, [(s, "bool" if role == "condition" else dtype) for s, role in zip(operands, kind.operands, strict=True)]


_ENTRIES = {
    **dict.fromkeys(("conv", "conv_transpose", "max_pool", "avg_pool"), _window),
    **dict.fromkeys(("group_norm", "native_group_norm"), _grouped),
    **dict.fromkeys(("input", "weight", "full"), _source),
    **dict.fromkeys(("triu", "tril"), _plain(2)),
    # A parallel operator's degree is tested on whole layouts.
    **{name: _given(lambda draw, x: {"degree": 1}) for name in NAMES if issubclass(OPERATORS[name], ParallelOp)},
    "arange": lambda draw, kind: ({"step": draw(st.sampled_from([1, 2, -2])), "dtype": "int64"}, []),
    "batch_norm": lambda draw, kind: ({}, [(draw(st.sampled_from([4, 2])), *draw(shapes(1)))]),
    "broadcast": _broadcast,
    "concat": _concat,
    "constant": _constant,
    "embedding": lambda draw, kind: ({"dtype": "float32"}, [(draw(shapes(1, 2)), "int64")]),
    "fake_quantize_per_tensor_affine": _given(lambda draw, x: {"quant_min": -8, "quant_max": 15}),
    "flatten": _given(_flattened),
    "gather": _gather,
    "instance_norm": lambda draw, kind: ({}, [(*draw(shapes(2)), 4)]),
    "linspace": lambda draw, kind: ({"dtype": "float32"}, []),
    "matmul": _matmul,
    "multi_head_attention": _multi_head_attention,
    "pad": _given(_padded),
    "reshape": _given(_reshaped),
    "rotary_embedding": lambda draw, kind: ({}, [(*draw(shapes(1)), 2 * draw(sizes))]),
    "slice": _given(_sliced),
    "split": _along("sizes", lambda draw, n: [n // 2, n - n // 2]),
    "squeeze": _squeezed,
    "take": lambda draw, kind: ({}, [draw(shapes(1)), (draw(shapes(0, 2)), "int64")]),
    "topk": _along("k", lambda draw, n: draw(st.integers(1, n))),
    "transpose": _given(lambda draw, x: {"perm": draw(st.permutations(range(len(x))))}),
}


@cache
def _entries():
    files = sorted(Path(__file__).parent.glob("ops/entries/*.py"))
    found = dict(_ENTRIES)
    for file in files:
        found |= import_module(f"tests.ops.entries.{file.stem}").ENTRIES
    return found


@st.composite
def layers(draw, name):
    """The named operator with attributes, and operands that it accepts."""
    kind = OPERATORS[name]
    given, operands = _entries().get(name, _any)(draw, kind)
    typed = [each if len(each) == 2 and isinstance(each[1], str) else (each, "float32") for each in operands]
    op = make_op(name, _attributes(draw, kind, typed[0][0] if typed else (), given))
    if name in _entries():
        return Layer(op, typed)
    # An operator with no entry may need more dimensions than were drawn.
    wider = [Layer(op, [((2,) * more + shape, dtype) for shape, dtype in typed]) for more in range(5)]
    return next((layer for layer in wider if accepted(layer, (), None)), wider[0])


def accepted(layer, mesh, layouts):
    """The layer's graph in those layouts, or None if that is refused."""
    try:
        return layer.graph(mesh, layouts)
    except Error:
        return None


@st.composite
def laid_out(draw, name):
    """Accepted graphs of one operator with its operands in pieces: with and without a mesh, weights given or not.

    Roles are tried blindly along one axis of devices, and those that are accepted are then mixed along several.
    """
    layer, random = draw(layers(name)), draw(st.randoms(use_true_random=True))
    every = layer.all_operands()
    shapes_given = [shape for shape, _ in every[: random.choice([len(layer.operands), len(every)])]]
    options = list(itertools.product(*([*range(len(shape)), "sum", "copy"] for shape in shapes_given)))
    tried = random.sample(options, min(len(options), 60))
    sound = [roles for roles in tried if accepted(layer, (), [[(role, 2, "a")] for role in roles])]
    graphs = []
    for count in [1, 2, 2, 3, 1, 2]:
        axes = [MeshAxis(letter, random.choice([2, 2, 2, 3])) for letter in "abc"[:count]]
        columns = [(axis, random.choice(sound or tried)) for axis in axes]
        layouts = [[(roles[i], axis.size, axis.name) for axis, roles in columns] for i in range(len(shapes_given))]
        if random.random() < 0.3:
            random.shuffle(random.choice(layouts))
        graphs.append(accepted(layer, random.choice([(), tuple(random.sample(axes, count))]), layouts))
    return [graph for graph in graphs if graph]


@st.composite
def graphs(draw, of=sizes, most=8):
    """A graph of several operators, each on tensors made before it. Those that do not fit are passed over."""
    assembler = Assembler()
    assembler.add("x", make_op("input", {"shape": draw(shapes(2, 3, of))}))
    for number, name in enumerate(draw(st.lists(st.sampled_from(COMPUTING), min_size=2, max_size=most))):
        layer = draw(layers(name))
        inputs = [draw(st.sampled_from(list(assembler.tensors)[::-1])) for _ in layer.operands]
        before = dict(assembler.sizes.constraints)
        if all(assembler.tensors[name].dtype == dtype for name, (_, dtype) in zip(inputs, layer.operands, strict=True)):
            try:
                assembler.add(f"n{number}", layer.op, inputs, scope=("block", str(number // 3)))
            except Error:
                assembler.sizes.constraints = before
    return assembler.finish("drawn")
