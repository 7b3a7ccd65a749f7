"""Which nodes of a graph are drawn as one layer, and what the layer is called.

An exporter writes a quantized linear layer as seven nodes and four stored tensors. A person draws one box. So each
node is one of three things:

- the *head* of a layer, which is drawn;
- in the *tail* of a layer, which it completes: a bias, a rescaling, an activation;
- *hidden* in the layers that read it: a weight and what is computed from weights alone, arithmetic on sizes, the
  quantization of an operand, all but the last of a run of parallel operators.

Hiding a node loses no edge. A layer that reads a hidden tensor reads whatever drawn tensors that was made from.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from ffcli.analysis.scopes import stem
from ffcli.ir.dim import symbols
from ffcli.ir.graph import Graph, Node
from ffcli.ir.names import common_prefix
from ffcli.ir.op import Family

_VIEWS = frozenset(["reshape", "transpose", "squeeze", "unsqueeze", "flatten", "broadcast", "identity"])
_ACTIVATIONS = frozenset(
    ["relu", "leaky_relu", "clip", "elu", "gelu", "silu", "sigmoid", "tanh", "hard_swish", "hard_sigmoid", "mish"]
)
#: An activation is drawn inside these. After a linear layer it stands alone, as in a transformer's diagram.
_TAKE_AN_ACTIVATION = frozenset(["conv", "conv_transpose", "batch_norm", "group_norm", "instance_norm", "add"])
_RESCALING = frozenset(["cast", "add", "mul", "scalar_mul"])

#: What marks the quantized form of an operator's name: QLinearConv, MatMulInteger, DynamicQuantizeLSTM.
_QUANTIZED = re.compile("^(QLinear|DynamicQuantize(?!Linear)|Q(?=Gemm|Attention|Embed))|Integer(ToFloat)?$|NBits$")
_OUR_NAMES = {"MatMul": "matmul", "Conv": "conv", "Gemm": "linear", "Add": "add", "Mul": "mul", "Concat": "concat"}
#: The colour of an operator that is kept from another format, by the first of these that its name has.
_FAMILIES: dict[str, Family] = {
    "attention": "attention",
    "conv|matmul|gemm|linear$|einsum|embed(?!ding$)|lstm|gru|rnn|moe": "matrix",
    "(?<!random)norm|lrn|softmax": "norm",
    "pool|reduce": "reduction",
    "gelu|elu$|sigmoid|swish|rotary|^(add|mul)$": "elementwise",
    "gather|scatter|concat|resize|upsample|tile|pad|depthtospace": "movement",
}
#: The names that exporters number their nodes with: /layer.0/Add_1, node_Reshape_78, Conv_12, n5.
_EXPORTERS_NAME = re.compile(r"^/|^node_|(^|/)[A-Z][A-Za-z]*_\d+$|^n\d+$")
_WEIGHT_SUFFIX = re.compile(r"[./_](weight|kernel|bias|gamma|beta|scale|[wWbB])(_\w+)?(:\d+)?$")
_UNNAMED_WEIGHT = re.compile(r"::|^/|^(?i:val|const\w*)_\d+|^_?\d+$|^[A-Z][A-Za-z]*_\d+_[a-z_]+$")
_CACHE = re.compile("past|cache|state|kv", re.IGNORECASE)
#: So many numbered inputs of one type are grouped whatever they are called.
_MANY_INPUTS = 4


@dataclass
class Layer:
    """Nodes that are drawn as one."""

    head: Node
    #: The drawn tensors that it reads, directly or through hidden nodes.
    sources: list[str]
    tail: list[Node] = field(default_factory=list)
    #: The other inputs that play the same role as `head`, such as the keys of a cache's later layers.
    peers: list[Node] = field(default_factory=list)

    @property
    def last(self) -> Node:
        """The node whose outputs are the layer's."""
        return self.tail[-1] if self.tail else self.head


