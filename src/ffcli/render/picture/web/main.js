// The selection and the camera, and what clicks and keys do to them.

const [canvas, scene, colour, nestingChooser] = ["canvas", "scene", "colour", "nesting"].map((id) => document.getElementById(id));
/** Text is still easy to read at this scale. */
const READABLE = 0.85;
const MARGIN = 24;
const PAN_STEP = 60;

const camera = panzoom(scene, {
  minZoom: 0.02,
  maxZoom: 4,
  smoothScroll: false,
  zoomDoubleClickSpeed: 1,
  onTouch: () => false, // so that a tap is still a click
  filterKey: () => true, // keys are handled here, wherever the focus is
});
let view;
let selection;

/** The part that is drawn for an item, or the closed box that hides it. */
function partOf(item) {
  if (item === nesting.root) return undefined;
  return view.parts.find((part) => part.item === item || part.shown === item) ?? view.tiles[startOf(item)];
}

const partAt = (element) => view.parts.find((part) => part.element.contains(element));
const tileOf = (leaf) => view.tiles[positionOf(leaf)];

function redraw() {
  view = draw(scene, data.measures[colour.value]);
  showLegend(view, data.measures[colour.value]);
  select(selection);
}

function select(chosen) {
  selection = chosen;
  const selected = chosen.tensors ? undefined : partOf(chosen.item);
  const lit = followed(chosen);
  for (const part of view.parts) part.element.classList.toggle("selected", part === selected);
  for (const thing of [...view.parts, ...view.links]) thing.element.classList.toggle("lit", lit.has(thing));
  showDetails(chosen);
}

/** The links and the tiles that the selection's tensors pass, from their maker to all their readers. */
function followed({ item, tensors }) {
  const lit = new Set();
  if (item === nesting.root) return lit;
  const isFollowed = tensors ? (tensor) => tensors.includes(tensor) : (_, maker) => holds(item, positionOf(maker));
  const onLinks = new Set();
  if (tensors) for (const tensor of tensors) lit.add(tileOf(makerOf(tensor)));
  forEachRead((tensor, maker, reader) => {
    if (!isFollowed(tensor, maker) || (!tensors && holds(item, positionOf(reader)))) return;
    lit.add(tileOf(reader));
    onLinks.add(`${portKey(tensor, maker)} ${tileOf(reader).id}`);
  });
  for (const link of view.links) {
    if ([...link.ports.keys()].some((key) => onLinks.has(`${key} ${link.target.id}`))) lit.add(link);
  }
  return lit;
}

/** What a link calls a tensor: by its maker's position in the first copy of each repeat, and its port. */
function portKey(tensor, maker) {
  let position = positionOf(maker);
  for (const box of boxesAround(position)) {
    if (box.kind === "repeat") position -= childIndex(box, positionOf(maker)) * sizeOf(box.children[0]);
  }
  return `${position}:${tensor - data.firstTensor[maker]}`;
}

/** The tensors on a link. Where it stands for one in each copy of a repeat, those of the copies on show. */
function tensorsOn(link) {
  const byNearness = [new Set(), new Set(), new Set()];
  forEachRead((tensor, maker, reader) => {
    if (tileOf(maker) !== link.source || tileOf(reader) !== link.target || !link.ports.has(portKey(tensor, maker))) return;
    byNearness[holds(link.source.shown, positionOf(maker)) + holds(link.target.shown, positionOf(reader))].add(tensor);
  });
  return [...byNearness.findLast((tensors) => tensors.size)].sort((a, b) => a - b);
}

// The camera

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

/** Shows the whole drawing; or, if that would be at a scale below `least`, the place where it starts. */
function fit(least = 0) {
  const { width, height } = view.size;
  const scale = Math.max(least, Math.min(1.2, canvas.clientWidth / width, canvas.clientHeight / height)) || 1;
  camera.zoomAbs(0, 0, scale);
  const spare = canvas.clientWidth - width * scale;
  const top = view.parts.reduce((a, b) => (b.place.y - b.place.height / 2 < a.place.y - a.place.height / 2 ? b : a), view.parts[0]);
  const x = spare >= 0 || !top ? spare / 2 : Math.max(spare, Math.min(0, canvas.clientWidth / 2 - top.place.x * scale));
  camera.moveTo(x, Math.max(0, (canvas.clientHeight - height * scale) / 2));
}

function zoom(factor) {
  camera.zoomTo(canvas.clientWidth / 2, canvas.clientHeight / 2, factor);
}

/** Brings the selection into sight at a readable scale. */
function lookAtSelection() {
  const part = partOf(selection.item);
  if (!part) return fit(READABLE);
  camera.zoomAbs(0, 0, Math.max(READABLE, camera.getTransform().scale));
  centre(part);
}

function focusOn(part) {
  (part?.element ?? canvas).focus({ preventScroll: true });
}

// What a person can do. Each ends by putting its result in the address.

/** Draws again after a change to a part, which stays where it is on the screen. */
function change(part, apply) {
  const anchor = anchorOf(part);
  apply();
  redraw();
  moveAnchor(partOf(part.item), anchor);
  focusOn(partOf(selection.item));
  remember();
}

function choose(chosen) {
  select(chosen);
  remember();
}

/** Opens or closes a box, or selects a leaf. */
function activate(part) {
  if (!isBox(part.shown)) return choose({ item: part.shown });
  change(part, () => {
    part.shown.open = !part.shown.open;
    selection = { item: part.item };
  });
}

