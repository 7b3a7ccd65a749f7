// A plan's own figures: its breakdowns in the panel, and below the drawing its step's timeline and memory over time.

function breakdown(heading, parts, unit) {
  const greatest = Math.max(...parts.map(([, value]) => value)) || 1;
  const bar = (value) => painted("div", "bar", { width: `${(100 * value) / greatest}%` });
  return section(heading, parts.map(([name, value]) => [name.replaceAll("_", " "), quantity(value, unit), bar(value)]));
}

function showPlan() {
  if (!data.plan) return;
  const { time = [], memory = [], choices = [] } = data.plan;
  document.getElementById("plan").replaceChildren(
    ...breakdown("Time of a step, estimated", time, "s"),
    ...breakdown("Memory of the fullest device, estimated", memory, "B"),
    ...section("Choices", choices.map(([name, value]) => [name, String(value)])),
  );
}
