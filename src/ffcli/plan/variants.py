from ffcli.rewrite.simplify import simplify


def prepared(graph, devices):
    return simplify(graph)


def variants(graph):
    return iter(())
