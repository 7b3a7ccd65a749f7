"""How each tile of a view looks in Graphviz: its label, its shape and its colour."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from functools import cached_property

from ffcli.render.picture import labels
from ffcli.render.picture.boxes import Box, span
from ffcli.render.picture.measures import Measure, Measures
from ffcli.render.picture.palette import ALERT, FAINT_INK, FAMILIES, INK, shade
from ffcli.render.picture.steps import Step
from ffcli.render.picture.titles import contents
from ffcli.render.picture.view import Part, View
from ffcli.text import counted

_CLOSED = {"shape": "box3d", "style": "filled", "fillcolor": "white", "margin": "0.18,0.11"}


class Tiles:
    def __init__(self, view: View, shading: Measure | None) -> None:
        self.view, self._steps, self.shading = view, view.outline.steps, shading
        result = view.outline.decomposition
        self._witness = dict(zip(map(str, result.witness), "abcd", strict=True)) if result and result.witness else {}
        #: The steps that each tile stands for, over all the members of the repeats around it.
        self._stands_for: dict[Part, list[Step]] = {}
        for index, step in enumerate(self._steps):
            if tile := view.tile(index):
                self._stands_for.setdefault(tile, []).append(step)
        self._totals = {tile: shading.total(steps) for tile, steps in self._stands_for.items()} if shading else {}
        self.greatest = max(filter(None, self._totals.values()), default=0.0)
        self._sum = sum(filter(None, self._totals.values()))

    @cached_property
    def _parameters(self) -> Measure | None:
        graph = self.view.outline.graph
        return Measures(graph).of("parameters") if graph and not self.shading else None

    def attributes(self, tile: Part, remark: str = "") -> dict[str, str]:
        if isinstance(tile.item, Box):
            rows, look = list(self._box_rows(tile.item)), dict(_CLOSED)
        else:
            face = self._steps[tile.item].face
            lines = [line for line in face.lines if line != tile.title]
            rows, look = [labels.cell(labels.text(line)) for line in lines], {"fillcolor": FAMILIES[face.family].fill}
        if tile not in self._stands_for:
            look = {"fillcolor": "white", "style": "rounded,dashed,filled"}
        elif self.shading:
            look["fillcolor"] = shade((self._totals[tile] or 0) / (self.greatest or 1))
        marks = [self._witness[step.name] for step in self._stands_for.get(tile, ()) if step.name in self._witness]
        if marks or tile.item == self.view.choice.focus:
            look |= {"color": ALERT, "penwidth": "3"}
        lines = [*self._results(tile), *self._cost(tile), *[f"witness {', '.join(marks)}"] * bool(marks)]
        rows += [labels.cell(labels.text(line, labels.BODY, INK, bold=True)) for line in (*lines, remark) if line]
        return {"label": f"<{labels.table([labels.tile_name(tile.title, tile.copies), *rows], padding=0)}>", **look}

    def _box_rows(self, box: Box) -> Iterator[str]:
        steps = self._steps[box.start : box.stop]
        lines = [contents(self._steps, box)]
        if self._parameters and not self._parameters.assumed:
            lines += [self._parameters.spell(total)] if (total := self._parameters.total(steps)) else []
        yield from (labels.cell(labels.text(line, labels.BODY, INK if self.shading else FAINT_INK)) for line in lines)
        if self.view.outline.graph and not self.shading:
            yield labels.cell("", 'height="3"')
            yield labels.family_bar(Counter(step.face.family for step in steps))
            yield labels.cell("", 'height="2"')

    def _results(self, tile: Part) -> list[str]:
        ports = [step.face.ports[port] for step in self._stands_for.get(tile, ()) for port in step.results]
        shapes = list(dict.fromkeys(", ".join(port.lines) for port in ports))
        if not ports:
            return []
        return [counted(len(ports), "output").removeprefix("1 ") + f" {shapes[0]}" * (len(shapes) == 1)]

    def _cost(self, tile: Part) -> list[str]:
        if not self.shading or (total := self._totals.get(tile, 0)) == 0:
            return []
        summed = " in all" * (len(self._stands_for[tile]) > len(span(tile.item)))
        return [self.shading.spell(total) + (f"{summed}, {total / self._sum:.1%}" if total else "")]
