"""PyTorch's forms of the ONNX operators that have no equivalent of ours, yet lie in real models' gradients' way."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from ffcli.errors import CannotRun
from ffcli.ir.piece import Piece
from ffcli.ops.onnx.call import Call


def differentiable(n: Call, at: Piece, *operands: Tensor | None) -> Tensor:
    if n.kind not in _KERNELS:
        raise CannotRun(f"the ONNX operator {n.kind} has no gradient here", hint="use --backend numpy")
    return _KERNELS[n.kind](n, at, *operands)


def _lrn(n: Call, at: Piece, x: Tensor) -> Tensor:
    """An even window reaches further ahead in ONNX, and further back in PyTorch."""
    constants = n.get("alpha", 1e-4), n.get("beta", 0.75), n.get("bias", 1.0)
    return F.local_response_norm(x.flip(1), n["size"], *constants).flip(1)


def _softmax(n: Call, at: Piece, x: Tensor) -> Tensor:
    """Softmax, LogSoftmax and Hardmax. Before opset 13 they run over all the dimensions from `axis` on."""
    if n.opset < 13:
        rows, axis = x.flatten(n.get("axis", 1)), -1
    else:
        rows, axis = x, n.get("axis", -1)
    if n.kind == "Hardmax":
        y = (0 * rows.sign()).scatter(axis, rows.argmax(axis, keepdim=True), 1)  # its gradient is zero
    else:
        y = rows.softmax(axis) if n.kind == "Softmax" else rows.log_softmax(axis)
    return y.reshape(x.shape)


def _rotary(n: Call, at: Piece, x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None = None) -> Tensor:
    heads = x.transpose(1, 2) if x.ndim == 4 else x.unflatten(-1, (n["num_heads"], -1))
    width = n.get("rotary_embedding_dim") or heads.shape[-1]
    cos, sin = ((wave if positions is None else wave[positions])[:, :, None, : width // 2] for wave in (cos, sin))
    pairs, axis = ((-1, 2), -1) if n.get("interleaved") else ((2, -1), -2)
    a, b = heads[..., :width].unflatten(-1, pairs).unbind(axis)
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], axis).flatten(-2)
    y = torch.cat([turned, heads[..., width:]], -1)
    return y.transpose(1, 2) if x.ndim == 4 else y.flatten(-2)


def _tile(n: Call, at: Piece, x: Tensor, repeats: Tensor) -> Tensor:
    return x.repeat(repeats.tolist())


_KERNELS: dict[str, Callable[..., Tensor]] = {
    "Hardmax": _softmax,
    "LogSoftmax": _softmax,
    "LRN": _lrn,
    "RotaryEmbedding": _rotary,
    "Softmax": _softmax,
    "Tile": _tile,
}
