"""The model for a data set, where the user names none."""

from robustlr.data import Columns, Dataset, exists, holds_only_text, image_side
from robustlr.options import DataOptions
from robustlr.tasks._datasets import load_task
from robustlr.tasks._next_token import NextToken

PHOTO_MODEL = "timm/resnet18.a1_in1k"
TEXT_ENCODER, TEXT_DECODER = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"


def default_model(dataset: Dataset, preset: str | None = None) -> str:
    if (dataset.preprocessing or {}).get("source") == "folder" and image_side(dataset) >= 64:
        return PHOTO_MODEL
    return "mlp" if image_side(dataset) < 16 else "smooth-cnn" if preset == "robust" else "cnn"


def default_text_model(options: DataOptions) -> str | None:
    """None unless the options ask for text, or the data is a table of texts that cannot be read as categories."""
    if options.task == NextToken.name:
        return TEXT_DECODER
    if options.text:
        return TEXT_ENCODER
    wanted = Columns(label=options.label, encoding=options.encoding, person=options.person_column)
    if options.epsilon or options.data == "digits" or not exists(options.data):
        return None
    if holds_only_text(options.data, wanted):
        try:
            load_task(options)
        except ValueError:
            return TEXT_ENCODER
    return None
