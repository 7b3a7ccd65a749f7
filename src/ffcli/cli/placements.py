"""The command that hands a plan to PyTorch's users."""

from ffcli.cli.options import command
from ffcli.cli.output import Output
from ffcli.errors import within
from ffcli.formats.source import Source


@command
def export_placements(source: Source, output: Output) -> None:
    """Print a plan's mesh and DTensor placements, with settings for torchtitan, Megatron-LM and accelerate."""
    from ffcli.formats.placements import to_placements

    graph = source.load()
    with within(source.label):
        document = to_placements(graph)
    output.emit("json", lambda: document)
