"""Telling a file's syntax from its first bytes, and naming the kinds that are often given by mistake."""

from __future__ import annotations

import json
import re
from typing import Literal, TypeAlias

from ffcli.errors import Error

Syntax: TypeAlias = Literal["json", "xml", "onnx", "pt2"]

EXPORT_HINT = (
    "save the model with torch.export.save(torch.export.export(model, inputs), 'model.pt2'), or give its config.json"
)
_FROM_MLIR = "give the model that it was lowered from: an ONNX file, or a .pt2 archive from torch.export.save"

_MISTAKES = [
    (rb"version https://git-lfs", "a Git LFS pointer, not the file itself", "fetch it with `git lfs pull`"),
    (rb"\x80[\x02-\x05]", "a PyTorch checkpoint or another pickle, which is never opened", EXPORT_HINT),
    (rb"ML\xefR", "MLIR bytecode, which ffcli does not read", _FROM_MLIR),
    (rb'(?s).{4}\0{4}\{\s*"', "a safetensors file, which has weights but no graph", EXPORT_HINT),
    (rb"GGUF", "a GGUF file", "give the model's config.json, or an ONNX export"),
    (rb"\x89HDF", "an HDF5 file", "convert the model to ONNX"),
    (
        rb"\s*(<\s*)?ir_version: *\d",
        "ONNX as text",
        "save it in the binary form, as with onnx.save(onnx.load(file), 'model.onnx')",
    ),
    (rb"\x1f\x8b", "compressed with gzip", "unpack it first"),
]

#: The first field of a serialized ModelProto is its IR version, or failing that its producer or its graph.
_ONNX = re.compile(rb"\x08|[\x12\x1a\x3a\x42][\x00-\xff]{0,64}?[\x00-\x08\x80-\xff]")
_YAML = re.compile(r"(#.*\n\s*)*(---|%YAML|-? ?[\w.]+:(\s|$))")
#: After any comments: an alias, a module or a function, or any operation in the generic form.
_MLIR = re.compile(
    r"(//.*\n\s*)*("
    r"[#!][\w.$]+ *= *\S"
    r"|(builtin\.)?module\s*(@|attributes\b|\{)"
    r"|(\w+\.)?func\s+(\w+\s+)?@"
    r'|(%\w+ *= *)?"\w+\.[\w.]+"\s*\('
    r")"
)


def syntax_of(data: bytes) -> Syntax:
    """The syntax of a file that starts with `data`. Any zip is "pt2", and its reader names those that are not."""
    if data.startswith(b"PK\x03\x04"):
        return "pt2"
    for pattern, what, hint in _MISTAKES:
        if re.match(pattern, data):
            raise Error(f"this is {what}", hint=hint)
    head = data[:4096].decode(json.detect_encoding(data), "replace").lstrip()
    if not head and len(data) <= 4096:
        raise Error("the file is empty")
    if head.startswith("<"):
        if re.match(r"(?i)<!doctype html|<html", head):
            raise Error("this is a web page", hint="download the raw file")
        return "xml"
    if _MLIR.match(head):
        raise Error("this is MLIR text, which ffcli does not read", hint=_FROM_MLIR)
    if _YAML.match(head):
        raise Error("this looks like YAML", hint="convert it to JSON")
    return "onnx" if not head.startswith(("{", "[")) and _ONNX.match(data) else "json"
