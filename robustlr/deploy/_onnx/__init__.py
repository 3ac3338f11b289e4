"""ONNX files that are small and fast. Only `convert` and what it imports need the extra."""
