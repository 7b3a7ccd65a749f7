// What clicks and keys do.

const [canvas, scene, search, results, colour] = ["canvas", "scene", "search", "results", "colour"].map((id) =>
  document.getElementById(id),
);
/** Text is still easy to read at this scale. */
const READABLE = 0.8;
const MARGIN = 24;

const camera = panzoom(scene, {
  minZoom: 0.02,
  maxZoom: 4,
  smoothScroll: false,
  zoomDoubleClickSpeed: 1,
  onTouch: () => false, // so that a tap is still a click
  filterKey: (event) => event.ctrlKey || event.metaKey || event.altKey,
});
let view;
let selection = { item: data.root };

const partOf = (item) => view.parts.find((part) => part.item === item || part.member === item);
const partAt = (element) => view.parts.find((part) => part.element.contains(element));

function redraw() {
  view = draw(scene, data.measures[colour.value]);
  showLegend(view, data.measures[colour.value]);
  select(selection.item, selection.node);
}

function select(item, node) {
  const part = partOf(item);
  selection = { item: part?.item ?? data.root, node };
  for (const other of view.parts) other.element.classList.toggle("selected", other === part);
  showDetails(selection, goTo, (by) => turnRepeat(part, by));
}

/** Where the middle of a part's top edge is on the canvas. */
function anchorOf({ place }) {
  const { x, y, scale } = camera.getTransform();
  return { x: x + place.x * scale, y: y + (place.y - place.height / 2) * scale };
}

function moveAnchor(part, to) {
  const from = anchorOf(part);
  camera.moveBy(to.x - from.x, to.y - from.y, false);
}

function centre(part) {
  const height = part.place.height * camera.getTransform().scale;
  moveAnchor(part, { x: canvas.clientWidth / 2, y: Math.max(MARGIN, (canvas.clientHeight - height) / 2) });
}

/** Shows the whole drawing, or its top if the whole would be smaller than `least`. */
function fit(least = 0) {
  const { width, height } = view.size;
  const across = canvas.clientWidth / width;
  const scale = Math.min(1.2, across, Math.max(least, canvas.clientHeight / height));
  camera.zoomAbs(0, 0, scale || 1);
  camera.moveTo((canvas.clientWidth - width * scale) / 2, Math.max(0, (canvas.clientHeight - height * scale) / 2));
}

function zoom(factor) {
  camera.zoomTo(canvas.clientWidth / 2, canvas.clientHeight / 2, factor);
}

/** Draws again after a change to a part, which stays where it is on the screen. */
function change(part, apply) {
  const anchor = anchorOf(part);
  apply();
  selection = { item: part.item };
  redraw();
  moveAnchor(partOf(part.item), anchor);
  partOf(part.item).element.focus({ preventScroll: true });
}

function activate(part) {
  if (isBox(part.member)) change(part, () => (part.member.open = !part.member.open));
  else select(part.item);
}

function turnRepeat(inner, by) {
  let part = inner;
  while (part && copiesOf(part.item) === 1) part = part.parent;
  if (part) change(part, () => turn(part.item, by));
}

function goTo(item, node) {
  reveal(item);
  selection = { item, node };
  results.hidden = true;
  redraw();
  camera.zoomAbs(0, 0, Math.max(READABLE, camera.getTransform().scale));
  centre(partOf(item));
  partOf(item).element.focus({ preventScroll: true });
}

function listenToPointer() {
  let pressed = { x: 0, y: 0 };
  canvas.addEventListener("pointerdown", ({ x, y }) => {
    pressed = { x, y };
    results.hidden = true;
  });
  canvas.addEventListener("click", (event) => {
    const dragged = event.detail > 0 && Math.hypot(event.x - pressed.x, event.y - pressed.y) > 4;
    if (dragged || event.detail > 1) return; // the second half of a double click would undo the first
    const part = partAt(event.target);
    if (part && !event.target.matches(".frame > .outline")) activate(part);
    else select(part?.item ?? data.root);
  });
}

function listenToKeys() {
  const close = (part) => {
    const frame = part.children.length ? part : part.parent;
    if (frame) activate(frame);
  };
  const actions = {
    Enter: activate,
    " ": activate,
    Escape: close,
    "[": (p) => turnRepeat(p, -1),
    "]": (p) => turnRepeat(p, 1),
  };
  document.addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.target.matches("input, select")) return;
    const part = partAt(event.target);
    if (event.key === "/") search.select();
    else if (event.key === "0") fit();
    else if (part && event.key in actions) actions[event.key](part);
    else return;
    event.preventDefault();
  });
  canvas.addEventListener("focusin", ({ target }) => {
    const part = target.matches(":focus-visible") && partAt(target);
    if (!part) return;
    const { x, y } = anchorOf(part);
    if (x < 0 || x > canvas.clientWidth || y < 0 || y > canvas.clientHeight - 2 * MARGIN) centre(part);
  });
}

function listenToSearch() {
  for (const kind of ["input", "focus"]) search.addEventListener(kind, () => showMatches(search.value, goTo));
  document.getElementById("finder").addEventListener("keydown", (event) => {
    const stops = [search, ...(results.hidden ? [] : results.querySelectorAll("button"))];
    const move = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (move) stops[stops.indexOf(event.target) + move]?.focus();
    else if (event.key === "Enter" && event.target === search) stops[1]?.click();
    else if (event.key === "Escape") {
      canvas.focus();
      results.hidden = true;
    } else return;
    event.preventDefault();
    event.stopPropagation();
  });
}

function listenToControls() {
  const root = document.documentElement.dataset;
  const isDark = () => (root.theme ? root.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches);
  const closeAll = () => {
    for (const box of boxesIn(data.root)) box.open = false;
    redraw();
    fit();
  };
  const buttons = {
    "zoom-in": () => zoom(1.25),
    "zoom-out": () => zoom(0.8),
    fit: () => fit(),
    collapse: closeAll,
    theme: () => (root.theme = isDark() ? "light" : "dark"),
  };
  for (const [id, action] of Object.entries(buttons)) document.getElementById(id).addEventListener("click", action);
  colour.append(...Object.entries(data.measures).map(([metric, { noun }]) => new Option(noun || metric, metric)));
  colour.value = data.start.colorBy ?? "";
  colour.addEventListener("change", redraw);
}

function start() {
  [listenToPointer, listenToKeys, listenToSearch, listenToControls].forEach((listen) => listen());
  showPlan();
  const chosen = data.start.step ?? [...boxesIn(data.root)].find((box) => box.chosen) ?? data.start.first;
  if (chosen === data.root) {
    redraw();
    fit(READABLE);
  } else goTo(chosen);
}

start();
