// Finding scopes, nodes, operators, collectives and tensors by any part of their names.

const [searchBox, matchList, tally] = ["search", "matches", "tally"].map((id) => document.getElementById(id));

/** The matches of the last query, and which of them is selected. */
const found = { matches: [], current: -1 };

/** Exporters write a path with slashes, and PyTorch with dots. */
const plain = (text) => text.toLowerCase().replaceAll("/", ".");

let searchIndex;

/** All that can be found, as { name, remark, selection } with what is searched in `key` and `words`. */
function buildIndex() {
  const index = [];
  const add = (name, remark, selection, words = "") => index.push({ name, remark, selection, key: plain(name), words });
  for (const box of scopeBoxes()) add(box.path, box.kind, () => scopeSelection(box));
  const operators = data.appearances.map((appearance) => plain(appearance.operator));
  for (let leaf = 0; leaf < LEAVES; leaf++) {
    const [own, { operator }] = [data.firstNode[leaf], appearanceOf(leaf)];
    const title = fullTitleOf(leaf) === operator ? nameOf(leaf) : fullTitleOf(leaf);
    const words = operators[data.appearance[leaf]] + (title === nameOf(leaf) ? "" : ` ${plain(nameOf(leaf))}`);
    add(title, operator, () => nodeSelection(own), words);
    for (let node = own + 1; node < data.firstNode[leaf + 1]; node++) {
      const [inner] = data.sheets[data.sheet[node]];
      add(data.names[node], inner, () => nodeSelection(node), plain(inner));
    }
  }
  data.tensors.forEach((name, tensor) => name && add(name, "tensor", () => tensorSelection([tensor])));
  for (const [node, name, kind] of data.aliases) add(name, kind, () => nodeSelection(node));
  return index;
}

function* scopeBoxes(box = data.nestings.scopes.root) {
  if (box.path) yield box;
  for (const child of box.children) if (isBox(child)) yield* scopeBoxes(child);
}

/** Among compositions a scope has no box, so its first leaf stands for it. */
const scopeSelection = (box) => ({ item: nesting.name === "scopes" ? box : positionOf(box.start) });

/** What has every word of a query: exact names first, then the ends of names and operators, then the rest. */
function matchesOf(query) {
  searchIndex ??= buildIndex();
  const words = query.split(/\s+/);
  const ranked = [[], [], []];
  for (const thing of searchIndex) {
    if (!words.every((word) => thing.key.includes(word) || thing.words.includes(word))) continue;
    ranked[thing.key === query ? 0 : thing.words === query || thing.key.endsWith(query) ? 1 : 2].push(thing);
  }
  const matches = ranked.flat();
  // transformers' names start with the modules that wrap a model, as in model.layers.0 and transformer.h.0.
  const rest = query.match(/^[a-z_]\w*\.(.*[a-z].*)$/)?.[1];
  return matches.length || !rest ? matches : matchesOf(rest).filter((thing) => thing.key.startsWith(rest));
}

function showMatches() {
  const query = plain(searchBox.value.trim());
  if (query !== found.query) {
    Object.assign(found, { query, matches: query ? matchesOf(query) : [], current: -1 });
    matchList.replaceChildren();
    fill(matchList, found.matches, ({ name, remark }, number) => entry(name, remark, () => goToMatch(number)));
  }
  matchList.hidden = !found.matches.length;
  showTally();
}

function showTally() {
  const { query, matches, current } = found;
  const count = matches.length.toLocaleString("en");
  const words = current >= 0 ? `${current + 1} of ${count}` : `${count} ${matches.length === 1 ? "match" : "matches"}`;
  tally.textContent = query ? words : "";
  for (const id of ["previous-match", "next-match"]) document.getElementById(id).hidden = matches.length < 2;
}

function goToMatch(number) {
  found.current = number;
  showTally();
  goTo(found.matches[number].selection());
}

/** Goes to the next match, or with -1 to the one before. */
function stepThroughMatches(by) {
  const { matches, current } = found;
  if (matches.length) goToMatch(current < 0 && by < 0 ? matches.length - 1 : (current + by + matches.length) % matches.length);
}

function listenToSearch() {
  for (const kind of ["input", "focus"]) searchBox.addEventListener(kind, showMatches);
  document.getElementById("previous-match").onclick = () => stepThroughMatches(-1);
  document.getElementById("next-match").onclick = () => stepThroughMatches(1);
  matchList.addEventListener("scroll", () => {
    if (matchList.scrollTop + 2 * matchList.clientHeight > matchList.scrollHeight) matchList.querySelector(".more button")?.click();
  });
  document.getElementById("finder").addEventListener("keydown", (event) => {
    const stops = [searchBox, ...(matchList.hidden ? [] : matchList.querySelectorAll("button"))];
    const move = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (move) stops[stops.indexOf(event.target) + move]?.focus();
    else if (event.key === "Enter" && event.target === searchBox) stepThroughMatches(event.shiftKey ? -1 : 1);
    else if (event.key === "Escape") {
      canvas.focus();
      matchList.hidden = true;
    } else return;
    event.preventDefault();
    event.stopPropagation();
  });
}
