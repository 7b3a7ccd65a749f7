"""ONNX files, read into graphs and written back with their shapes."""
