import pytest
from hypothesis import given
from hypothesis import strategies as st

import ffcli
from ffcli import GraphBuilder
from ffcli.analysis.breakdown import By, breakdown
from ffcli.analysis.summary import summarize
from ffcli.builder.binding import bind
from ffcli.ir.dim import substitute

GPT2 = {"n_embd": 8, "n_head": 2, "n_layer": 3, "vocab_size": 11}


def totals(graph):
    return {name: amount.value for name, amount in summarize(graph).total._asdict().items()}


def test_a_shared_weight_counts_once_at_its_first_user():
    b = GraphBuilder()
    table = b.weight([100, 8])
    embedded = b.embedding(b.input([2, 5], "int64"), table, 100, 8, name="first")
    b.linear(embedded, table, 100, use_bias=False, name="second")
    counts = summarize(b.build()).counts
    assert (counts["first"].parameters.value, counts["second"].parameters.value) == (800, 0)
    assert counts["second"].macs.value == 8000


def test_frozen_weights_count_and_are_told_apart():
    b = GraphBuilder()
    b.linear(b.input([2, 4], "float16"), b.weight([3, 4], "float16", trainable=False), 3)
    assert totals(b.build()) == {
        "parameters": 15,
        "trainable_parameters": 3,
        "frozen_parameters": 12,
        "macs": 24,
        "weight_bytes": 30,
        "trainable_weight_bytes": 6,
        "frozen_weight_bytes": 24,
        "activation_bytes": 12,
        "active_parameters": 15,
    }


@pytest.mark.parametrize("named", [False, True])
def test_running_statistics_are_not_parameters(named):
    b = GraphBuilder()
    b.batch_norm(b.input([2, 6, 4]), *[b.weight([6]) for _ in range(4 * named)], statistics="running")
    assert totals(b.build())["parameters"] == 12


def test_a_weight_that_nothing_reads_counts_and_half_bytes_round_up():
    b = GraphBuilder()
    b.weight([5], "int4")
    assert (totals(b.build())["parameters"], totals(b.build())["weight_bytes"]) == (5, 3)


def test_views_inputs_and_what_follows_from_weights_are_not_activations():
    b = GraphBuilder()
    b.matmul(b.reshape(b.input([12]), [3, 4]), b.exp(b.weight([4, 5])))
    assert totals(b.build())["activation_bytes"] == 3 * 5 * 4


def test_arithmetic_on_sizes_is_not_an_activation():
    b = GraphBuilder()
    x = b.input(["batch", 4])
    b.mul(b.shape(x), b.constant(value=2, dtype="int64"))
    b.relu(x)
    assert str(totals(b.build())["activation_bytes"]) == "16*batch"


def test_a_parallel_graph_counts_as_its_whole_twin():
    plain, parallel = GraphBuilder(), GraphBuilder()
    plain.linear(plain.input([8, 4]), 6)
    parallel.combine(parallel.linear(parallel.repartition(parallel.input([8, 4]), 0, 2), 6), 0, 2)
    assert totals(parallel.build()) == totals(plain.build())


def test_what_cannot_be_counted_is_unknown_and_blamed_on_its_first_node():
    b = GraphBuilder()
    lost = b.tanh(b.relu(b.input(None), name="first"))
    b.matmul(lost, b.weight([4, 5]), name="product")
    b.linear(b.input([2, 3]), 4)
    summary = summarize(b.build())
    assert [(gap.node.name, gap.measure) for gap in summary.gaps] == [
        ("first", "activation_bytes"),
        ("product", "macs"),
    ]
    assert (summary.total.macs.value, summary.total.macs.known, summary.total.parameters.value) == (None, 24, 36)


@given(st.integers(1, 50), st.integers(1, 1024))
def test_formulas_agree_with_the_counts_of_the_bound_graph(batch, seq):
    graph, sizes = ffcli.load("gpt2", settings=GPT2), {"batch": batch, "seq": seq}
    assert {name: substitute(value, sizes) for name, value in totals(graph).items()} == totals(bind(graph, sizes))


@pytest.mark.parametrize("by", [By.NODE, By.OP])
def test_rows_add_up_to_the_totals(by):
    summary = summarize(ffcli.load("gpt2", settings=GPT2))
    rows = breakdown(summary, by)
    for measure, total in summary.total._asdict().items():
        assert sum(getattr(row.counts, measure).value for row in rows) == total.value


def test_a_folded_row_counts_one_block_and_names_the_rest():
    summary = summarize(ffcli.load("gpt2", settings=GPT2))
    rows = {row.name: row for row in breakdown(summary, By.SCOPE)}
    assert rows["h.0"].repeats == ("1", "2")
    assert "h.1" not in rows
    assert 3 * rows["h.0"].counts.macs.value == rows["h"].counts.macs.value
    assert sum(row.counts.parameters.value for row in rows.values() if row.level == 0) == summary.total.parameters.value
    assert "h.2.mlp.c_fc" in [row.name for row in breakdown(summary, By.SCOPE, fold=False)]


def test_macs_agree_with_pytorchs_counter():
    torch = pytest.importorskip("torch")
    from torch.utils.flop_counter import FlopCounterMode

    nn = torch.nn
    model = nn.Sequential(nn.Conv2d(4, 6, 3, 2, groups=2), nn.ConvTranspose2d(6, 3, 2, 2), nn.Linear(8, 5))
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(2, 4, 9, 9))
    b = GraphBuilder()
    b.linear(b.conv_transpose(b.conv(b.input([2, 4, 9, 9]), 6, 3, 2, groups=2), 3, 2, 2), 5)
    assert 2 * totals(b.build())["macs"] == counter.get_total_flops()


def test_a_token_goes_through_only_its_chosen_experts():
    b = GraphBuilder()
    x = b.input([5, 4])
    scores, indices = b.topk(b.linear(x, 8, use_bias=False), 2)
    b.experts(x, indices, scores, experts=8, hidden_features=6)
    found, router, expert = totals(b.build()), 4 * 8, 3 * 4 * 6
    assert (found["parameters"], found["active_parameters"]) == (router + 8 * expert, router + 2 * expert)
    assert found["macs"] == 5 * (router + 2 * expert)
