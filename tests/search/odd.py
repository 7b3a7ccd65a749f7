"""Graphs that no one would train, but that the planner must cope with."""

import ffcli

ODD = {}


def odd(make):
    def build():
        b = ffcli.GraphBuilder(make.__name__)
        return b.build(*make(b) or ())

    ODD[make.__name__] = build
    return build


@odd
def no_weights(b):
    b.softmax(b.relu(b.input([8, 16])))


@odd
def no_inputs(b):
    b.relu(b.matmul(b.weight([8, 16]), b.weight([16, 4])))


@odd
def one_sample(b):
    b.linear(b.relu(b.linear(b.input([1, 16]), 32)), 8)


@odd
def vector(b):
    b.linear(b.relu(b.linear(b.input([16]), 32)), 8)


@odd
def scalars(b):
    b.relu(b.add(b.input([]), b.weight([])))


@odd
def scalar_loss(b):
    b.reduce_sum(b.linear(b.input([8, 16]), 32), axes=[0, 1], keepdims=False)


@odd
def sources_as_outputs(b):
    x, w = b.input([8, 16]), b.weight([16, 16])
    hidden = b.matmul(x, w)
    return x, w, hidden, b.linear(hidden, 4)


@odd
def unused_sources(b):
    b.input([6, 1000])
    b.weight([4, 4])
    return [b.linear(b.relu(b.linear(b.input([8, 16]), 32)), 8)]


@odd
def read_twice(b):
    w = b.weight([16, 16])
    x = b.matmul(b.input([8, 16]), b.matmul(w, w))
    b.concat(b.add(x, x), x, x, axis=1)


@odd
def shared_weight(b):
    x, w = b.input([8, 16]), b.weight([16, 16])
    for _ in range(4):
        x = b.relu(b.matmul(x, w))


@odd
def frozen(b):
    b.matmul(
        b.relu(b.matmul(b.input([8, 16]), b.weight([16, 16], trainable=False))), b.weight([16, 8], trainable=False)
    )


@odd
def integers(b):
    x = b.input([8, 16], dtype="int32")
    b.add(b.matmul(x, b.weight([16, 16], dtype="int32")), x)


@odd
def no_features(b):
    x = b.input([8, 16])
    b.concat(b.matmul(x, b.weight([16, 0])), b.linear(x, 8), axis=1)


@odd
def only_views(b):
    b.reshape(b.input([8, 16]), [8, 4, 4])


@odd
def across_the_batch(b):
    x = b.linear(b.input([8, 16]), 16)
    b.linear(b.softmax(b.matmul(x, b.transpose(x, [1, 0])), axis=0), 4)


@odd
def several_results(b):
    first, second = b.split(b.linear(b.input([8, 16]), 32), [16, 16], axis=1)
    return first, b.linear(second, 8), b.linear(second, 4)


@odd
def towers(b):
    for width in (16, 32, 8):
        b.linear(b.linear(b.input([8, width]), 16), 4)


@odd
def sequence_first(b):
    x = b.transpose(b.linear(b.input([6, 4, 16], name="x"), 16), [1, 0, 2])
    b.linear(b.transpose(b.multi_head_attention(x, x, x, 16, 2), [1, 0, 2]), 8)


def masked(b, length, mask):
    x = b.linear(b.input([4, 1, length, 2]), 2)
    b.linear(b.attention(x, x, x, b.input(mask)), 8)


@odd
def mask_as_long_as_the_batch(b):
    masked(b, 4, [4, 4])


@odd
def large_mask(b):
    masked(b, 16, [16, 16])


@odd
def large_broadcast_mask(b):
    masked(b, 16, [1, 1, 16, 16])


@odd
def stacked_cache(b):
    x = b.linear(b.input([4, 1, 3, 2]), 2)
    past = (b.squeeze(part, [0]) for part in b.split(b.input([2, 4, 1, 8, 2]), [1, 1]))
    b.linear(b.attention(x, *(b.concat(part, x, axis=2) for part in past)), 8)
