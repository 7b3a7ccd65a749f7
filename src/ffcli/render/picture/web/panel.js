// What stands beside the drawing: the details of the selection, and the legend.
//
// A selection is { item, node, tensors }: an item of the nesting; for a leaf, which of its nodes was meant; and the
// tensors that are followed, if those were chosen and not the leaf as a whole.

/** A long list shows this many entries at first, and as many more each time that it is asked. */
const LISTED_AT_ONCE = 50;

function tag(name, ...children) {
  const element = document.createElement(name);
  element.append(...children);
  return element;
}

function painted(name, className, style) {
  const element = Object.assign(tag(name), { className });
  Object.assign(element.style, style);
  return element;
}

/** A heading over rows of a name and a value, or nothing if there are no rows. */
function section(heading, rows) {
  const cells = rows.flatMap(([name, ...value]) => [tag("dt", name), tag("dd", ...value)]);
  return rows.length ? [tag("h3", heading), tag("dl", ...cells)] : [];
}

/** A list entry that calls `onclick`. */
function entry(name, remark, onclick) {
  return tag("li", Object.assign(tag("button", tag("span", name), tag("span", remark)), { onclick }));
}

/** Adds an entry for each thing to a list. Those of a long tail are made only when they are asked for. */
function fill(list, things, entryOf, start = 0) {
  const stop = start + LISTED_AT_ONCE;
  list.append(...things.slice(start, stop).map((thing, i) => entryOf(thing, start + i)));
  if (stop < things.length) {
    const more = entry(`${(things.length - stop).toLocaleString("en")} more…`, "", () => {
      more.remove();
      fill(list, things, entryOf, stop);
      list.children[stop].firstChild.focus({ preventScroll: true });
    });
    more.className = "more";
    list.append(more);
  }
  return list;
}

const listSection = (heading, things, entryOf) => (things.length ? [tag("h3", heading), fill(tag("ul"), things, entryOf)] : []);

/** A leaf's own node goes by what is drawn, such as a collective's name; a node inside it, by its operator. */
function operatorOf(node) {
  const leaf = leafOfNode(node);
  return node === data.firstNode[leaf] ? appearanceOf(leaf).operator : data.sheets[data.sheet[node]][0];
}

const nodeSelection = (node) => ({ item: positionOf(leafOfNode(node)), node });
const tensorSelection = (tensors) => ({ item: positionOf(makerOf(tensors[0])), tensors });

const nodeEntry = (node) => entry(data.names[node], operatorOf(node), () => goTo(nodeSelection(node)));
const leafEntry = (leaf) => entry(fullTitleOf(leaf), appearanceOf(leaf).operator, () => goTo({ item: positionOf(leaf) }));
const tensorEntry = (tensor) => entry(tensorName(tensor), portOf(tensor).lines[0] ?? "", () => goTo(tensorSelection([tensor])));

/** Each tensor, with its readers below it. */
function tensorsWithReaders(heading, tensors) {
  const readers = readersOf(tensors);
  return listSection(heading, tensors, (tensor) => {
    const item = tensorEntry(tensor);
    item.append(fill(tag("ul"), [...readers.get(tensor)], leafEntry));
    return item;
  });
}

/** What one copy of an item costs, and what all its copies do. */
function costSection(item) {
  const isWhole = item === nesting.root;
  const rows = [];
  for (const [metric, measure] of Object.entries(data.measures)) {
    const one = totalOf(measure, shownOf(item));
    // For the whole of a plan, its own breakdown has the time and the memory.
    if (one === 0 || (isWhole && measure.perDevice)) continue;
    const times = timesOf(measure, item);
    const whole = (measure.whole ??= totalOf(measure, nesting.root));
    const remarks = [measure.noun ? "" : measure.meaning, measure.proviso];
    if (one && whole && !isWhole) {
      const all = times > 1 ? `x ${times} = ${quantity(one * times, measure.unit)}` : "";
      const share = measure.perDevice ? "" : `${((100 * one * times) / whole).toFixed(1)}% of the model`;
      remarks.unshift([all, share].filter(Boolean).join(", "));
    }
    rows.push([measure.noun || metric, quantity(one, measure.unit), ...remarks.filter(Boolean).map((text) => tag("p", text))]);
  }
  return section(repeatAround(item) ? "Cost of one copy" : "Cost", rows);
}

