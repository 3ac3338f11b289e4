"""One file with all the results of a benchmark, which are comparable only if they have the same settings."""

import json
from collections.abc import Callable, Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1


class Logbook:
    """It is saved after each result, so that the same command again keeps what has been measured.

    The versions of `libraries` count as settings.
    """

    def __init__(self, path: Path, settings: dict[str, Any], libraries: Iterable[str]) -> None:
        self.path, self.settings = path, settings | {"versions": {name: metadata.version(name) for name in libraries}}
        self.results: dict[str, Any] = {}
        if path.exists():
            stored = json.loads(path.read_text())
            if stored["settings"] != self.settings:
                raise ValueError(f"{path} was measured with other settings; choose another --out")
            self.results = stored["results"]
        path.parent.mkdir(parents=True, exist_ok=True)

    def recorded(self, name: str, measure: Callable[[], Any]) -> Any:
        """What `measure` gives, now or earlier."""
        if name not in self.results:
            self.results[name] = measure()
            content = {"format_version": FORMAT_VERSION, "settings": self.settings, "results": self.results}
            self.path.with_suffix(".partial").write_text(json.dumps(content) + "\n")
            self.path.with_suffix(".partial").replace(self.path)
        return self.results[name]
