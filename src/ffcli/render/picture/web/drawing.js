// Laying out a view with dagre, and drawing it as SVG. Users' text only ever becomes text nodes.

const FONTS = { name: "bold 13px", line: "11px", edge: "10px" };
const LINE = 14;
const PADDING = 10;
const HANDLE = 24;
const MAX_LABEL = 120;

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

/** Gives each part its `name`, `badge`, `lines` and `fill`. The panel has a name in full, however long. */
function describe(view, measure) {
  const totals = new Map();
  const results = new Map();
  measure?.values.forEach((value, step) => {
    const sum = totals.get(view.tiles[step]);
    totals.set(view.tiles[step], sum === null || value === null ? null : (sum ?? 0) + value);
  });
  for (const [step, port] of data.results) {
    if (!results.has(view.tiles[step])) results.set(view.tiles[step], []);
    results.get(view.tiles[step]).push(faceOf(step).ports[port].lines.join(", "));
  }
  view.greatest = [...totals.values()].reduce((a, b) => Math.max(a, b), 0);
  for (const part of view.parts) {
    const title = titleOf(part.item) + (part.item.shown ? ` (showing number ${part.item.shown + 1})` : "");
    const [total, outputs = []] = [totals.get(part), results.get(part)];
    const face = isBox(part.member) ? null : faceOf(part.member);
    part.name =
      (face ? "" : part.children.length ? "▾ " : "▸ ") +
      title.slice(0, MAX_LABEL) +
      (title.length > MAX_LABEL ? "…" : "");
    part.badge = copiesOf(part.item) > 1 ? `x ${copiesOf(part.item)}` : "";
    part.lines = [
      ...(face ? face.lines.filter((line) => line !== title) : [part.member.contents]),
      outputs.length > 1 ? `${outputs.length} outputs` : outputs.map((lines) => `output ${lines}`).join(),
      measure && total !== 0 && total !== undefined ? `${quantity(total, measure.unit)} ${measure.noun}` : "",
    ].filter(Boolean);
    const share = (total ?? 0) / (view.greatest || 1);
    part.fill = measure ? data.shades[Math.round(share * (data.shades.length - 1))] : data.families[face?.family]?.fill;
  }
}

const badgeWidth = (part) => (part.badge ? widthOf(part.badge, "name") + 12 : 0);
const headWidth = (part) => widthOf(part.name, "name") + badgeWidth(part) + 2 * PADDING;

function linkLines(link) {
  const kinds = [...new Set([...link.ports].map((port) => port.lines.join("\n")))].filter(Boolean);
  return kinds.length > 2 ? [`${kinds.length} shapes`] : kinds.flatMap((kind) => kind.split("\n"));
}

/** Gives each part a `place` (its centre and size) and each link a `route`, and returns the size of the whole. */
function layOut(view) {
  const graph = new dagre.graphlib.Graph({ compound: true });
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
    const key = `${link.source.id} ${linkLines(link)}`;
    link.lines = labelled.has(key) ? [] : linkLines(link);
    labelled.add(key);
    const width = Math.max(0, ...link.lines.map((line) => widthOf(line, "edge")));
    graph.setEdge(link.source.id, link.target.id, {
      width,
      height: Math.max(0, link.lines.length - 2) * 11 + 1,
      labeloffset: 5,
    });
  }
  dagre.layout(graph);
  for (const part of view.parts) part.place = { ...graph.node(part.id), ...(part.children.length ? {} : part.size) };
  for (const link of view.links) link.route = graph.edge(link.source.id, link.target.id);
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
  const spread = ["sums", "pieces", "whole"].find((kind) => [...link.ports].some((port) => port.spread === kind));
  const group = shape(layer, "g", { class: `edge ${spread}` });
  shape(group, "path", { d: curve(link) });
  const { x, y, width } = link.route;
  link.lines.forEach((line, i) =>
    shape(group, "text", { x: x - width / 2, y: y + (i - link.lines.length / 2) * 11 + 9 }, line),
  );
}

const groundOf = (frame) => (frame.level % 2 ? "ground odd" : "ground");

function drawGround(layer, frame) {
  const { x, y, width, height } = frame.place;
  shape(layer, "rect", { class: groundOf(frame), x: x - width / 2, y: y - height / 2, width, height, rx: 8 });
}

function drawPart(layer, part) {
  const { x, y, width, height } = part.place;
  const open = part.children.length > 0;
  const classes = [open ? "frame" : "node", part.badge && "repeat", !open && part.fill && "coloured"];
  const group = shape(layer, "g", {
    class: classes.filter(Boolean).join(" "),
    transform: `translate(${x - width / 2} ${y - height / 2})`,
    tabindex: 0,
    role: "button",
    "aria-label": [titleOf(part.item), part.badge, ...part.lines].filter(Boolean).join(", "),
    ...(isBox(part.member) ? { "aria-expanded": open } : {}),
  });
  if (!open && isBox(part.member)) shape(group, "rect", { class: "behind", x: 4, y: -4, width, height, rx: 8 });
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
      transform: `translate(${left + head - badgeWidth(part) + 6} 4)`,
    });
    shape(badge, "rect", { width: badgeWidth(part) - 4, height: 17, rx: 4 });
    shape(badge, "text", { x: badgeWidth(part) / 2 - 2, y: 12.5 }, part.badge);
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
  for (const part of view.parts) if (part.children.length) drawGround(scene, part);
  for (const link of view.links) drawLink(scene, link);
  for (const part of view.parts) part.element = drawPart(scene, part);
  return view;
}
