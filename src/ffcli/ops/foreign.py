"""The operator that stands for any ONNX operator with no equivalent here. Its rules are in `ffcli.ops.onnx`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, PlainSerializer, PlainValidator, WithJsonSchema

from ffcli.errors import Error
from ffcli.ir.dim import Dim
from ffcli.ir.factors import Factors
from ffcli.ir.fields import Count, Natural, Offset
from ffcli.ir.frozen import FrozenMap, thaw
from ffcli.ir.op import Op
from ffcli.ir.shards import LocalShards
from ffcli.ir.sizes import Sizes
from ffcli.ir.tensor import OMITTED, UNKNOWN, Shape, TensorType
from ffcli.ir.values import is_symbolic
from ffcli.lazy import Array, LazyModule
from ffcli.text import quote

if TYPE_CHECKING:
    from ffcli.ops.onnx import call as calls
    from ffcli.ops.onnx import rules
else:  # other models do not pay for importing the rules
    calls, rules = LazyModule("ffcli.ops.onnx.call"), LazyModule("ffcli.ops.onnx.rules")

_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout", "BiasDropout")
_NESTING = ("If", "Loop", "Scan", "SequenceMap")


def _to_map(value: object) -> FrozenMap:
    if isinstance(value, FrozenMap):
        return value
    if not isinstance(value, dict):
        raise ValueError(f"expected an object, found {quote(value)}")
    return FrozenMap(value)


_Attributes = Annotated[FrozenMap, PlainValidator(_to_map), PlainSerializer(thaw), WithJsonSchema({"type": "object"})]


class Onnx(Op):
    """An ONNX operator that has no equivalent here, kept with its domain, type, opset and attributes."""

    name = "onnx"
    family = "foreign"
    operands = ()
    variadic = True

    domain: str = ""
    type: str
    opset: Count
    attributes: _Attributes = Field(default_factory=FrozenMap)
    #: The place of each of the node's outputs among the operator's, some of which may be left out.
    outputs: Annotated[tuple[Annotated[Natural, Field(lt=1 << 16)], ...], Field(min_length=1)] = (0,)
    #: What its subgraphs call the outer tensors that they read, which are the node's last inputs.
    captures: tuple[str, ...] = ()
    #: The multiply-accumulates in its subgraphs, where those are known. They depend on values, not only on shapes.
    inner_macs: Offset | None = None

    @property
    def output_count(self) -> int:
        return len(self.outputs)

    @property
    def title(self) -> str:
        return self.type

    @property
    def foldable(self) -> bool:  # type: ignore[override]
        return not self.type.startswith(_RANDOM) and not self.runs_subgraphs and self.domain in ("", "ai.onnx.ml")

    @property
    def runs_subgraphs(self) -> bool:
        return self.kind in _NESTING

    @property
    def kind(self) -> str:
        """The type, after its domain where that is not ONNX's own."""
        return f"{self.domain}.{self.type}" if self.domain else self.type

    def inner_nodes(self) -> Iterator[Mapping[str, Any]]:
        """The nodes of its subgraphs at every depth, as a graph file has them."""
        pending: list[Mapping[str, Any]] = [self.attributes]
        while pending:
            for value in pending.pop().values():
                if isinstance(value, FrozenMap) and "graph" in value:
                    yield from value["graph"]["nodes"]
                    pending += [node.get("attributes", {}) for node in value["graph"]["nodes"]]

    def operand_name(self, index: int) -> str:
        from ffcli.ops.onnx.operands import names_of

        names = names_of(self.kind)
        return names[index] if index < len(names) and not self.captures else super().operand_name(index)

    def call(self, operands: Sequence[TensorType], sizes: Sizes) -> calls.Call:
        return calls.Call(
            self.domain, self.type, self.opset, self.attributes, self.outputs, self.captures, operands, sizes
        )

    def resolved(self, operands: Sequence[TensorType], sizes: Sizes) -> Op:
        """The operator of ours that this is on these operands; or else itself, with its `inner_macs` on them."""
        call = self.call(operands, sizes)
        if not self.runs_subgraphs:
            return rules.equivalent_of(call) or self
        call.sizes = sizes.scratch()
        rules.infer(call)
        return self.model_copy(update={"inner_macs": call.inner_macs})

    def infer(self, sizes: Sizes, operands: Sequence[TensorType]) -> Sequence[TensorType]:
        if len(operands) < len(self.captures):
            raise Error(f"its subgraphs read {len(self.captures)} outer tensors, but it has {len(operands)} inputs")
        outputs = rules.infer(call := self.call(operands, sizes))
        if self.foldable and all(t is OMITTED or (t.value is not None and not is_symbolic(t.value)) for t in operands):
            from ffcli.ops.onnx.running import constant_folded

            return constant_folded(call, outputs)
        return outputs

    def factors(self, *operands: TensorType) -> Factors | None:
        return rules.factors(self.call([OMITTED if t == OMITTED else t for t in operands], Sizes()))

    def macs(self, y: Shape | None, *shapes: Shape | None) -> Dim:
        call = self.call([OMITTED if shape is None else TensorType(shape, None) for shape in shapes], Sizes())
        call.inner_macs = self.inner_macs
        if (count := rules.macs(call, y)) is None:
            raise Error(f"the multiply-accumulates of {self.kind} are not known")
        return count

    def numpy(self, at: LocalShards, *arrays: Array) -> tuple[Array, ...]:
        from ffcli.ops.onnx.running import run

        call = self.call([OMITTED if x is None else UNKNOWN for x in arrays], Sizes())
        return run(call, arrays, at)

    def attrs(self) -> dict[str, Any]:
        defaults = {"outputs": [0], "captures": []}
        return {key: value for key, value in super().attrs().items() if defaults.get(key) != value}
