// Laying out a view with dagre, and drawing it as SVG. Users' text only ever becomes text nodes.

const FONTS = { name: "bold 13px", line: "11px", edge: "10px" };
const LINE = 14;
const PADDING = 10;
const HANDLE = 24;
const MAX_LABEL = 120;
const MAX_OUTPUTS = 3;

const ruler = document.createElement("canvas").getContext("2d");

function widthOf(text, font) {
  ruler.font = `${FONTS[font]} Helvetica, Arial, sans-serif`;
  return Math.ceil(ruler.measureText(text).width);
}

function shape(parent, tag, attributes, text) {
  const element = parent.appendChild(document.createElementNS(parent.namespaceURI, tag));
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  if (text !== undefined) element.textContent = text;
  return element;
}

const shortened = (text) => (text.length > MAX_LABEL ? `${text.slice(0, MAX_LABEL)}…` : text);

/** What one copy of a part costs, with the number of copies: `218M parameters x 32`. */
function costLine(part, measure) {
  const one = measure ? totalOf(measure, part.shown) : 0;
  if (one === 0) return "";
  const times = timesOf(measure, part.item);
  return `${quantity(one, measure.unit)} ${measure.noun}`.trim() + (times > 1 ? ` x ${times}` : "");
}

/** For each tile, lines for the model's outputs that it makes. Of a repeat, the copy on show speaks if it has any. */
function outputLines(view) {
  const outputs = new Map();
  for (const [leaf, port] of data.results) {
    const tile = view.tiles[positionOf(leaf)];
    if (!outputs.has(tile)) outputs.set(tile, []);
    outputs.get(tile).push(data.firstTensor[leaf] + port);
  }
  for (const [tile, tensors] of outputs) {
    const own = tensors.filter((tensor) => holds(tile.shown, positionOf(makerOf(tensor))));
    const listed = own.length ? own : tensors;
    const lines = listed.map((tensor) => `output ${tensorName(tensor)} ${portOf(tensor).lines.join(", ")}`);
    outputs.set(tile, lines.length > MAX_OUTPUTS ? [`${lines.length} outputs`] : lines);
  }
  return outputs;
}

/** Gives each part its `name`, `badge`, `remark`, `lines` and `fill`. The panel has a name in full, however long. */
function describe(view, measure) {
  const totals = new Map();
  const faulty = new Set();
  view.tiles.forEach((tile, position) => appearanceOf(leafAt(position)).fault && faulty.add(tile));
  for (const tile of measure ? new Set(view.tiles) : []) {
    totals.set(tile, totalOf(measure, tile.shown) * timesOf(measure, tile.item));
  }
  view.greatest = [...totals.values()].reduce((a, b) => Math.max(a, b), 0);
  const outputs = outputLines(view);
  for (const part of view.parts) {
    const [title, isFrame] = [titleOf(part.item), part.children.length > 0];
    const appearance = isBox(part.shown) ? null : appearanceOf(leafAt(part.shown));
    const roles = (nesting.witness ?? []).filter(([position]) => view.tiles[position] === part).map(([, role]) => role);
    // A stage's devices are its own, so they come with its name even for the first copy.
    const namesItsCopy = part.item.shown || (part.item !== part.shown && part.shown.remark);
    const about = [namesItsCopy ? `showing ${copyName(part.item)}` : "", part.shown.remark, costLine(part, measure)];
    part.name = (appearance ? "" : isFrame ? "▾ " : "▸ ") + shortened(title);
    part.badge = copiesOf(part.item) > 1 ? `x ${copiesOf(part.item)}` : "";
    part.remark = isFrame ? about.filter(Boolean).join(" · ") : "";
    part.isMarked = faulty.has(part) || roles.length > 0;
    part.lines = [
      ...(appearance ? appearance.lines.filter((line) => line !== title) : [part.shown.contents]),
      ...part.carried,
      ...(outputs.get(part) ?? []),
      ...(isFrame ? [] : about),
      roles.length ? `witness ${roles.join(", ")}` : "",
      faulty.has(part) ? (appearance ? `error: ${appearance.fault}` : "has an error") : "",
    ]
      .filter(Boolean)
      .map(shortened);
    const share = (totals.get(part) ?? 0) / (view.greatest || 1);
    part.fill = measure ? data.shades[Math.round(share * (data.shades.length - 1))] : data.families[appearance?.family]?.fill;
  }
}

