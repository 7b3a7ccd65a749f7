"""Reading two models with one set of options. Each takes those that it has a use for, and none may go unused."""

from collections.abc import Iterable

from ffcli.builder.binding import bind, size_names
from ffcli.builder.config import NoSuchSetting
from ffcli.errors import unknown, within
from ffcli.formats.source import NoConfiguration, Source, check_input_shapes
from ffcli.ir.graph import Graph
from ffcli.text import listing


def load_pair(options: Source, other: str) -> list[Graph]:
    """The model that `options` names, and the `other`."""
    sources = [options, Source(other, strict=options.strict)]
    loaded = [_configured(source, options) for source in sources]
    check_input_shapes(options.input_shapes, *sources)
    for key in options.settings:
        if all(key in refused for _, refused in loaded):
            raise min((refused[key] for _, refused in loaded), key=lambda error: isinstance(error, NoConfiguration))
    names = [size_names(graph) for graph, _ in loaded]
    inputs = [[node.outputs[0].name for node in graph.nodes if node.op.name == "input"] for graph, _ in loaded]
    _check_used("symbol", options.dims, names, "neither model has a symbolic size")
    _check_used("input", options.values, inputs, "neither model has an input")
    graphs = []
    for source, (graph, _), sizes, fed in zip(sources, loaded, names, inputs, strict=True):
        dims = {name: size for name, size in options.dims.items() if name in sizes}
        values = {name: value for name, value in options.values.items() if name in fed}
        with within(source.label):
            graphs.append(bind(graph, dims, values))
    return graphs


def _check_used(noun: str, given: Iterable[str], each: Iterable[Iterable[str]], lack: str) -> None:
    known = list(dict.fromkeys(name for names in each for name in names))
    for name in given:
        if name not in known:
            raise unknown(noun, name, known, hint=f"the models have {listing(known)}" if known else lack)


def _configured(source: Source, options: Source) -> tuple[Graph, dict[str, NoSuchSetting]]:
    """A model with the settings that it has keys for, and its complaint about each of the others."""
    refused: dict[str, NoSuchSetting] = {}
    while True:
        settings = {key: value for key, value in options.settings.items() if key not in refused}
        try:
            with within(source.label):
                return source.read(settings, options.input_shapes), refused
        except NoSuchSetting as error:
            refused |= dict.fromkeys(error.keys, error)
