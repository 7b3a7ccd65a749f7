"""What an exporter's metadata and names say of a stored tensor: that it was learned, or is part of the program.

Use alone cannot tell a learned gate from the 0.5 in a GELU, nor a fresh norm's scale from the ones that an exporter
writes for a norm that has no scale.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from enum import Enum

from onnx import ModelProto

_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"

#: How parameters are named by people, by Paddle (`conv2d_0.w_0`) and by TensorFlow.
_PARAMETER = re.compile(r"weight|bias|\.[wb]_\d+$|/ReadVariableOp")
#: What is registered as a buffer by custom: an input's normalization, and the frequencies of a rotary embedding.
_BUFFER = re.compile(r"(^|[._/])(mean|std|inv_freq)$")
#: How PyTorch's two exporters, paddle2onnx, tf2onnx and the optimizers name what they make themselves.
_GENERATED = re.compile(
    r"(?i:(^|[/._:])const(ant)?s?(?![a-z]))|_output_\d+$|^(val|_val|_v|ortshared)_\d|(^|\.)lifted_tensor_\d+$"
    r"|^(ones|zeros|full|scalar_tensor)(_like|_default)?(_\d+)?$"
)
#: What TorchScript calls a value with no name of its own, such as a weight that it has transposed.
_ANONYMOUS = re.compile(r"(onnx::\w+_)?\d+")
_ATTRIBUTE_PATH = re.compile(r"[A-Za-z_]\w*(\.\w+)*")


class Origin(Enum):
    """Where a stored tensor comes from, as far as its file tells."""

    #: A parameter, or something folded from one.
    LEARNED = "learned"
    #: A buffer or a literal of the program, for certain.
    FIXED = "fixed"
    #: The exporter made up its name. It is a literal, or else was folded from a parameter.
    GENERATED = "generated"
    UNKNOWN = "unknown"


class Exporter:
    """The conventions of the tool that wrote a model."""

    def __init__(self, model: ModelProto, initializers: Collection[str]) -> None:
        graph = model.graph
        self._initializers = initializers
        #: Whether each of the PyTorch module's own tensors is a parameter.
        self._is_parameter: dict[str, bool] = {}
        self._folded_from: dict[str, str] = {}
        for note in graph.metadata_props:
            if note.key == _SIGNATURE:
                for kind, name in re.findall(r": (PARAMETER|BUFFER|CONSTANT_TENSOR) target='([^']*)'", str(note.value)):
                    self._is_parameter[name] = kind == "PARAMETER"
        self._lists_parameters = any(note.key == _SIGNATURE for note in graph.metadata_props)
        for value in (*graph.value_info, *graph.input):
            for note in value.metadata_props if value.name in initializers else ():
                if note.key == _KIND and note.value != "USER_INPUT":
                    self._is_parameter[value.name] = note.value == "PARAMETER"
                elif note.key == _FOLDED_FROM:
                    self._folded_from[value.name] = str(note.value)

        names = [str(node.name) for node in graph.node[:50]]
        self._from_pytorch = model.producer_name == "pytorch"
        #: From version 1.13 on, TorchScript names nodes by their modules, and stores only what parameters went into.
        self._has_paths = model.producer_name in ("pytorch", "onnx.quantize") and any(n.startswith("/") for n in names)
        numbered = self._from_pytorch and any(re.fullmatch(r"[A-Z]\w*_\d+", name) for name in names)
        self._from_torchscript = self._has_paths or numbered

    def origin(self, name: str, *, frozen: bool, plain: bool) -> Origin:
        """Where a tensor comes from.

        `frozen` says that the file has its layers' weights in Constant nodes, and `plain` that this tensor is all
        ones or all zeros.
        """
        if name in self._is_parameter:
            return Origin.LEARNED if self._is_parameter[name] else Origin.FIXED
        if name in self._folded_from:
            # A parameter that is still in the file gave only its shape to a tensor of zeros.
            parameters = [
                source for source in self._parameters_in(name) if not (plain and source in self._initializers)
            ]
            if parameters:
                return Origin.LEARNED
            return Origin.FIXED if self._lists_parameters else Origin.GENERATED
        if name.endswith((".weight", ".bias")):
            return Origin.LEARNED
        if _BUFFER.search(name):
            return Origin.FIXED

        in_node = name not in self._initializers
        anonymous = self._from_torchscript and _ANONYMOUS.fullmatch(name)
        if _GENERATED.search(name) and not _PARAMETER.search(name.rpartition("/")[2].rpartition(".")[2]):
            return Origin.FIXED if in_node and self._from_pytorch and not frozen else Origin.GENERATED
        if anonymous and in_node and not frozen:
            return Origin.FIXED
        if anonymous:
            return Origin.LEARNED if self._has_paths else Origin.UNKNOWN
        if _PARAMETER.search(name):
            return Origin.LEARNED
        from_module = self._from_torchscript or (self._from_pytorch and "." in name)
        if from_module and (frozen or not in_node) and _ATTRIBUTE_PATH.fullmatch(name):
            return Origin.LEARNED
        return Origin.UNKNOWN

    def telling_name(self, name: str) -> str:
        """The name that tells most of a weight's module: that of a parameter folded into it, or else its own."""
        parameters = self._parameters_in(name) if name in self._folded_from else ()
        return parameters[0] if parameters else name

    def _parameters_in(self, name: str) -> list[str]:
        """The names of the parameters that PyTorch's newer exporter folded into a tensor."""
        sources = re.findall(r"'([^']*)'", self._folded_from[name])
        if self._lists_parameters:
            return [source for source in sources if self._is_parameter.get(source)]
        return [source for source in sources if "." in source or _PARAMETER.search(source)]
