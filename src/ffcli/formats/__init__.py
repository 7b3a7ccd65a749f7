"""Readers and writers of files. Nothing below this layer knows a wire format."""
