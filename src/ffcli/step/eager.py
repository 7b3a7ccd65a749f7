"""Operators as transformers writes them: chains of small kernels, each with a tensor of its own.

This is why eager code takes more memory than its formula suggests. An RMS norm keeps a float32 copy of its input, and
cross-entropy has three float32 tensors as large as the logits at once.
"""

from __future__ import annotations

from collections.abc import Callable

from ffcli.step.instructions import LocalTensor
from ffcli.step.tape import Tape


def rms_norm(tape: Tape, x: LocalTensor, weight: LocalTensor | None = None) -> LocalTensor:
    """`weight * (x.float() * rsqrt(x.float().pow(2).mean(-1) + eps)).to(x.dtype)`"""
    wide = tape.cast(x, "float32")
    square = tape.elementwise(wide, saved=[wide])
    scale = tape.elementwise(square, shape=x.shape[:-1])
    normalized = tape.cast(tape.elementwise(wide, scale, saved=[wide, scale]), x.dtype)
    if weight is None:
        return normalized
    return tape.elementwise(normalized, weight, saved=[normalized, weight] if weight.requires_grad else [weight])


def rotary_embedding(tape: Tape, x: LocalTensor) -> LocalTensor:
    """`x * cos + cat(-x2, x1) * sin`"""
    turned = tape.elementwise(tape.elementwise(x))
    return tape.add([tape.elementwise(x), turned], tape.tensor(x.shape, x.dtype, x.requires_grad))


def cross_entropy(tape: Tape, logits: LocalTensor) -> LocalTensor:
    """`nll_loss(log_softmax(logits.float()), labels)`"""
    wide = tape.cast(logits, "float32")
    log_probabilities = tape.tensor(wide.shape, "float32", wide.requires_grad)
    tape.apply([wide], [log_probabilities], saved=[log_probabilities])
    loss = tape.tensor((), "float32", wide.requires_grad)
    tape.kernel([log_probabilities], [loss], traffic=0)  # it reads one element of each row
    tape.record_kernel([log_probabilities], [loss])
    return loss


#: The chain for each operator that a stack may leave unfused.
CHAINS: dict[str, Callable[..., LocalTensor]] = {
    chain.__name__: chain for chain in (rms_norm, rotary_embedding, cross_entropy)
}
