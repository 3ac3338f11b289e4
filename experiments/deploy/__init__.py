"""Benchmarks of the way in, from files, and of the way out, to ONNX."""
