"""The arguments that commands share, each declared once."""

import inspect
import json
import os
import re
import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from ffcli.builder.builtin import built_in_models
from ffcli.cli.output import Form, Output, Report, check_extension
from ffcli.errors import Error, within
from ffcli.formats.source import Source
from ffcli.ir.dim import Dim
from ffcli.ir.dim_syntax import to_dim, to_symbol_name
from ffcli.ir.tensor import MAX_SIZE
from ffcli.text import quote

T = TypeVar("T")

_MODEL = "Model"
_SUFFIXES = {"k": 1 << 10, "m": 1 << 20}


def pairs(items: list[str] | None, flag: str) -> dict[str, str]:
    """The `KEY=VALUE` items of a repeated flag. The last value for a key stands."""
    for item in items or ():
        if not item.partition("=")[1] or not item.partition("=")[0].strip():
            raise typer.BadParameter(f"expected NAME=VALUE, found {quote(item)}", param_hint=flag)
    return {key.strip(): value.strip() for key, _, value in (item.partition("=") for item in items or ())}


def check_standard_input(source: Source, flag: str, *files: str | None) -> None:
    """Refuse a command line in which the model and one of `files`, or two of those, are both `-`."""
    if [source.model, *files].count("-") > 1:
        raise typer.BadParameter("only one file can be standard input", param_hint=flag)


def parse_count(text: str) -> int:
    """A count as typed on a command line: `4096`, `4*1024`, or `4k`, where k is 1,024 and m is 1,048,576."""
    count = _size(text, symbolic=False)
    assert isinstance(count, int)
    return count


def _with_suffix(text: str) -> int | None:
    """The value of `8k` or `0.5M`, and None for other text."""
    found = re.fullmatch(r"(\d{1,20})(?:\.(\d{1,20}))?\s*([km])", text.strip(), re.IGNORECASE)
    if not found:
        return None
    whole, fraction, suffix = found.groups(default="")
    count, rest = divmod(int(whole + fraction) * _SUFFIXES[suffix.lower()], 10 ** len(fraction))
    if rest:
        raise Error(f"{quote(text)} is not a whole number", hint="k is 1,024 and m is 1,048,576")
    return int(count)


def _size(text: str, *, symbolic: bool) -> Dim:
    size: Dim | None = _with_suffix(text)
    if size is None:
        size = to_dim(text)
    if not (0 <= size <= MAX_SIZE if isinstance(size, int) else symbolic):
        raise Error(f"expected a size from 0 to 2^63 - 1, found {quote(text)}")
    return size


def _value(text: str) -> Any:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except (ValueError, RecursionError):
        hint = "write a number, true, false or a list such as [1, 2]"
        raise Error(f"expected JSON, found {quote(text)}", hint=hint) from None


def _complete_model(incomplete: str) -> list[str]:
    return [name for name in built_in_models() if name.startswith(incomplete)]


def _source(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A built-in's name, a file (ffcli JSON, FlexFlow V1, ONNX, .pt2, config.json), hf:ORG/NAME, "
            "or - for standard input.",
            autocompletion=_complete_model,
            show_default=False,
        ),
    ],
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change the model's configuration.", rich_help_panel=_MODEL),
    ] = None,
    dims: Annotated[
        list[str] | None,
        typer.Option(
            "--dim", metavar="NAME=VALUE", help="Give a symbolic size a value; 8k is 8,192.", rich_help_panel=_MODEL
        ),
    ] = None,
    input_shapes: Annotated[
        list[str] | None,
        typer.Option(
            "--input-shape",
            metavar="NAME=D1,D2,...",
            help="Replace an ONNX input's shape.",
            rich_help_panel=_MODEL,
        ),
    ] = None,
    values: Annotated[
        list[str] | None,
        typer.Option(
            "--value", metavar="NAME=JSON", help="Make an input a constant, as in sr=16000.", rich_help_panel=_MODEL
        ),
    ] = None,
    strict: Annotated[
        bool,
        typer.Option("--strict", help="Fail on an imported operator with no shape rule.", rich_help_panel=_MODEL),
    ] = False,
    keep_going: Annotated[
        bool,
        typer.Option("--keep-going", help="Go on past a shape error, and still exit 1.", rich_help_panel=_MODEL),
    ] = False,
) -> Source:
    sizes, shapes, constants = {}, {}, {}
    for name, text in pairs(dims, "--dim").items():
        with within(f"--dim {name}"):
            sizes[to_symbol_name(name)] = _size(text, symbolic=False)
    for name, text in pairs(input_shapes, "--input-shape").items():
        with within(f"--input-shape {name}"):
            shapes[name] = tuple(_size(size, symbolic=True) for size in text.strip("[]()").split(",") if size.strip())
    for name, text in pairs(values, "--value").items():
        with within(f"--value {name}"):
            constants[name] = _value(text)
    return Source(model, pairs(settings, "--set"), sizes, shapes, strict, constants, keep_going)


_Path = Annotated[
    str | None,
    typer.Option("--output", "-o", metavar="FILE", help="Write here, not to standard output."),
]


def _output(output: _Path = None) -> Output:
    if output is not None and os.path.basename(output) in ("", ".", ".."):  # noqa: PTH119  (Path drops a final slash)
        raise Error(f"-o needs the name of a file, but found {quote(output)}")
    return Output(None if output is None or output == "-" else Path(output))


def _report(
    output: _Path = None,
    form: Annotated[
        Form | None,
        typer.Option("--format", case_sensitive=False, help="By default, a table on a terminal and JSON elsewhere."),
    ] = None,
) -> Report:
    path = _output(output).path
    form = form or (Form.TABLE if path is None and sys.stdout.isatty() else Form.JSON)
    check_extension(path, form)
    return Report(path, form)


_GROUPS: dict[Any, Callable[..., Any]] = {Source: _source, Output: _output, Report: _report}


def option_group(kind: type) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Declare a group: a command's parameter of type `kind` stands for the decorated function's options."""

    def declare(function: Callable[..., T]) -> Callable[..., T]:
        _GROUPS[kind] = function
        return function

    return declare


def _report_faults(sources: list[Source]) -> None:
    """Fail for the nodes that `--keep-going` went past, now that the result has been printed."""
    for source in sources:
        if source.faults:
            others = [f"and {fault.splitlines()[0]}" for fault in source.faults[1:10]]
            raise Error(source.faults[0], details=others).within(source.label)


def command(function: Callable[..., None]) -> Callable[..., None]:
    """Give a command the shared arguments: a parameter of type `Source`, `Output` or `Report` stands for a group."""
    own = inspect.signature(function, eval_str=True).parameters.values()
    groups = {p.name: _GROUPS[p.annotation] for p in own if isinstance(p.annotation, type) and p.annotation in _GROUPS}
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @wraps(function)
    def run(**arguments: Any) -> None:
        for name, group in groups.items():
            arguments[name] = group(**{key: arguments.pop(key) for key in members[name]})
        sources = [value for value in arguments.values() if isinstance(value, Source)]
        try:
            function(**arguments)
        except Error:  # after a fault, this most likely only tells of a shape which that left unknown
            _report_faults(sources)
            raise
        _report_faults(sources)

    flat = [p for p in own if p.name not in groups] + [p for group in members.values() for p in group.values()]
    run.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in flat])  # type: ignore[attr-defined]
    run.__annotations__ = {p.name: p.annotation for p in flat}
    return run
