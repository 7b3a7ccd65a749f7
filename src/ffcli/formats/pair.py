"""Reading two models with one set of options. Each takes those that it has a use for, and none may go unused."""

from ffcli.builder.binding import bind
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
    symbols = list(dict.fromkeys(name for graph, _ in loaded for name in graph.symbols))
    for name in options.dims:
        if name not in symbols:
            hint = f"the models have {listing(symbols)}" if symbols else "neither model has a symbolic size"
            raise unknown("symbol", name, symbols, hint=hint)
    graphs = []
    for source, (graph, _) in zip(sources, loaded, strict=True):
        with within(source.label):
            graphs.append(bind(graph, {name: size for name, size in options.dims.items() if name in graph.symbols}))
    return graphs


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
