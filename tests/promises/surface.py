"""What programs may rely on, a line for each fact. `python -m tests.promises.surface` adds new ones to the list."""

import inspect
from pathlib import Path

import typer.main

import ffcli
from ffcli.builder.builtin import built_in_models
from ffcli.cli.app import make_app
from ffcli.costs.machine import PRESETS
from ffcli.formats.catalogue import describe_model, describe_operator
from ffcli.ir.op import OPERATORS
from ffcli.step.choices import Pins

PROMISED = Path(__file__).parent / "surface.txt"
METHODS = ("__init__", "scope", "apply", "assume", "split", "build")


def parameters(name, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        position = "" if parameter.kind is parameter.KEYWORD_ONLY else f" at {place}"
        yield f"python {name}: {parameter.name}{position}"


def surface():
    for name, command in typer.main.get_command(make_app()).commands.items():
        yield f"command {name}"
        flags = (flag for param in command.params for flag in param.opts + param.secondary_opts if flag[0] == "-")
        yield from (f"command {name} {flag}" for flag in flags)
    for module in (ffcli, ffcli.sp):
        for name in module.__all__:
            yield f"python {module.__name__}.{name}"
            if inspect.isfunction(value := getattr(module, name)):
                yield from parameters(f"{module.__name__}.{name}", value)
    for name in METHODS:
        yield from parameters(f"ffcli.GraphBuilder.{name}", getattr(ffcli.GraphBuilder, name))
    for name, kind in OPERATORS.items():
        yield f"operator {name}"
        yield from (f"operator {name} alias {alias}" for alias in kind.aliases)
        attributes = enumerate(describe_operator(kind)["attributes"])
        yield from (f"operator {name}: {attribute['name']} at {place}" for place, attribute in attributes)
    for name in built_in_models():
        yield f"model {name}"
        yield from (f"model {name}: {key}" for key in describe_model(name)["config"])
    yield from (f"pin {name}" for name in Pins.model_fields)
    yield from (f"machine {name}" for name in PRESETS)


if __name__ == "__main__":
    known = PROMISED.read_text().splitlines() if PROMISED.exists() else []
    PROMISED.write_text("".join(f"{line}\n" for line in sorted({*known, *surface()})))
