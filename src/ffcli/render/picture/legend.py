"""The legend of a picture, which explains what is in that picture and no more."""

from __future__ import annotations

from collections.abc import Iterator

from ffcli.render.picture import labels
from ffcli.render.picture.boxes import span
from ffcli.render.picture.captions import captions, heading
from ffcli.render.picture.orderings import added_orderings
from ffcli.render.picture.palette import ALERT, EDGE, FAMILIES, REPEAT, shade
from ffcli.render.picture.tiles import Tiles
from ffcli.render.picture.view import View


def header(tiles: Tiles, *, as_tree: bool) -> str:
    view, shading, greatest = tiles.view, tiles.shading, tiles.greatest
    if shading:
        keys = [labels.colour_key(shade(s), shading.amount(s * greatest)) for s in (0, 0.5, 1)]
    else:
        steps = span(view.choice.root)
        present = {step.face.family for step in view.outline.steps[steps.start : steps.stop]}
        keys = [labels.colour_key(*swatch) for family, swatch in FAMILIES.items() if family in present]
    remarks = [f"Shaded by {shading.meaning} {shading.proviso}".rstrip()] if shading else []
    if any(part.copies > 1 for part in view.parts()):
        keys.append(labels.sign_key("x N", "N alike, drawn once", REPEAT))
    keys += [labels.sign_key("↓", "a series runs downwards")] if as_tree else _edge_keys(view)
    return labels.header(heading(view.outline), captions(view.outline), keys, remarks)


def _edge_keys(view: View) -> Iterator[str]:
    ports = [port for link in view.links for port in link.ports.values()]
    if any(port.spread != "whole" for port in ports):
        yield labels.sign_key("━━", "on several devices", EDGE)
        yield labels.sign_key("n/4", "size n in 4 slices", EDGE)
        yield labels.sign_key("→", "roles of inputs → outputs")
    if any(port.spread == "sums" for port in ports):
        yield labels.sign_key("══", "partial sums", ALERT)
    if added_orderings(view):
        yield labels.sign_key("- - -", "added ordering", ALERT)
    if view.neighbours:
        yield labels.sign_key("- - -", "outside the focus", EDGE)
