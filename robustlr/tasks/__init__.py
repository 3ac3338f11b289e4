"""What a model is for. Each task is one file, and every driver takes one."""

from robustlr.tasks._classification import Classification
from robustlr.tasks._datasets import data_digest, load_for_model, load_task, readable, row_digests, training_size
from robustlr.tasks._default_model import PHOTO_MODEL, TEXT_DECODER, TEXT_ENCODER, default_model, default_text_model
from robustlr.tasks._features import Features
from robustlr.tasks._next_token import NextToken
from robustlr.tasks._own_classes import with_classes
from robustlr.tasks._registry import task_of
from robustlr.tasks._regression import Regression
from robustlr.tasks._task import Scores, Task, mean_losses
from robustlr.tasks._texts import (
    load_fine_tuning,
    load_text,
    names_text_model,
    next_token_inputs,
    next_token_targets,
    text_facts,
    trained_text_model,
)
