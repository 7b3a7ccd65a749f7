"""Losses, for modules that return theirs."""

from __future__ import annotations

from ffcli.formats.pytorch.aten.elementwise import xlogy
from ffcli.formats.pytorch.aten.reduction import cosine_similarity, distance
from ffcli.formats.pytorch.aten.table import aten
from ffcli.formats.pytorch.lowering import Lowering, Unsupported
from ffcli.ir.dtype import is_float
from ffcli.ir.tensor import Tensor

_NONE, _MEAN = 0, 1


def _reduced(c: Lowering, losses: Tensor, reduction: int, weight: Tensor | None = None) -> Tensor:
    losses = losses if weight is None else c.mul(losses, c.cast(weight))
    if reduction == _NONE:
        return losses
    return c.reduce("mean" if reduction == _MEAN else "sum", losses, list(range(len(losses.shape))))


@aten("mse_loss l1_loss")
def distance_loss(c: Lowering, x: Tensor, target: Tensor, reduction: int = _MEAN) -> Tensor:
    error = c.sub(c.cast(x), c.cast(target))
    return _reduced(c, c.op("abs", error) if c.name == "l1_loss" else c.binary("pow", error, 2), reduction)


@aten("huber_loss smooth_l1_loss")
def huber_loss(c: Lowering, x: Tensor, target: Tensor, reduction: int = _MEAN, delta: float = 1.0) -> Tensor:
    error = c.op("abs", c.sub(c.cast(x), c.cast(target)))
    if delta == 0:
        return _reduced(c, error, reduction)
    near = c.op("clip", error, max=delta)
    losses = c.mul(near, c.sub(error, c.div(near, 2)))
    return _reduced(c, losses if c.name == "huber_loss" else c.div(losses, delta), reduction)


@aten("binary_cross_entropy")
def binary_cross_entropy(
    c: Lowering, x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = _MEAN
) -> Tensor:
    yes, no = (c.op("clip", c.op("log", p), min=-100) for p in (x, c.sub(1, x)))
    return _reduced(c, c.sub(c.mul(c.sub(target, 1), no), c.mul(target, yes)), reduction, weight)


@aten("binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    c: Lowering,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    positive_weight: Tensor | None = None,
    reduction: int = _MEAN,
) -> Tensor:
    x, target = c.cast(x), c.cast(target)
    positives = target if positive_weight is None else c.mul(target, c.cast(positive_weight))
    missed, false_alarms = c.op("softplus", c.op("neg", x)), c.op("softplus", x)
    return _reduced(c, c.add(c.mul(positives, missed), c.mul(c.sub(1, target), false_alarms)), reduction, weight)


@aten("kl_div")
def kl_div(c: Lowering, x: Tensor, target: Tensor, reduction: int = _MEAN, log_target: bool = False) -> Tensor:
    if log_target:
        return _reduced(c, c.mul(c.op("exp", target), c.sub(target, x)), reduction)
    return _reduced(c, c.sub(xlogy(c, target, target), c.mul(target, x)), reduction)


@aten("nll_loss nll_loss_nd nll_loss2d nll_loss_forward nll_loss2d_forward")
def nll_loss(
    c: Lowering,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
    ignored: int = -100,
    smoothing: float = 0.0,
) -> Tensor:
    axis = min(1, len(x.shape) - 1)
    skipped = c.binary("equal", target, ignored)
    classes = c.where(skipped, 0, target, target.dtype)
    shares = c.where(skipped, 0, 1 if weight is None else c.op("take", weight, classes))
    picked = c.squeeze(c.op("gather", x, c.unsqueeze(classes, axis), axis=axis), axis)
    if smoothing:
        if weight is not None:
            raise Unsupported("it has both class weights and label smoothing")
        picked = c.add(c.mul(picked, 1 - smoothing), c.mul(c.reduce("mean", x, [axis]), smoothing))
    losses = c.where(skipped, 0, c.op("neg", c.mul(picked, shares)))
    if reduction != _MEAN:
        return _reduced(c, losses, reduction)
    every = list(range(len(losses.shape)))
    return c.div(c.reduce("sum", losses, every), c.reduce("sum", shares, every))


@aten("cross_entropy_loss")
def cross_entropy(
    c: Lowering,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
    ignored: int = -100,
    smoothing: float = 0.0,
) -> Tensor:
    axis = min(1, len(x.shape) - 1)
    logs = c.op("log_softmax", c.cast(x), axis=axis)
    if not is_float(target.dtype):
        return nll_loss(c, logs, target, weight, reduction, ignored, smoothing)
    if weight is not None:
        logs = c.mul(logs, c.unsqueeze(weight, *range(1, len(x.shape) - axis)))
    shares = c.mul(c.cast(target), 1 - smoothing)
    shares = c.add(shares, c.div(smoothing, x.shape[axis])) if smoothing else shares
    return _reduced(c, c.op("neg", c.reduce("sum", c.mul(logs, shares), [axis])), reduction)


@aten("margin_ranking_loss")
def margin_ranking_loss(
    c: Lowering, a: Tensor, b: Tensor, sign: Tensor, margin: float = 0.0, reduction: int = _MEAN
) -> Tensor:
    return _reduced(c, c.op("relu", c.add(c.mul(c.cast(sign), c.sub(b, a)), margin)), reduction)


@aten("cosine_embedding_loss")
def cosine_embedding_loss(
    c: Lowering, a: Tensor, b: Tensor, sign: Tensor, margin: float = 0.0, reduction: int = _MEAN
) -> Tensor:
    cosine = cosine_similarity(c, a, b, -1)
    losses = c.where(c.binary("equal", sign, 1), c.sub(1, cosine), c.op("relu", c.sub(cosine, margin)))
    return _reduced(c, losses, reduction)


@aten("triplet_margin_loss")
def triplet_margin_loss(
    c: Lowering,
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    order: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    reduction: int = _MEAN,
) -> Tensor:
    near, far = (distance(c, anchor, other, order, eps) for other in (positive, negative))
    if swap:
        far = c.op("min", far, distance(c, positive, negative, order, eps))
    return _reduced(c, c.op("relu", c.add(c.sub(near, far), margin)), reduction)
