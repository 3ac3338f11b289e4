"""Finished text runs that took no training."""

import shutil

from robustlr import models, tasks
from robustlr._tree import named_leaves, replace_leaves
from robustlr.store import RunFolder, save_model, save_text_files
from tests.helpers import KEY, low_rank, normal
from tests.text import checkpoint

TEXTS = ["a very good film", "bad", "the plot is very very bad", "the film is a film"]


def text_run(folder, family, head="stock", **config):
    """Its table of words and its widest kernel have rank 3, and the checkpoint that it came from is gone."""
    base = checkpoint(folder.with_name("base"), family)
    model = models.load_text_model(KEY, base, head=head, classes=["no", "yes"])
    shutil.rmtree(base)
    chosen = {path: leaf for path, leaf in named_leaves(model.params).items() if "words" in path or "up/kernel" in path}
    params = replace_leaves(model.params, {path: low_rank(normal(3, 3), *leaf.shape) for path, leaf in chosen.items()})
    facts = {"input_shape": [model.max_tokens], "bounds": None, "preprocessing": tasks.text_facts(model, {})}
    facts |= {"task": "classification" if model.classes else head, "classes": model.classes}
    run = RunFolder(folder)
    folder.mkdir()
    save_model(run.model, params, {})
    save_text_files(run, model)
    description = {"format_version": 1, "command": "compress", "architecture": family, "reading": models.READER_VERSION}
    run.write_json("run.json", description | {"config": {"model": family} | config, "data": facts})
    return folder
