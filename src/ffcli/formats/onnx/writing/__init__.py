"""Writing any graph as ONNX. `formats.onnx.export` says how the parts fit."""
