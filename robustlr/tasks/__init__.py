"""What a model is for. Each task is one file, and every driver takes one."""

from robustlr.tasks._default_model import PHOTO_MODEL, default_model