function leafDetails(position, chosenNode) {
  const leaf = leafAt(position);
  const [own, ...inside] = range(data.firstNode[leaf], data.firstNode[leaf + 1]);
  const node = chosenNode ?? own;
  const sheet = Object.entries(data.sheets[data.sheet[node]]?.[1] ?? {}).flatMap(([heading, rows]) => section(heading, rows));
  const others = listSection("Drawn in the same tile", [own, ...inside].filter((other) => other !== node), nodeEntry);
  if (node !== own) return [tag("h2", data.names[node]), tag("p", operatorOf(node)), ...sheet, ...others];
  return [
    tag("h2", fullTitleOf(leaf)),
    tag("p", appearanceOf(leaf).operator + (data.titles[leaf] ? `; the node ${nameOf(leaf)}` : "")),
    ...costSection(position),
    ...sheet,
    ...listSection("Reads", inputsOf(leaf), tensorEntry),
    ...tensorsWithReaders("Makes, and is read by", tensorsOf(leaf)),
    ...others,
  ];
}

function tensorDetails(tensors) {
  if (tensors.length > 1) return [tag("h2", `${tensors.length} tensors`), ...tensorsWithReaders("Each, and its readers", tensors)];
  const [tensor] = tensors;
  const { lines, sizes } = portOf(tensor);
  return [
    tag("h2", tensorName(tensor)),
    tag("p", ["tensor", ...lines].join(" ")),
    ...section("Sizes", sizes),
    ...listSection("Made by", [makerOf(tensor)], leafEntry),
    ...listSection("Read by", [...readersOf(tensors).get(tensor)], leafEntry),
  ];
}

function boxDetails(item) {
  const shown = shownOf(item);
  const isWhole = item === nesting.root;
  const remarks = [shown.contents, shown.remark, ...(isWhole ? nesting.captions : [])].filter(Boolean);
  return [tag("h2", isWhole ? data.title : titleOf(item)), ...remarks.map((text) => tag("p", text)), ...costSection(item)];
}

function copyChooser(repeat) {
  const button = (text, by) => Object.assign(tag("button", text), { onclick: () => turnRepeat(repeat, by) });
  return [tag("h3", `Copy on show, of ${titleOf(repeat)}`), tag("p", copyName(repeat)), button("Previous", -1), " ", button("Next", 1)];
}

/** The innermost repeat that an item is, or lies in. */
const repeatAround = (item) => [...boxesAround(item), item].findLast((box) => box.kind === "repeat");

function showDetails({ item, node, tensors }) {
  const shown = shownOf(item);
  const [heading, ...rest] = tensors ? tensorDetails(tensors) : isBox(shown) ? boxDetails(item) : leafDetails(shown, node);
  const repeat = repeatAround(item);
  rest.splice(1, 0, ...(repeat ? copyChooser(repeat) : []));
  document.getElementById("details").replaceChildren(heading, ...rest);
  document.getElementById("panel").scrollTop = 0;
}

function showLegend(view, measure) {
  const patch = (background) => painted("span", "patch", { background });
  const shades = [0, 0.5, 1].map((share) => ({
    fill: data.shades[share * (data.shades.length - 1)],
    meaning: quantity(share * view.greatest, measure?.unit ?? ""),
  }));
  const rows = (measure ? shades : Object.values(data.families)).map(({ fill, meaning }) => [patch(fill), meaning]);
  const ports = view.links.flatMap((link) => [...link.ports.values()]);
  const strokes = new Set(ports.map((port) => port.stroke));
  if (view.parts.some((part) => part.badge)) rows.push(["x N", "N alike, drawn once"]);
  if (strokes.has("pieces")) rows.push(["━━", "on several devices"], ["n/4", "size n in 4 slices"]);
  if (strokes.has("sums")) rows.push(["┅┅", "partial sums"]);
  if (view.barriers.length) rows.push(["- - -", "added ordering"]);
  rows.push(...new Map(ports.flatMap((port) => port.sizes)));
  const remark = measure ? [tag("p", `Shaded by ${measure.meaning}, over all copies ${measure.proviso}`)] : [];
  document.getElementById("legend").replaceChildren(...section("Legend", rows), ...remark);
}
