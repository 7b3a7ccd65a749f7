"""For each built-in rule, graphs that it applies to. Each takes a builder and an input of shape [n, s, 8]."""

import math

from ffcli.rewrite.decompose import decompose_ops
from tests.rewrite import recognition_samples

INF = math.inf


def item(b, x, position, *sizes, **attributes):
    parts = b.onnx(x, *sizes, type="SplitToSequence", opset=18, attributes={"axis": -1, **attributes})
    return b.onnx(parts, number(b, position, "int64"), type="SequenceAt", opset=18)


def number(b, value, dtype="float32"):
    return b.constant(value=value, dtype=dtype)


def weight(b, *shape):
    return b.weight(shape=shape)


def heads(b, x, count):
    return b.transpose(b.reshape(b.linear(x, 2 * count), [*x.shape[:2], count, 2]), [0, 2, 1, 3])


def repeated(b, x, times):
    n, own, s, d = x.shape
    return b.reshape(b.broadcast(b.unsqueeze(x, [2]), [n, own, times, s, d]), [n, own * times, s, d])


def visible(b, x):
    return b.input(shape=[x.shape[0], 1, x.shape[1], x.shape[1]], dtype="bool")


def newer_export(b, x):
    """Scales on both sides, repeated key heads, a flattened transpose, a mask and a guard against NaN."""
    n, s, _ = x.shape
    query, key, value = heads(b, x, 4), repeated(b, heads(b, x, 2), 2), repeated(b, heads(b, x, 2), 2)
    keys = b.reshape(b.transpose(b.reshape(key, [-1, s, 2]), [0, 2, 1]), [n, 4, 2, s])
    root = b.sqrt(number(b, 0.5**0.5))
    bias = b.where(visible(b, x), number(b, 0), number(b, -INF))
    p = b.softmax(b.add(b.matmul(b.mul(query, root), b.mul(keys, root)), bias), axis=3)
    return b.matmul(b.where(b.isnan(p), number(b, 0), p), b.identity(value))


def eager_export(b, x, masked):
    query, key, value = (heads(b, x, 2) for _ in range(3))
    scores = masked(b.matmul(query, b.transpose(key, [0, 1, 3, 2])))
    return b.matmul(b.dropout(b.softmax(scores), 0.1), value)


def layer_norm_export(b, x):
    centered = b.sub(x, b.reduce_mean(x, [-1], True))
    variance = b.reduce_mean(b.pow(centered, number(b, 2)), [-1], True)
    return b.add(b.mul(weight(b, 8), b.div(centered, b.sqrt(b.add(variance, number(b, 0.01))))), weight(b, 8))


def rms_norm_export(b, x):
    wide = b.cast(b.cast(x, "bfloat16"), "float32")
    root = b.sqrt(b.scalar_add(b.reduce_mean(b.scalar_pow(wide, 2), [2], True), 0.01))
    return b.mul(b.weight(shape=[8], dtype="bfloat16"), b.cast(b.mul(wide, b.div(number(b, 1), root)), "bfloat16"))


def narrow(b, x, function):
    return b.cast(function(b.cast(b.cast(x, "float16"), "float32")), "float16")


def flattened(b, x, layer, shape):
    return b.reshape(layer(b.reshape(x, [-1, 8])), [*x.shape[:2], *shape])


def gemm(b, *operands, **attributes):
    return b.onnx(*operands, type="Gemm", opset=13, attributes=attributes)


def image(b, x):
    return b.reshape(b.transpose(x, [0, 2, 1]), [x.shape[0], 8, x.shape[1], 1])


def routed(b, x):
    scores, indices = b.topk(b.softmax(b.linear(x, 4)), 2)
    return b.experts(x, indices, scores, experts=4, hidden_features=3)


def data_parallel(b, x):
    return b.combine(b.relu(b.repartition(x, 2, 2)), 2, 2)


def decomposed(body, keep=()):
    """The decomposition of a graph, for the rule that should find it again."""
    return body, lambda model: decompose_ops(model, keep=keep)


def after(function):
    return lambda b, x: b.exp(function(b, b.tanh(x)))


_LAYERS = [
    lambda b, x: b.linear(x, 3),
    lambda b, x: b.conv(image(b, x), 3, kernel=1, use_bias=False),
    lambda b, x: b.conv_transpose(image(b, x), 3, kernel=2),
]

