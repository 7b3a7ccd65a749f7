"""The sliding window that convolutions and pools share."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from pydantic import model_validator

from ffcli.errors import Error
from ffcli.ir.dim import Dim, ceil_divide, exact_quotient, maximum, minimum
from ffcli.ir.fields import ONE_OR_MORE, Count, Natural
from ffcli.ir.op import Op, need_rank
from ffcli.ir.tensor import Shape
from ffcli.lazy import Array, F, np

#: One number for each spatial dimension, or one for all.
Counts = Annotated[tuple[Count, ...], ONE_OR_MORE]
Naturals = Annotated[tuple[Natural, ...], ONE_OR_MORE]


class Sweep(NamedTuple):
    """How a window moves along one dimension of a given size."""

    size: Any
    kernel: int
    stride: int
    dilation: int
    before: Any
    after: Any

    @property
    def reach(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    def steps(self, ceil_mode: bool = False) -> Dim:
        room: Dim = self.size + self.before + self.after - self.reach
        if not ceil_mode:
            return room // self.stride + 1
        # A last window that would start in the padding at the end is dropped.
        return minimum(ceil_divide(room, self.stride) + 1, ceil_divide(self.size + self.before, self.stride))


class Windowed(Op):
    """An operator on `[batch, channels, *space]` that slides a window over the space."""

    if TYPE_CHECKING:  # subclasses declare these, in the order that suits each
        kernel: tuple[int, ...]
        padding: tuple[int, ...]
        padding_end: tuple[int, ...] | None
        dilation: tuple[int, ...]

    @model_validator(mode="before")
    @classmethod
    def _read_padding(cls, fields: Any) -> Any:
        """The padding may be one of the words that PyTorch and Keras have for it."""
        padding = fields.get("padding") if isinstance(fields, dict) else None
        word = padding.strip().lower() if isinstance(padding, str) else None
        if word == "same" and "same_padding" in cls.model_fields:
            return fields | {"padding": 0, "same_padding": True}
        return fields | {"padding": 0} if word == "valid" else fields

    @property
    def _pads_to_fit(self) -> bool:
        return bool(vars(self).get("same_padding"))

    def strides(self) -> tuple[int, ...]:
        stride: tuple[int, ...] = vars(self)["stride"] or self.kernel
        return stride

    def sweeps(self, x: Shape) -> list[Sweep]:
        need_rank(x, 3)
        given = {
            "kernel": self.kernel,
            "stride": self.strides(),
            "dilation": self.dilation,
            "padding": self.padding,
            "padding_end": self.padding if self.padding_end is None else self.padding_end,
        }
        columns = (per_axis(name, values, len(x) - 2) for name, values in given.items())
        sweeps = list(map(Sweep, x[2:], *columns))
        return list(map(_padded_to_fit, sweeps)) if self._pads_to_fit else sweeps

    def space(self, x: Shape, ceil_mode: bool = False) -> Shape:
        """The output's spatial sizes."""
        for axis, sweep in enumerate(sweeps := self.sweeps(x), 2):
            padded = sweep.size + sweep.before + sweep.after
            if isinstance(steps := sweep.steps(ceil_mode), int) and steps < 1:
                raise Error(
                    f"the kernel spans {sweep.reach} but the padded input has only {padded} along axis {axis}",
                    hint="use a smaller kernel, or more padding",
                )
        if self._pads_to_fit:
            return tuple(ceil_divide(sweep.size, sweep.stride) for sweep in sweeps)
        return tuple(sweep.steps(ceil_mode) for sweep in sweeps)

    def space_factors(self, x: Shape) -> tuple[str, str, dict[str, Dim]]:
        """The spatial factors of the input and the output, and their sizes.

        A dimension can be split only where the windows tile it, since then none needs a neighbour's elements.
        """
        before, after, sizes = [], [], {}
        for axis, s in enumerate(self.sweeps(x)):
            steps = exact_quotient(s.size, s.stride) if s.reach <= s.stride and s.before == s.after == 0 else None
            if steps is not None:
                sizes[f"s{axis}"] = steps
            after.append("_" if steps is None else f"s{axis}")
            before.append(after[-1] if steps is None or s.stride == 1 else f"(s{axis} _)")
        return " ".join(before), " ".join(after), sizes

    def padded(self, x: Array, space: tuple[int, ...], fill: float, beyond: float | None = None) -> Array:
        """`x` with its padding, and with `beyond` where a last window runs past that. For arrays and tensors."""
        sweeps = self.sweeps(tuple(x.shape))
        x = pad_space(x, [(s.before, s.after) for s in sweeps], fill)
        short = (s.stride * (n - 1) + s.reach - have for s, n, have in zip(sweeps, space, x.shape[2:], strict=True))
        return pad_space(x, [(0, max(0, n)) for n in short], fill if beyond is None else beyond)

    def taps(self, x: Shape, space: tuple[int, ...]) -> Iterator[tuple[tuple[Any, ...], tuple[Any, ...]]]:
        """For each point of the kernel: its index, and the index of all that it touches in the padded input."""
        sweeps = self.sweeps(x)
        for point in itertools.product(*(range(sweep.kernel) for sweep in sweeps)):
            touched = (
                slice(k * s.dilation, k * s.dilation + s.stride * (n - 1) + 1, s.stride)
                for k, s, n in zip(point, sweeps, space, strict=True)
            )
            yield (..., *point), (..., *touched)


def per_axis(name: str, values: tuple[int, ...], rank: int) -> tuple[int, ...]:
    """An attribute with an entry for each spatial dimension. A single one stands for all."""
    if len(values) not in (1, rank):
        raise Error(f"{name} has {len(values)} entries, but the input has {rank} dimensions after batch and channels")
    return values * rank if len(values) == 1 else values


def pad_space(x: Array, widths: list[tuple[int, int]], fill: float) -> Array:
    """An array or a PyTorch tensor, padded along the dimensions after the batch and the channels."""
    if not any(map(any, widths)):
        return x
    if isinstance(x, np.ndarray):
        return np.pad(x, [(0, 0), (0, 0), *widths], constant_values=fill)
    return F.pad(x, [width for pair in reversed(widths) for width in pair], value=fill)


def _padded_to_fit(sweep: Sweep) -> Sweep:
    """Padding that gives ceil(size / stride) steps, with any odd element at the end."""
    total = maximum(0, (ceil_divide(sweep.size, sweep.stride) - 1) * sweep.stride + sweep.reach - sweep.size)
    return sweep._replace(before=total // 2, after=total - total // 2)
