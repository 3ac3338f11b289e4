"""NNX models, pretrained weights, PEFT's files, and the bridge between NNX modules and the functional core."""

from robustlr.models import _serialization  # Registers the weights with Flax.
from robustlr.models._architectures import is_text_model, parse_architecture, read_architecture
from robustlr.models._bridge import Factored, split
from robustlr.models._heads import matching_rows
from robustlr.models._image_config import Checkpoint, find_checkpoint
from robustlr.models._network import Network, build, from_nnx, is_import_path, model_key
from robustlr.models._noise import drawn_logits
from robustlr.models._ode import ODEBlock
from robustlr.models._peft_export import save_adapter, save_difference
from robustlr.models._peft_import import load_adapter
from robustlr.models._pooling import native_pooling
from robustlr.models._pretrained import image_classes
from robustlr.models._settings import READER_VERSION
from robustlr.models._text import (
    TextModel,
    classes_of,
    default_head,
    load_text_model,
    read_text_model,
    text_model_from_files,
)
from robustlr.models._text_network import packed_texts, share_tokens, text_network, token_windows
from robustlr.models._transformer import Transformer
from robustlr.models._zoo import ZOO, create, is_pretrained, pretrained_input_shape

__all__ = ["Factored", "ODEBlock", "TextModel", "create", "load_adapter", "load_text_model", "save_adapter"]