SAMPLES = {
    "fuse-activation": [
        lambda b, x: [
            getattr(b, name)(layer(b, x)) for name in ("relu", "gelu", "silu", "sigmoid", "tanh") for layer in _LAYERS
        ]
    ],
    "merge-linears": [
        lambda b, x: [b.linear(x, 3), b.relu(b.linear(x, 5)), b.linear(x, 2), b.linear(x, 2, use_bias=False)],
        lambda b, x: b.mul(*(b.linear(x, 4, use_bias=False, activation="relu") for _ in range(2))),
    ],
    "split-linear": [lambda b, x: b.split(b.linear(x, 9, activation="tanh"), [2, 3, 4], axis=-1)],
    "merge-transposes": [
        lambda b, x: b.transpose(b.transpose(x, [1, 2, 0]), [0, -1, 1]),
        lambda b, x: b.transpose(b.transpose(x)),
        newer_export,
    ],
    "merge-reshapes": [lambda b, x: b.reshape(b.unsqueeze(b.flatten(x), [0]), [-1, 4])],
    "fold-constants": [
        lambda b, x: b.mul(x, b.cast(b.reduce_prod(b.slice(b.shape(x), [0], [0], [2])), "float32")),
        lambda b, x: [b.add(x, part) for part in b.split(b.sqrt(number(b, [4, 9])), [1, 1])],
    ],
    "drop-no-ops": [
        after(function)
        for function in (
            lambda b, x: b.identity(b.noop(b.concat([b.dropout(b.clip(x), 0)]))),
            lambda b, x: b.split(x, [8], axis=2)[0],
            lambda b, x: b.cast(x, "float32"),
            lambda b, x: b.cast(b.cast(x, "float64"), "float32"),
            lambda b, x: b.broadcast(b.reshape(x, x.shape), [1, 8]),
            lambda b, x: b.pad(x, [0, 0, 0], [0, 0, 0]),
            lambda b, x: b.scalar_pow(b.add(number(b, 0), b.div(b.scalar_mul(x, 1), number(b, 1))), 1),
            lambda b, x: b.slice(x, [1, 2], [0, None], [x.shape[1], 99]),
            lambda b, x: b.transpose(x, [0, 1, -1]),
            lambda b, x: b.where(number(b, False, "bool"), b.neg(x), x),
            lambda b, x: b.where(b.logical_and(b.less(x, b.neg(x)), number(b, True, "bool")), x, b.sin(x)),
            lambda b, x: b.where(b.logical_not(b.logical_not(b.less(x, b.neg(x)))), x, b.sin(x)),
        )
    ],
    "drop-unused-masks": [lambda b, x: b.onnx(x, type="Dropout", opset=10, outputs=[0, 1])[0]],
    "slice-sequences": [
        lambda b, x: item(b, x, 1, number(b, 3, "int64")),
        lambda b, x: item(b, x, -1, number(b, 3, "int64")),
        lambda b, x: item(b, x, 1, b.constant(value=[2, 6], dtype="int64")),
        lambda b, x: item(b, x, -2, keepdims=0),
    ],
    "inline-scalars": [
        lambda b, x: [getattr(b, name)(b.abs(x), number(b, 2.5)) for name in ("add", "sub", "mul", "div", "pow")]
    ],
    "recognize-attention": [
        newer_export,
        lambda b, x: eager_export(b, x, lambda s: b.add(b.div(s, number(b, 3)), weight(b, 2, 1, 1))),
        lambda b, x: eager_export(b, x, lambda s: b.scalar_mul(b.add(b.cast(visible(b, x), "float32"), s), 3)),
        lambda b, x: eager_export(b, x, lambda s: b.where(b.logical_not(visible(b, x)), number(b, -3e38), s)),
        decomposed(
            lambda b, x: b.attention(heads(b, x, 4), heads(b, x, 2), heads(b, x, 2), visible(b, x), causal=True),
            ["softmax"],
        ),
    ],
    "recognize-softmax": [decomposed(lambda b, x: b.softmax(x, 1)), lambda b, x: narrow(b, x, b.softmax)],
    "recognize-layer-norm": [
        layer_norm_export,
        decomposed(lambda b, x: b.layer_norm(x, [1, 2], 0.1)),
        lambda b, x: narrow(b, x, lambda wide: b.layer_norm(wide, affine=False)),
    ],
    "recognize-rms-norm": [rms_norm_export, decomposed(lambda b, x: b.rms_norm(x, eps=0.1))],
    "recognize-gelu": [decomposed(lambda b, x: [b.gelu(x), b.gelu(x, "tanh")])],
    "recognize-silu": [lambda b, x: b.mul(b.sigmoid(x), x), lambda b, x: b.div(x, b.scalar_add(b.exp(b.neg(x)), 1))],
    "recognize-linear": [
        decomposed(lambda b, x: b.linear(x, 3)),
        lambda b, x: b.add(weight(b, 8), b.matmul(x, weight(b, 8, 8))),
        lambda b, x: gemm(b, b.reshape(x, [-1, 8]), weight(b, 8, 3), weight(b, 3)),
        lambda b, x: gemm(
            b, weight(b, 8, 3), b.reshape(x, [-1, 8]), weight(b, 3, 1), transA=1, transB=1, alpha=2.0, beta=0.5
        ),
    ],
    "recognize-batch": [
        lambda b, x: [
            flattened(b, x, layer, shape)
            for layer in (lambda flat: b.linear(flat, 6), lambda flat: b.matmul(flat, weight(b, 8, 6)))
            for shape in ([6], [2, 3])
        ]
    ],
    "cancel-parallel": [
        lambda b, x: data_parallel(b, data_parallel(b, x)),
        after(lambda b, x: b.reduction(b.discard(b.partial(b.replicate(x, 3), 2), 3), 2)),
    ],
    "merge-parallel": [after(lambda b, x: b.combine(b.combine(b.relu(b.repartition(x, 2, 4)), 2, 2), 2, 2))],
    "move-parallel-down": [
        lambda b, x: b.mul(data_parallel(b, x), weight(b, 8)),
        lambda b, x: b.add(*(b.reduction(b.linear(b.repartition(x, 2, 2), 3), 2) for _ in range(2))),
    ],
    "move-parallel-up": [lambda b, x: data_parallel(b, b.linear(x, 4))],
    "partition-combine": [lambda b, x: b.softmax(b.add(b.linear(x, 4), weight(b, 4)), 1)],
    "replicate-combine": [lambda b, x: b.linear(x, 4, activation="relu")],
    "partition-reduce": [lambda b, x: b.reduce_mean(b.linear(x, 4), [2])],
    "replicate-reduce": [
        lambda b, x: b.multi_head_attention(x, x, x, 8, 2),
        lambda b, x: b.embedding(b.input(shape=x.shape[:2], dtype="int64"), 10, 4),
    ],
    "merge-slices": [
        lambda b, x: b.slice(b.slice(x, [0], [None], [None], [-1]), [2], [1], [-1]),
        lambda b, x: b.slice(b.slice(x, [2], [1], [7]), [2], [2], [9], [2]),
    ],
    "slices-to-split": [lambda b, x: [b.slice(x, [-1], *ends) for ends in ((-3, None), (None, 2), (2, 5), (1, 3))]],
    "merge-concats": [lambda b, x: b.concat([x, b.concat([b.relu(x), x], -1), b.slice(x, [2], [0], [0])], 2)],
    "keep-reduced-axes": [lambda b, x: b.unsqueeze(b.reduce_max(x, [1]), [1])],
    "drop-broadcasts": [
        lambda b, x: b.mul(x, b.broadcast(weight(b, 8), x.shape)),
        lambda b, x: b.broadcast(b.broadcast(x, [2, 1, 1, 1]), [3, 1, 1, 1, 1]),
    ],
    "fold-batch-norm": [
        lambda b, x: b.batch_norm(b.conv(image(b, x), 4, 1, groups=2), statistics="running", activation="relu"),
        lambda b, x: b.batch_norm(b.conv_transpose(image(b, x), 6, 2, groups=2, use_bias=False), statistics="running"),
        lambda b, x: b.batch_norm(b.linear(b.reshape(x, [-1, 8]), 3), statistics="running", affine=False),
    ],
    "fold-arithmetic": [
        lambda b, x: b.sub(b.div(b.conv(image(b, x), 4, 1, use_bias=False), weight(b, 4, 1, 1)), weight(b, 1)),
        lambda b, x: b.add(weight(b, 8, 1, 1), b.scalar_mul(b.batch_norm(image(b, x), statistics="running"), 3)),
        lambda b, x: b.scalar_sub(b.linear(b.mul(b.matmul(x, weight(b, 8, 3)), weight(b, 3)), 2), 0.5),
        lambda b, x: b.add(b.matmul(b.reshape(x, [-1, 8]), weight(b, 8, 3)), weight(b, 1, 3)),
    ],
    "fold-padding": [
        lambda b, x: b.conv(b.pad(image(b, x), [0, 0, 1, 2], [0, 0, 1, 0]), 2, 3, padding=1),
        lambda b, x: b.max_pool(b.pad(image(b, x), [0, 0, 1, 1], [0, 0, 0, 1], value=-INF), 2),
        lambda b, x: b.avg_pool(b.pad(image(b, x), [0, 0, 1, 1], [0, 0, 0, 1]), 2, count_include_pad=False),
    ],
    "decompose-triu": [lambda b, x: [b.triu(x, diagonal) for diagonal in (-1, 0, 2, x.shape[0])]],
    "decompose-tril": [lambda b, x: [b.tril(x, diagonal) for diagonal in (-1, 0, 2)]],
    "decompose-nan_to_num": [lambda b, x: b.nan_to_num(x, 0.5, 9, -7)],
    "decompose-linspace": [lambda b, x: b.linspace(-1, 3, x.shape[1])],
    "decompose-fake_quantize_per_tensor_affine": [lambda b, x: b.fake_quantize_per_tensor_affine(x, 0.1, 3, 0, 15)],
    "decompose-gelu": [lambda b, x: [b.gelu(x), b.gelu(x, "tanh")]],
    "decompose-onnx": [lambda b, x: b.onnx(x, type="LpNormalization", opset=13)],
    "decompose-experts": [routed],
    "decompose-silu": [lambda b, x: b.silu(x)],
    "decompose-softmax": [lambda b, x: b.softmax(x, 1)],
    "decompose-log_softmax": [lambda b, x: b.log_softmax(x, 0)],
    "decompose-linear": [lambda b, x: b.linear(b.linear(x, 3, activation="gelu"), 2, use_bias=False)],
    "decompose-layer_norm": [lambda b, x: [b.layer_norm(x), b.layer_norm(x, [2, 0], use_bias=False)]],
    "decompose-rms_norm": [lambda b, x: [b.rms_norm(x, [1]), b.rms_norm(x, affine=False)]],
    "decompose-batch_norm": [lambda b, x: [b.batch_norm(x, activation="relu"), b.batch_norm(x, statistics="running")]],
    "decompose-instance_norm": [lambda b, x: b.instance_norm(x, affine=True)],
    "decompose-group_norm": [lambda b, x: b.group_norm(image(b, x), 2)],
    "decompose-native_group_norm": [lambda b, x: b.native_group_norm(image(b, x), 4, affine=False)],
    "decompose-attention": [
        lambda b, x: b.attention(heads(b, x, 4), heads(b, x, 2), heads(b, x, 2), causal=True, window=2, dropout=0.1),
        lambda b, x: b.attention(heads(b, x, 2), heads(b, x, 1), heads(b, x, 1), visible(b, x), scale=0.3),
        lambda b, x: b.attention(*[b.transpose(x, [0, 2, 1])] * 3, weight(b, 8, 8)),
    ],
    "decompose-multi_head_attention": [
        lambda b, x: b.multi_head_attention(x, b.linear(x, 3), b.linear(x, 5), 6, 2, kdim=4, add_zero_attn=True),
        lambda b, x: b.multi_head_attention(x, x, x, 8, 4, use_bias=False),
    ],
    "decompose-rotary_embedding": [
        lambda b, x: [b.rotary_embedding(x), b.rotary_embedding(x, frequencies=[1, 0.5, 0.2, 0.1], magnitude=1.5)]
    ],
}
for rule, more in recognition_samples.SAMPLES.items():
    SAMPLES[rule] = [*SAMPLES.get(rule, ()), *more]