/** Shows another copy of a repeat. What was selected in the old copy is selected in the new. */
function turnRepeat(repeat, by) {
  if (!repeat) return;
  change(partOf(repeat), () => {
    const { item, node, tensors } = selection;
    const counterparts = turn(repeat, by);
    const moved = (leaf) => leafAt(counterparts.get(positionOf(leaf)) ?? positionOf(leaf));
    const like = (number, first, leaf) => Math.min(number - first[leaf] + first[moved(leaf)], first[moved(leaf) + 1] - 1);
    selection = {
      item: counterparts.get(item) ?? item,
      node: node === undefined ? node : like(node, data.firstNode, leafOfNode(node)),
      tensors: tensors?.map((tensor) => like(tensor, data.firstTensor, makerOf(tensor))),
    };
  });
}

function goTo(chosen) {
  reveal(chosen.item);
  selection = chosen;
  matchList.hidden = true;
  redraw();
  lookAtSelection();
  focusOn(partOf(chosen.item));
  remember();
}

/** What the page was made to start at, with --focus, or else the whole. */
function openingItem() {
  if (nesting.name !== "scopes") return nesting.root;
  return data.start.leaf ?? nesting.boxes.find((box) => box.chosen) ?? data.start.first;
}

function showAddress(fragment) {
  selection = readAddress(fragment);
  if (selection.item === openingItem() || selection.node !== undefined) reveal(selection.item);
  redraw();
  lookAtSelection();
  canvas.focus();
}

function reset() {
  camera.zoomAbs(0, 0, 1);
  showAddress("");
  remember();
}

function changeNesting() {
  const { item, node, tensors } = selection;
  const own = isBox(item) ? undefined : (node ?? data.firstNode[leafAt(item)]);
  useNesting(nestingChooser.value);
  goTo(tensors ? tensorSelection(tensors) : own === undefined ? { item: nesting.root } : nodeSelection(own));
}

function closeAll() {
  for (const box of nesting.boxes) box.open = false;
  selection = { item: nesting.root };
  redraw();
  fit();
  remember();
}

function listenToPointer() {
  let pressed = { x: 0, y: 0 };
  canvas.addEventListener("pointerdown", ({ x, y }) => {
    pressed = { x, y };
    matchList.hidden = true;
  });
  canvas.addEventListener("click", (event) => {
    const dragged = event.detail > 0 && Math.hypot(event.x - pressed.x, event.y - pressed.y) > 4;
    if (dragged || event.detail > 1) return; // the second half of a double click would undo the first
    const part = partAt(event.target);
    const link = view.links.find((link) => link.element.contains(event.target));
    const frame = view.parts.find((part) => part.ground === event.target);
    if (part) activate(part);
    else choose(link ? tensorSelection(tensorsOn(link)) : { item: frame?.item ?? nesting.root });
  });
}

function listenToKeys() {
  const close = (part) => {
    const frame = part.children.length ? part : part.parent;
    if (frame) activate(frame);
  };
  // With nothing chosen, the first repeat in sight is meant.
  const repeatOf = (part) => (part ? repeatAround(part.item) : view.parts.find((part) => part.badge)?.item);
  const actions = {
    "/": () => searchBox.select(),
    n: () => stepThroughMatches(1),
    N: () => stepThroughMatches(-1),
    "[": (part) => turnRepeat(repeatOf(part), -1),
    "]": (part) => turnRepeat(repeatOf(part), 1),
    Escape: (part) => part && close(part),
    Home: reset,
    0: () => fit(),
    "+": () => zoom(1.25),
    "=": () => zoom(1.25),
    "-": () => zoom(0.8),
  };
  const pans = { ArrowLeft: [1, 0], ArrowRight: [-1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] };
  document.addEventListener("keydown", (event) => {
    const { key, target } = event;
    // AltGr, which many keyboards need for brackets, is reported as Ctrl and Alt together.
    if (event.ctrlKey !== event.altKey || event.metaKey || target.matches("input, select")) return;
    const focused = partAt(target);
    if (focused && (key === "Enter" || key === " ")) activate(focused);
    else if (key in pans && !target.closest("aside")) camera.moveBy(...pans[key].map((way) => way * PAN_STEP), false);
    else if (key in actions) actions[key](focused ?? partOf(selection.item));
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

function listenToControls() {
  const root = document.documentElement.dataset;
  const isDark = () => (root.theme ? root.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches);
  const buttons = {
    "zoom-in": () => zoom(1.25),
    "zoom-out": () => zoom(0.8),
    fit: () => fit(),
    reset,
    collapse: closeAll,
    "save-svg": saveSvg,
    "save-png": savePng,
    theme: () => (root.theme = isDark() ? "light" : "dark"),
  };
  for (const [id, action] of Object.entries(buttons)) document.getElementById(id).addEventListener("click", action);
  colour.append(...Object.entries(data.measures).map(([metric, { noun }]) => new Option(noun || metric, metric)));
  colour.addEventListener("change", () => {
    redraw();
    remember();
  });
  nestingChooser.addEventListener("change", changeNesting);
  addEventListener("popstate", () => showAddress(location.hash.slice(1)));
}

[listenToPointer, listenToKeys, listenToSearch, listenToControls].forEach((listen) => listen());
showPlan();
showAddress(location.hash.slice(1));
