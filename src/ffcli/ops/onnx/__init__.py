"""What is known of ONNX's operators, a file per family. Importing a file declares its rules.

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
    sequences,
    sources,
    table,
    windows,
)
