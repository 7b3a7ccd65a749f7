"""The planner: searching the strategies for the step that is best to run, and writing it out as a plan."""

#: How many algebraically rewritten graphs the search tries, unless it is told otherwise.
DEFAULT_BUDGET = 4