const badgeWidth = (part) => (part.badge ? widthOf(part.badge, "name") + 12 : 0);
const remarkWidth = (part) => (part.remark ? widthOf(part.remark, "line") + PADDING : 0);
const headWidth = (part) => widthOf(part.name, "name") + badgeWidth(part) + remarkWidth(part) + 2 * PADDING;

function shapeLines(link) {
  const kinds = [...new Set([...link.ports.values()].map((port) => port.lines.join("\n")))].filter(Boolean);
  return kinds.length > 2 ? [`${link.ports.size} tensors`] : kinds.flatMap((kind) => kind.split("\n"));
}

/** The innermost frame around some tiles, if there is one. */
function frameAround(tiles) {
  let frame = tiles[0].parent;
  while (frame && !tiles.every((tile) => holds(frame.shown, startOf(tile.shown)))) frame = frame.parent;
  return frame;
}

/** Gives each part and bar a `place` (its centre and size) and each link a `route`. Returns the size of the whole. */
function layOut(view) {
  const graph = new dagre.graphlib.Graph({ compound: true, multigraph: true });
  graph.setGraph({ nodesep: 24, edgesep: 14, ranksep: 2 * HANDLE, marginx: 16, marginy: 16 });
  for (const part of view.parts) {
    // dagre gives a frame no room for its name, so its first child keeps that much free.
    part.least = Math.max(headWidth(part), part.parent?.children[0] === part ? part.parent.least - PADDING : 0);
    const width = Math.max(headWidth(part), ...part.lines.map((line) => widthOf(line, "line") + 2 * PADDING));
    part.size = { width, height: LINE * part.lines.length + 26 };
    graph.setNode(part.id, part.children.length ? {} : { ...part.size, width: Math.max(width, part.least) });
    if (part.parent) graph.setParent(part.id, part.parent.id);
  }
  const labelled = new Set();
  for (const link of view.links) {
    const tensors = [...link.ports.keys()];
    link.lines = [...(tensors.every((tensor) => labelled.has(tensor)) ? [] : shapeLines(link)), ...link.remarks];
    tensors.forEach((tensor) => labelled.add(tensor));
  }
  view.orderings = [];
  for (const bar of view.barriers) {
    graph.setNode(bar.id, { width: 80, height: 4 });
    const frame = frameAround([...bar.before, ...bar.after]);
    if (frame) graph.setParent(bar.id, frame.id);
    for (const source of bar.before) view.orderings.push({ key: "added", source, target: bar, lines: [] });
    for (const target of bar.after) view.orderings.push({ key: "added", source: bar, target, lines: [] });
  }
  const edges = [...view.links, ...view.orderings];
  for (const { source, target, lines, key } of edges) {
    const width = Math.max(0, ...lines.map((line) => widthOf(line, "edge")));
    graph.setEdge(source.id, target.id, { width, height: Math.max(0, lines.length - 2) * 11 + 1, labeloffset: 5 }, key);
  }
  dagre.layout(graph);
  for (const part of view.parts) part.place = { ...graph.node(part.id), ...(part.children.length ? {} : part.size) };
  for (const bar of view.barriers) bar.place = graph.node(bar.id);
  for (const edge of edges) edge.route = graph.edge(edge.source.id, edge.target.id, edge.key);
  return view.parts.length ? graph.graph() : { width: 1, height: 1 };
}

/** Where an edge that comes from `point` meets the top or bottom of a tile. */
function contact(place, point) {
  const reach = place.width / 2 - PADDING;
  const x = place.x + Math.max(-reach, Math.min(reach, (point.x - place.x) / 2));
  return { x, y: place.y + (Math.sign(point.y - place.y) * place.height) / 2 };
}

/** A curve that passes each bend of a route vertically, so that it stays in the lane that dagre left for it. */
function curve({ source, target, route }) {
  const bends = route.points.slice(1, -1);
  const points = [contact(source.place, bends[0]), ...bends, contact(target.place, bends.at(-1))];
  const segments = points.slice(1).map((to, i) => {
    const [from, middle] = [points[i], (points[i].y + to.y) / 2];
    const last = i === points.length - 2;
    return `C${from.x} ${middle} ${last ? (from.x + 3 * to.x) / 4 : to.x} ${middle} ${to.x} ${to.y}`;
  });
  return `M${points[0].x} ${points[0].y}${segments.join("")}`;
}

