"""The tasks that `train` offers."""

from typing import Any

from robustlr.tasks._classification import Classification
from robustlr.tasks._regression import Regression
from robustlr.tasks._task import Task

# Where several take the same kind of target, the first is the default.
TASKS: dict[str, type[Task]] = {task.name: task for task in (Classification, Regression)}


def task_of(facts: dict[str, Any]) -> Task:
    """That of a run or an export, from the `data` of its description."""
    return TASKS[facts["task"]].from_facts(facts)
