"""Read every causal language model class in transformers, cut to a layer or two, and check its count of parameters.

    python -m benchmarks.sweep_transformers RESULTS.jsonl [MODEL_TYPE...]

It takes many minutes, so it is not among the `bench_` modules. Each result is appended to the file as it comes, and a
later run takes up only the classes that are not read yet. A class that ffcli does not read is then given to
`torch.export` alone, with fixed sizes, and counts against ffcli if that takes it.
"""

from __future__ import annotations

import json
import signal
import sys
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from random import Random
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import ffcli
from ffcli.analysis.summary import summarize
from ffcli.formats.pytorch.modules import first_line, quietly

#: The CPU time after which an attempt is given up.
SECONDS = 60
#: How a model is cut. Some patterns of layers are only valid whole.
_PREFIXES = (None, 2, 6)
_DEPTHS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "decoder_layers", "encoder_layers", "depth")


class OutOfTime(BaseException):
    pass


def cut(fields: dict[str, Any], prefix: int | None) -> dict[str, Any]:
    """A configuration with a `prefix` of each part's layers. By default that is one, or two of different kinds."""
    short = {key: cut(value, prefix) if isinstance(value, dict) else value for key, value in fields.items()}
    depths = {key: fields[key] for key in _DEPTHS if type(fields.get(key)) is int and fields[key] > (prefix or 2)}
    by_layer = {key: value for key, value in short.items() if isinstance(value, list) and len(value) in depths.values()}
    unlike = {key: [item for item in value if item != value[0]] for key, value in by_layer.items()}
    layers = prefix or (2 if any(unlike.values()) else 1)
    for key, value in short.items():
        if key in by_layer:
            short[key] = (value if prefix else [value[0], *(unlike[key] or value)])[:layers]
        elif prefix and depths and "layer" in key and isinstance(value, list | dict):
            kept = [layer for layer in value if not str(layer).isdecimal() or int(layer) < layers]
            short[key] = kept if isinstance(value, list) else {layer: value[layer] for layer in kept}
    return short | dict.fromkeys(depths, layers)


def build(name: str, prefix: int | None) -> tuple[Any, str]:
    """The class's default model, cut short, and the text of its config.json."""
    with quietly(), torch.device("meta"):
        model_class = getattr(transformers, name)
        document = cut(json.loads(model_class.config_class().to_json_string(use_diff=False)), prefix)
        text = json.dumps(document | {"architectures": [name]})
        plain = json.loads(text, object_hook=lambda found: float(found["__float__"]) if "__float__" in found else found)
        return model_class(model_class.config_class.from_dict(plain)).eval(), text


def attempt(name: str) -> dict[str, Any]:
    """What becomes of one class: read, missed, not exported by PyTorch either, or not even built."""
    for prefix in _PREFIXES:
        try:
            model, text = build(name, prefix)
            break
        except Exception as error:
            why = first_line(error)
    else:
        return {"outcome": "not built", "why": why}

    expected = sum(weight.numel() for weight in model.parameters())
    try:
        with _time_limit(), warnings.catch_warnings(record=True, action="always") as notices:
            graph = ffcli.load(text.encode())
        total = summarize(graph).total
        if total.parameters.value == expected:
            declared = sum(tensor.declared for tensor in graph.tensors.values())
            told = [str(notice.message) for notice in notices]
            return {"outcome": "read", "declared": declared, "has_macs": total.macs.complete, "notices": told}
        why = f"{total.parameters.value} parameters, not {expected}"
    except (Exception, OutOfTime) as error:
        why = f"{type(error).__name__}: {error}"
    return {"outcome": "missed" if _exports(model) else "not exported", "why": why}


def _exports(model: Any) -> bool:
    ids = torch.zeros(2, 16, dtype=torch.int64, device="meta")
    try:
        with _time_limit(), quietly():
            torch.export.export(model, (), {"input_ids": ids, "use_cache": False})
    except (Exception, OutOfTime):
        return False
    return True


@contextmanager
def _time_limit() -> Iterator[None]:
    def stop(*_: object) -> None:
        raise OutOfTime

    signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def main(path: Path, kinds: list[str]) -> int:
    lines = path.read_text().splitlines() if path.exists() else []
    results = {result["class"]: result for result in map(json.loads, lines)}
    classes = {name: kind for kind, name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items() if not kinds or kind in kinds}
    # In a shuffled order, so that a run which is cut short is a fair sample.
    for name, kind in Random(0).sample(list(classes.items()), len(classes)):
        if kinds or results.get(name, {}).get("outcome") != "read":
            start = time.process_time()
            results[name] = {"class": name, "type": kind, **attempt(name)}
            results[name]["seconds"] = round(time.process_time() - start, 1)
            with path.open("a") as file:
                print(json.dumps(results[name]), file=file)

    counts = Counter(result["outcome"] for result in results.values())
    share = counts["read"] / max(counts["read"] + counts["missed"], 1)
    inferred = sum(result.get("declared") == 0 for result in results.values())
    print(f"transformers {transformers.__version__}, torch {torch.__version__}: {len(results)} classes, {dict(counts)}")
    print(f"read with the exact count: {share:.1%} of those that export; with every shape inferred: {inferred}")
    return int(share < 0.9)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
