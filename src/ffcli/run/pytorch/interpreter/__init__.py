"""Running a plan's own graph, node by node, as its step says. `PlanModule` and `verify` are built on this."""
