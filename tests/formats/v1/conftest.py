"""A V1 document as tests look at it."""

import json
import warnings

import pytest

from ffcli.formats.v1.reader import read_v1
from ffcli.formats.v1.writer import to_v1


class Written:
    def __init__(self, graph, **options):
        with warnings.catch_warnings(record=True, action="always") as caught:
            self.document = json.loads(to_v1(graph, **options))
        self.warnings = [str(warning.message) for warning in caught]
        self.raw = self.document.get("computation_graph", self.document)["raw_graph"]
        self.numbers = {label["name"]: number for number, label in self.raw["node_labels"]}
        self.ops = {label["name"]: label["op_attrs"] for _, label in self.raw["node_labels"]}

    def operand(self, name, slot):
        """The label of the tensor in a slot."""
        edges = self.raw["graph"]["edges"]
        (source,) = (e["srcNode"] for e in edges if (e["dstNode"], e["dstSlot"]) == (self.numbers[name], slot))
        return next(label for output, label in self.raw["output_labels"] if output["node"] == source)

    def read(self):
        return read_v1(self.document)


@pytest.fixture(scope="session")
def written():
    return Written
