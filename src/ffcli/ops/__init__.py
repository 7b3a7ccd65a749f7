"""The operators, a file per family. Importing a file declares its operators."""

from ffcli.ops import (  # noqa: F401
    attention,
    binary,
    constant,
    convolution,
    foreign,
    indexing,
    matrix,
    movement,
    norm,
    parallel,
    pooling,
    reduction,
    reshaping,
    source,
    unary,
)
