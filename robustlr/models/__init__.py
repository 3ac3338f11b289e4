"""NNX models, pretrained weights, PEFT's files, and the bridge between NNX modules and the functional core."""

from robustlr.models import _serialization  # noqa: F401
from robustlr.models._bridge import Factored
from robustlr.models._ode import ODEBlock
from robustlr.models._peft_export import save_adapter
from robustlr.models._peft_import import load_adapter
from robustlr.models._text import TextModel, load_text_model
from robustlr.models._zoo import create

__all__ = ["Factored", "ODEBlock", "TextModel", "create", "load_adapter", "load_text_model", "save_adapter"]
