"""What is known of ONNX's operators, a file per family. Importing a file declares its rules.

All that is known of one operator is in its family's file: its operands, the operator of ours that it may be, its
shapes, factors and multiply-accumulates, and its kernels. `call` lists the kinds of rule, and `rules` and `running`
apply them.

Only the `onnx` operator and the ONNX reader import this, so other models do not pay for it.
"""

from ffcli.ops.onnx import (  # noqa: F401
    attention,
    classical,
    control,
    elementwise,
    images,
    indexing,
    matrix,
    movement,
    norm,
    recurrent,
    reduction,
    resize,
    sequences,
    sources,
    table,
    windows,
)
