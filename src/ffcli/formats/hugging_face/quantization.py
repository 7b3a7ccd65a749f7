"""The bytes that a quantized checkpoint's weights take, from the `quantization_config` of its config.json.

Every method stores a linear layer's matrix as narrow codes, with a scale and perhaps a zero point for each block of
it. So each method is read as a `Scheme` and a test of which modules have it. The graph is still the float twin: only
its weights' `stored_bytes` change.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache, lru_cache
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import ConfigDict, Field

from ffcli.analysis.transformers_names import transformers_names
from ffcli.errors import Error, within
from ffcli.ir.dtype import BITS
from ffcli.ir.fields import Count, Record
from ffcli.ir.graph import Graph
from ffcli.ir.tensor import integer_shape
from ffcli.ops.source import Weight
from ffcli.text import quote

#: The most entries in a list of modules, and the most repeats, or groups, in one that is a regular expression.
MAX_PATTERNS = 16_384
MAX_REPEATS = 4

_Patterns = Annotated[tuple[str, ...], Field(max_length=MAX_PATTERNS)]

#: Quantizers leave a model's head and its routers as they are, unless they are told otherwise.
_HEAD = re.compile(r"(^|\.)(lm_head|score|classifier|embed_out|proj_out)$")
_ROUTER = re.compile(r"\.(gate|router|shared_expert_gate)$")


class Scheme(NamedTuple):
    """How one `[outputs, inputs]` matrix is stored."""

    bits: int
    #: The outputs and the inputs that share a scale. None is all of them.
    block: tuple[int | None, int | None]
    #: The bits of a block's scale and zero point together. None is a scale in the weight's own type.
    block_bits: float | None
    zero_point_bits: int = 0
    #: GPTQ lists each input's group.
    bits_per_input: int = 0

    def bytes(self, outputs: int, inputs: int, dtype: str) -> int:
        """What a matrix takes with its scales and zero points, where the float model has the type `dtype`."""
        blocks = math.ceil(outputs / (self.block[0] or outputs)) * math.ceil(inputs / (self.block[1] or inputs))
        per_block = (self.block_bits or BITS[dtype] or 0) + self.zero_point_bits
        return math.ceil((outputs * inputs * self.bits + blocks * per_block + inputs * self.bits_per_input) / 8)


_NVFP4 = Scheme(4, (1, 16), 8)
_MXFP4 = Scheme(4, (1, 32), 8)
_FP8_BY_TENSOR = Scheme(8, (None, None), 32)

Storage = Scheme | Literal["unknown"] | None


class _Lenient(Record):
    model_config = ConfigDict(extra="ignore")


class _Compression(_Lenient):
    """The `weights` of a group in compressed-tensors."""

    num_bits: Count = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: Annotated[int, Field(ge=-1)] | None = None
    block_structure: tuple[Count, Count] | None = None

    def scheme(self) -> Scheme:
        group = self.group_size if self.group_size and self.group_size > 0 else None
        if self.type == "float" and self.num_bits == 4:
            return Scheme(4, (1, group), 8)
        by_row = self.strategy in ("channel", "group") or self.group_size
        block = self.block_structure or ((1, group) if by_row else (None, None))
        return Scheme(self.num_bits, block, None, 0 if self.symmetric else self.num_bits)


class _Group(_Lenient):
    targets: _Patterns = ("Linear",)
    weights: _Compression | None = None


class _QuantizationConfig(_Lenient):
    """The keys of all the methods, with the defaults of transformers' classes for them."""

    quant_method: str | None = None
    modules_to_not_convert: _Patterns | None = None
    # AWQ and GPTQ
    bits: Count = 4
    group_size: Annotated[int, Field(ge=-1)] | None = 128
    lm_head: bool = False
    modules_in_block_to_quantize: tuple[tuple[str, ...], ...] | None = None
    dynamic: Mapping[str, Any] | None = None
    # FP8
    weight_block_size: tuple[Count, Count] | None = None
    ignored_layers: _Patterns | None = None
    # bitsandbytes
    load_in_4bit: bool = False
    load_in_8bit: bool = False
    bnb_4bit_use_double_quant: bool = False
    llm_int8_skip_modules: _Patterns | None = None
    # compressed-tensors and Model Optimizer
    config_groups: Mapping[str, _Group] | None = None
    sparsity_config: Mapping[str, Any] | None = None
    quant_algo: str | None = None
    ignore: _Patterns | None = None

    @property
    def method(self) -> str:
        if self.load_in_4bit or self.load_in_8bit:  # early files do not name it
            return "bitsandbytes"
        return (self.quant_method or "").strip().lower()

    def storage(self, module: str) -> Storage:
        """How a linear module, named as in transformers, is stored. None is as it would be anyway."""
        if self.method == "compressed-tensors":
            return self._compressed(module)
        skipped = (self.modules_to_not_convert, self.ignored_layers, self.llm_int8_skip_modules, self.ignore)
        if any(_is_exempted_by(pattern, module) for patterns in skipped for pattern in patterns or ()):
            return None
        if _ROUTER.search(module) or (_HEAD.search(module) and not self.lm_head):
            return None
        return self._scheme(module)

    def _scheme(self, module: str) -> Storage:
        group = self.group_size if self.group_size and self.group_size > 0 else None
        match self.method:
            case "awq":
                return Scheme(self.bits, (1, group), 16, self.bits)
            case "gptq" if not self.dynamic:
                listed = [name for names in self.modules_in_block_to_quantize or () for name in names]
                if listed and not module.endswith(tuple(listed)):
                    return None
                return Scheme(self.bits, (1, group), 16, self.bits, bits_per_input=32)
            case "fp8":
                return Scheme(8, self.weight_block_size, 32) if self.weight_block_size else _FP8_BY_TENSOR
            case "fbgemm_fp8":
                return Scheme(8, (1, None), 32)
            case "mxfp4":
                return _MXFP4 if ".experts" in module else None
            case "bitsandbytes" if self.load_in_4bit:
                # Double quantization keeps the scales in 8 bits, with a 32-bit one for each 256 of them.
                return Scheme(4, (1, 64), 8 + 32 / 256 if self.bnb_4bit_use_double_quant else 32)
            case "bitsandbytes" if self.load_in_8bit:
                return Scheme(8, (1, None), 32)
            case "modelopt" if self.quant_algo in ("NVFP4", "FP8"):
                return _NVFP4 if self.quant_algo == "NVFP4" else _FP8_BY_TENSOR
        return "unknown"

    def _compressed(self, module: str) -> Storage:
        def is_named(target: str) -> bool:
            if target.startswith("re:"):
                return _compiled(target.removeprefix("re:")).match(module) is not None
            return target == module

        if any(map(is_named, self.ignore or ())):
            return None
        if not self.config_groups or (self.sparsity_config or {}).get("format", "dense") != "dense":
            return "unknown"
        by_name = [group for group in self.config_groups.values() if any(map(is_named, group.targets))]
        by_class = [group for group in self.config_groups.values() if "Linear" in group.targets]
        if _ROUTER.search(module):  # most are no Linear, and recipes exempt the rest
            by_class = []
        weights = next((group.weights for group in by_name + by_class), None)
        return weights.scheme() if weights else None


