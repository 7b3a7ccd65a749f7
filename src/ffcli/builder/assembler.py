"""The one place where graphs are made. Readers and rewrites add nodes here, with names of their choosing."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from itertools import islice

from ffcli.builder.inference import Inference, check_arity, infer
from ffcli.builder.lookups import LOOKUPS, rows_needed
from ffcli.builder.origins import trace
from ffcli.builder.stated import Stated, reconcile
from ffcli.errors import Error, LeaveOut, unknown
from ffcli.ir.constraints import Condition
from ffcli.ir.dim import at_most, symbols
from ffcli.ir.frozen import FrozenMap
from ffcli.ir.graph import MAX_DEVICES, MAX_NODES, Graph, Mesh, Node, mesh_size
from ffcli.ir.initializer import Initializer
from ffcli.ir.names import Names
from ffcli.ir.op import Op, WeightSpec, need_rank_of_alias
from ffcli.ir.sizes import Sizes
from ffcli.ir.tensor import OMITTED, UNKNOWN, Parallel, Tensor, TensorType, spell_shape
from ffcli.ops.constant import Constant
from ffcli.ops.foreign import Onnx
from ffcli.ops.parallel import ParallelOp
from ffcli.ops.source import Weight
from ffcli.parallel.redistribution import chain
from ffcli.text import counted, quote

#: The faults that inference has gone past, while it is told to. Every reader makes its own assembler.
_faults: ContextVar[list[Error] | None] = ContextVar("faults", default=None)


@contextmanager
def keeping_going() -> Iterator[None]:
    """Within the block, a node whose shapes do not fit is added all the same, with its `error` and unknown outputs."""
    faults: list[Error] = []
    token = _faults.set(faults)
    try:
        yield
    except Error:
        if faults:  # what failed now has most likely only asked for a shape that the fault left unknown
            raise faults[0] from None
        raise
    finally:
        _faults.reset(token)


class Assembler:
    """Adds nodes in topological order, inferring each one's outputs and the weights that it leaves out."""

    def __init__(self, mesh: Mesh = (), *, checks_lookups: bool = False) -> None:
        """A table that a range of positions is looked up in limits the range, which is a constraint on its symbols.

        With `checks_lookups`, a range that is sure to be too long is an error. A saved graph is let off, so that it
        still opens.
        """
        _check_mesh(mesh)
        self.mesh = mesh
        self.has_faults = False
        self.sizes = Sizes()
        self.nodes: dict[str, Node] = {}
        self.tensors: dict[str, Tensor] = {}
        #: Reserving a name keeps made-up ones away from a node or a tensor that is still to come.
        self.names = Names(self.nodes, self.tensors)
        # Models repeat their layers, so most nodes have been inferred before.
        self._inferred: dict[tuple[object, ...], tuple[Op, Inference]] = {}
        self._types: dict[TensorType, TensorType] = {}
        self._checks_lookups = checks_lookups
        self._made_by: dict[str, Node] = {}

    def assume(self, constraint: Condition) -> None:
        """Take a constraint that a file or another graph states."""
        if (holds := constraint.holds) is False:
            raise Error(f"the constraint {quote(str(constraint))} cannot hold")
        if holds is None:
            self.sizes.assume(constraint)

    def add(
        self,
        name: str,
        op: Op,
        inputs: Sequence[str] = (),
        outputs: Sequence[Stated] | None = None,
        *,
        scope: tuple[str, ...] = (),
        stage: int = 0,
        initializers: Mapping[str, Initializer] | None = None,
        spelt: str | None = None,
        imported_as: str | None = None,
    ) -> Node:
        """Add a node.

        `initializers` replace the defaults of the weights that it leaves out, by weight name. `spelt` is what the
        user called the operator, and `imported_as` what another format calls it.
        """
        try:
            self._check_name(name, self.nodes, "node")
            if spelt and spelt != op.name and inputs and (first := self.tensors.get(inputs[0])):
                need_rank_of_alias(spelt, first.type.shape)
            made, assumed = len(self.sizes.fresh_symbols), len(self.sizes.constraints)
            op, inference = self._infer(op, inputs)
            if op.name in LOOKUPS:
                self._require_rows(op, inputs)
            fresh = self.sizes.fresh_symbols[made:]
            tensors = self._outputs(name, inference.outputs, outputs, fresh)
            if fresh:
                self._forget_unused(fresh, tensors, assumed)
        except Error as error:
            self._explain(error, name, op, inputs, imported_as)
            return self._add_faulty(error, Node(name, op, tuple(inputs), (), scope, (), stage), outputs)
        if inference.missing:
            self.names.reserve(tensor.name for tensor in tensors)
            inputs = [*inputs, *[""] * (inference.missing[-1][0] + 1 - len(inputs))]
            for index, spec, weight in inference.missing:
                spec = spec._replace(initializer=(initializers or {}).get(spec.name, spec.initializer))
                inputs[index] = self._add_weight(f"{name}.{spec.name}", spec, weight, scope, stage)
        node = self.nodes[name] = Node(name, op, tuple(inputs), tensors, scope, inference.mapping, stage)
        for tensor in tensors:
            self.tensors[tensor.name] = tensor
            self._made_by[tensor.name] = node
        return node

    def add_like(self, earlier: Node, name: str, inputs: tuple[str, ...], output: str, scope: tuple[str, ...]) -> Node:
        """Add a node of one output that repeats an earlier one on operands of the same types, with no inference."""
        if name in self.nodes or output in self.tensors or len(self.tensors) >= MAX_NODES:
            return self.add(name, earlier.op, inputs, [Stated(output)])  # which says what is wrong
        tensor = self.tensors[output] = Tensor(output, earlier.outputs[0].type)
        node = self.nodes[name] = Node(name, earlier.op, inputs, (tensor,), scope)
        self._made_by[output] = node
        return node

    def resolved(self, op: Op, inputs: Sequence[str]) -> Op:
        """What an operator comes to on these inputs. An ONNX operator may turn out to be one of ours."""
        if not isinstance(op, Onnx):
            return op
        operands = [self.tensors[name].type if name else OMITTED for name in inputs]
        try:
            return op if any(tensor.parallel for tensor in operands) else op.resolved(operands, self.sizes)
        except Error:  # adding the node finds the same fault, and says where it is
            return op

    def _require_rows(self, op: Op, inputs: Sequence[str]) -> None:
        if (found := rows_needed(op, inputs, self.tensors, self._made_by)) is None:
            return
        rows, needed = found
        if self._checks_lookups or at_most(needed, rows) is None:
            self.sizes.at_least(rows, needed, f"positions up to {needed} are looked up in a table of {rows}")

    def _explain(self, error: Error, name: str, op: Op, inputs: Sequence[str], imported_as: str | None) -> None:
        """Add to a rule's short cause: the node, its operands, and where the sizes that do not fit arose."""
        error.details = error.details or [*self.describe(op, inputs), *trace(error, op, inputs, self.nodes)]
        error.within(f"node {quote(name)} ({imported_as or op.name})")
        if imported_as and isinstance(error.hint, LeaveOut):
            error.hint = None

    def _add_faulty(self, error: Error, node: Node, stated: Sequence[Stated] | None) -> Node:
        """Add a node that failed, with outputs of unknown shape, if told to keep going and it is wired properly."""
        faults = _faults.get()
        if faults is None:
            raise error from None
        try:
            self._check_name(node.name, self.nodes, "node")
            check_arity(node.op, node.inputs)
            operands = [self.tensors[name].type if name else OMITTED for name in node.operands]
            names = stated and [Stated(claim.name) for claim in stated]
            tensors = self._outputs(node.name, _shapeless_outputs(node.op, operands), names, ())
        except (Error, KeyError):
            raise error from None
        follows = self.has_faults and any(tensor is not OMITTED and tensor.lacks_shape for tensor in operands)
        if not follows:
            faults.append(error)
        self.has_faults = True
        node = self.nodes[node.name] = replace(node, outputs=tensors, error=None if follows else str(error))
        self.tensors.update((tensor.name, tensor) for tensor in tensors)
        return node

    def copy(self, node: Node, inputs: Sequence[str] | None = None) -> Node:
        """Add a node of another graph, on the same inputs or on others."""
        inputs = node.inputs if inputs is None else inputs
        outputs = [Stated.of(tensor) for tensor in node.outputs]
        return self.add(node.name, node.op, inputs, outputs, scope=node.scope, stage=node.stage)

    def redistribute(self, name: str, ops: Iterable[ParallelOp], scope: tuple[str, ...] = (), stage: int = 0) -> str:
        """Apply parallel operators to a tensor, and return the name of the result."""
        stem = name
        for op in ops:
            name = self.add(self.names.unused(f"{stem}.{op.name}"), op, [name], scope=scope, stage=stage).name
        return name

    def finish(self, name: str, outputs: Sequence[str] | None = None, plan: FrozenMap | None = None) -> Graph:
        """The graph. By default its outputs are the tensors that nothing reads, weights and constants aside."""
        nodes = tuple(self.nodes.values())
        if outputs is None:
            read = {tensor for node in nodes for tensor in node.inputs}
            computed = (node for node in nodes if not isinstance(node.op, Weight | Constant))
            outputs = [tensor.name for node in computed for tensor in node.outputs if tensor.name not in read]
        for output in outputs:
            if output not in self.tensors:
                raise unknown("tensor", output, self.tensors).within("outputs")
        return Graph(name, nodes, tuple(outputs), self.sizes.summary(), self.mesh, plan)

    def _infer(self, op: Op, inputs: Sequence[str]) -> tuple[Op, Inference]:
        try:
            types = [self.tensors[name].type if name else None for name in inputs]
        except KeyError as missing:
            raise unknown("tensor", missing.args[0], self.tensors, hint="no node has such an output") from None
        key = (type(op), *vars(op).values(), *types)
        if known := self._inferred.get(key):
            return known
        check_arity(op, inputs)
        given = list(op.operands_among(types))
        while op.optional and given[-1] is None:
            given.pop()
        made = len(self.sizes.fresh_symbols)
        inference = infer(op, given, self.mesh, self.sizes)
        # Equal types are one object, which saves memory and lets a reader tell a repeat by identity.
        outputs = [self._types.setdefault(tensor, tensor) for tensor in inference.outputs]
        known = op, Inference(outputs, inference.mapping, inference.missing)
        if len(self.sizes.fresh_symbols) == made:
            self._inferred[key] = known
        return known

    def _outputs(
        self, name: str, types: Sequence[TensorType], stated: Sequence[Stated] | None, fresh: Sequence[str]
    ) -> tuple[Tensor, ...]:
        if stated is None:
            stated = [Stated(name if len(types) == 1 else self.names.unused(f"{name}.{i}")) for i in range(len(types))]
        if len(stated) != len(types):
            raise Error(f"it has {counted(len(types), 'output')}, but {len(stated)} are listed")
        if len(stated) == 1:
            self._check_name(stated[0].name, self.tensors, "tensor")
            return (reconcile(stated[0], types[0], fresh),)
        tensors: dict[str, Tensor] = {}
        for claim, inferred in zip(stated, types, strict=True):
            self._check_name(claim.name, tensors if claim.name in tensors else self.tensors, "tensor")
            tensors[claim.name] = reconcile(claim, inferred, fresh)
        return tuple(tensors.values())

    def _forget_unused(self, fresh: Sequence[str], tensors: Sequence[Tensor], assumed: int) -> None:
        """Drop what a rule demanded of fresh symbols that no output has, as when a stated size took their place.

        The first `assumed` constraints are from before the rule ran.
        """
        unused = set(fresh)
        for output in (tensor.type for tensor in tensors):
            if output.contents:  # a sequence may have them in its length or in any item
                return
            unused -= symbols(output.shape or ()) | symbols(output.value or ())
        constraints = self.sizes.constraints
        for constraint in list(islice(reversed(constraints), len(constraints) - assumed)):
            if constraint.symbols & unused:
                del constraints[constraint]

    def _add_weight(self, stem: str, spec: WeightSpec, weight: TensorType, scope: tuple[str, ...], stage: int) -> str:
        op = Weight(
            shape=spec.shape,
            dtype=weight.dtype or "float32",
            initializer=spec.initializer,
            trainable=not spec.statistic,
            statistic=spec.statistic,
        )
        name = self.add(self.names.unused(stem), op, scope=scope, stage=stage).name
        whole = Parallel((1,) * len(spec.shape))
        return self.redistribute(
            name, chain(whole, weight.parallel, self.mesh) if weight.parallel else (), scope, stage
        )

    def _check_name(self, name: str, taken: Mapping[str, object], noun: str) -> None:
        if not name:
            raise Error(f"a {noun}'s name cannot be empty")
        if name in taken:
            raise Error(f"the {noun} name {quote(name)} is used twice", hint=f"give each {noun} a name of its own")
        if len(taken) >= MAX_NODES:
            raise Error(f"the graph is past the limit of {MAX_NODES:,} {noun}s")

    def describe(self, op: Op, inputs: Sequence[str]) -> list[str]:
        """A line for each operand, in columns."""
        found = [(op.operand_name(i), self.tensors[name]) for i, name in enumerate(inputs[:12]) if name in self.tensors]
        rows = [(role, quote(tensor.name)[1:-1], _spell_type(tensor.type)) for role, tensor in found]
        widths = [max((len(row[column]) for row in rows), default=0) for column in (0, 1)]
        return [f"{role:{widths[0]}}  {name:{widths[1]}}  {kind}" for role, name, kind in rows]


def _shapeless_outputs(op: Op, operands: Sequence[TensorType]) -> Sequence[TensorType]:
    """A failed node's outputs. Their data types may still follow from those of its operands."""
    given = [tensor if tensor is OMITTED else TensorType(None, tensor.dtype) for tensor in operands]
    if len(given) >= len(op.operands) + len(op.weight_names()):
        with suppress(Error):
            return [TensorType(None, tensor.dtype) for tensor in op.infer(Sizes(), given)]
    return [UNKNOWN] * op.output_count


def _spell_type(tensor: TensorType) -> str:
    dtype = "" if tensor.dtype in ("float32", None) else f" {tensor.dtype}"
    return spell_shape(tensor.shape) + dtype + (f" in {tensor.parallel}" if tensor.parallel else "")


def _check_mesh(mesh: Mesh) -> None:
    if len(dict(mesh)) < len(mesh):
        raise Error("two axes of the mesh have the same name")
    if any(size < 1 for _, size in mesh) or mesh_size(mesh) > MAX_DEVICES:
        raise Error(f"a mesh has from 1 to {MAX_DEVICES:,} devices, and each axis at least 1")
