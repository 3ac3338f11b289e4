"""The tasks that `train` offers."""

from typing import Any

from robustlr.tasks._classification import Classification, MultipleChoice, TextClassification
from robustlr.tasks._features import Features
from robustlr.tasks._next_token import NextToken
from robustlr.tasks._regression import Regression
from robustlr.tasks._task import Task

# Where several take the same kind of target, the first is the default.
TASKS: dict[str, type[Task]] = {task.name: task for task in (Classification, Regression, NextToken)}
_OF_TEXT: dict[str, type[Task]] = {task.name: task for task in (TextClassification, MultipleChoice, NextToken)}


def task_of(facts: dict[str, Any]) -> Task:
    """That of a run or an export, from the `data` of its description."""
    is_text = (facts.get("preprocessing") or {}).get("kind") == "text"
    return (_OF_TEXT if is_text else TASKS | {Features.name: Features})[facts["task"]].from_facts(facts)
