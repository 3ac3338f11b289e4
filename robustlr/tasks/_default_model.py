"""The model for a data set, where the user names none."""

from robustlr.data import Dataset, image_side

PHOTO_MODEL = "timm/resnet18.a1_in1k"


def default_model(dataset: Dataset, preset: str | None = None) -> str:
    if (dataset.preprocessing or {}).get("source") == "folder" and image_side(dataset) >= 64:
        return PHOTO_MODEL
    return "mlp" if image_side(dataset) < 16 else "smooth-cnn" if preset == "robust" else "cnn"
