// The model as page.py wrote it, and the part of it that is open. An item is a box (an object) or a step (an index).

const data = JSON.parse(document.getElementById("data").textContent);

const isBox = (item) => typeof item === "object";
const startOf = (item) => (isBox(item) ? item.start : item);
const stopOf = (item) => (isBox(item) ? item.stop : item + 1);
const faceOf = (step) => data.faces[data.face[step]];
const nameOf = (step) => data.names[data.firstNode[step]];
const titleOf = (item) =>
  isBox(item) ? item.title : nameOf(item).replace(new RegExp(`^.{${data.prefix[item]}}`, "su"), "");

/** What is drawn for an item: one member for a repeat, and otherwise itself. */
const memberOf = (item) => (item.kind === "repeat" ? item.children[item.shown ?? 0] : item);
const copiesOf = (item) => (item.kind === "repeat" ? item.children.length : 1);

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

const childIndex = (box, step) => bisect(box.children.length, (i) => startOf(box.children[i]), step);
const stepOfNode = (node) => bisect(data.face.length, (step) => data.firstNode[step], node);

/** The boxes around a step, outermost first. */
function boxesAround(step) {
  const boxes = [];
  for (let item = data.root; isBox(item); item = item.children[childIndex(item, step)]) boxes.push(item);
  return boxes;
}

function* boxesIn(box) {
  yield box;
  for (const child of box.children) if (isBox(child)) yield* boxesIn(child);
}

/** Opens all that hides an item, and turns each repeat to the member that has it. */
function reveal(item) {
  for (const box of boxesAround(startOf(item))) {
    if (box === item) break;
    if (box.kind === "repeat") turn(box, childIndex(box, startOf(item)) - (box.shown ?? 0));
    else box.open = true;
  }
}

/** Shows another member of a repeat, opened as the last one was. */
function turn(repeat, by) {
  const copy = (from, to) => {
    if (!isBox(from)) return;
    Object.assign(to, { open: from.open, shown: from.shown });
    from.children.forEach((child, i) => copy(child, to.children[i]));
  };
  const old = memberOf(repeat);
  repeat.shown = ((repeat.shown ?? 0) + by + copiesOf(repeat)) % copiesOf(repeat);
  copy(old, memberOf(repeat));
}

function* readsOf(step) {
  for (let i = data.firstRead[step]; i < data.firstRead[step + 1]; i++) yield [data.readSource[i], data.readPort[i]];
}

/** A measure's sum over an item, or null if any of it is unknown. */
function totalOf(measure, item) {
  const values = measure.values.slice(startOf(item), stopOf(item));
  return values.includes(null) ? null : values.reduce((sum, value) => sum + value, 0);
}

/**
 * The parts that show, parents first, and the links between the tiles among them. A part is a frame if it has
 * children, and otherwise a tile. `tiles` has the tile that stands for each step, in whichever member of a repeat.
 */
function currentView() {
  const parts = [];
  const tiles = new Array(data.face.length).fill(null);
  const add = (item, parent) => {
    const member = memberOf(item);
    const part = { id: `p${parts.length}`, item, member, parent, level: parent ? parent.level + 1 : 0, children: [] };
    parts.push(part);
    if (member.open) part.children = member.children.map((child) => add(child, part));
    else tiles.fill(part, startOf(member), stopOf(member));
    const size = stopOf(member) - startOf(member);
    for (let start = startOf(item); start < stopOf(item); start += size) {
      if (start !== startOf(member)) tiles.copyWithin(start, startOf(member), stopOf(member));
    }
    return part;
  };
  data.root.children.forEach((item) => add(item, null));
  return { parts, tiles, links: linksBetween(tiles) };
}

function linksBetween(tiles) {
  const links = new Map();
  tiles.forEach((target, step) => {
    for (let i = data.firstRead[step]; i < data.firstRead[step + 1]; i++) {
      const source = tiles[data.readSource[i]];
      if (source === target || crossesMembers(source, data.readSource[i], step)) continue;
      const key = source.id + target.id;
      if (!links.has(key)) links.set(key, { source, target, ports: new Set() });
      links.get(key).ports.add(faceOf(data.readSource[i]).ports[data.readPort[i]]);
    }
  });
  return [...links.values()];
}

/** Whether an edge goes from one member of a repeat to another. Only one member is drawn, so it does not show. */
function crossesMembers(tile, source, target) {
  for (let item = data.root; isBox(item) && item !== tile.item;) {
    const index = childIndex(item, source);
    if (index !== childIndex(item, target)) return item.kind === "repeat";
    item = item.children[index];
  }
  return false;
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