class Layers:
    """The layers of a graph, in topological order.

    With `expand` every node is a layer, as those in `apart` always are. `imported` says that the nodes are an
    exporter's primitives, so that more of them join.
    """

    def __init__(self, graph: Graph, *, expand: bool, imported: bool, apart: Container[str] = ()) -> None:
        self.graph = graph
        self.layers: list[Layer] = []
        #: For each hidden tensor, the drawn ones that it was made from.
        self.hidden: dict[str, tuple[str, ...]] = {}
        #: For each hidden tensor that is a weight in some form, that weight.
        self.weights: dict[str, Node] = {}
        self._expand, self._imported = expand, imported
        self._results = frozenset(graph.outputs)
        #: Tensors that do not depend on the model's data, and the scales and zero points of those that do.
        self._static: set[str] = set()
        self._calibration: set[str] = set()
        self._layer_of: dict[str, Layer] = {}
        inputs = [node for node in graph.nodes if node.op.name == "input"]
        self._given_symbols = symbols(size for node in inputs for size in node.outputs[0].type.shape or ())
        roles = {} if expand else _roles(inputs, self._results)
        for node in graph.nodes:
            if expand or node.name in apart or node.error:
                self._start_layer(node)
            elif (first := roles.get(node.name, node)) is not node:
                self._layer_of[first.outputs[0].name].peers.append(node)
            else:
                self._place(node)

    def _sources(self, node: Node) -> list[str]:
        sources: list[str] = []
        for name in node.inputs:
            if name:
                sources += self.hidden.get(name, (name,))
        return sources

    def _start_layer(self, node: Node) -> None:
        layer = Layer(node, self._sources(node))
        self.layers.append(layer)
        for tensor in node.outputs:
            self._layer_of[tensor.name] = layer

    def _place(self, node: Node) -> None:
        is_static = self._note_if_static(node)
        if not is_static and (layer := self._completed_by(node)):
            layer.tail.append(node)
            self._layer_of[node.outputs[0].name] = layer
        elif self._can_hide(node, is_static):
            sources = () if self._is_known_shape(node) else tuple(dict.fromkeys(self._sources(node)))
            for tensor in node.outputs:
                self.hidden[tensor.name] = sources
        else:
            self._start_layer(node)

    def _is_known_shape(self, node: Node) -> bool:
        """Whether it reads sizes that the inputs' sizes settle. One that depends on data is a true dependence."""
        if node.op.name != "shape":
            return False
        shape = self.graph.tensors[node.inputs[0]].type.shape
        return shape is not None and symbols(shape) <= self._given_symbols

    def _note_if_static(self, node: Node) -> bool:
        """Whether the node gives the same for any data. Noise does not, and a lookup is a layer in its own right."""
        op = node.op
        operands = [name for name in node.operands if name]
        if op.family == "source":
            if op.name == "weight":
                self.weights[node.outputs[0].name] = node
            elif not op.foldable and op.name not in ("constant", "shape"):
                return False
        elif not self._static.issuperset(operands) or _may_vary(node):
            return False
        elif held := [self.weights[name] for name in operands if name in self.weights]:
            converts = op.family in ("movement", "parallel") or op.name in ("cast", "identity") or is_quantizer(node)
            if self._is_lookup(node) or op.family == "matrix" or not (self._imported or (converts and len(held) == 1)):
                return False
            # Of a direction and a magnitude, as in weight normalization, the first has the layer's shape.
            self.weights[node.outputs[0].name] = max(held, key=_long_axes)
        self._static.update(tensor.name for tensor in node.outputs)
        return True

    def _is_lookup(self, node: Node) -> bool:
        if node.op.name != "take" or node.inputs[0] not in self.weights:
            return False
        return self.graph.tensors[node.inputs[1]].type.shape != ()

    def _can_hide(self, node: Node, is_static: bool) -> bool:
        if not (is_static or self._calibration or node.op.family == "parallel" or is_quantizer(node)):
            return False
        outputs = [tensor.name for tensor in node.outputs]
        readers = [reader for name in outputs for reader in self.graph.consumers[name]]
        if not readers or not self._results.isdisjoint(outputs):
            return False
        if is_static:
            # A mask or the angles of a rotary embedding are worth a tile if several nodes read them.
            is_table = node.op.family != "source" and node.outputs[0].type.value is None
            return outputs[0] in self.weights or not is_table or sum(map(self._reads_data, readers)) < 2
        if node.op.family == "parallel":
            return len(readers) == 1 and readers[0].op.family == "parallel" and readers[0].stage == node.stage
        if is_quantizer(node):
            self._calibration.update(outputs[1:])
            return True
        dynamic = [name for name in node.inputs if name and name not in self._static]
        if dynamic and self._calibration.issuperset(dynamic):
            self._calibration.update(outputs)
            return True
        return False

    def _reads_data(self, node: Node) -> bool:
        """Whether a node that is yet to be placed has an operand that is, or may turn out to be, data."""
        return not self._static.issuperset(filter(None, node.operands))

    def _completed_by(self, node: Node) -> Layer | None:
        """The layer whose result only this node reads, if the node belongs with it."""
        if len(node.outputs) != 1 or not (self._imported or node.op.name in _RESCALING or is_quantizer(node)):
            return None
        for name in node.operands:
            layer = self._layer_of.get(name)
            if layer is None or layer.head.error or len(layer.last.outputs) != 1 or layer.head.stage != node.stage:
                continue
            if name in self._results or len(self.graph.consumers[name]) > 1:
                continue
            others = [other for other in node.inputs if other and other != name]
            adds_no_edge = all(
                other in self.hidden and set(self.hidden[other]) <= set(layer.sources) for other in others
            )
            if adds_no_edge and self._belongs(node, layer, others):
                return layer
        return None

    def _belongs(self, node: Node, layer: Layer, others: list[str]) -> bool:
        name, last = node.op.name, layer.last
        if is_quantizer(node):
            # Codes are made for the layer that reads them. Those of a model's output have no such layer.
            readers = self.graph.consumers[node.outputs[0].name]
            is_last = all(is_quantizer(reader) and reader.outputs[0].name in self._results for reader in readers)
            return ("dequantize" in node.op.title.lower() or is_last) and layer.head.op.family != "source"
        if layer.head.op.title.endswith("Integer") and last.op.name in ("onnx", "add", "cast"):
            is_rescaled = any(done.op.name in ("mul", "scalar_mul") for done in layer.tail)
            if name in _RESCALING and not is_rescaled:
                return True
        if not self._imported or not _are_near(layer.head.scope, node.scope):
            return False
        if name in _VIEWS:
            return layer.head.op.name in _VIEWS
        operator, family = self.operator(layer.head)
        if last.op.name in _ACTIVATIONS or last.op.fused:
            return False
        if name in _ACTIVATIONS:
            return operator in _TAKE_AN_ACTIVATION
        if name == "batch_norm":
            return operator in ("conv", "conv_transpose")
        is_affine = name in ("add", "mul") and all(
            o in self.weights and _long_axes(self.weights[o]) <= 1 for o in others
        )
        return bool(others) and is_affine and family in ("matrix", "norm")

    def operator(self, node: Node) -> tuple[str, Family]:
        """What a person would call a node's operator, and the family that gives it its colour."""
        name, family = node.op.title, node.op.family
        if self._expand:
            return name, family
        if self._is_lookup(node):
            return "embedding", "matrix"
        if family == "foreign" and not is_quantizer(node):
            name = _QUANTIZED.sub("", name)
            name = _OUR_NAMES.get(name, name)
            matches = (kind for words, kind in _FAMILIES.items() if re.search(words, name, re.IGNORECASE))
            family = next(matches, family)
        if name == "matmul" and self._imported and any(operand in self.weights for operand in node.operands[1:]):
            name = "linear"
        return name, family

    def weights_of(self, layer: Layer) -> Iterator[tuple[Node, int, Node]]:
        """Each weight that a layer holds, after the node that reads it and the index of that operand."""
        for node in (layer.head, *layer.tail):
            for index, name in enumerate(node.operands):
                if name in self.hidden and name in self.weights:
                    yield node, index, self.weights[name]

    def is_shared(self, weight: Node) -> bool:
        """Whether several layers hold a weight."""
        return self._holders[weight.name] > 1

    @cached_property
    def _holders(self) -> Counter[str]:
        holders: Counter[str] = Counter()
        for layer in self.layers:
            holders.update({weight.name for _, _, weight in self.weights_of(layer)})
        return holders

    def places(self) -> Iterator[tuple[str, tuple[str, ...]]]:
        """The title and the scope of each layer.

        A name that a person gave stays. An exporter's gives way to the module that the layer is all of, or else to
        its weight's name, or else to its operator's.
        """
        population: Counter[tuple[str, ...]] = Counter()
        for scope, count in Counter(layer.head.scope for layer in self.layers).items():
            population.update(dict.fromkeys((scope[:depth] for depth in range(1, min(len(scope), 64) + 1)), count))
        for layer in self.layers:
            node = layer.head
            if layer.peers:
                yield re.sub(r"\d+", "*", node.name), node.scope
            elif not self._expand and _is_named_after_its_operand(node):
                yield "", node.scope
            elif self._expand or node.op.family == "source" or not self._has_exporters_name(node):
                yield node.name, node.scope
            elif population[node.scope] == 1 and not _holds_more(node.scope, self._module_of_weight(layer)):
                yield ".".join(node.scope), node.scope
            elif module := self._module_of_weight(layer):
                # A weight's name is surer than a scope that was guessed from the weights around a node.
                is_in_a_scope = len(module) > 1 and module[:-1] in population and node.scope[:1] in (module[:1], ())
                yield ".".join(module), module[:-1] if is_in_a_scope and self._imported else node.scope
            else:
                yield "", node.scope

    def _has_exporters_name(self, node: Node) -> bool:
        return self._imported or bool(_EXPORTERS_NAME.search(node.name))

    def _module_of_weight(self, layer: Layer) -> tuple[str, ...]:
        for _, _, weight in self.weights_of(layer):
            name = weight.outputs[0].name
            if not self.is_shared(weight) and not _UNNAMED_WEIGHT.search(name):
                return tuple(filter(None, re.split("[./]", _WEIGHT_SUFFIX.sub("", name))))
        return ()


