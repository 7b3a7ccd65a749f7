"""More graphs for the rules that recognize, as transformers writes them. Each takes an input of shape [n, s, 8]."""

FREQUENCIES = [1.0, 0.3, 0.05, 0.001]
LOWEST = -3e38


def heads(b, x, count=2):
    return b.transpose(b.reshape(b.linear(x, 8 * count), [*x.shape[:2], count, 8]), [0, 2, 1, 3])


def features(b, x, start, end, step=1):
    return b.slice(x, axes=[-1], starts=[start], ends=[end], steps=[step])


def angles(b, x, start=0):
    positions = b.cast(b.arange(x.shape[1] + start, start), "float32")
    return b.mul(b.reshape(positions, [1, 1, -1, 1]), b.constant(value=FREQUENCIES))


def rotated(b, x, start=0):
    q, half = heads(b, x), angles(b, x, start)
    doubled = b.concat([half, half], axis=-1)
    turned = b.concat([b.neg(features(b, q, 4, None)), features(b, q, 0, 4)], axis=-1)
    return b.add(b.mul(q, b.scalar_mul(b.cos(doubled), 1.5)), b.mul(turned, b.scalar_mul(b.sin(doubled), 1.5)))


def rotated_by_neighbours(b, x):
    q, half = heads(b, x), angles(b, x)
    doubled = b.reshape(b.broadcast(b.unsqueeze(half, [-1]), [*half.shape, 2]), [*half.shape[:-1], 8])
    parts = [b.unsqueeze(part, [-1]) for part in (b.neg(features(b, q, 1, None, 2)), features(b, q, 0, None, 2))]
    return b.add(b.mul(q, b.cos(doubled)), b.mul(b.reshape(b.concat(parts, axis=-1), q.shape), b.sin(doubled)))


def rotated_half_by_half(b, x, neighbours):
    q, half = heads(b, x), angles(b, x)
    first, second = [features(b, q, i, None, 2) for i in (0, 1)] if neighbours else b.split(q, [4, 4], -1)
    cos, sin = b.cos(half), b.sin(half)
    return b.concat([b.sub(b.mul(first, cos), b.mul(second, sin)), b.add(b.mul(second, cos), b.mul(first, sin))], -1)


def band(b, x, window=None, shift=0):
    keys = b.arange(x.shape[1])
    queries = b.unsqueeze(b.add(keys, b.constant(value=shift, dtype="int64")), [1])
    causal = b.less_equal(keys, queries)
    if window is None:
        return causal
    return b.logical_and(causal, b.greater(keys, b.sub(queries, b.constant(value=window, dtype="int64"))))


def masked(b, x, mask):
    return b.attention(heads(b, x), heads(b, x), heads(b, x), mask)


def additive(b, visible):
    return b.where(visible, b.constant(value=0.0), b.constant(value=LOWEST))


def scores(b, x):
    return b.scalar_mul(b.matmul(heads(b, x), b.transpose(heads(b, x), [0, 1, 3, 2])), 0.7)


def capped(b, x):
    limited = b.scalar_mul(b.tanh(b.scalar_div(scores(b, x), 0.5)), 0.5)
    return b.matmul(b.softmax(b.add(limited, additive(b, band(b, x, 2)))), heads(b, x))


def with_sinks(b, x):
    n, s, _ = x.shape
    column = b.broadcast(b.reshape(b.weight([2]), [1, 2, 1, 1]), [n, 2, s, 1])
    joined = b.concat([b.add(scores(b, x), additive(b, band(b, x))), column], axis=-1)
    weights = b.softmax(b.sub(joined, b.reduce_max(joined, [-1], keepdims=True)))
    return b.matmul(features(b, weights, None, -1), heads(b, x))


def gemma_norm(b, x):
    scale = b.scalar_add(b.cast(b.weight([8], "bfloat16"), "float32"), 1)
    wide = b.cast(b.cast(x, "bfloat16"), "float32")
    return b.cast(b.mul(b.rms_norm(wide, affine=False), scale), "bfloat16")


def group_norm_export(b, x):
    image = b.transpose(x, [0, 2, 1])
    ones, zeros = (b.constant(value=[number] * 4) for number in (1.0, 0.0))
    y = b.instance_norm(b.reshape(image, [x.shape[0], 4, -1]), ones, zeros, affine=True)
    return b.add(b.mul(b.reshape(y, image.shape), b.weight([8, 1])), b.weight([8, 1]))


