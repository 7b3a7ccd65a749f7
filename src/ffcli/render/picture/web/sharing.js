// Passing a view on: as an address that leads back to it, or as a picture.
//
// The address has only what differs from the opening view: `boxes` (the nesting), `colour`, `open` and `closed`
// (boxes by number), `copy` (a repeat's number and the copy on show), and one of `node`, `tensor` and `box`.

/** The address's fragment for what is on show. */
function currentAddress() {
  const address = new URLSearchParams();
  if (nesting.name !== "scopes") address.set("boxes", nesting.name);
  if (colour.value !== (data.start.colorBy ?? "")) address.set("colour", colour.value);
  const changed = { open: [], closed: [], copy: [] };
  for (const { item, shown } of view.parts) {
    if (isBox(shown) && !shown.open !== !shown.atFirst.open) changed[shown.open ? "open" : "closed"].push(shown.id);
    if (item !== shown && (item.shown ?? 0) !== (item.atFirst.shown ?? 0)) changed.copy.push(`${item.id}-${item.shown}`);
  }
  for (const [key, values] of Object.entries(changed)) if (values.length) address.set(key, values.join("."));
  const { item, node, tensors } = selection;
  if (tensors) for (const tensor of tensors) address.append("tensor", tensorName(tensor));
  else if (!isBox(item)) address.set("node", data.names[node ?? data.firstNode[leafAt(item)]]);
  else if (item !== nesting.root || openingItem() !== nesting.root) address.set("box", item.id);
  return address.toString();
}

/** Makes what is on show a step in the browser's history. */
function remember() {
  const address = currentAddress();
  if (address !== location.hash.slice(1)) history.pushState(null, "", `#${address}`);
}

/** Sets the boxes and the colouring as an address says, and returns its selection. What is not known is ignored. */
function readAddress(fragment) {
  const address = new URLSearchParams(fragment);
  nestingChooser.value = address.get("boxes") === "sp" ? "sp" : "scopes";
  useNesting(nestingChooser.value);
  const metric = address.get("colour") ?? data.start.colorBy ?? "";
  colour.value = Object.hasOwn(data.measures, metric) ? metric : "";
  for (const box of nesting.boxes) Object.assign(box, box.atFirst);
  const boxAt = (id) => (/^\d+$/.test(id) ? nesting.boxes[id] : undefined);
  const listed = (key) => address.get(key)?.split(".") ?? [];
  for (const [key, open] of [["open", true], ["closed", false]]) {
    for (const box of listed(key).map(boxAt)) if (box) box.open = open;
  }
  for (const [id, copy] of listed("copy").map((pair) => pair.split("-"))) {
    if (boxAt(id)?.kind === "repeat" && /^\d+$/.test(copy) && copy < boxAt(id).children.length) boxAt(id).shown = Number(copy);
  }
  const names = new Set(address.getAll("tensor"));
  const tensors = names.size ? range(0, data.tensors.length).filter((tensor) => names.has(tensorName(tensor))) : [];
  const node = data.names.indexOf(address.get("node"));
  if (tensors.length) return tensorSelection(tensors);
  return node >= 0 ? nodeSelection(node) : { item: boxAt(address.get("box")) ?? openingItem() };
}

const SAVED_STYLES = [
  ...["fill", "stroke", "stroke-width", "stroke-dasharray"],
  ...["font-family", "font-size", "font-weight", "text-anchor", "white-space"],
];
/** A saved PNG has this many pixels to one of the drawing's, unless a side would then be longer than browsers allow. */
const PNG_SCALE = 2;
const MAX_PIXELS = 12000;

/** The whole drawing as an SVG file that needs no style sheet. */
function drawingAsSvg() {
  const { width, height } = view.size;
  const svg = document.createElementNS(canvas.namespaceURI, "svg");
  for (const [name, value] of Object.entries({ width, height, viewBox: `0 0 ${width} ${height}` })) svg.setAttribute(name, value);
  shape(svg, "rect", { width, height, fill: getComputedStyle(document.body).backgroundColor });
  for (const original of canvas.children) {
    const copy = svg.appendChild(original.cloneNode(true));
    copy.removeAttribute("transform");
    const copies = copy.querySelectorAll("rect, path, text");
    original.querySelectorAll("rect, path, text").forEach((element, i) => {
      const style = getComputedStyle(element);
      for (const name of SAVED_STYLES) copies[i].style.setProperty(name, style.getPropertyValue(name));
      if (element.matches(".line")) copies[i].setAttribute("marker-end", "url(#arrow)");
      if (element.matches(".reach, .handle")) copies[i].remove();
      // XML cannot hold control characters, even escaped.
      if (element.matches("text")) copies[i].textContent = element.textContent.toWellFormed().replace(/[\0-\x1f\ufffe\uffff]/g, "\ufffd");
    });
    for (const group of copy.querySelectorAll("[aria-label]")) group.removeAttribute("aria-label");
  }
  return new XMLSerializer().serializeToString(svg);
}

function download(blob, extension) {
  const link = Object.assign(tag("a"), { href: URL.createObjectURL(blob), download: `${data.title}.${extension}` });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60000);
}

function saveSvg() {
  download(new Blob([drawingAsSvg()], { type: "image/svg+xml" }), "svg");
}

async function savePng() {
  const image = Object.assign(new Image(), { src: `data:image/svg+xml,${encodeURIComponent(drawingAsSvg())}` });
  await image.decode();
  const scale = Math.min(PNG_SCALE, MAX_PIXELS / Math.max(image.width, image.height));
  const surface = Object.assign(tag("canvas"), { width: image.width * scale, height: image.height * scale });
  surface.getContext("2d").drawImage(image, 0, 0, surface.width, surface.height);
  surface.toBlob((blob) => download(blob, "png"));
}