def is_quantizer(node: Node) -> bool:
    """Whether a node only turns floats into integer codes, or back."""
    if node.op.family != "foreign":
        return node.op.name.startswith(("fake_quantize", "quantize", "dequantize"))
    return node.op.title.endswith("uantizeLinear")


def is_quantized(node: Node) -> bool:
    """Whether a node computes on integer codes."""
    return node.op.family == "foreign" and bool(_QUANTIZED.search(node.op.title))


def _is_named_after_its_operand(node: Node) -> bool:
    """Whether it is a parallel operator with a name such as the planner gives: `mlp.down_proj.repartition_1`."""
    return node.op.family == "parallel" and bool(re.search(rf"\.{node.op.name}(_\d+)?$", node.name))


def _may_vary(node: Node) -> bool:
    """Whether the same operands may give another result, as they do for dropout and for noise."""
    return not (node.op.foldable or node.op.family == "parallel" or is_quantizer(node))


def _long_axes(weight: Node) -> int:
    return sum(size != 1 for size in weight.outputs[0].type.shape or ())


def _holds_more(scope: tuple[str, ...], module: tuple[str, ...]) -> bool:
    return len(module) > len(scope) and module[: len(scope)] == scope


def _are_near(first: tuple[str, ...], second: tuple[str, ...]) -> bool:
    """Whether two scopes are one, or siblings, or one is in the other. A node with no scope is near any."""
    return not first or not second or len(common_prefix([first, second])) >= min(len(first), len(second)) - 1


def _roles(inputs: list[Node], results: Container[str]) -> dict[str, Node]:
    """For each input of a cache, the first that has its role: `past.0.key` for `past.7.key`."""
    groups: dict[tuple[object, ...], list[Node]] = {}
    for node in inputs:
        tensor = node.outputs[0]
        if tensor.name not in results:
            key = stem(node.name), tensor.type.dtype, len(tensor.type.shape or ()), node.scope, node.stage
            groups.setdefault(key, []).append(node)
    roles: dict[str, Node] = {}
    for group in groups.values():
        if _CACHE.search(group[0].name) or (len(group) >= _MANY_INPUTS and re.search(r"\d\D", group[0].name)):
            roles.update((node.name, group[0]) for node in group)
    return roles