def routed(b, x):
    tokens = b.reshape(x, [-1, 8])
    scores, indices = b.topk(b.softmax(b.linear(tokens, 3), 1), 2)
    return tokens, indices, b.div(scores, b.reduce_sum(scores, [1], keepdims=True))


def swiglu(b, both):
    gate, up = b.split(both, [5, 5], -1)
    return b.mul(b.silu(gate), up)


def clamped_swiglu(b, both):
    gate, up = b.clip(features(b, both, 0, None, 2), max=0.5), b.clip(features(b, both, 1, None, 2), -0.5, 0.5)
    return b.mul(b.scalar_add(up, 1), b.mul(gate, b.sigmoid(b.scalar_mul(gate, 1.7))))


def grouped_experts(b, x, hidden=swiglu, bias=False, divisor=2):
    tokens, indices, scores = routed(b, x)
    ids, order = b.sort(b.reshape(indices, [-1]))
    number = b.cast(ids, "float32")
    inside = b.logical_and(b.greater_equal(number, b.constant(value=0.0)), b.less_equal(number, b.constant(value=2.0)))
    bins = b.cast(b.clip(b.scalar_div(b.scalar_mul(number, 3), 2), 0, 2), "int64")
    ends = b.cumsum(b.cast(b.scatter(b.full([3]), bins, b.cast(inside, "float32"), reduce="sum"), "int32"), 0)

    def product(rows, outputs):
        y = b.grouped_matmul(rows, b.weight([3, rows.shape[1], outputs]), ends)
        return b.add(y, b.take(b.weight([3, outputs]), ids)) if bias else y

    rows = b.take(tokens, b.div(order, b.constant(value=divisor, dtype="int64")))
    results = product(hidden(b, product(rows, 10)), 8)
    by_token = b.reshape(b.scatter_nd(b.full(results.shape), b.unsqueeze(order, [-1]), results), [-1, 2, 8])
    return b.reshape(b.reduce_sum(b.mul(by_token, b.unsqueeze(scores, [-1])), [1]), x.shape)


def dense_experts(b, x, chosen):
    tokens = b.reshape(x, [-1, 8])
    logits = b.linear(tokens, 3)
    kept, indices = b.topk(logits, chosen)
    scores = b.sigmoid(b.scatter(b.full(logits.shape, "-inf"), indices, kept, axis=1))
    scaled = b.mul(b.broadcast(tokens, [3, *tokens.shape]), b.unsqueeze(b.transpose(scores), [-1]))
    return b.reduce_sum(b.matmul(swiglu(b, b.matmul(scaled, b.weight([3, 8, 10]))), b.weight([3, 5, 8])), [0])


def rotated_as_complex(b, x):
    pairs, half = b.reshape(heads(b, x), [x.shape[0], 2, x.shape[1], 4, 2]), angles(b, x)
    numbers = b.complex(*(b.squeeze(features(b, pairs, i, i + 1), [-1]) for i in (0, 1)))
    turned = b.mul(numbers, b.complex(b.cos(half), b.sin(half)))
    return b.concat([b.unsqueeze(part, [-1]) for part in (b.real(turned), b.imag(turned))], axis=-1)


def widened_twice(b, x):
    narrow = b.cast(x, "bfloat16")
    return b.mul(b.cast(narrow, "float32"), b.cos(b.cast(narrow, "float32")))


SAMPLES = {
    "share-casts": [widened_twice],
    "recognize-experts": [
        grouped_experts,
        lambda b, x: grouped_experts(b, x, clamped_swiglu, bias=True),
        lambda b, x: [dense_experts(b, x, chosen) for chosen in (1, 2)],
    ],
    "recognize-rows": [lambda b, x: routed(b, b.broadcast(b.reshape(x, [1, -1, 8]), [2, 1, 1]))[1:]],
    "recognize-attention": [capped, with_sinks],
    "recognize-rotary": [
        rotated,
        rotated_by_neighbours,
        rotated_as_complex,
        lambda b, x: [rotated_half_by_half(b, x, neighbours) for neighbours in (False, True)],
    ],
    "decompose-apply_rotary": [lambda b, x: [b.apply_rotary(x, b.cos(x), b.sin(x), flag) for flag in (False, True)]],
    "recognize-rms-norm": [gemma_norm],
    "recognize-group-norm": [group_norm_export],
    "recognize-hard-swish": [lambda b, x: b.scalar_div(b.mul(x, b.clip(b.scalar_add(x, 3), 0, 6)), 6)],
    "recognize-linear": [lambda b, x: b.matmul(x, b.weight([8, 3]))],
}
