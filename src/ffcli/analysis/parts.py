"""Finding a part of a graph by the name that a user has for it: a scope, a tensor, or the nodes around one."""

from __future__ import annotations

from collections.abc import Collection

from ffcli.errors import Error, unknown
from ffcli.ir.graph import Graph, Node
from ffcli.text import listing, quote

_HINT = "`ffcli infer-shapes` lists the names"


def find_scope(graph: Graph, name: str) -> list[Node]:
    """The nodes in a scope. Its name may have dots or slashes, and may be only the end of its path."""
    if nodes := _in_scope(graph, name):
        return nodes
    paths = _paths(graph)
    raise unknown("scope", name, paths, hint=None if paths else "the model has no scopes; --from and --to name tensors")


def find_tensor(graph: Graph, name: str) -> str:
    """A tensor's name, given that or the name of the node whose only output it is."""
    if name in graph.tensors:
        return name
    for node in graph.nodes:
        if node.name == name and len(node.outputs) == 1:
            return node.outputs[0].name
        if node.name == name:
            outputs = listing(quote(tensor.name) for tensor in node.outputs)
            raise Error(f"{node} has several outputs", hint=f"name one of {outputs}")
    raise unknown("tensor", name, graph.tensors, hint=_HINT)


def focus(graph: Graph, name: str, steps: int) -> tuple[list[Node], Node | None]:
    """A scope's nodes; or else those within `steps` edges before and after a node or a tensor, and that node."""
    centre = next((node for node in graph.nodes if node.name == name), graph.producers.get(name))
    if (centre is None or _dotted(name) in _paths(graph)) and (nodes := _in_scope(graph, name)):
        return nodes, None
    if centre is None:
        raise unknown("scope or node", name, [*_paths(graph), *(node.name for node in graph.nodes)], hint=_HINT)
    near, before, after = {centre.name}, [centre], [centre]
    for _ in range(min(steps, len(graph.nodes))):
        before = _new([graph.producers[x] for node in before for x in node.inputs if x], near)
        after = _new([user for node in after for t in node.outputs for user in graph.consumers[t.name]], near)
    return [node for node in graph.nodes if node.name in near], centre


def leaving(graph: Graph, nodes: Collection[Node]) -> list[str]:
    """The tensors that some nodes make and that are read outside them, or are the graph's outputs."""
    inside, outputs, found = {node.name for node in nodes}, set(graph.outputs), []
    for name in (tensor.name for node in nodes for tensor in node.outputs):
        if name in outputs or any(user.name not in inside for user in graph.consumers[name]):
            found.append(name)
    return found


def _new(nodes: list[Node], seen: set[str]) -> list[Node]:
    found = {node.name: node for node in nodes if node.name not in seen}
    seen.update(found)
    return list(found.values())


def _dotted(path: str) -> str:
    return path.strip().replace("/", ".").strip(".")


def _paths(graph: Graph) -> dict[str, None]:
    """The path of every scope, and each start of one: `layers` stands for `layers.0` and `layers.1` together."""
    paths: dict[str, None] = {}
    for scope in dict.fromkeys(node.scope for node in graph.nodes if node.scope):
        words = _dotted(".".join(scope)).split(".")
        paths.update(dict.fromkeys(".".join(words[: end + 1]) for end in range(len(words))))
    return paths


def _in_scope(graph: Graph, name: str) -> list[Node]:
    wanted, paths = _dotted(name), _paths(graph)
    fitting = [wanted] if wanted in paths else [path for path in paths if path.endswith(f".{wanted}")]
    if len(fitting) > 1:
        raise Error(f"{len(fitting)} scopes end in {quote(name)}", hint=f"name one: {listing(fitting, 4)}")
    if not fitting:
        return []
    scopes = {node.scope for node in graph.nodes}
    inside = {scope for scope in scopes if f"{_dotted('.'.join(scope))}.".startswith(f"{fitting[0]}.")}
    return [node for node in graph.nodes if node.scope in inside]
