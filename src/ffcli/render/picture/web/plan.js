// A plan's own figures: its breakdowns in the panel, and below the drawing its step's timeline and memory over time.

function breakdown(heading, parts, unit) {
  const greatest = Math.max(...parts.map(([, value]) => value)) || 1;
  const bar = (value, i) => painted("div", "bar", { width: `${(100 * value) / greatest}%`, background: seriesFill(i) });
  const rows = parts.map(([name, value], i) => value && [spelt(name), quantity(value, unit), bar(value, i)]);
  return section(heading, rows.filter(Boolean));
}

function showPlan() {
  if (!data.plan) return;
  const { time = [], memory = [], choices = [], workload = [], peaks = [], timeline } = data.plan;
  const asText = (rows) => rows.map(([name, value]) => [name, String(value)]);
  document.getElementById("plan").replaceChildren(
    ...breakdown("Time of a step, estimated", time, "s"),
    ...breakdown("Memory of the fullest device, estimated", memory, "B"),
    ...section("Peak memory along the pipeline", peaks.length > 1 ? peaks.map(([name, bytes]) => [name, quantity(bytes, "B")]) : []),
    ...section("Choices", asText(choices)),
    ...section("Workload", asText(workload)),
  );
  if (!timeline) return;
  const step = document.getElementById("step");
  step.hidden = false;
  drawCharts();
  step.addEventListener("toggle", drawCharts);
  addEventListener("resize", drawCharts);
}

/** Paul Tol's "light" scheme, as for the operators. */
const SERIES_FILLS = ["#77aadd", "#ee8866", "#eedd88", "#44bb99", "#ffaabb", "#99ddff", "#bbcc33", "#aaaa00", "#dddddd", "#cc99cc"];
const PHASE_FILLS = { forward: "#77aadd", backward: "#ee8866", waiting: "#ffaabb", gradient_sync: "#dddddd", update: "#cc99cc" };
const [LABELS_WIDTH, KEY_WIDTH, STRIP, MEMORY_HEIGHT] = [130, 150, 18, 84];

const seriesFill = (i) => SERIES_FILLS[i % SERIES_FILLS.length];
const spelt = (name) => name.replaceAll("_", " ");
const sum = (values) => values.reduce((a, b) => a + b, 0);

/** A rectangle that says what it is when it is pointed at, and in words if they fit. */
function block(layer, box, fill, about, words = "") {
  shape(shape(layer, "rect", { ...box, fill }), "title", {}, about);
  if (words && widthOf(words, "line") + 6 < box.width) shape(layer, "text", { x: box.x + 3, y: box.y + 13, class: "on-fill" }, words);
}

function drawCharts() {
  const charts = document.getElementById("charts");
  const width = Math.max(100, charts.clientWidth - LABELS_WIDTH - KEY_WIDTH);
  charts.replaceChildren();
  drawCauses(shape(charts, "g", { id: "causes" }), width);
  drawTimeline(shape(charts, "g", { id: "timeline", transform: `translate(0 ${STRIP + 10})` }), width);
  drawMemory(shape(charts, "g", { id: "memory", transform: `translate(0 ${2 * STRIP + 28})` }), width);
  charts.setAttribute("height", 2 * STRIP + 32 + MEMORY_HEIGHT);
}

/** The whole step, by where its time goes. */
function drawCauses(layer, width) {
  const causes = data.plan.time ?? [];
  const total = sum(causes.map(([, seconds]) => seconds));
  shape(layer, "text", { y: 13 }, `the step, ${quantity(total, "s")}`);
  let x = LABELS_WIDTH;
  causes.forEach(([name, seconds], i) => {
    const [box, words] = [{ x, y: 0, width: (width * seconds) / (total || 1), height: STRIP }, `${spelt(name)} ${quantity(seconds, "s")}`];
    block(layer, box, seriesFill(i), words, words);
    x += box.width;
  });
}

/** Where each span of the timeline lies across the charts. */
function spanPlaces(width) {
  const { start, seconds } = data.plan.timeline.at(-1);
  const scale = width / (start + seconds || 1);
  return data.plan.timeline.map((span) => ({ span, x: LABELS_WIDTH + span.start * scale, width: span.seconds * scale }));
}

/** One microbatch going forward and back, and then the end of the step. */
function drawTimeline(layer, width) {
  const { microbatches, stage, timeline } = data.plan;
  shape(layer, "text", { y: 13 }, microbatches > 1 ? `1 of ${microbatches} microbatches` : "in order");
  if (stage !== null) shape(layer, "text", { y: 27, class: "remark" }, `on stage ${stage}`);
  let [phase, free] = [null, 0];
  for (const { span, x, width: across } of spanPlaces(width)) {
    const about = `${spelt(span.phase)} ${span.label ?? ""}: ${quantity(span.seconds, "s")}`;
    block(layer, { x, y: 0, width: across, height: STRIP }, PHASE_FILLS[span.phase], about, span.label ?? "");
    const waiting = span.label && span.seconds ? (across * span.waiting) / span.seconds : 0;
    const wait = `waiting for collectives: ${quantity(span.waiting, "s")}`;
    if (waiting) block(layer, { x: x + across - waiting, y: 0, width: waiting, height: STRIP }, PHASE_FILLS.waiting, wait);
    if (span.phase !== phase && span.seconds) {
      phase = span.phase;
      const words = `${spelt(phase)} ${quantity(sum(timeline.filter((s) => s.phase === phase).map((s) => s.seconds)), "s")}`;
      shape(layer, "text", { x: Math.max(x, free), y: STRIP + 12, class: "remark" }, words);
      free = Math.max(x, free) + widthOf(words, "line") + PADDING;
    }
  }
  if (timeline.some((span) => span.label && span.waiting)) drawKey(layer, width, 4, PHASE_FILLS.waiting, "waiting for collectives");
}

function drawKey(layer, width, y, fill, words) {
  shape(layer, "rect", { x: LABELS_WIDTH + width + 10, y, width: 10, height: 10, fill });
  shape(layer, "text", { x: LABELS_WIDTH + width + 24, y: y + 9 }, words);
}

/** The most that is live in each span of the timeline, by kind. */
function drawMemory(layer, width) {
  const { timeline } = data.plan;
  const peak = timeline.reduce((most, span) => Math.max(most, sum(Object.values(span.memory))), 0);
  const kinds = Object.keys(timeline[0].memory).filter((kind) => timeline.some((span) => span.memory[kind] > 0));
  const fillOf = (kind) => seriesFill(Object.keys(timeline[0].memory).indexOf(kind));
  shape(layer, "text", { y: 10 }, `peak ${quantity(peak, "B")}`);
  for (const { span, x, width: across } of spanPlaces(width)) {
    let y = MEMORY_HEIGHT;
    kinds.forEach((kind) => {
      const height = (MEMORY_HEIGHT * span.memory[kind]) / (peak || 1);
      y -= height;
      const about = `${spelt(span.phase)} ${span.label ?? ""}: ${spelt(kind)} ${quantity(span.memory[kind], "B")}`;
      block(layer, { x, y, width: across, height }, fillOf(kind), about);
    });
  }
  kinds.forEach((kind, i) => drawKey(layer, width, MEMORY_HEIGHT - 12 * i - 10, fillOf(kind), spelt(kind)));
}
