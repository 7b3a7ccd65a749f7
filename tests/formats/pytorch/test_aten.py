"""Each rule against PyTorch: exported at one size with the others symbolic, and run in NumPy at another."""

import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
F = torch.nn.functional
pytest.importorskip("torch.ao.quantization.fx._decomposed")  # which declares the quantized operators

import ffcli  # noqa: E402
from tests.formats.pytorch.oracle import Function, assert_same_outputs, dynamic_axes  # noqa: E402

INF = float("inf")


def arithmetic(x):
    n, y = (x * 4).long(), x.flip(1)
    return [
        *(x + 2, 2 - x, x - y, torch.add(x, y, alpha=3), torch.sub(x, 1, alpha=2), torch.rsub(x, y, alpha=2)),
        *(x * y, 3 / x, x**2, 2**x, n / 2, n * 0.5, n + x, n**2, x % 0.7, n % -3, x.fmod(0.7), n.fmod(3), -n),
        *(n // 3, n // -3, x // 0.3, torch.div(n, 3, rounding_mode="trunc"), torch.div(x, y, rounding_mode="trunc")),
        *(x / x.shape[1], x * x.shape[1] ** -0.5, n + x.shape[0], torch.max(x, y), x.minimum(y), x.atan2(y)),
        *(x.clamp(-1, 0.5), x.clamp(max=y), x.clamp_min(0), x.clamp_max(0), n.clamp(0, x.shape[1] - 5), x.hypot(y)),
        *(x.lerp(y, 0.3), x.addcmul(y, y, value=2), x.addcdiv(y, y.exp()), x.logaddexp(y), x.xlogy(y.abs())),
        *(x.round(decimals=1), x.trunc(), x.frac(), x.floor(), x.ceil(), n.floor(), x.sign(), n.abs(), x.double() + x),
    ]


def functions(x):
    unit, positive = x.tanh() * 0.9, x.abs() + 1.1
    names = "exp expm1 exp2 sin cos sinh cosh atan asinh erf erfc square sigmoid sinc deg2rad rad2deg"
    return [
        *(getattr(x, name)() for name in names.split()),
        *(getattr(unit, name)() for name in ("asin", "acos", "atanh", "tan", "log1p")),
        *(getattr(positive, name)() for name in ("log", "log2", "log10", "sqrt", "rsqrt", "reciprocal", "acosh")),
        *(x.sigmoid().logit(0.2), x.log().nan_to_num(1.0), x.log().isnan(), (1 / x.relu()).isinf(), x.log().isfinite()),
    ]


def activations(x):
    names = "relu relu6 gelu silu mish selu elu celu hardswish hardsigmoid hardtanh softsign softplus logsigmoid glu"
    x = x * 3
    return [
        *(getattr(F, name)(x) for name in [*names.split(), "tanhshrink", "hardshrink", "softshrink", "rrelu"]),
        *(F.gelu(x, approximate="tanh"), F.elu(x, 0.3), F.celu(x, 2), F.softplus(x, 2, 3), F.leaky_relu(x, 0.2)),
        *(F.threshold(x, 0.5, -1), F.prelu(x.mT, x[0, 0]), x.softmax(1), x.log_softmax(-1), F.softmin(x, 0)),
        *(F.dropout(x, 0.5, False), F.dropout1d(x, 0.5, False), F.alpha_dropout(x), F.relu(x + 1, inplace=True)),
    ]


def logic(x):
    a, b, n = x > 0, x.flip(0) <= 0.5, (x * 9).int()
    return [
        *(a & b, a | b, a ^ b, ~a, a + b, a * b, a.logical_xor(x), x.logical_not(), n == 1, n != x, n < 0.5, n >= 2),
        *(n & 5, n | n.flip(1), n ^ 3, ~n, n << 2, n >> 1, a.float(), x.bool(), a.any(), a.all(1), x.any(-1, True)),
        *(x.where(a, 0.0), torch.where(a, 1, n), torch.where(a, 1.0, -INF), x.masked_fill(b, x.max()), a.sum(1)),
        *(torch.isin(n, n[0, 0]), x.isclose(x.round(), atol=0.2), x.to(torch.int16), x.type_as(n), a.max(1)[1]),
    ]


def creation(x):
    batch, seq, _ = x.shape
    return [
        *(torch.zeros(batch, 2), torch.ones_like(x), x.new_full((seq,), 2.5), torch.full((2,), seq), x.new_ones(2)),
        *(torch.arange(seq), torch.arange(1, seq, 2.0), torch.arange(0, 1, 0.3), torch.arange(seq, 0, -1) / seq),
        *(torch.linspace(0, 1, seq), torch.logspace(0, 1, 3), torch.eye(seq, 3), torch.tensor([1, 2]) * 2),
        *(torch.hann_window(6), torch.hamming_window(5, False), torch.ones(seq, seq, dtype=torch.bool).triu(1)),
        torch.arange(0, batch * seq, seq),
    ]


def movement(x):
    batch, seq, _ = x.shape
    image = x.view(batch, 1, seq, 8)
    return [
        *(x.flatten(1), x.unflatten(-1, (2, -1)), x[None].squeeze(), x.permute(2, 0, 1), x.movedim(0, -1), x[0].t()),
        *(x[:, -1], x[..., 3], x[:, 1:-1], x[:, ::2, -3:], x.narrow(2, -3, 2), *x.split(3, -1), *x.chunk(3, 2)),
        *(*x.split([1, seq - 1], 1), *x.unbind(2)[:2], *x.tensor_split(3, 2), *x.tensor_split([2], 1)),
        *(torch.cat([x, x.long(), torch.empty(0)], 1), torch.stack([x, -x], 2), torch.hstack([x, x])),
        *(torch.vstack([x[0, 0], x[0, 1]]), x[:, :1].expand(2, -1, 5, -1), x.repeat(2, 1, 3, 2), x.tile(2)),
        *(x.repeat_interleave(2, 1), x.roll((2, -3), (1, 2)), x.roll(5), x.flip(0, 2), x.rot90(3, (1, 2)), x.tril(-1)),
        *(F.pad(x, (1, -2, 0, 3), value=2), *(F.pad(x, (2, 1), mode) for mode in ("reflect", "replicate", "circular"))),
        *(F.pixel_shuffle(x.mT[..., None], 2), F.pixel_unshuffle(image[:, :, :4], 2), F.channel_shuffle(x.mT, 2)),
        *(x.unfold(1, 3, 2), x[:, :5].diagonal(1, 1, 2), x.diag_embed(-1), x[0, 0].diag(), x[0, :4].trace()),
        *(x.as_strided((batch, 3, 4), (seq * 8, 2, 1)), *torch.meshgrid(x[0, 0], x[0, :, 0], indexing="xy")),
    ]


def indexing(x):
    batch = x.shape[0]
    order, rows = x.argsort(-1), x[..., 0].argmax(1)
    picks = order[0, 0, :3]
    return [
        *(x[:, rows], x[torch.arange(batch), rows], x[:, rows, order[:, 0, 0]], x[[0, 1], :, picks[:2, None]]),
        *(x[x > 0], x[x[..., 0] > 0], x.masked_select(x[0] < 0), x.relu().nonzero(), *torch.where(x[0] > 1)),
        *(x.index_select(2, picks), x.gather(2, order[:, :2]), x.take(picks), x.take_along_dim(order[:1], 2)),
        *(x.scatter(2, order[..., :3], -x), x.scatter(2, order[..., :3], 7), x.scatter_add(2, order // 2, x)),
        *(x.scatter_reduce(2, order // 3, x, how, include_self=False) for how in ("sum", "mean", "prod", "amax")),
        *(
            x.index_add(2, picks // 2, x[..., :3], alpha=2),
            x.index_copy(2, picks, x[..., :3]),
            x.index_fill(2, picks, 1),
        ),
        *(x.masked_scatter(x > 0, x.exp()), F.one_hot(order, 8), torch.histc(order.float(), 8, 0, 7)),
        *(torch.bucketize(x, x[0, 0].sort()[0]), torch.searchsorted(x.sort()[0], x, right=True)),
        *(
            F.embedding(order, x[0].mT),
            F.embedding_bag(order[0], x[0].mT),
            F.embedding_bag(order[0], x[0].mT, mode="max"),
        ),
        F.embedding_bag(order[0, 0], x[0].mT, torch.tensor([0, 3, 3]), mode="sum", per_sample_weights=x[0, 0]),
    ]


def writes(x):
    y = x.clone()
    first, (left, right) = y[:, 0], y.chunk(2, -1)
    before = y.sum()
    y[:, 1:3] *= 2
    right.sigmoid_()
    y[:, -1, ::2] = 5
    y.transpose(1, 2)[:, 1].zero_()
    y.view(-1)[3] = x[0, 0, 0]
    y.mT.reshape(x.shape[0], -1).add_(100)  # a copy, which changes nothing
    y.mT.contiguous().mul_(100)
    y.to(torch.float32).flatten(1)[:, 7].neg_()
    y[y < -1] = 0.5
    y[y[..., 0] > 0] = x[0, 0]
    y[:, [0, 2], [1, 3]] = x[:, 0, :2]
    y[..., [6, 7]] += 1
    y.detach()[0, :4, :4].diagonal().fill_(9)
    first.masked_fill_(first > 1, -2).clamp_(min=-1)
    y.index_put_((torch.tensor([0, 0]),), x[1], accumulate=True)
    positions = torch.zeros(x.shape[1], 8)
    positions[:, 0::2], positions[:, 1::2] = x[0, :, :4].sin(), x[0, :, :4].cos()
    y += positions
    mask = x > 0
    mask &= y > 0
    return [y, first, left, right, before, mask, y[0].unsqueeze_(0)]


def reductions(x):
    return [
        *(x.sum(), x.sum((0, 2), True), x.mean(1), x.prod(-1), x.amax((1, 2)), x.min(), *x.max(1), *x.min(-1, True)),
        *(x.argmax(), x.argmin(1, True), *x.aminmax(dim=1), x.cumsum(1), x.cumprod(2), x.logsumexp(1), x.diff(2, 2)),
        *(
            x.var(),
            x.var(1),
            x.std(-1, correction=0, keepdim=True),
            x.var(1, False),
            *torch.var_mean(x, 2),
            x.std(False),
        ),
        *(x.norm(), x.norm(1, -1), x.norm(INF, 1), x.norm(3, 0, True), torch.linalg.norm(x, dim=1), F.normalize(x)),
        *(F.cosine_similarity(x, x[:1], -1), F.pairwise_distance(x, -x), torch.cdist(x, x[:, :2] + 1), x.nansum()),
        *(*x.sort(1, True), *x.topk(3), *x.topk(2, 1, False), *x.kthvalue(2), *x.median(1), x.relu().count_nonzero(1)),
    ]


def products(x):
    w, v = x[0, :4], x[0, 0]
    q = x.unflatten(-1, (4, 2)).transpose(1, 2)
    triangle = w[:, :4] / 9 + torch.eye(4)
    return [
        *(F.linear(x, w, v[:4]), F.linear(x, v), x @ x.mT, x.bmm(x.mT), w.mv(v), v.dot(v), v.outer(v), w.inner(w)),
        *(
            torch.addmm(v[:4], x[0], w.T, beta=2, alpha=3),
            torch.baddbmm(v[:1], x, x.mT),
            torch.tensordot(x, w, ([2], [1])),
        ),
        *(torch.einsum("bsd,btd->bst", x, x), torch.einsum("...i,ji", x, w), torch.einsum("ii", w[:, :4]), v.kron(w)),
        *(F.bilinear(x, x[..., :4], w.T.expand(3, 8, 4)), torch.linalg.cross(x[..., :3], x[..., 3:6])),
        *(torch.linalg.solve_triangular(triangle, x[:, :4, :4], upper=side, left=side) for side in (False, True)),
        F.scaled_dot_product_attention(q, q, q, is_causal=True, scale=0.3),
        F.scaled_dot_product_attention(q, q[:, :2], q[:, :2], x[0, :, 0] > x[0, :, :1] - 1, enable_gqa=True),
        F.scaled_dot_product_attention(x[0], w, w, x[0, :, :4]),
    ]


def norms(x):
    v, channels = x[0, 0], x.mT
    return [
        *(F.layer_norm(x, (8,)), F.layer_norm(x, (8,), v), F.layer_norm(x, (8,), None, v), F.rms_norm(x, (8,), v)),
        *(
            F.group_norm(channels, 2, v),
            F.instance_norm(channels, weight=v, bias=v),
            F.local_response_norm(channels, 3),
        ),
        *(F.batch_norm(channels, v, v.exp(), v, v), F.batch_norm(channels, None, None, training=True)),
        torch._weight_norm(x[0], x[0, :, :1]),
    ]


def windows(x):
    image, kernel = x[:, None].repeat(1, 4, 1, 1).cumsum(1), x[:2, :3, :4].reshape(2, 2, 3, 2)
    return [
        *(F.conv2d(image, kernel, x[0, 0, :2], 2, 1, groups=2), F.conv2d(image[0, :2], kernel, padding="same")),
        *(
            F.conv1d(image[:, :2, 0], kernel[..., 0], dilation=2),
            F.conv_transpose2d(image[:, :2], kernel, None, 2, 1, 1),
        ),
        *(
            F.max_pool2d(image, 3, 2, 1),
            F.max_pool1d(x, 2),
            F.avg_pool2d(image, 2, ceil_mode=True),
            F.avg_pool1d(x, 3, 1),
        ),
        *(F.avg_pool2d(image, 2, divisor_override=3), F.lp_pool2d(image, 2, 2), F.adaptive_avg_pool2d(image, 1)),
        *(F.adaptive_avg_pool2d(image, (3, 5)), F.adaptive_avg_pool1d(x, 4), F.adaptive_max_pool1d(x, 3)),
        *(F.unfold(image, (2, 3), 1, 1, 2), F.fold(x[:, :4], (3, 5), 2), F.fold(x[:, :4], (3, 7), 2, 1, 1, 2)),
    ]


def resampling(x):
    image, grid = x[:, None], x.unflatten(-1, (4, 2))
    modes = ("nearest", "nearest-exact", "bilinear", "bicubic", "area")
    return [
        *(F.interpolate(image, (7, 5), mode=mode) for mode in modes),
        *(F.interpolate(image, scale_factor=scale, mode=mode) for mode in modes[:3] for scale in (2, 0.75)),
        *(F.interpolate(image, (5, 11), mode=mode, align_corners=True) for mode in modes[2:4]),
        *(F.interpolate(image, (4, 11), mode=mode, antialias=True) for mode in modes[2:4]),
        *(F.interpolate(x, 5, mode="linear"), F.interpolate(image[None], scale_factor=1.5, mode="trilinear")),
        *(
            F.grid_sample(image, grid, "bilinear", edge, side)
            for edge in ("zeros", "reflection")
            for side in (False, True)
        ),
        F.grid_sample(image, grid, "nearest", "border", False),
        F.affine_grid(x[:2, :2, :3], (2, 1, 3, 4), False),
    ]


def spectra(x):
    z = torch.view_as_complex(x.unflatten(-1, (4, 2)))
    return [
        *(
            torch.view_as_real(z * torch.polar(x[..., :4], x[..., 4:])),
            z.abs(),
            z.angle(),
            z.conj() * 2j,
            z.real + z.imag,
        ),
        *(torch.fft.fft(x, 5), torch.fft.ifft(z, dim=1, norm="ortho"), torch.fft.rfft(x, norm="forward")),
        *(torch.fft.irfft(z), torch.fft.irfft(z, 7), torch.fft.fft2(x).real, torch.fft.fftshift(x, 2)),
        torch.fft.irfft2(torch.fft.rfft2(x), x.shape[1:]),
        torch.stft(x.flatten(1), 8, 3, 6, torch.hann_window(6), return_complex=True),
    ]


def losses(x):
    y, labels = x.flip(1), x.argmax(-1).roll(1, 1)
    scores, weights = x.mT, x[0, 0].abs()
    return [
        *(
            F.mse_loss(x, y),
            F.l1_loss(x, y, reduction="sum"),
            F.smooth_l1_loss(x, y, beta=0.5),
            F.huber_loss(x, y, delta=2),
        ),
        *(
            F.cross_entropy(scores, labels, weights, ignore_index=3),
            F.cross_entropy(x[0], labels[0], label_smoothing=0.1),
        ),
        *(F.cross_entropy(scores, y.mT.softmax(1)), F.nll_loss(x[0], labels[0], reduction="none")),
        *(F.binary_cross_entropy(x.sigmoid(), y.sigmoid()), F.kl_div(x, y.softmax(-1), reduction="sum")),
        F.binary_cross_entropy_with_logits(x, y.sigmoid(), pos_weight=weights),
    ]


def rarities(x):
    image, gaps, v = x[:, None, :7], x.log(), x[0, 0]
    pooled, places = F.max_pool2d(image, 2, return_indices=True)
    codes = torch.ops.quantized_decomposed.quantize_per_tensor(x, 0.1, 3, -20, 20, torch.int8)
    scales, zeros = v.abs() + 0.1, v.int()
    z, kept = torch.complex(x, -x), x.to(torch.float32, copy=True)
    z.imag.add_(kept.mul_(2))
    return [
        *(F.max_unpool2d(pooled, places, 2), *F.max_pool2d(image, 3, 2, 1, ceil_mode=True, return_indices=True)),
        *(gaps.fmax(x), x.fmin(gaps), gaps.nanmean(), x.signbit(), x.copysign(-v), x.relu().heaviside(v), x.ldexp(v)),
        *(x.cummax(1)[0], x.cummin(-1)[0], x.logcumsumexp(1), torch.linalg.matrix_norm(x), torch.addr(v, v, v, beta=2)),
        *(torch.column_stack([v, v]), torch.dstack([x[0], x[1]]), torch.block_diag(x[0, :2], v), z, x * 1),
        *(torch.triu_indices(3, 4, 1), torch.tril_indices(4, 3), codes),
        torch.ops.quantized_decomposed.dequantize_per_channel(codes, scales, zeros, 2, -20, 20, torch.int8),
        torch.ops.quantized_decomposed.quantize_per_channel(x, scales, zeros, 2, -20, 20, torch.int8),
    ]


def statistics(x):
    y, rows, sign = x.flip(1), x[:, 0], x[:, 1, 0].sign()
    return [
        *(x.quantile(0.3), x.quantile(0.5, -1, True), x.log().quantile(x[0, 0, :2].sigmoid(), 2), x.dist(y, 3)),
        *(x.arcsinh(), x.mH, torch.linalg.diagonal(x[:, :7], offset=1), *x.dsplit(2), *x.hsplit([2])),
        *(torch.fft.fftfreq(x.shape[1], 0.5), torch.fft.rfftfreq(x.shape[1]), torch.fft.fftfreq(6)),
        *(torch.linalg.multi_dot([x[0], x[1].T, y[0]]), torch.cross(x[..., :3], y[..., :3], dim=-1)),
        F.margin_ranking_loss(rows[:, 0], rows[:, 1], sign, margin=0.2),
        F.cosine_embedding_loss(rows, x[:, 2], sign, margin=-0.3, reduction="none"),
        F.triplet_margin_loss(rows, x[:, 2], x[:, 3], swap=True),
    ]


QUICK = [arithmetic, writes]
SLOW = [functions, activations, logic, creation, movement, indexing, reductions, products, norms, windows, resampling]
SLOW += [spectra, losses, rarities, statistics]


def exported(function, dynamic=True):
    """The program, and inputs of other sizes than it was traced at, but for any that PyTorch had to fix."""
    torch.manual_seed(0)
    example, other = (torch.randn(3, 12, 8),), (torch.randn(4, 15, 8),)
    shapes = dynamic_axes(example, other) if dynamic else None
    program = torch.export.export(Function(function), example, dynamic_shapes=shapes)
    (traced,) = (node.meta["val"].shape for node in program.graph.nodes if node.name == "x")
    shape = [old if str(old).isdigit() else new for old, new in zip(traced, other[0].shape, strict=True)]
    return program, (torch.randn(*map(int, shape)),)


@pytest.mark.parametrize("function", [*QUICK, *(pytest.param(each, marks=pytest.mark.slow) for each in SLOW)])
def test_operators_compute_what_pytorch_does(function):
    program, inputs = exported(function)
    assert_same_outputs(ffcli.load(program, strict=True), function, inputs)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("function", [writes, norms])
def test_so_do_their_decompositions_into_core_aten(function):
    program, inputs = exported(function, dynamic=False)
    assert_same_outputs(ffcli.load(program.run_decompositions(), strict=True), function, inputs)
