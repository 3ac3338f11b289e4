"""A text classifier that is ten times smaller, beside the dense one in PyTorch."""
