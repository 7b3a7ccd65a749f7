"""Recurrent layers, with the operands, gate order and results of ONNX's."""

# Annotations are not postponed here: pydantic would evaluate those of a base again for each subclass.
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from ffcli.errors import Error
from ffcli.ir.dim import Dim, product
from ffcli.ir.factors import Factors
from ffcli.ir.fields import ANY_CASE
from ffcli.ir.op import Op, same_dtype
from ffcli.ir.shards import LocalShards
from ffcli.ir.sizes import Sizes
from ffcli.ir.tensor import Shape, TensorType, spell_shape
from ffcli.lazy import Array, np, torch
from ffcli.ops.indexing import need_indices


class Recurrent(Op):
    """One layer on `[steps, batch, features]`. It gives `[steps, directions, batch, hidden]`, and its last states.

    `weight` is `[directions, gates * hidden, features]`, and `recurrence` is `[directions, gates * hidden, hidden]`.
    `bias` holds the biases of those two end to end. A state is `[directions, batch, hidden]`.
    """

    family = "matrix"
    operands = ("input", "weight", "recurrence")
    optional: ClassVar[tuple[str, ...]] = ("bias", "lengths", "initial_state")

    gates: ClassVar[int]
    states: ClassVar[int] = 1

    direction: Annotated[Literal["forward", "reverse", "bidirectional"], ANY_CASE] = "forward"
    #: Whether the batch is the first axis of the input, of the states and of the output.
    batch_first: bool = False

    def step(self, library: Any, from_input: Array, states: list[Array], recurrence: Array, bias: Array) -> list[Array]:
        """The next states, from this step's projected input, the last states, and the recurrence with its bias."""
        raise NotImplementedError

    @property
    def output_count(self) -> int:
        return 1 + self.states

    def infer(self, sizes: Sizes, operands: Sequence[TensorType]) -> Sequence[TensorType]:
        x, _, recurrence = operands[:3]
        self._check_dtypes(operands)
        if x.shape is None or recurrence.shape is None:
            return [TensorType(None, x.dtype)] * self.output_count
        if len(x.shape) != 3 or len(recurrence.shape) != 3:
            raise Error("the input and the recurrence must each have 3 dimensions")

        directions, hidden = 2 if self.direction == "bidirectional" else 1, recurrence.shape[2]
        y: Shape
        state: Shape
        if self.batch_first:
            batch, steps, features = x.shape
            y, state = (batch, steps, directions, hidden), (batch, directions, hidden)
        else:
            steps, batch, features = x.shape
            y, state = (steps, directions, batch, hidden), (directions, batch, hidden)
        rows = self.gates * hidden
        expected = [(directions, rows, features), (directions, rows, hidden), (directions, 2 * rows), (batch,)]
        for index, (operand, shape) in enumerate(zip(operands[1:], [*expected, state, state], strict=False), 1):
            _check_shape(sizes, self.operand_name(index), operand.shape, shape)
        return [TensorType(y, x.dtype), *[TensorType(state, x.dtype)] * self.states]

    def _check_dtypes(self, operands: Sequence[TensorType]) -> None:
        known = {self.operand_name(index): tensor.dtype for index, tensor in enumerate(operands) if tensor.dtype}
        need_indices(known.pop("lengths", "int64"))
        if known:
            same_dtype(*known.values())

    def factors(self, *operands: TensorType) -> Factors:
        x, y, state = ("b _ _", "b _ _ _", "b _ _") if self.batch_first else ("_ b _", "_ _ b _", "_ b _")
        terms = [x, "_ _ _", "_ _ _", "_ _", "b", state, state]
        given = [term if tensor.shape else "" for term, tensor in zip(terms, operands, strict=False)]
        return Factors(f"{', '.join(given)} -> {y}, {state}, {state}")

    def macs(self, y: Shape, x: Shape, weight: Shape, recurrence: Shape, *others: Shape) -> Dim:
        """Each step of each sample uses each element of the two matrices once."""
        return product(x[:2]) * (product(weight) + product(recurrence))

    def numpy(self, at: LocalShards, *arrays: Array) -> tuple[Array, ...]:
        return self._run(np, *arrays)

    def pytorch(self, at: LocalShards, *tensors: Array) -> tuple[Array, ...]:
        return self._run(torch, *tensors)

    def _run(self, library: Any, x: Array, weight: Array, recurrence: Array, *optional: Array) -> tuple[Array, ...]:
        bias, lengths, *initial = [*optional] + [None] * (len(self.optional) - len(optional))
        if self.batch_first:
            x = x.swapaxes(0, 1)
            initial = [None if state is None else state.swapaxes(0, 1) for state in initial]
        directions, rows, hidden = recurrence.shape
        zeros = library.zeros((x.shape[1], hidden), dtype=x.dtype)
        if bias is None:
            bias = library.zeros((directions, 2 * rows), dtype=x.dtype)

        results = []
        for side in range(directions):
            projected = x @ weight[side].T + bias[side, :rows]
            states = [zeros if state is None else state[side] for state in initial]
            outputs = [zeros] * len(x)
            for time in reversed(range(len(x))) if side or self.direction == "reverse" else range(len(x)):
                stepped = self.step(library, projected[time], states, recurrence[side], bias[side, rows:])
                outputs[time] = stepped[0]
                if lengths is not None:  # past a sample's end its states stand still, and its output is zero
                    running = (time < lengths)[:, None]
                    outputs[time] = library.where(running, stepped[0], zeros)
                    stepped = [library.where(running, new, old) for new, old in zip(stepped, states, strict=True)]
                states = stepped
            results.append([library.stack(outputs), *states])

        y, *last = map(library.stack, zip(*results, strict=True))
        if self.batch_first:
            return (y.swapaxes(0, 2), *(state.swapaxes(0, 1) for state in last))
        return (y.swapaxes(0, 1), *last)


