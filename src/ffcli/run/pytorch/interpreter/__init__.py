"""Running a plan's own graph, node by node, as its step says. `PlanModule` and `verify` are built on this.

`program.py` reads the step into stages, segments and nodes, each with the layouts that it reads and writes. A process
runs its stages (`runner.py`), a segment at a time (`stage.py`). For each node it redistributes the operands to the
layouts wanted (`devices.py`), and calls the operator on the local shards (`kernels.py`). Autograd gives the backward
pass: that of a redistribution is its adjoint, and that of a gathered weight is its gradient's reduction (`weights.py`).
"""
