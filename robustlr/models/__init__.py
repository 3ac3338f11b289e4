"""NNX models, pretrained weights, and the bridge between NNX modules and the functional core."""

from robustlr.models import _serialization  # noqa: F401
from robustlr.models._bridge import Factored
from robustlr.models._zoo import create

__all__ = ["Factored", "create"]
