"""The orderings that a series-parallel method added, between the tiles of a view."""

from __future__ import annotations

from typing import NamedTuple

from ffcli.render.picture.view import Part, View


class Ordering(NamedTuple):
    """Every tile in `after` waits for every tile in `before`."""

    before: tuple[Part, ...]
    after: tuple[Part, ...]

    @property
    def needs_bar(self) -> bool:
        """Whether a bar between its two sides takes fewer arrows than one for each pair."""
        return len(self.before) * len(self.after) > len(self.before) + len(self.after)


def added_orderings(view: View) -> list[Ordering]:
    """Those of `synchronize`, less the ones that lie within one tile."""
    result = view.outline.decomposition
    if result is None or result.method != "synchronize":
        return []
    index = {step.name: place for place, step in enumerate(view.outline.steps)}
    found: dict[Ordering, None] = {}
    for barrier in result.added_orderings:
        before, after = ([index[str(n)] for n in side if str(n) in index] for side in barrier)
        if before and after and view.joins(before[-1], after[0]):
            sides = (dict.fromkeys(filter(None, map(view.tile, side))) for side in (before, after))
            found[Ordering(*map(tuple, sides))] = None
    return [ordering for ordering in found if all(ordering) and not set(ordering.before) & set(ordering.after)]
