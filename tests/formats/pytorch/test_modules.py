"""Modules in memory, against their own outputs."""

import io

import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
nn = torch.nn

import ffcli  # noqa: E402
from ffcli.analysis.summary import summarize  # noqa: E402
from ffcli.errors import Notice  # noqa: E402
from tests.formats.pytorch.oracle import Function, assert_same_outputs  # noqa: E402
from tests.formats.pytorch.sample import Sample  # noqa: E402


def names_of_weights(graph):
    return {node.name for node in graph.nodes if node.op.name == "weight" and not node.op.statistic}


def test_a_module_on_the_meta_device_gives_the_same_graph_and_is_left_as_it_was():
    with torch.device("meta"):
        empty = Sample().eval()
    ids, sizes = torch.randint(10, (3, 12)), {"ids": {0: "batch", 1: "seq"}}
    real = ffcli.load(Sample().eval(), inputs={"ids": ids.to("meta")}, dynamic_shapes=sizes)
    graph = ffcli.load(empty, inputs=(ids,), dynamic_shapes=sizes)
    assert [(node.name, node.outputs[0].shape) for node in graph.nodes] == [
        (node.name, node.outputs[0].shape) for node in real.nodes
    ]
    assert graph.symbols == ("batch", "seq")
    assert names_of_weights(graph) == dict(empty.named_parameters()).keys()
    assert ("tokens.weight" in real.values, "tokens.weight" in graph.values) == (True, False)
    assert all(weight.is_meta for weight in empty.state_dict().values())


class Batched(nn.Module):
    def forward(self, batch, offset, scale=2):
        return batch["x"].sum(1) * scale + batch["more"][0].sum(1) + offset


def test_sizes_are_named_in_nested_inputs_whatever_their_examples_and_the_rest_may_be_left_out():
    batch = {"x": torch.ones(1, 1), "more": [torch.ones(1, 5)]}
    sizes = {"batch": {"x": ("n", "width"), "more": [{0: "n"}]}}
    graph = ffcli.load(Batched(), inputs={"scale": 3, "offset": torch.ones(1), "batch": batch}, dynamic_shapes=sizes)
    shapes = {node.name: str(node.op.shape) for node in graph.nodes if node.op.name == "input"}
    assert shapes == {"batch_x": "(n, width)", "batch_more_0": "(n, 5)", "offset": "(1,)"}


def test_an_exported_program_keeps_the_names_of_its_dims():
    program = torch.export.export(nn.ReLU(), (torch.ones(3, 4),), dynamic_shapes=[{0: torch.export.Dim("rows")}])
    assert ffcli.load(program).symbols == ("rows",)


def test_a_named_size_that_the_code_fixes_is_reported():
    with pytest.warns(Notice, match="only works where width is 4"):
        graph = ffcli.load(nn.Linear(4, 2), inputs=torch.ones(3, 4), dynamic_shapes=[("rows", "width")])
    assert graph.symbols == ("rows",)


@pytest.mark.slow
def test_a_decoder_of_transformers_is_read_without_its_cache():
    transformers = pytest.importorskip("transformers")
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=8, n_head=2, n_layer=1, vocab_size=9)).eval()
    ids = torch.randint(9, (2, 5))
    assert_same_outputs(ffcli.load(model, inputs=ids), lambda ids: model(ids).logits, (ids,))
    assert model.config.use_cache


def test_a_failed_export_says_where_and_what_to_try(capsys):
    def branches(x):
        return x if x.sum() > 0 else -x

    with pytest.raises(ffcli.Error) as caught:
        ffcli.load(Function(branches), inputs=torch.ones(2))
    assert all(part in str(caught.value) for part in (__file__, "in branches", "x.sum() > 0", "torch.cond"))
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (nn.ReLU(), {}, "needs example inputs"),
        (nn.ReLU(), {"inputs": {"x": torch.ones(2)}}, "do not fit forward"),
        (nn.ReLU, {}, "the class ReLU"),
        (torch.ones(2), {}, "of type Tensor"),
        (nn.LazyLinear(3), {"inputs": torch.ones(2, 4)}, "call the module once"),
        (nn.ReLU(), {"inputs": torch.ones(2, 3), "dynamic_shapes": [("n", "n")]}, "2 in one example and 3"),
        (nn.ReLU(), {"inputs": torch.ones(2), "dynamic_shapes": [{1: "n"}]}, "the axis 1"),
        ("gpt2", {"inputs": ()}, r"for a torch\.nn\.Module"),
    ],
)
def test_anything_else_is_an_error(model, options, message):
    with pytest.raises(ffcli.Error, match=message):
        ffcli.load(model, **options)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True)
        self.gru, self.rnn, self.cell = nn.GRU(6, 5, bias=False), nn.RNN(5, 2, nonlinearity="relu"), nn.LSTMCell(2, 3)

    def forward(self, x):
        y, states = self.lstm(x)
        y, last = self.rnn(self.gru(y)[0])
        return y, states, self.cell(last[0])


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.whole = nn.Transformer(4, 2, 1, 1, 8, batch_first=True)
        self.cross = nn.MultiheadAttention(4, 2, add_bias_kv=True)

    def forward(self, x):
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1])
        return self.cross(self.whole(x, x, tgt_mask=mask, tgt_is_causal=True), x, x)


class Routed(nn.Module):
    """Experts that each take the rows which chose them, so that sizes depend on data."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(4, 2), nn.ModuleList(nn.Linear(4, 4) for _ in range(2))

    def forward(self, x):
        x = x.flatten(0, 1)
        y, choice = torch.zeros_like(x), self.router(x).argmax(-1)
        for number, expert in enumerate(self.experts):
            (rows,) = torch.where(choice == number)
            y.index_add_(0, rows, expert(x[rows]))
        return y * x.sum().item()


def parametrized():
    normed = nn.utils.parametrizations.weight_norm(nn.Conv1d(5, 3, 2))
    return nn.Sequential(normed, nn.PReLU(3), nn.utils.parametrizations.spectral_norm(nn.Linear(3, 2)))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning:torch")
@pytest.mark.parametrize("make", [Recurrent, Attending, Routed, parametrized])
def test_a_saved_module_computes_its_own_outputs(make):
    torch.manual_seed(0)
    module, inputs, saved = make().eval(), (torch.randn(3, 5, 4),), io.BytesIO()
    torch.export.save(torch.export.export(module, inputs), saved)
    graph = ffcli.load(saved.getvalue(), strict=True)
    assert summarize(graph).total.parameters.value == sum(weight.numel() for weight in module.parameters())
    assert_same_outputs(graph, module, inputs)


@pytest.mark.slow
def test_both_branches_of_a_condition_on_data_are_kept():
    module = Function(lambda x: torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x * 2, (x,)))
    with pytest.warns(Notice, match="both branches"):
        graph = ffcli.load(module, inputs=torch.ones(3))
    for sign in (1, -1):
        assert_same_outputs(graph, module, (sign * torch.rand(3),))


def test_autocast_becomes_casts():
    def region(x):
        with torch.autocast("cpu", torch.bfloat16):
            return x @ x

    graph = ffcli.load(Function(region), inputs=torch.ones(2, 2))
    assert (graph.nodes[-1].op.name, graph.nodes[-1].outputs[0].dtype) == ("matmul", "bfloat16")
