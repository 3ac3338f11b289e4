"""A model's files, from the Hugging Face hub or a folder."""

import contextlib
import json
import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
import numpy as np
import safetensors
import safetensors.numpy

from robustlr.models._settings import file_of, well_formed
from robustlr.models._size import MOST_TEXT_PARAMETERS, check_parameters

MOST_JSON_MEGABYTES, MOST_NESTING = 16, 100

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"


def fetch(source: str, filename: str) -> Path:
    if (relative := PurePosixPath(filename)).is_absolute() or ".." in relative.parts:
        raise ValueError(f"model {source!r} names the file {filename!r}, which is outside it. Save the model again.")
    if Path(source).is_dir():
        if not (path := Path(source, filename)).is_file():
            raise ValueError(f"The model folder {source!r} has no {filename}. Save the model there with safetensors.")
        return path
    try:
        return Path(huggingface_hub.hf_hub_download(source, filename))
    except Exception as error:  # The hub's client raises its own errors, and those of its HTTP library.
        raise ValueError(
            f"model {source!r} is not a folder, and its {filename} could not be fetched from Hugging Face "
            f"({type(error).__name__}). Check the id and the connection."
        ) from None


def has_file(source: str, filename: str) -> bool:
    try:
        return fetch(source, filename).is_file()
    except ValueError:
        return False


def read_text(source: str, filename: str, megabytes: int) -> str:
    path = fetch(source, filename)
    if (size := path.stat().st_size / 1e6) > megabytes:
        raise ValueError(
            f"{file_of(source, filename)} has {size:,.1f} MB; the limit is {megabytes} MB. Check the file."
        )
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{file_of(source, filename)} is damaged: {error}.") from None


def read_json(source: str, filename: str, kind: type = dict) -> Any:
    return parse_json(file_of(source, filename), read_text(source, filename, MOST_JSON_MEGABYTES), kind)


def parse_json(where: str, text: str | bytes, kind: type = dict) -> Any:
    too_deep = ValueError(f"{where} is nested more than {MOST_NESTING} levels deep. Check the file.")
    try:
        content = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ValueError(f"{where} is damaged: {error}.") from None
    if not isinstance(content, kind):
        raise ValueError(f"{where} is damaged: it holds a {type(content).__name__}, and not a {kind.__name__}.")
    level: list[Any] = [content]
    for _ in range(MOST_NESTING):
        children = (node.values() if isinstance(node, dict) else node for node in level)
        level = [child for group in children for child in group if isinstance(child, dict | list)]
    if level:
        raise too_deep
    return content


def optional_json(source: str, filename: str) -> dict[str, Any]:
    return read_json(source, filename) if has_file(source, filename) else {}


def read_tensors(source: str, *filenames: str) -> dict[str, np.ndarray]:
    count = sum(map(math.prod, read_shapes(source, *filenames).values()))
    check_parameters(source, count, most=MOST_TEXT_PARAMETERS)
    paths = [fetch(source, filename) for filename in filenames]
    with _whole(source):
        return {name: tensor for path in paths for name, tensor in safetensors.numpy.load_file(path).items()}


def read_shapes(source: str, *filenames: str) -> dict[str, tuple[int, ...]]:
    """Reads only the files' headers."""
    shapes = {}
    for path in [fetch(source, filename) for filename in filenames]:
        with _whole(source), safetensors.safe_open(path, "numpy") as file:
            for name in file.keys():  # noqa: SIM118
                tensor = file.get_slice(name)
                if name.endswith("weight") and tensor.get_dtype() not in ("F64", "F32", "F16", "BF16"):
                    raise ValueError(
                        f"model {source!r} has {name} in {tensor.get_dtype()}, and quantised weights are not "
                        "supported. Use the checkpoint that it was made from."
                    )
                shapes[name] = tuple(tensor.get_shape())
    return shapes


def weight_files(source: str) -> list[str]:
    if has_file(source, _WEIGHTS) or not has_file(source, _INDEX):
        return [_WEIGHTS]
    with well_formed(file_of(source, _INDEX)):
        return sorted(set(map(str, read_json(source, _INDEX)["weight_map"].values())))


def read_weights(source: str) -> dict[str, np.ndarray]:
    """All tensors of a checkpoint, which may be in several files."""
    return read_tensors(source, *weight_files(source))


@contextlib.contextmanager
def _whole(source: str) -> Iterator[None]:
    try:
        yield
    except (safetensors.SafetensorError, TypeError, AttributeError) as error:
        raise ValueError(f"The weights of model {source!r} are damaged: {error}. Fetch them again.") from None
