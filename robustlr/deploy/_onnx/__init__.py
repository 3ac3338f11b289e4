"""ONNX files that are small and fast. The modules here are imported only where the extra is installed."""

LEAST_QUANTIZED = 2048  # An array with fewer entries stays in floats: its scales and operators would eat the gain.
