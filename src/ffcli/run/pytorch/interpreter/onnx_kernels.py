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


def _einsum(n: Call, at: Piece, *operands: Tensor) -> Tensor:
    return torch.einsum(n["equation"], *operands)


def _gather_nd(n: Call, at: Piece, x: Tensor, indices: Tensor) -> Tensor:
    leading = enumerate(x.shape[: n.get("batch_dims", 0)])
    batch = [torch.arange(size).reshape(-1, *[1] * (indices.ndim - 2 - axis)) for axis, size in leading]
    return x[(*batch, *indices.unbind(-1))]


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


def _upsample(n: Call, at: Piece, x: Tensor, scales: Tensor | None = None) -> Tensor:
    """Upsample, and Resize in opset 10. Output position i reads the input at i / scale."""
    for axis, scale in enumerate(n["scales"] if scales is None else scales.tolist()):
        last = x.shape[axis] - 1
        source = (torch.arange(at.output.size[axis], dtype=torch.float32) / scale).clamp(max=last)
        if n.get("mode", "nearest") == "nearest":
            x = x.index_select(axis, (source.ceil() if scale < 1 else source.floor()).long())
        else:
            below = source.floor().long()
            fraction = (source - below).to(x.dtype).reshape(-1, *[1] * (x.ndim - 1 - axis))
            x = x.index_select(axis, below).lerp(x.index_select(axis, (below + 1).clamp(max=last)), fraction)
    return x


def _resize(n: Call, at: Piece, x: Tensor, *rest: Tensor | None) -> Tensor:
    """Only the settings that `interpolate` has, which are those that PyTorch exports."""
    if n.opset < 11:
        return _upsample(n, at, x, *rest)
    mode, size = n.get("mode", "nearest"), at.output.size
    grid = n.get("coordinate_transformation_mode", "half_pixel")
    scales = rest[1].tolist() if len(rest) > 1 and rest[1] is not None else ()
    exact = all(scale * old == new for scale, old, new in zip(scales, x.shape, size, strict=False))
    unusual = any(n.get(name) for name in ("antialias", "exclude_outside", "axes"))
    if exact and not unusual and 3 <= x.ndim <= 5 and size[:2] == x.shape[:2]:
        if (mode, grid, n.get("nearest_mode")) == ("nearest", "asymmetric", "floor"):
            return F.interpolate(x, size[2:], mode="nearest")
        known = mode == "linear" or (mode, x.ndim, n.get("cubic_coeff_a", -0.75)) == ("cubic", 4, -0.75)
        if known and (grid in ("half_pixel", "align_corners") or (grid == "pytorch_half_pixel" and 1 not in size[2:])):
            name = ("", "bi", "tri")[x.ndim - 3] + mode
            return F.interpolate(x, size[2:], mode=name, align_corners=grid == "align_corners")
    raise CannotRun("the ONNX operator Resize has no gradient here with these attributes", hint="use --backend numpy")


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
    "Einsum": _einsum,
    "GatherND": _gather_nd,
    "Hardmax": _softmax,
    "LogSoftmax": _softmax,
    "LRN": _lrn,
    "Resize": _resize,
    "RotaryEmbedding": _rotary,
    "Softmax": _softmax,
    "Tile": _tile,
    "Upsample": _upsample,
}
