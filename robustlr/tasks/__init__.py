"""What a model is for. Each task is one file, and every driver takes one."""

from robustlr.tasks._classification import Classification
from robustlr.tasks._datasets import data_digest, load_task, readable, row_digests
from robustlr.tasks._default_model import PHOTO_MODEL, default_model
from robustlr.tasks._next_token import NOT_PREDICTED, NextToken
from robustlr.tasks._registry import task_of
from robustlr.tasks._task import Scores, Task
