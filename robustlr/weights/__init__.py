"""Structured weights, and the rewriter that runs unchanged models on them.

The public names are exported by `robustlr` itself.
"""
