"""Writes an export's files without overwriting anything else."""

import json
from collections.abc import Mapping
from pathlib import Path

from robustlr.deploy._formats import Program
from robustlr.options import FORMATS
from robustlr.runtime import locked
from robustlr.store import write_whole


def check_is_free(folder: Path, program: Program) -> None:
    """Refuses to overwrite anything but an export of the same model."""
    for name, content in program.beside.items():
        if (path := folder / name).exists() and (not path.is_file() or path.read_bytes() != content):
            raise ValueError(f"{str(path)!r} exists, and is not this model's. Choose another --out.")
    if not (taken := [path for name in ("json", *FORMATS) if (path := folder / f"model.{name}").exists()]):
        return
    try:
        stored = json.loads((folder / "model.json").read_bytes())
        ours, alike = (stored.get(name) == program.card.get(name) for name in ("weights_sha256", "config"))
    except (OSError, ValueError, AttributeError):
        ours = alike = False
    if not ours:
        raise ValueError(f"{str(taken[0])!r} exists, and is no export of this model. Choose another --out.")
    if not alike:
        raise ValueError(f"{str(folder)!r} holds this model with another solver. Choose another --out.")


def write_export(folder: Path, program: Program, contents: Mapping[str, bytes]) -> dict[str, Path]:
    """Writes each format's contents, and gives their paths."""
    paths = {format: folder / f"model.{format}" for format in contents}
    check_is_free(folder, program)
    with locked(folder, "--out"):
        write_whole(folder / "model.json", (json.dumps(program.card, indent=2) + "\n").encode())
        for name, content in program.beside.items():
            write_whole(folder / name, content)
        for format, content in contents.items():
            write_whole(paths[format], content)
    return paths
