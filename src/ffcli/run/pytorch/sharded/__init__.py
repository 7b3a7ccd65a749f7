"""Running code that was written for one device on tensors that are sliced. `mode.py` has the idea."""
