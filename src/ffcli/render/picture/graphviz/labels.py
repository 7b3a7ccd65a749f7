"""What a view says in Graphviz's HTML-like labels: on its tiles, its frames and its edges, and in its legend."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from ffcli.render.dot_text import markup, showable
from ffcli.render.picture.folding.boxes import Box, contents, name_range, span
from ffcli.render.picture.leaves.leaf import Leaf
from ffcli.render.picture.measures import Measure
from ffcli.render.picture.palette import ALERT, EDGE, FAINT_INK, FAMILIES, INK, REPEAT, shade
from ffcli.render.picture.view import Link, Part, View
from ffcli.text import listing

#: Graphviz measures text in whole pixels at 96 to the inch. At other sizes a browser draws it wider than its box.
_TITLE, _BODY, _SMALL = 12, 10.5, 9
_BAR_WIDTH = 120
_KEYS_IN_A_ROW = 3
#: In characters.
_FORMULA_WIDTH, _FAULT_WIDTH = 110, 48
#: A link with more shapes than this gives the number of its tensors in their place.
_LISTED_SHAPES = 2
_LISTED_OUTPUTS = 3

_CLOSED = {"shape": "box3d", "style": "filled", "fillcolor": "white", "margin": "0.18,0.11"}


def _text(words: str, size: float = _BODY, colour: str = INK, *, bold: bool = False) -> str:
    inner = f"<b>{markup(words)}</b>" if bold else markup(words)
    return f'<font point-size="{size}" color="{colour}">{inner}</font>'


def _cell(content: str, attributes: str = "") -> str:
    return f"<td {attributes}>{content}</td>" if attributes else f"<td>{content}</td>"


def _table(rows: Iterable[str], *, padding: int = 0, spacing: int = 0) -> str:
    """Each row is one or more cells."""
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    return f'<table border="0" cellspacing="{spacing}" cellpadding="{padding}" align="center">{body}</table>'


class Labels:
    """The labels of one view. With `shading`, tiles are coloured by that measure and not by their family."""

    def __init__(self, view: View, shading: Measure | None) -> None:
        self.view, self._leaves, self._shading = view, view.outline.leaves, shading
        result = view.outline.decomposition
        self._witness = dict(zip(map(str, result.witness), "abcd", strict=True)) if result and result.witness else {}
        #: The leaves that each tile stands for, over all the copies of the repeats around it.
        self._stands_for: dict[Part, list[Leaf]] = {}
        for tile, leaf in zip(view.tiles, self._leaves, strict=True):
            if tile:
                self._stands_for.setdefault(tile, []).append(leaf)
        self._totals = {tile: shading.total(self._counted(tile)) for tile in self._stands_for} if shading else {}
        self._greatest = max(filter(None, self._totals.values()), default=0.0)
        self._sum = sum(filter(None, self._totals.values()))

    def _counted(self, tile: Part) -> list[Leaf]:
        """The leaves in a tile's total. A device's figure lacks the copies that are in other stages."""
        leaves = self._stands_for[tile]
        if self._shading and self._shading.per_device:
            stages = {self._leaves[index].stage for index in span(tile.item)}
            return [leaf for leaf in leaves if leaf.stage in stages]
        return leaves

    # Tiles

    def tile(self, tile: Part, remark: str = "") -> dict[str, str]:
        """The attributes of a tile's node: its label, its shape and its colour."""
        fault = ""
        if isinstance(tile.item, Box):
            rows, attributes = list(self._box_rows(tile.item)), dict(_CLOSED)
            rows[:0] = [_cell(_text(tile.devices))] if tile.devices else []
            fault = next((leaf.appearance.fault for leaf in self._stands_for[tile] if leaf.appearance.fault), "")
        else:
            appearance = self._leaves[tile.item].appearance
            rows = [_cell(_text(line)) for line in appearance.lines if line != tile.title]
            attributes, fault = {"fillcolor": FAMILIES[appearance.family].fill}, appearance.fault
        leaves = self._stands_for.get(tile, ())
        if not leaves:
            attributes = {"fillcolor": "white", "style": "rounded,dashed,filled"}
        elif self._shading:
            attributes["fillcolor"] = shade((self._totals[tile] or 0) / (self._greatest or 1))
        for link in self.view.carried.get(tile, ()):
            words = ", ".join([f"reads {link.source.title} of the copy before", *link.remarks])
            rows.append(_cell(_text(words, _SMALL, REPEAT)))
        marks = [self._witness[leaf.nodes[0]] for leaf in leaves if leaf.nodes[0] in self._witness]
        if marks or fault or tile.item == self.view.unfolding.focus:
            attributes |= {"color": ALERT, "penwidth": "3"}
        lines = [*_output_lines(leaves), self._cost(tile), f"witness {', '.join(marks)}" if marks else "", remark]
        lines += textwrap.wrap(f"error: {fault}", _FAULT_WIDTH, max_lines=4) if fault else []
        rows += [_cell(_text(line, bold=True)) for line in lines if line]
        # Graphviz would stretch a badge to a tile's width, so here the count is text.
        count = _text(f"  x {tile.copies}", _TITLE, REPEAT, bold=True) if tile.copies > 1 else ""
        name = _cell(_text(tile.title, _TITLE, bold=True) + count)
        return {"label": f"<{_table([name, *rows])}>", **attributes}

    def _box_rows(self, box: Box) -> Iterator[str]:
        leaves, measures = self._leaves[box.start : box.stop], self.view.outline.measures
        ink = INK if self._shading else FAINT_INK
        yield _cell(_text(contents(self._leaves, box), _BODY, ink))
        if measures and not self._shading:
            parameters = measures.of("parameters")
            words = [parameters.spell(total)] if not parameters.assumed and (total := parameters.total(leaves)) else []
            if any(
                note.startswith("quantized")
                for appearance in {leaf.appearance for leaf in leaves}
                for note in appearance.notes
            ):
                words.append("quantized")
            if words:
                yield _cell(_text(", ".join(words), _BODY, ink))
            yield _cell("", 'height="3"')
            yield _family_bar(Counter(leaf.appearance.family for leaf in leaves))
            yield _cell("", 'height="2"')

    def _cost(self, tile: Part) -> str:
        """One copy's figure with its multiplier, and the share of all the copies in the picture."""
        if not self._shading or (total := self._totals.get(tile, 0)) == 0:
            return ""
        shown = span(tile.item)
        words = self._shading.spell(self._shading.total(self._leaves[shown.start : shown.stop]))
        if (copies := len(self._counted(tile)) // len(shown)) > 1:
            words += f" x {copies}"
        return f"{words}, {total / self._sum:.1%}" if total and not self._shading.per_device else words

    # Frames and edges

    def frame(self, frame: Part, colour: str) -> str:
        """The cell with a frame's name, its badge if it stands for several, and what it costs."""
        cells = [_cell(_text(frame.title, _TITLE, colour, bold=True))]
        if frame.copies > 1:
            badge = _text(f"x {frame.copies}", _TITLE, "white", bold=True)
            cells.append(_cell(badge, f'bgcolor="{REPEAT}" cellpadding="3"'))
        shown = span(frame.item)
        remarks = [frame.devices] if frame.devices else []
        if self._shading and (total := self._shading.total(self._leaves[shown.start : shown.stop])):
            remarks.append(self._shading.spell(total) + (" each" if frame.copies > 1 else ""))
        if remarks:
            cells.append(_cell(_text(", ".join(remarks), _BODY, FAINT_INK)))
        return cells[0] if len(cells) == 1 else _cell(_table(["".join(cells)], padding=1, spacing=3))

    # The legend

    def header(self, name: str, *, legend: bool, as_tree: bool) -> str:
        """The picture's name and captions, over its legend. The sizes that were given names are always told."""
        view = self.view
        rows = [_cell(_text(name, 16, bold=True))] if name else []
        rows += [_cell(_text(caption, _BODY, FAINT_INK)) for caption in view.outline.captions()]
        keys = list(self._keys(as_tree)) if legend else []
        remarks = list(self._size_keys())
        if self._shading and (legend or self._shading.assumed):
            remarks.insert(0, f"Shaded by {self._shading.meaning} {self._shading.proviso}".rstrip())
        across = f'colspan="{max(1, 3 * min(len(keys), _KEYS_IN_A_ROW))}" align="left"'
        boxed = [_cell(_text("Legend", _SMALL, FAINT_INK, bold=True), across)] if keys else []
        boxed += ["".join(keys[i : i + _KEYS_IN_A_ROW]) for i in range(0, len(keys), _KEYS_IN_A_ROW)]
        boxed += [_cell(_text(remark, _SMALL, FAINT_INK), across) for remark in remarks]
        if boxed:
            table = _table(boxed, padding=1, spacing=2)
            rows += [_cell("", 'height="4"'), _cell(table, 'border="1" color="#c5cbd6" cellpadding="3"')]
        return "<" + _table([*rows, _cell("", 'height="8"')], padding=1) + ">" if rows else ""

    def _keys(self, as_tree: bool) -> Iterator[str]:
        """The legend explains what is in this picture, and no more."""
        view = self.view
        if self._shading:
            for share in (0, 0.5, 1):
                yield _colour_key(shade(share), self._shading.amount(share * self._greatest))
        else:
            present = {self._leaves[index].appearance.family for index in span(view.unfolding.root)}
            yield from (_colour_key(*swatch) for family, swatch in FAMILIES.items() if family in present)
        if any(part.copies > 1 for part in view.parts()):
            yield _sign_key("x N", "N alike, drawn once", REPEAT)
        if as_tree:
            yield _sign_key("↓", "a series runs downwards")
            return
        strokes = {port.stroke for link in view.links for port in link.ports.values()}
        if strokes - {"whole"}:
            yield _sign_key("━━", "on several devices", EDGE)
            yield _sign_key("n/4", "size n in 4 slices", EDGE)
            yield _sign_key("→", "roles of inputs → outputs")
        if "sums" in strokes:
            yield _sign_key("══", "partial sums", ALERT)
        if view.orderings:
            yield _sign_key("- - -", "added ordering", ALERT)
        if view.neighbours:
            yield _sign_key("- - -", "outside the focus", EDGE)

    def _size_keys(self) -> Iterator[str]:
        ports = [port for link in self.view.links if _lists_shapes(link) for port in link.ports.values()]
        for leaves in self._stands_for.values():
            ports += [leaf.appearance.ports[port] for leaf in leaves for port in leaf.results]
        sizes = dict(size for port in ports for size in port.sizes)
        for name in sorted(sizes, key=lambda name: (len(name), name)):
            yield from textwrap.wrap(f"{name} = {sizes[name]}", _FORMULA_WIDTH, subsequent_indent="      ")


def frame_label(name: str, clearance: int, *, on_the_right: bool) -> str:
    """A frame's name, beside some points of room for edges to enter by."""
    cells = [name, _cell("", f'width="{clearance}"')] if clearance else [name]
    return f"<{_table([''.join(cells[::-1] if on_the_right else cells)])}>"


def edge_label(link: Link, *, with_shapes: bool, with_remarks: bool = True) -> str:
    """The label of a link's edge, or nothing."""
    lines = [_text(line, _SMALL, FAINT_INK) for line in _shape_lines(link)] if with_shapes else []
    if with_remarks and link.remarks:
        lines += [_text(remark, _SMALL, REPEAT) for remark in link.remarks]
    # The backing keeps the text legible where a line passes behind it.
    rows = [_cell("", 'width="4"') + _cell(line, 'align="left" bgcolor="#ffffffcc"') for line in lines]
    return f"<{_table(rows)}>" if rows else ""


def _lists_shapes(link: Link) -> bool:
    return len({port.lines for port in link.ports.values()}) <= _LISTED_SHAPES


def _shape_lines(link: Link) -> Iterator[str]:
    if not _lists_shapes(link):
        yield f"{len(link.ports):,} tensors"
        return
    for lines, count in Counter(port.lines for port in link.ports.values() if port.lines).items():
        yield f"{count:,} of {lines[0]}" if count > 1 else lines[0]
        yield from lines[1:]


def _output_lines(leaves: Sequence[Leaf]) -> list[str]:
    """`output logits [batch, 10]` for each of the model's outputs among some leaves. Like ones share a line."""
    alike: dict[tuple[str, str], list[str]] = {}
    for leaf in leaves:
        for port in leaf.results:
            name = leaf.tensors[port]
            words = "".join(letter for letter in name if not letter.isdigit())
            alike.setdefault((words, ", ".join(leaf.appearance.ports[port].lines)), []).append(name)
    if len(alike) > _LISTED_OUTPUTS:
        return ["outputs " + listing((showable(name) for names in alike.values() for name in names), _LISTED_OUTPUTS)]
    lines = []
    for (_, shape), names in alike.items():
        is_said = names == ["output"] or (len(leaves) == 1 and names == [leaves[0].title])
        lines.append(f"output {shape}" if is_said else f"output {name_range(names[0], names[-1])} {shape}")
    return lines


def _family_bar(counts: Mapping[str, int]) -> str:
    """A strip that shows the mix of operators in a closed box."""
    total = sum(counts.values())
    stripes = []
    for family, swatch in FAMILIES.items():
        if family in counts:
            width = max(2, _BAR_WIDTH * counts[family] // total)
            stripes.append(_cell("", f'bgcolor="{swatch.fill}" width="{width}" height="6"'))
    return _cell(_table(["".join(stripes)]))


def _colour_key(fill: str, meaning: str) -> str:
    patch = _cell("", f'bgcolor="{fill}" border="1" color="{FAINT_INK}" width="16" height="11" fixedsize="true"')
    return patch + _meaning(meaning)


def _sign_key(sign: str, meaning: str, colour: str = INK) -> str:
    return _cell(_text(sign, _SMALL, colour, bold=True)) + _meaning(meaning)


def _meaning(words: str) -> str:
    return _cell(_text(words, _SMALL), 'align="left"') + _cell("", 'width="4"')
