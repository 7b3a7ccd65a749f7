"""The `ffcli` program: finding the command, and turning errors into messages and exit codes."""

from __future__ import annotations

import gc
import os
import signal
import sys
import warnings
from collections.abc import Iterable
from importlib import import_module
from typing import Annotated, Any

import typer

from ffcli import __version__
from ffcli.cli.output import abandon_stdout, prepare_streams, say, write
from ffcli.errors import Error, Notice, cause_of

#: The module of `ffcli.cli` that has each command, under the heading that help lists it by.
COMMANDS = {
    "Inspect": {
        "infer-shapes": "graph",
        "summary": "summary",
        "sp-decompose": "structure",
        "extract": "workbench",
        "diff": "workbench",
    },
    "Export": {
        "export-model-arch": "flexflow",
        "export-json": "graph",
        "export-onnx": "onnx",
        "export-dot": "pictures",
        "export-svg": "pictures",
        "export-png": "pictures",
        "export-pdf": "pictures",
        "export-html": "pictures",
    },
    "Rewrite": {"simplify": "rewrite", "decompose-ops": "rewrite", "substitute": "rewrite"},
    "Parallelize": {
        "parallelize": "plan",
        "cost": "plan",
        "compare-machines": "machines",
        "verify": "verify",
        "export-placements": "placements",
        "calibrate": "machines",
    },
    "Catalogues": {
        "list-models": "catalogues",
        "list-ops": "catalogues",
        "list-rules": "rewrite",
        "list-machines": "machines",
        "schema": "catalogues",
    },
}


def _print_version(wanted: bool) -> None:
    if wanted:
        write(f"ffcli {__version__}\n", None)
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit."),
    ] = False,
) -> None:
    """Shapes, series-parallel structure, pictures and parallel plans for ML models, with no GPU and no weights."""


def make_app(only: Iterable[str] = ()) -> typer.Typer:
    """The program. If `only` names a command, the others are not loaded, which shortens start-up."""
    app = typer.Typer(
        name="ffcli",
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
        callback=_root,
    )
    every = [(name, module, heading) for heading, group in COMMANDS.items() for name, module in group.items()]
    for name, module, heading in [entry for entry in every if entry[0] in only] or every:
        function = getattr(import_module(f"ffcli.cli.{module}"), name.replace("-", "_"))
        app.command(name, rich_help_panel=heading)(function)
    return app


def main() -> None:
    """Run the command line. An `Error` becomes one message on stderr and its exit code."""
    # A run makes many small objects that live to its end, and next to no cycles.
    gc.set_threshold(1_000_000, 100, 100)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    prepare_streams()
    with warnings.catch_warnings(action="always", category=Notice):
        warnings.showwarning = _show_warning
        try:
            make_app(sys.argv[1:2])(prog_name="ffcli")
        except Error as error:
            say(f"error: {error}")
            sys.exit(error.exit_code)
        except MemoryError:
            say("error: out of memory")
            sys.exit(1)
        except BrokenPipeError:
            os._exit(128 + signal.SIGPIPE)
        except OSError as error:  # such as a full disk under the help, which Typer prints itself
            say(f"error: {cause_of(error)}")
            abandon_stdout()
            sys.exit(1)
        finally:
            gc.freeze()  # so that the exit does not walk every object


def _show_warning(message: Warning | str, category: type[Warning], *where: Any, **more: Any) -> None:
    if issubclass(category, Notice):
        say(f"warning: {message}")
