"""The planner: machines, a cost model for one training step, and the search for a plan."""
