"""Running plans on PyTorch. `spread`, `microbatches`, `script`, `traffic`, `launch` and `verify` need no torch."""
