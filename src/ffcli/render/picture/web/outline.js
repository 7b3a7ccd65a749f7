// The model as page.py wrote it, and the part of it that is open.
//
// A leaf has a number, by which the flat lists of `data` go. A nesting (the scopes, or the series-parallel structure)
// puts the leaves in an order of its own. An item of a nesting is a box (an object) or a leaf's position (a number).

const data = JSON.parse(document.getElementById("data").textContent);
const LEAVES = data.appearance.length;
const MAX_PARALLEL_LINKS = 3;

const range = (start, stop) => Array.from({ length: stop - start }, (_, i) => start + i);

/** The last index below `count` whose `valueAt` is at most `value`. */
function bisect(count, valueAt, value) {
  let [low, high] = [0, count];
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (valueAt(middle) <= value) low = middle;
    else high = middle;
  }
  return low;
}

// Leaves and tensors. A tensor is a leaf's output, and has a number too.

const appearanceOf = (leaf) => data.appearances[data.appearance[leaf]];
const nameOf = (leaf) => data.names[data.firstNode[leaf]];
const fullTitleOf = (leaf) => data.titles[leaf] || nameOf(leaf);
const leafOfNode = (node) => bisect(LEAVES, (leaf) => data.firstNode[leaf], node);
const makerOf = (tensor) => bisect(LEAVES, (leaf) => data.firstTensor[leaf], tensor);
const tensorsOf = (leaf) => range(data.firstTensor[leaf], data.firstTensor[leaf + 1]);
const tensorName = (tensor) => data.tensors[tensor] || nameOf(makerOf(tensor));
const portOf = (tensor) => appearanceOf(makerOf(tensor)).ports[tensor - data.firstTensor[makerOf(tensor)]];
const tensorRead = (read) => data.firstTensor[data.readSource[read]] + data.readPort[read];
const inputsOf = (leaf) => [...new Set(range(data.firstRead[leaf], data.firstRead[leaf + 1]).map(tensorRead))];

/** Calls `visit` with the tensor, the leaf that makes it and the leaf that reads it, for every edge. */
function forEachRead(visit) {
  for (let leaf = 0; leaf < LEAVES; leaf++) {
    for (let read = data.firstRead[leaf]; read < data.firstRead[leaf + 1]; read++) {
      visit(tensorRead(read), data.readSource[read], leaf);
    }
  }
}

/** For each of some tensors, the leaves that read it. */
function readersOf(tensors) {
  const readers = new Map(tensors.map((tensor) => [tensor, new Set()]));
  forEachRead((tensor, _, leaf) => readers.get(tensor)?.add(leaf));
  return readers;
}

// Boxes

const isBox = (item) => typeof item === "object";
const startOf = (item) => (isBox(item) ? item.start : item);
const stopOf = (item) => (isBox(item) ? item.stop : item + 1);
const sizeOf = (item) => stopOf(item) - startOf(item);
const holds = (item, position) => startOf(item) <= position && position < stopOf(item);
/** What is drawn for an item: one copy for a repeat, and otherwise itself. */
const shownOf = (item) => (item.kind === "repeat" ? item.children[item.shown ?? 0] : item);
const copiesOf = (item) => (item.kind === "repeat" ? item.children.length : 1);
const childIndex = (box, position) => bisect(box.children.length, (i) => startOf(box.children[i]), position);

/** The nesting that is on show. */
let nesting;
const leafAt = (position) => nesting.order?.[position] ?? position;
const positionOf = (leaf) => nesting.positions?.[leaf] ?? leaf;

/** Changes to a nesting by its name. On first use its boxes are numbered, and how they start is noted. */
function useNesting(name) {
  nesting = data.nestings[name];
  if (nesting.boxes) return;
  Object.assign(nesting, { name, boxes: [], positions: nesting.order && new Array(LEAVES) });
  nesting.order?.forEach((leaf, position) => (nesting.positions[leaf] = position));
  const number = (box) => {
    Object.assign(box, { id: nesting.boxes.length, atFirst: { open: box.open, shown: box.shown } });
    nesting.boxes.push(box);
    box.children.filter(isBox).forEach(number);
  };
  number(nesting.root);
}

function titleOf(item) {
  return isBox(item) ? item.title : [...fullTitleOf(leafAt(item))].slice(nesting.prefix[item]).join("");
}

/** A copy of a repeat by its own name, or by its place if it has none. */
function copyName(repeat) {
  const shown = shownOf(repeat);
  return shown.path || !isBox(shown) ? titleOf(shown) : `copy ${(repeat.shown ?? 0) + 1} of ${copiesOf(repeat)}`;
}

/** The boxes around an item, outermost first. */
function boxesAround(item) {
  const boxes = [];
  for (let box = nesting.root; isBox(box) && box !== item; box = box.children[childIndex(box, startOf(item))]) {
    boxes.push(box);
  }
  return boxes;
}

/** Opens all that hides an item, and turns each repeat to the copy that has it. */
function reveal(item) {
  for (const box of boxesAround(item)) {
    if (box.kind === "repeat") turn(box, childIndex(box, startOf(item)) - (box.shown ?? 0));
    else box.open = true;
  }
}

