from hypothesis import given, settings
from hypothesis import strategies as st

import ffcli
from ffcli.analysis.summary import summarize
from ffcli.builder.binding import bind
from ffcli.formats.summary_file import summary
from ffcli.ir.dim import substitute
from ffcli.ir.dim_syntax import to_dim
from tests import strategies


def test_a_skip_connection_stays_live_until_it_is_added():
    b = ffcli.GraphBuilder()
    skip = b.relu(b.input([2, 10]))
    wide = b.relu(b.linear(skip, 100), name="wide")
    b.add(skip, b.linear(wide, 10))
    report = summary(b.build())
    assert (report.peak_activation_bytes, report.peak_activation_node) == (4 * 2 * (10 + 100 + 100), "wide")


def test_a_view_takes_nothing_but_keeps_its_operand_live():
    b = ffcli.GraphBuilder()
    view = b.reshape(b.relu(b.input([100])), [10, 10])
    later = b.relu(b.relu(b.input([50])), name="later")
    report = summary(b.build(view, later))
    assert (report["peak_activation_bytes"], report["peak_activation_node"]) == (4 * 200, "later")


def test_the_node_is_not_named_where_it_depends_on_the_sizes():
    b = ffcli.GraphBuilder()
    for name in "mn":
        b.reduce_sum(b.relu(b.input([name])), name=f"sum_{name}")
    graph = b.build()
    assert (summary(graph).peak_activation_bytes, summary(graph).peak_activation_node) == (
        "max(4*n + 8, 4*m + 4)",
        None,
    )
    assert summary(bind(graph, {"m": 9, "n": 2})).peak_activation_node == "sum_m"


def by_brute_force(graph, sizes):
    def memory_of(name):
        node = graph.producers[name]
        return memory_of(node.inputs[0]) if node.op.view else name

    most = 0
    for now in range(len(graph.nodes)):
        made = {tensor.name for node in graph.nodes[: now + 1] for tensor in node.outputs}
        needed = [name for node in graph.nodes[now:] for name in node.inputs if name]
        needed += [*graph.outputs, *(tensor.name for tensor in graph.nodes[now].outputs)]
        most = max(most, sum(sizes.get(name, 0) for name in made.intersection(map(memory_of, needed))))
    return most


@settings(max_examples=25)
@given(strategies.graphs())
def test_the_peak_is_that_of_a_search_over_every_moment(graph):
    counted = summarize(graph)
    if counted.peak.complete and not graph.symbols:
        assert counted.peak.value == by_brute_force(graph, counted.activations)


RESNET = ffcli.load("resnet50", settings={"depths": "1,1", "hidden_sizes": "8,256", "embedding_size": 4})
MIXTRAL = ffcli.load("mixtral", settings={"num_hidden_layers": 1, "vocab_size": 9})


@settings(max_examples=10)
@given(st.sampled_from([RESNET, MIXTRAL]), st.integers(1, 50), st.integers(1, 5000))
def test_the_formula_gives_the_peak_at_any_size(graph, batch, seq):
    values = {name: {"batch": batch, "seq": seq}[name] for name in graph.symbols}
    assert substitute(to_dim(summarize(graph).peak.value), values) == summarize(bind(graph, values)).peak.value