def quantized(graph: Graph, config: object) -> Graph:
    """The float model, with the bytes that each weight takes under a `quantization_config`."""
    with within("quantization_config"):
        if not isinstance(config, dict):
            raise Error(f"expected an object, found {quote(config)}")
        keys = _QuantizationConfig.parse(config)
        names = transformers_names(graph)
        with_bytes: Callable[[Weight, int | str], Weight] = cache(_with_bytes)
        nodes = list(graph.nodes)
        for index, node in enumerate(nodes):
            if not isinstance(node.op, Weight) or not _is_matrix(graph, node.outputs[0].name):
                continue
            stored = names[node.outputs[0].name]
            storage = keys.storage(_module(stored.name, node.outputs[0].name))
            if isinstance(storage, Scheme) and (shape := integer_shape(node.op.shape)):
                if len(shape) == 2 and stored.start:  # a fused layer has one list of groups
                    storage = storage._replace(bits_per_input=0)
                matrices = shape[0] if len(shape) == 3 else 1
                size = matrices * storage.bytes(shape[-2], shape[-1], node.op.dtype)
                nodes[index] = replace(node, op=with_bytes(node.op, size))
            elif storage:
                nodes[index] = replace(node, op=with_bytes(node.op, "unknown"))
    return replace(graph, nodes=tuple(nodes))


def _with_bytes(weight: Weight, size: int | str) -> Weight:
    return weight.model_copy(update={"stored_bytes": size})


def _module(theirs: str, ours: str) -> str:
    """The module that holds a matrix. A checkpoint has one for each expert, and the first stands for all."""
    if theirs.endswith(".weight"):
        return theirs.removesuffix(".weight")
    return f"{theirs.rpartition('.')[0]}.0.{ours.rpartition('.')[2]}"


def _is_matrix(graph: Graph, weight: str) -> bool:
    """Whether a weight is the matrix of a linear layer or of experts, and not also a table of embeddings."""
    uses = set(_uses(graph, weight))
    products = {
        op for op, role in uses if op in ("linear", "matmul", "grouped_matmul", "experts") and "bias" not in role
    }
    return len(graph.tensors[weight].shape) in (2, 3) and bool(products) and ("embedding", "weight") not in uses


def _uses(graph: Graph, weight: str) -> Iterator[tuple[str, str]]:
    """Each operator that reads a weight and which operand it is there, looking through changes of layout."""
    pending = [weight]
    while pending:
        name = pending.pop()
        for node in graph.consumers[name]:
            if node.op.name in ("cast", "transpose", "slice", "split"):
                pending += [tensor.name for tensor in node.outputs]
            else:
                yield node.op.name, node.op.operand_name(node.inputs.index(name))


def _is_exempted_by(pattern: str, module: str) -> bool:
    """As in transformers, an entry is a pattern for the start of a module's name, or it is whole parts of the name."""
    if pattern.startswith("*"):  # Model Optimizer writes shell patterns, which otherwise read the same
        pattern = pattern.replace("*", ".*")
    return f".{pattern}." in f".{module}." or _compiled(pattern, r"(\.|$)").match(module) is not None


@lru_cache(maxsize=4 * MAX_PATTERNS)
def _compiled(pattern: str, ending: str = "") -> re.Pattern[str]:
    """A regular expression from the file. One that could backtrack for hours is refused."""
    repeats, choices = (sum(map(pattern.count, symbols)) for symbols in ("*+{", "?("))
    if max(repeats, choices) > MAX_REPEATS or re.search(r"\)[*+{]", pattern):
        raise Error(f"{quote(pattern)} repeats a group, or has more than {MAX_REPEATS} repeats or groups")
    try:
        return re.compile(pattern + ending)
    except re.error as error:
        raise Error(f"{quote(pattern)} is not a regular expression: {error}") from None