def _check_shape(sizes: Sizes, role: str, found: Shape | None, expected: Shape) -> None:
    if found is None:
        return
    cause = f"the {role} has shape {spell_shape(found)}, but must be {spell_shape(expected)}"
    if len(found) != len(expected):
        raise Error(cause)
    for size, wanted in zip(found, expected, strict=True):
        sizes.equal(size, wanted, cause)


def _sigmoid(library: Any, x: Array) -> Array:
    return (1 + library.tanh(x / 2)) / 2


def _by_gate(x: Array, gates: int) -> list[Array]:
    hidden = x.shape[1] // gates
    return [x[:, gate * hidden : (gate + 1) * hidden] for gate in range(gates)]


class Rnn(Recurrent):
    """An Elman layer on `[steps, batch, features]`, with the operands and results of ONNX's RNN."""

    name = "rnn"
    gates = 1

    nonlinearity: Annotated[Literal["tanh", "relu"], ANY_CASE] = "tanh"

    def step(self, library: Any, from_input: Array, states: list[Array], recurrence: Array, bias: Array) -> list[Array]:
        total = from_input + states[0] @ recurrence.T + bias
        return [library.tanh(total) if self.nonlinearity == "tanh" else total.clip(0)]


class Gru(Recurrent):
    """A gated recurrent layer, with the operands and results of ONNX's GRU. The gates are update, reset and new."""

    name = "gru"
    gates = 3

    #: Whether the reset gate scales the state after its projection, as in PyTorch, and not before.
    linear_before_reset: bool = False

    def step(self, library: Any, from_input: Array, states: list[Array], recurrence: Array, bias: Array) -> list[Array]:
        (state,) = states
        gated = 2 * state.shape[1]
        gates = _sigmoid(library, from_input[:, :gated] + state @ recurrence[:gated].T + bias[:gated])
        update, reset = _by_gate(gates, 2)
        if self.linear_before_reset:
            recalled = reset * (state @ recurrence[gated:].T + bias[gated:])
        else:
            recalled = (reset * state) @ recurrence[gated:].T + bias[gated:]
        return [update * state + (1 - update) * library.tanh(from_input[:, gated:] + recalled)]


class Lstm(Recurrent):
    """Long short-term memory, with the operands and results of ONNX's LSTM. The gates are in, out, forget and cell."""

    name = "lstm"
    optional = ("bias", "lengths", "initial_state", "initial_cell")
    gates = 4
    states = 2

    def step(self, library: Any, from_input: Array, states: list[Array], recurrence: Array, bias: Array) -> list[Array]:
        state, cell = states
        admit, emit, forget, candidate = _by_gate(from_input + state @ recurrence.T + bias, 4)
        cell = _sigmoid(library, forget) * cell + _sigmoid(library, admit) * library.tanh(candidate)
        return [_sigmoid(library, emit) * library.tanh(cell), cell]
