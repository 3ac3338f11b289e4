"""Small files of figures, by which a script resumes and its processes divide the work."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock

from robustlr.training._folder import write_whole

Record = dict[str, Any]


def digest(settings: Any) -> str:
    return hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:8]


def recorded(out: Path, name: str, measure: Callable[[], Record], *, work: bool) -> Record | None:
    """What `measure` gives, now or earlier. None if it is missing, and `work` is off or another process has it."""
    path = out / "records" / f"{name}.json"
    if work and not path.exists():
        for folder in (path.parent, out / "runs"):
            folder.mkdir(parents=True, exist_ok=True)
        try:
            with filelock.FileLock(out / "runs" / f".{name}.lock", blocking=False):
                if not path.exists():
                    write_whole(path, (json.dumps(measure()) + "\n").encode())
        except filelock.Timeout:
            return None
    return json.loads(path.read_text()) if path.exists() else None
