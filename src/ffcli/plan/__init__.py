"""The planner: machines, a cost model for one training step, and the search for a plan."""

#: How many algebraically rewritten graphs the search tries, unless it is told otherwise.
DEFAULT_BUDGET = 4
