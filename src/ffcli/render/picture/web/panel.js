// What stands beside the drawing: the details of the selection, a plan's breakdown, the legend and search results.

const MAX_LISTED = 50;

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

const operatorOf = (node) => data.details[data.detail[node]]?.[0] ?? faceOf(stepOfNode(node)).operator;

/** A list entry that calls `go` with an item, and for a step with the node that was meant. */
function entry(name, remark, go) {
  const button = tag("button", tag("span", name), tag("span", remark));
  button.addEventListener("click", go);
  return tag("li", button);
}

const nodeEntry = (node, go) => entry(data.names[node], operatorOf(node), () => go(stepOfNode(node), node));

function nodeList(heading, nodes, go) {
  const more = nodes.length > MAX_LISTED ? [tag("p", `and ${nodes.length - MAX_LISTED} more`)] : [];
  const entries = nodes.slice(0, MAX_LISTED).map((node) => nodeEntry(node, go));
  return nodes.length ? [tag("h3", heading), tag("ul", ...entries), ...more] : [];
}

function costSection(item) {
  const costs = Object.entries(data.measures).map(([metric, measure]) => [metric, measure, totalOf(measure, item)]);
  // For the whole of a plan, its own breakdown has the time and the memory.
  const wanted = ([, measure, total]) => total !== 0 && (measure.noun || item !== data.root || !data.plan.time);
  const rows = costs.filter(wanted).map(([metric, measure, total]) => {
    const whole = (measure.whole ??= totalOf(measure, data.root));
    const share = total && whole && item !== data.root ? ` (${((100 * total) / whole).toFixed(1)}% of all)` : "";
    const remarks = [measure.noun ? "" : measure.meaning, measure.proviso]
      .filter(Boolean)
      .map((text) => tag("p", text));
    return [measure.noun || metric, quantity(total, measure.unit) + share, ...remarks];
  });
  return section(copiesOf(item) > 1 ? `Cost of all ${copiesOf(item)}` : "Cost", rows);
}

function stepDetails(step, node, go) {
  const sheet = Object.entries(data.details[data.detail[node]]?.[1] ?? {});
  const first = data.firstNode[step];
  const inside = Array.from({ length: data.firstNode[step + 1] - first }, (_, i) => first + i).filter(
    (n) => n !== node,
  );
  const readers = [];
  data.readSource.forEach((source, read) => {
    if (source === step) readers.push(bisect(data.face.length, (reader) => data.firstRead[reader], read));
  });
  const heads = (steps) => [...new Set(steps)].map((other) => data.firstNode[other]);
  const own = [
    ...costSection(step),
    ...nodeList("Reads", heads([...readsOf(step)].map(([source]) => source)), go),
    ...nodeList("Read by", heads(readers), go),
  ];
  return [
    tag("h2", data.names[node]),
    tag("p", operatorOf(node)),
    ...sheet.flatMap(([heading, rows]) => section(heading, rows)),
    ...(node === first ? own : []),
    ...nodeList("Drawn in the same tile", inside, go),
  ];
}

function memberChooser(repeat, onTurn) {
  const button = (text, by) => Object.assign(tag("button", text), { onclick: () => onTurn(by) });
  const which = `${(repeat.shown ?? 0) + 1} of ${copiesOf(repeat)}: ${titleOf(memberOf(repeat))}`;
  return [tag("h3", "Block shown"), tag("p", which), button("Previous", -1), " ", button("Next", 1)];
}

function showDetails({ item, node }, go, onTurn) {
  const member = memberOf(item);
  const name = item === data.root ? data.title : titleOf(item);
  const remarks = [member.contents, ...(item === data.root ? data.captions : [])].filter(Boolean);
  document
    .getElementById("details")
    .replaceChildren(
      ...(isBox(member)
        ? [tag("h2", name), ...remarks.map((remark) => tag("p", remark)), ...costSection(item)]
        : stepDetails(member, node ?? data.firstNode[member], go)),
      ...(copiesOf(item) > 1 ? memberChooser(item, onTurn) : []),
    );
}

function breakdown(heading, parts, unit) {
  const greatest = Math.max(...parts.map(([, value]) => value)) || 1;
  const bar = (value) => painted("div", "bar", { width: `${(100 * value) / greatest}%` });
  return section(
    heading,
    parts.map(([name, value]) => [name.replaceAll("_", " "), quantity(value, unit), bar(value)]),
  );
}

function showPlan() {
  const { time = [], memory = [], choices = [] } = data.plan;
  document.getElementById("plan").replaceChildren(
    ...breakdown("Time of a step, estimated", time, "s"),
    ...breakdown("Memory of the fullest device, estimated", memory, "B"),
    ...section(
      "Choices",
      choices.map(([name, value]) => [name, String(value)]),
    ),
  );
}

function showLegend(view, measure) {
  const patch = (background) => painted("span", "patch", { background });
  const shades = [0, 0.5, 1].map((share) => ({
    fill: data.shades[share * (data.shades.length - 1)],
    meaning: quantity(share * view.greatest, measure?.unit ?? ""),
  }));
  const rows = (measure ? shades : Object.values(data.families)).map(({ fill, meaning }) => [patch(fill), meaning]);
  const spreads = new Set(data.faces.flatMap((face) => face.ports.map((port) => port.spread)));
  if (view.parts.some((part) => part.badge)) rows.push(["x N", "N alike, drawn once"]);
  if (spreads.has("pieces")) rows.push(["━━", "on several devices"], ["n/4", "size n in 4 slices"]);
  if (spreads.has("sums")) rows.push(["┅┅", "partial sums"]);
  const remark = measure ? [tag("p", `Shaded by ${measure.meaning}, summed over repeats ${measure.proviso}`)] : [];
  document.getElementById("legend").replaceChildren(...section("Legend", rows), ...remark);
}

let searchIndex;

/** Lists the scopes and nodes that have every word of `query` in their name or operator, exact matches first. */
function showMatches(query, go) {
  searchIndex ??= {
    names: data.names.map((name) => name.toLowerCase()),
    scopes: [...boxesIn(data.root)].filter((box) => box.path),
  };
  const whole = query.trim().toLowerCase();
  const words = whole.split(/\s+/);
  const ranked = [[], [], []];
  const consider = (name, operator, target) => {
    if (!words.every((word) => name.includes(word) || operator.includes(word))) return;
    ranked[name === whole ? 0 : operator === whole || name.endsWith(whole) ? 1 : 2].push(target);
  };
  if (whole) {
    for (const box of searchIndex.scopes) consider(box.path.toLowerCase(), "", box);
    searchIndex.names.forEach((name, node) => consider(name, operatorOf(node).toLowerCase(), node));
  }
  const found = ranked.flat();
  const entries = found
    .slice(0, MAX_LISTED)
    .map((hit) => (isBox(hit) ? entry(hit.path, "scope", () => go(hit)) : nodeEntry(hit, go)));
  const tally = found.length === 1 ? "1 match" : `${found.length.toLocaleString("en")} matches`;
  document.getElementById("tally").textContent =
    tally + (found.length > MAX_LISTED ? `; the first ${MAX_LISTED} are listed` : "");
  document.getElementById("matches").replaceChildren(...entries);
  document.getElementById("results").hidden = !whole;
}