/** Shows another copy of a repeat, opened as the last one was. Returns each old item's counterpart. */
function turn(repeat, by) {
  const counterparts = new Map();
  const copy = (from, to) => {
    counterparts.set(from, to);
    if (!isBox(from)) return;
    Object.assign(to, { open: from.open, shown: from.shown });
    from.children.forEach((child, i) => copy(child, to.children[i]));
  };
  const old = shownOf(repeat);
  repeat.shown = ((repeat.shown ?? 0) + by + copiesOf(repeat)) % copiesOf(repeat);
  copy(old, shownOf(repeat));
  return counterparts;
}

/** How many copies of an item count towards a measure. Those in other stages are on other devices. */
function timesOf(measure, item) {
  const counts = (box) => !(measure.perDevice && shownOf(box).kind === "stage");
  return [...boxesAround(item), item].filter(counts).reduce((product, box) => product * copiesOf(box), 1);
}

/** A measure's sum over an item, or null if any of it is unknown. */
function totalOf(measure, item) {
  let sum = 0;
  for (let position = startOf(item); position < stopOf(item); position++) {
    const value = measure.values[leafAt(position)];
    if (value === null) return null;
    sum += value;
  }
  return sum;
}

// The view

/**
 * The parts that show, parents first, and the links between the tiles among them. A part is a frame if it has
 * children, and otherwise a tile. `tiles` has the tile that stands for each position, in whichever copy of a repeat.
 */
function currentView() {
  const parts = [];
  const tiles = new Array(LEAVES).fill(null);
  const add = (item, parent) => {
    const shown = shownOf(item);
    const level = parent ? parent.level + 1 : 0;
    const part = { id: `p${parts.length}`, item, shown, parent, level, children: [], carried: [] };
    parts.push(part);
    if (shown.open) part.children = shown.children.map((child) => add(child, part));
    else tiles.fill(part, startOf(shown), stopOf(shown));
    for (let start = startOf(item); start < stopOf(item); start += sizeOf(shown)) {
      if (start !== startOf(shown)) tiles.copyWithin(start, startOf(shown), stopOf(shown));
    }
    return part;
  };
  nesting.root.children.forEach((item) => add(item, null));
  const links = linksBetween(tiles);
  return { parts, tiles, links, barriers: barriersBetween(tiles) };
}

/** As view.py does: edges.py has folded the edges, and what is left is to drop those that a closed box hides. */
function linksBetween(tiles) {
  const links = new Map();
  for (const [from, ports, to, allRemarks, loop] of nesting.edges) {
    const [source, target] = [tiles[from], tiles[to]];
    if (loop ? loop <= sizeOf(target.item) : source === target) continue;
    const fits = (tile, repeat) => !repeat || sizeOf(tile.item) <= repeat;
    const remarks = allRemarks.filter(([, ours, theirs]) => fits(source, ours) && fits(target, theirs)).map(([text]) => text);
    if (loop) {
      const words = [`reads ${titleOf(source.item)} of the copy before`, ...remarks].join(", ");
      if (!target.carried.includes(words)) target.carried.push(words);
      continue;
    }
    const key = JSON.stringify([source.id, target.id, remarks]);
    if (!links.has(key)) links.set(key, { key, source, target, remarks, ports: new Map() });
    for (const port of ports) links.get(key).ports.set(`${from}:${port}`, appearanceOf(leafAt(from)).ports[port]);
  }
  return [...Map.groupBy(links.values(), (link) => link.source.id + link.target.id).values()].flatMap(bundled);
}

/** The links between two tiles, joined into one where there are many. */
function bundled(links) {
  if (links.length <= MAX_PARALLEL_LINKS) return links;
  const ports = new Map(links.flatMap((link) => [...link.ports]));
  return [{ ...links[0], ports, remarks: [`${links.length} edges, of different copies`] }];
}

/** The orderings that were added to make the graph series-parallel, where they lie between tiles. */
function barriersBetween(tiles) {
  const barriers = new Map();
  for (const sides of nesting.barriers) {
    const [before, after] = sides.map((side) => [...new Set(side.map((position) => tiles[position]))]);
    const isForward = before.every((a) => after.every((b) => startOf(a.item) < startOf(b.item)));
    const id = [before, after].map((side) => side.map((tile) => tile.id)).join("-");
    if (isForward) barriers.set(id, { id, before, after });
  }
  return [...barriers.values()];
}

/** A count, bytes ("B") or seconds ("s"), as `ffcli/units.py` spells them. */
function quantity(value, unit) {
  if (value === null) return "unknown";
  const [base, first, names] = {
    "": [1000, 0, ["", "k", "M", "G", "T", "P", "E"]],
    B: [1024, 0, [" B", " KiB", " MiB", " GiB", " TiB"]],
    s: [1000, -2, [" us", " ms", " s"]],
  }[unit];
  const rounded = unit === "B" ? value : Number(value.toPrecision(3));
  const step = Math.max(0, names.findLastIndex((_, i) => rounded >= base ** (first + i)));
  const scaled = rounded / base ** (first + step);
  const whole = step === 0 && unit !== "s";
  return `${whole ? scaled : scaled.toFixed(unit === "B" ? 1 : scaled < 10 ? 2 : scaled < 100 ? 1 : 0)}${names[step]}`;
}
