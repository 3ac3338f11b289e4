"""Labelled data, read and checked."""

from robustlr.data._dataset import Dataset, Split
from robustlr.data._load import load

__all__ = ["Dataset", "Split", "load"]
