"""Write the manual's reference pages from the code: `python docs/reference.py`."""

import json
from enum import EnumType
from pathlib import Path

import typer.main

from ffcli.cli.app import COMMANDS, make_app
from ffcli.formats.catalogue import describe_operator
from ffcli.ir.op import OPERATORS

NOTE = "<!-- Written by docs/reference.py. -->"

COMMANDS_HEAD = """# Commands

`MODEL` is a built-in's name, a file (a graph file, FlexFlow's V1, ONNX, a PyTorch `.pt2` archive, a Hugging Face
`config.json` or its folder), `hf:ORG/NAME`, or `-` for standard input. A file's format is told from its content, so
commands chain through pipes.

Standard output has only the result, and the same input gives the same bytes. A command with a table and a JSON form
prints the table on a terminal and JSON elsewhere. `-o` replaces a file whole or not at all; its extension never
selects the format. Later releases may add keys to JSON output, so scripts must ignore those that they do not know.

| exit code | meaning |
|---|---|
| 0 | success |
| 1 | bad input, or a failed check |
| 2 | a wrong command line |
| 3 | `verify` could not run a valid model |

`ffcli --install-completion` sets up completion for your shell.

## Shared options

`--set`, `--dim` and `--input-shape` may be repeated.
"""

OPERATORS_HEAD = """# Operators

Names may be typed in any letter case, with or without underscores, and `ffcli list-ops` also lists aliases such as
`Dense` and `Conv2D`. Inputs are the operands and then the weights, which are derived if they are left out. Attributes
are in the order that the builder takes them by position; those with no default are required. In imported graphs a
node may list more inputs, such as the tensor that a reshape's sizes came from; its attributes hold their values.
"""


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines) + "\n"


def option_row(option):
    kind = option.type_descriptor.annotation
    choices = "|".join(kind) if isinstance(kind, EnumType) else option.name.upper()
    value = "" if option.is_flag else f" {option.metavar or choices}"
    return [f"`{', '.join(option.opts + option.secondary_opts)}{value}`", option.help or ""]


def commands_page():
    commands = typer.main.get_command(make_app()).commands
    shared = {option.name: option for option in commands["parallelize"].params if option.opts[0].startswith("-")}
    shared = {name: shared[name] for name in ("settings", "dims", "input_shapes", "strict", "output", "form")}
    parts = [NOTE, COMMANDS_HEAD, table(["option", "meaning"], map(option_row, shared.values()))]
    for heading, names in COMMANDS.items():
        parts.append(f"## {heading}\n")
        for name in names:
            params = commands[name].params
            usage = " ".join([name, *(p.metavar for p in params if not p.opts[0].startswith("-"))])
            own = [option_row(p) for p in params if p.opts[0].startswith("-") and p.name not in shared and not p.hidden]
            parts += [f"### `{usage}`\n", f"{commands[name].help}\n", *[table(["option", "meaning"], own)] * bool(own)]
    return "\n".join(parts)


def operator_row(entry):
    operands = [*entry["operands"], *["..."] * entry["variadic"], *(f"[{x}]" for x in entry["optional_operands"])]
    inputs = "; ".join(filter(None, [", ".join(operands), ", ".join(entry["weights"])]))
    attributes = [f"`{a['name']}{'' if a['required'] else '=' + typed(a['default'])}`" for a in entry["attributes"]]
    return [f"`{entry['name']}`", inputs, " ".join(attributes), entry["description"].replace(" * ", " \\* ")]


def typed(value):
    value = value["type"] if isinstance(value, dict) and "type" in value else value
    return value if isinstance(value, str) and value else json.dumps(value)


def operators_page():
    entries = [describe_operator(kind) for _, kind in sorted(OPERATORS.items())]
    parts = [NOTE, OPERATORS_HEAD]
    for family in sorted({entry["family"] for entry in entries}):
        rows = [operator_row(entry) for entry in entries if entry["family"] == family]
        parts += [
            f"## {family.capitalize()}\n",
            table(["operator", "operands; weights", "attributes", "meaning"], rows),
        ]
    return "\n".join(parts)


PAGES = {"commands.md": commands_page, "operators.md": operators_page}

if __name__ == "__main__":
    for file, make in PAGES.items():
        (Path(__file__).parent / file).write_text(make(), "utf-8")
