"""A text run's configuration and tokenizer, with which it opens where its pretrained model is not at hand."""

from robustlr.models import TextModel
from robustlr.runtime import entries, hosts, in_bucket
from robustlr.store._folder import RunFolder, write_whole

_FOLDER = "text"


def save_text_files(folder: RunFolder, model: TextModel) -> None:
    """A driver calls it before it stores the model. The rest is in the `preprocessing` and `classes` of run.json."""
    place = folder.path / _FOLDER
    if not in_bucket(place):
        hosts.on_first(lambda: place.mkdir(exist_ok=True))
    for name, content in model.files().items():
        write_whole(place / name, content)


def read_text_files(folder: RunFolder) -> dict[str, bytes]:
    place = folder.path / _FOLDER
    if not (files := {file.name: file.read_bytes() for file in entries(place) if file.is_file()}):
        raise ValueError(
            f"{str(place)!r} is missing, and held the run's tokenizer. Put it back, or remove report.json and repeat "
            "the command that made the run."
        )
    return files
