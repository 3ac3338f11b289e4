"""The file that tells a site what it is asked to join. No request can change what it says."""

import dataclasses
import hashlib
import json
import os
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import safetensors
import safetensors.numpy

from robustlr._tree import named_leaves
from robustlr.simulation import Learner
from robustlr.store import checkpoints, write_whole

FORMAT_VERSION = 1
_TOLERANCE = 1e-5  # Seeded weights differ between processors by rounding.


class Connection(NamedTuple):
    """Where the coordinator is, the certificate that it must show, and the site's private key. Both are PEM."""

    address: str
    certificate: str
    key: str


@dataclasses.dataclass(frozen=True)
class Invitation:
    """A safetensors file, with all but `start` in its metadata.

    Attributes:
        terms: The run's `config`, the `facts` of its public rows and their digest, the `reading` of the model, and
            the digests of its `files`.
        sketch: A few numbers for each of the model's arrays.
        start: The arrays of the common start that the model itself does not have.
        connection: None if the sites run Flower's own commands.
    """

    site: str
    terms: dict[str, Any]
    sketch: dict[str, list[float]]
    start: dict[str, Any]
    connection: Connection | None = None

    @property
    def run(self) -> str:
        return run_name(self.terms)

    def write(self, folder: Path) -> Path:
        content = {"format_version": FORMAT_VERSION} | {k: v for k, v in vars(self).items() if k != "start"}
        path = folder / f"{self.site}.invitation"
        write_whole(path, safetensors.numpy.save(self.start, {"robustlr": json.dumps(content)}), secret=True)
        return path

    @classmethod
    def read(cls, path: str) -> Self:
        if not os.path.isfile(path):
            raise ValueError(f"The invitation {path!r} is not a file. `robustlr coordinate` writes one for each site.")
        try:
            with safetensors.safe_open(path, "numpy") as file:
                content, start = json.loads(file.metadata()["robustlr"]), file.get_tensors()
            version = content.pop("format_version")
            if version == FORMAT_VERSION:
                connection = content.pop("connection")
                return cls(**content, start=start, connection=connection and Connection(*connection))
        except (safetensors.SafetensorError, ValueError, KeyError, TypeError):
            raise ValueError(f"{path!r} is not an invitation, or is damaged. Ask the coordinator for it.") from None
        raise checkpoints.later_version(version, FORMAT_VERSION, Path(path))

    def check(self, learner: Learner, name: str) -> None:
        """Refuses a model that is not the coordinator's."""
        own, remedy = sketch_of(learner), "Nothing is spent. Give a copy of the coordinator's as --model."
        for file, digest in file_digests(learner).items():
            if digest != self.terms["files"].get(file):
                raise ValueError(f"The model {name!r} has another {file} than the coordinator's. {remedy}")
        for path in sorted({*own, *self.sketch}):
            ours, theirs = own.get(path), self.sketch.get(path)
            if not ours or not theirs or not np.allclose(ours, theirs, rtol=0, atol=_TOLERANCE * theirs[0]):
                raise ValueError(f"The model {name!r} has other weights than the coordinator's, at {path}. {remedy}")


def run_name(terms: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(terms, sort_keys=True).encode()).hexdigest()[:32]


def file_digests(learner: Learner) -> dict[str, str]:
    return {name: hashlib.sha256(content).hexdigest() for name, content in learner.files().items()}


def sketch_of(learner: Learner) -> dict[str, list[float]]:
    """Each array's root mean square, its number of entries and its component along a fixed direction."""
    sketch = {}
    for path, array in named_leaves(jax.device_get(learner.params)).items():
        x = np.ravel(array).astype(float)
        direction = np.random.RandomState(0).uniform(-1, 1, x.size)  # Its numbers are the same in every NumPy.
        sketch[path] = [np.sqrt(x @ x / x.size), x.size, x @ direction / np.sqrt(x.size)]
    return sketch