function drawLink(layer, link) {
  const ports = [...link.ports.values()];
  const stroke = ["sums", "pieces", "whole"].find((kind) => ports.some((port) => port.stroke === kind));
  const group = shape(layer, "g", { class: `edge ${stroke}` });
  shape(group, "path", { class: "line", d: curve(link) });
  shape(group, "path", { class: "reach", d: curve(link) }); // wider, to be easy to click
  const { x, y, width } = link.route;
  link.lines.forEach((line, i) => {
    const place = { x: x - width / 2, y: y + (i - link.lines.length / 2) * 11 + 9 };
    shape(group, "text", link.remarks.includes(line) ? { ...place, class: "copies" } : place, line);
  });
  return group;
}

function drawOrderings(layer, view) {
  for (const edge of view.orderings) shape(layer, "path", { class: "added", d: curve(edge) });
  for (const { x, y, width, height } of view.barriers.map((bar) => bar.place)) {
    shape(layer, "rect", { class: "barrier", x: x - width / 2, y: y - height / 2, width, height });
  }
}

const groundOf = (frame) => (frame.level % 2 ? "ground odd" : "ground");

function drawGround(layer, frame) {
  const { x, y, width, height } = frame.place;
  return shape(layer, "rect", { class: groundOf(frame), x: x - width / 2, y: y - height / 2, width, height, rx: 8 });
}

function drawPart(layer, part) {
  const { x, y, width, height } = part.place;
  const open = part.children.length > 0;
  const classes = [open ? "frame" : "node", part.badge && "repeat", !open && part.fill && "coloured"];
  classes.push(part.isMarked && "marked", ["series", "parallel"].includes(part.shown.kind) && part.shown.kind);
  const group = shape(layer, "g", {
    class: classes.filter(Boolean).join(" "),
    transform: `translate(${x - width / 2} ${y - height / 2})`,
    tabindex: 0,
    role: "button",
    "aria-label": [titleOf(part.item), part.badge, ...part.lines].filter(Boolean).join(", "),
    ...(isBox(part.shown) ? { "aria-expanded": open } : {}),
  });
  if (!open && isBox(part.shown)) shape(group, "rect", { class: "behind", x: 4, y: -4, width, height, rx: 8 });
  const outline = shape(group, "rect", { class: "outline", width, height, rx: 8 });
  if (!open && part.fill) outline.style.fill = part.fill;
  const head = headWidth(part) - 2 * PADDING;
  if (open) {
    shape(group, "rect", { class: groundOf(part), x: PADDING - 2, y: 4, width: head + 4, height: 17 }); // hides edges
    shape(group, "rect", { class: "handle", width, height: HANDLE });
  }
  const left = open ? PADDING : (width - head) / 2;
  shape(group, "text", { class: "name", x: open ? left : (width - badgeWidth(part)) / 2, y: 17 }, part.name);
  if (part.badge) {
    const badge = shape(group, "g", {
      class: "badge",
      transform: `translate(${left + head - remarkWidth(part) - badgeWidth(part) + 6} 4)`,
    });
    shape(badge, "rect", { width: badgeWidth(part) - 4, height: 17, rx: 4 });
    shape(badge, "text", { x: badgeWidth(part) / 2 - 2, y: 12.5 }, part.badge);
  }
  if (part.remark) {
    shape(group, "text", { class: "remark", x: left + head - remarkWidth(part) + PADDING, y: 17 }, part.remark);
  }
  if (!open) part.lines.forEach((line, i) => shape(group, "text", { x: width / 2, y: 31 + i * LINE }, line));
  return group;
}

/** Replaces what is in `scene` with the parts that are open now. Parts come in reading order, which Tab follows. */
function draw(scene, measure) {
  const view = currentView();
  describe(view, measure);
  view.size = layOut(view);
  scene.replaceChildren();
  for (const part of view.parts) if (part.children.length) part.ground = drawGround(scene, part);
  for (const link of view.links) link.element = drawLink(scene, link);
  drawOrderings(scene, view);
  for (const part of view.parts) part.element = drawPart(scene, part);
  return view;
}
