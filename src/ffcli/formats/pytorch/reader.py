"""From an exported program to a graph.

A program is a list of calls to ATen's operators, which this package calls instructions, to tell them from our nodes.
It differs from a graph in three ways. Tensors can be written in place, also through views: see `aliasing`. Sizes are
values that instructions compute, where ours are formulas: see `symbols`. And it nests graphs, for `no_grad`,
autocast and `cond`.

Instructions are read in order, each by its rule in `aten/`, and nested graphs are inlined. That leaves nodes behind
which nothing needs: the program's own checks, and views that were only written to. So the graph is assembled a second
time from the nodes that are needed, and each result then takes the name that the program gave it.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from ffcli.builder.assembler import Assembler
from ffcli.builder.stated import Stated
from ffcli.errors import Error, Notice, within
from ffcli.formats.pytorch.aliasing import Variable
from ffcli.formats.pytorch.archive import Archive, values_of
from ffcli.formats.pytorch.aten import Operator, look_up
from ffcli.formats.pytorch.lowering import Lowering, Unsupported
from ffcli.formats.pytorch.program import (
    FxGraph,
    Instruction,
    Placeholder,
    Program,
    Reference,
    StoredTensor,
    TensorMeta,
    corrupt,
    references_in,
)
from ffcli.formats.pytorch.stored import stored_op, tied_placeholders
from ffcli.formats.pytorch.symbols import Symbols
from ffcli.ir.dim import Expr
from ffcli.ir.dtype import is_float
from ffcli.ir.frozen import FrozenMap
from ffcli.ir.graph import Graph, Node
from ffcli.ir.names import Names
from ffcli.ir.op import Op, make_op
from ffcli.ir.tensor import Tensor, spell_shape
from ffcli.ops.source import Weight
from ffcli.text import listing, printable, quote

#: Keywords that say where or how a result is stored. Its type is taken from the record.
_STORAGE = frozenset(["dtype", "device", "layout", "pin_memory", "memory_format"])
#: What stands in the names of operators that only check or log.
_CHECKS = ("assert", "sym_constrain_range", "_print", "_record_function", "check_errors", "_make_token", "_sink_tokens")
#: The higher-order operators that run their graph once, in some context.
_REGIONS = ("wrap", "wrap_with_set_grad_enabled", "wrap_with_autocast", "tag_activation_checkpoint", "invoke_subgraph")
_NUMBER_DTYPES = {"int": "int64", "float": "float64", "bool": "bool"}
#: What a rule raises when it is given arguments of a form that it was not written for.
_ARGUMENT_ERRORS = (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError)


def read_archive(source: Path | bytes, *, strict: bool = False) -> Graph:
    """The model in a `.pt2` archive. With `strict`, an operator with no rule is an error."""
    archive = Archive(source)
    return read_program(archive.program(), archive.tensors(), archive.name, strict=strict)


def read_program(
    program: Program,
    tensors: Mapping[str, StoredTensor],
    name: str,
    *,
    symbol_names: Mapping[str, str] | None = None,
    strict: bool = False,
) -> Graph:
    """The graph of a program, with the values of `tensors`. `symbol_names` renames the symbols of its inputs."""
    reader = _Reader(program, tensors, symbol_names or {}, strict)
    graph = reader.graph(name)
    reader.warn()
    return replace(graph, values=values_of(dict(tensors)), metadata=FrozenMap({"exporter": "torch.export"}))


@dataclass
class _Frame:
    """One graph while it is read."""

    body: FxGraph
    scope: tuple[str, ...] = ()
    #: Whether gradients are recorded here.
    grad_enabled: bool = True
    #: For each name: a `Variable` for a tensor, a size for an integer, and a scalar `Tensor` for another number.
    values: dict[str, Any] = field(default_factory=dict)

    def value(self, reference: Reference) -> Any:
        if reference.name not in self.values:
            raise corrupt(f"it reads {quote(reference.name)}, which nothing makes")
        return self.values[reference.name]

    def recorded(self, reference: Reference) -> TensorMeta:
        if reference.name not in self.body.tensors:
            raise corrupt(f"it records nothing of the tensor {quote(reference.name)}")
        return self.body.tensors[reference.name]

    def dtype(self, reference: Reference) -> str:
        return _NUMBER_DTYPES.get(reference.kind) or self.recorded(reference).dtype


class _Reader:
    """One reading of a program. `graph` does the work, and `warn` then reports what was doubtful."""

    def __init__(
        self, program: Program, tensors: Mapping[str, StoredTensor], names: Mapping[str, str], strict: bool
    ) -> None:
        self.program, self.stored, self.strict = program, tensors, strict
        self.c = Lowering()
        self.symbols = Symbols(program, self.c.assembler.sizes, names)
        #: The program's name for each of our tensors that holds one of its results.
        self.program_names: dict[str, str] = {}
        #: The tensors that are kept whether or not anything reads them.
        self.kept: list[str] = []
        #: Why each node of the operator `torch` is one, by the name of its first output.
        self.without_rule: dict[str, str] = {}
        #: The recorded shapes that differ from ours, and the `cond`s whose condition is not a constant.
        self.contradictions: list[str] = []
        self.undecided: list[str] = []

    def graph(self, name: str) -> Graph:
        c, top = self.c, _Frame(self.program.body)
        self._add_placeholders(top)
        self._read(top)
        c.name_prefix, c.scope = "output", ()
        outputs = [self._as_tensor(top, result).name for result in references_in(self.program.results)]
        for placeholder in self.program.placeholders:
            if placeholder.kind == "parameter":
                top.value(placeholder.reference).read(c)  # one that is never used is a weight all the same
        return self._assembled(name, outputs)

    def warn(self) -> None:
        if self.without_rule:
            kinds = listing(dict.fromkeys(self.without_rule.values()))
            warnings.warn(f"no rule for {kinds}: outputs have the shapes that were recorded", Notice, 3)
        if self.contradictions:
            first, *others = self.contradictions
            warnings.warn(f"{first}, and {len(others):,} more differ" if others else first, Notice, 3)
        if self.undecided:
            cause = f"the condition of {listing(map(quote, self.undecided))} is not a constant"
            warnings.warn(f"{cause}, so the graph has both branches, and counts both", Notice, 3)

    # Sources

    def _add_placeholders(self, top: _Frame) -> None:
        """Add the inputs now. A parameter or a buffer is added when it is first read."""
        c, firsts = self.c, tied_placeholders(self.program, self.stored)
        placeholders = self.program.placeholders
        c.assembler.names.reserve(placeholder.path for placeholder in placeholders if placeholder.kind != "input")
        for placeholder in placeholders:
            reference = placeholder.reference
            if placeholder.kind == "input":
                shape = self.symbols.shape(top.recorded(reference)) if reference.kind == "tensor" else ()
                op = make_op("input", {"shape": shape, "dtype": top.dtype(reference)})
                self._bind(top, reference, self._add_source(c.assembler.names.claim(reference.name), op, ()))
            elif reference.name in firsts:
                top.values[reference.name] = top.value(Reference(firsts[reference.name]))
            else:
                top.values[reference.name] = Variable(partial(self._add_stored, placeholder, top.recorded(reference)))

    def _add_stored(self, placeholder: Placeholder, recorded: TensorMeta) -> Tensor:
        path = placeholder.path
        if path not in self.stored:
            raise corrupt(f"it lacks the tensor {quote(path)}")
        op = stored_op(placeholder, self.symbols.shape(recorded), recorded.dtype, self.stored[path])
        owner = tuple(filter(None, path.split(".")[:-1]))
        return self._add_source(path, op, self.c.scope if "lifted_tensor" in path else owner)

    def _add_source(self, name: str, op: Op, scope: tuple[str, ...]) -> Tensor:
        node = self.c.assembler.add(name, op, scope=scope)
        self.c.register(node)
        (tensor,) = node.outputs
        self.program_names[name] = name
        if op.name == "input" or (isinstance(op, Weight) and not op.statistic):
            self.kept.append(name)
            if is_float(tensor.dtype) and vars(op).get("trainable", True):
                self.c.differentiable.add(name)
        return tensor

    # Instructions

    def _read(self, frame: _Frame) -> None:
        for instruction in frame.body.instructions:
            self.c.name_prefix = instruction.name or "node"
            self.c.scope = frame.scope if instruction.scope is None else instruction.scope
            with within(f"node {quote(instruction.name)} ({printable(instruction.target)})"):
                self._instruction(frame, instruction)

    def _instruction(self, frame: _Frame, instruction: Instruction) -> None:
        if _only_checks(instruction.target) or self._bind_size(frame, instruction):
            return
        operator = look_up(instruction.target)
        made = len(self.c.producers)
        try:
            if instruction.target.startswith("higher_order."):
                self._higher_order(frame, instruction, operator.name)
                return
            results = self._by_rule(frame, instruction, operator)
        except Unsupported as error:
            operator = operator._replace(rule=None)
            results = self._without_rule(frame, instruction, error.cause)
        self._name_results(instruction, results, made)
        self._bind_results(frame, instruction, operator, results)

    def _bind_size(self, frame: _Frame, instruction: Instruction) -> bool:
        """If the result is an integer that follows from shapes, bind its recorded formula, which needs no node."""
        match instruction.outputs:
            case [Reference(name, "int")] if name in frame.body.integers:
                recorded = frame.body.integers[name]
            case _:
                return False
        if not instruction.target.startswith("aten.sym_"):
            operands = [frame.value(reference) for reference in references_in(instruction.arguments)]
            from_data = any(x in self.c.item_tensors for x in operands if isinstance(x, Expr))
            if from_data or not self.symbols.is_of_shapes(recorded):
                return False
        frame.values[name] = self.symbols.size(recorded)
        return True

    def _by_rule(self, frame: _Frame, instruction: Instruction, operator: Operator) -> Sequence[Tensor]:
        """The results of an instruction by its rule. Raises `Unsupported` if there is none, or it does not fit."""
        c, outputs = self.c, instruction.outputs
        if operator.rule is None or not outputs or outputs[0] is None:
            raise Unsupported("")
        arguments = self._resolved(frame, instruction.arguments)
        given = instruction.keywords.items()
        keywords = {key: self._resolved(frame, value) for key, value in given if key not in _STORAGE and key != "out"}
        first = _first_tensor(instruction)
        c.name, c.dtype, c.output_count = operator.name, frame.dtype(outputs[0]), len(outputs)
        c.operand_meta = first and frame.recorded(first)
        try:
            returned = operator.rule.function(c, *arguments, **keywords)
        except Error as error:
            raise Unsupported(error.cause) from None
        except _ARGUMENT_ERRORS:
            raise Unsupported("these arguments") from None

        results = [returned] if isinstance(returned, Tensor) else list(returned)
        for number, output in enumerate(outputs[len(results) :], len(results)):
            if output and output.name in frame.body.used and not self._is_state(frame, output):
                raise Unsupported(f"its output {number} is used")
        for number, (output, result) in enumerate(zip(outputs, results, strict=False)):
            if output is not None:
                results[number] = c.cast(result, frame.dtype(output))
                if not frame.grad_enabled and not operator.rule.is_view:
                    results[number] = c.detach(results[number])
                if output.kind == "tensor":
                    self._check(output.name, frame.recorded(output), result)
        return results

    def _is_state(self, frame: _Frame, output: Reference) -> bool:
        """Whether a result is only the new value of a buffer, such as a running mean, which a graph does not give."""
        if frame.body is not self.program.body or output in references_in(self.program.results):
            return False
        return not any(output in references_in(each.arguments) for each in frame.body.instructions)

    def _check(self, name: str, recorded: TensorMeta, result: Tensor) -> None:
        if not self.symbols.agrees(recorded, result.shape):
            found = spell_shape(self.symbols.shape(recorded))
            cause = f"{quote(name)} is recorded as {found}, but its shape is {spell_shape(result.shape)}"
            if self.strict:
                raise Error(cause)
            self.contradictions.append(cause)

    def _without_rule(self, frame: _Frame, instruction: Instruction, cause: str) -> Sequence[Tensor]:
        """One node that stands for the instruction, with the recorded shapes.

        An operator that returns nothing is called for what it writes, and which operands those are is not recorded.
        So all of them get new values.
        """
        c = self.c
        kind = printable(instruction.target.removesuffix(".default")) + (f" ({cause})" if cause else "")
        if self.strict:
            raise Error(f"there is no rule for {kind}", hint="without --strict, its outputs take the recorded shapes")
        given = [*instruction.arguments, *instruction.keywords.values()]
        operands = [reference for reference in references_in(given) if reference.kind == "tensor"]
        outputs = [output for output in instruction.outputs if output]
        if not outputs and not operands:
            return []

        stated = []
        for output in outputs or operands:
            shape = self.symbols.shape(frame.recorded(output)) if output.kind == "tensor" else ()
            stated.append(
                Stated(c.assembler.names.claim(f"{c.name_prefix}.out"), shape, frame.dtype(output), declared=True)
            )
        text = [self._argument_text(frame, argument) for argument in instruction.arguments]
        text += [f"{key}={self._argument_text(frame, value)}" for key, value in instruction.keywords.items()]
        op = make_op("torch", {"target": instruction.target, "arguments": ", ".join(text), "outputs": len(stated)})
        results = c.add_node(op, [self._as_tensor(frame, operand).name for operand in operands], stated).outputs
        self.without_rule[results[0].name] = kind
        self.kept.append(results[0].name)
        if not outputs:
            for operand, result in zip(operands, results, strict=True):
                self._variable(frame, operand).write(c, result)
            return []
        remaining = iter(results)
        return [next(remaining) if output else results[0] for output in instruction.outputs]

    def _argument_text(self, frame: _Frame, argument: Any) -> str:
        if isinstance(argument, list):
            return f"[{', '.join(self._argument_text(frame, item) for item in argument)}]"
        if isinstance(argument, Reference):
            return str(frame.value(argument)) if argument.kind == "int" else argument.kind
        return "graph" if isinstance(argument, FxGraph) else repr(argument)

    def _name_results(self, instruction: Instruction, results: Sequence[Tensor], made_before: int) -> None:
        """Note the program's names for the tensors that an instruction made."""
        for output, result in zip(instruction.outputs, results, strict=False):
            if output and result.name not in self.program_names and len(self.c.producers) > made_before:
                self.program_names[result.name] = output.name
            if self.c.producers[result.name].op.family in ("matrix", "attention"):
                self.kept.append(result.name)  # PyTorch would compute it, so its products count

    def _bind_results(
        self, frame: _Frame, instruction: Instruction, operator: Operator, results: Sequence[Tensor]
    ) -> None:
        """Give each output its value: as a write to an operand, as a view of the first operand, or as a new tensor."""
        first = _first_tensor(instruction)
        is_view = operator.rule.is_view if operator.rule else None
        written = first if operator.in_place else instruction.keywords.get("out")
        for output, result in zip(instruction.outputs, results, strict=False):
            if output is None:
                continue
            if isinstance(written, Reference):
                frame.values[output.name] = variable = self._variable(frame, written)
                variable.write(self.c, result)
                written = None
            elif not (first and is_view and output.kind == "tensor"):
                self._bind(frame, output, result)
            elif is_view(instruction, frame.recorded(first), frame.recorded(output)):
                base = self._variable(frame, first)
                frame.values[output.name] = base if base.read(self.c) is result else Variable(result, base)
            else:
                self._bind(frame, output, result)

    def _bind(self, frame: _Frame, reference: Reference, tensor: Tensor) -> None:
        value: Any = Variable(tensor) if reference.kind == "tensor" else tensor
        if reference.kind == "int":
            if reference.name not in frame.body.integers:
                raise corrupt(f"it records nothing of the integer {quote(reference.name)}")
            value = self.symbols.size(frame.body.integers[reference.name])
            self.c.item_tensors[value] = tensor
        frame.values[reference.name] = value

    def _variable(self, frame: _Frame, reference: Reference) -> Variable:
        value = frame.value(reference)
        if not isinstance(value, Variable):
            raise corrupt(f"{quote(reference.name)} is used as a tensor, but is a number")
        return value

    def _resolved(self, frame: _Frame, argument: Any) -> Any:
        """An argument as a rule takes it, with each reference replaced by its present value."""
        if isinstance(argument, list):
            return [self._resolved(frame, item) for item in argument]
        value = frame.value(argument) if isinstance(argument, Reference) else argument
        return value.read(self.c) if isinstance(value, Variable) else value

    def _as_tensor(self, frame: _Frame, reference: Reference) -> Tensor:
        value = self._resolved(frame, reference)
        return value if isinstance(value, Tensor) else self.c.cast(value, frame.dtype(reference))

    # Nested graphs

    def _higher_order(self, frame: _Frame, instruction: Instruction, name: str) -> None:
        arguments = instruction.arguments
        bodies = [place for place, argument in enumerate(arguments) if isinstance(argument, FxGraph)]
        if name in _REGIONS and len(bodies) == 1:
            grad_enabled = arguments[0] is True if name == "wrap_with_set_grad_enabled" else frame.grad_enabled
            operands = [each for each in arguments[bodies[0] + 1 :] if not isinstance(each, str)]
            results = self._inlined(frame, arguments[bodies[0]], operands, grad_enabled)
        elif name == "cond" and bodies == [1, 2] and len(arguments) == 4 and isinstance(arguments[3], list):
            results = self._branches(frame, instruction)
        else:
            raise Unsupported("")
        for output, result in zip(instruction.outputs, results, strict=False):
            if output:
                frame.values[output.name] = result

    def _inlined(self, frame: _Frame, body: FxGraph, operands: Sequence[Any], grad_enabled: bool) -> list[Any]:
        """Read a nested graph as part of this one, and return the values of its outputs."""
        c, name_prefix = self.c, self.c.name_prefix
        inner = _Frame(body, c.scope, grad_enabled)
        for parameter, operand in zip(body.inputs, operands, strict=False):
            if isinstance(parameter, Reference):
                inner.values[parameter.name] = frame.value(operand) if isinstance(operand, Reference) else operand
        self._read(inner)
        c.name_prefix, c.scope = name_prefix, inner.scope
        return [inner.value(output) if isinstance(output, Reference) else output for output in body.outputs]

    def _branches(self, frame: _Frame, instruction: Instruction) -> list[Any]:
        """`torch.cond`. Its branches have no effects, so where the condition is not known both can be computed."""
        c, (condition, if_true, if_false, operands) = self.c, instruction.arguments
        condition = self._resolved(frame, condition)
        known = condition.type.value if isinstance(condition, Tensor) else (condition,)
        if known and isinstance(known[0], int | float):
            return self._inlined(frame, if_true if known[0] else if_false, operands, frame.grad_enabled)

        sides = [self._inlined(frame, body, operands, frame.grad_enabled) for body in (if_true, if_false)]
        results = []
        for pair in zip(*sides, strict=False):
            if not isinstance(condition, Tensor) or not all(isinstance(value, Variable) for value in pair):
                raise Unsupported("its branches give numbers")
            left, right = (variable.read(c) for variable in pair)
            if (left.shape, left.dtype) != (right.shape, right.dtype):
                raise Unsupported("its branches give different shapes")
            results.append(c.where(c.reshape(condition, ()), left, right, left.dtype))
        self._name_results(instruction, results, 0)
        self.undecided.append(instruction.name)
        return list(map(Variable, results))

    # The graph

    def _assembled(self, name: str, outputs: Sequence[str]) -> Graph:
        """The finished graph: the needed nodes, under their final names."""
        draft = self.c.assembler
        nodes = _needed(list(draft.nodes.values()), {*outputs, *self.kept})
        names = self._final_names(nodes)
        assembler = Assembler(checks_lookups=True)
        assembler.names.reserve(names.values())
        assembler.sizes.reserve(self.symbols.names)
        for constraint in self.symbols.constraints():
            assembler.assume(constraint)
        for node in nodes:
            stated = [Stated.of(tensor)._replace(name=names[tensor.name]) for tensor in node.outputs]
            own = stated[0].name if len(stated) == 1 else assembler.names.claim(node.name.rpartition(".")[0])
            assembler.add(own, node.op, [names[x] for x in node.inputs], stated, scope=node.scope)
        return assembler.finish(name, [names[output] for output in outputs])

    def _final_names(self, nodes: Sequence[Node]) -> dict[str, str]:
        """Inputs and stored tensors keep their names. The rest take the program's where they can."""
        taken = Names()
        names = {"": ""} | {name: name for name, title in self.program_names.items() if name == title}
        taken.reserve(names)
        tensors = [tensor.name for node in nodes for tensor in node.outputs if tensor.name not in names]
        for tensor in sorted(tensors, key=lambda name: name not in self.program_names):
            names[tensor] = taken.claim(self.program_names.get(tensor, tensor))
        return names


def _only_checks(target: str) -> bool:
    return target.startswith(("aten.", "profiler.", "prims.")) and any(word in target for word in _CHECKS)


def _first_tensor(instruction: Instruction) -> Reference | None:
    first = instruction.arguments[0] if instruction.arguments else None
    return first if isinstance(first, Reference) and first.kind == "tensor" else None


def _needed(nodes: list[Node], tensors: set[str]) -> list[Node]:
    """Dead code elimination: the nodes that the given tensors depend on, in their order."""
    needed = []
    for node in reversed(nodes):
        if any(tensor.name in tensors for tensor in node.outputs):
            needed.append(node)
            tensors.update(node.inputs)
    return needed[::-1]
