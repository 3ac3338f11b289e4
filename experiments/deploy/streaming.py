"""Measures how a streamed epoch grows with the data, and what reading adds to a step. Run it while nothing else runs.

    python -m experiments.deploy.streaming --data photos/ --shards tfds:NAME --out runs/streaming

The larger folders are links to the same photos, so the operating system's cache serves the reads.
"""

import dataclasses
import itertools
import multiprocessing
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from experiments.harness.arguments import script_parser
from experiments.harness.runs import metrics
from experiments.harness.tables import median_and_range, write_table
from experiments.harness.timing import in_turns
from experiments.harness.trainer import Stepper
from experiments.harness.workers import peak_host_bytes
from robustlr import training
from robustlr.runtime import retain_freed_memory


class Scale(NamedTuple):
    copies: tuple[int, ...]
    side: int
    model: str
    steps: int


SCALES = {
    "smoke": Scale((1,), 8, "convnet", 2),
    "cpu": Scale((2, 20), 64, "resnet18", 20),
    "paper": Scale((20, 200), 224, "resnet18", 100),
}
_ROUNDS = 5


def main(argv: Sequence[str] | None = None) -> None:
    parser = script_parser(__doc__, SCALES, "runs/streaming")
    parser.add_argument("--data", type=Path, required=True, help="a folder with a folder of photos for each class")
    parser.add_argument("--shards", help="a prepared data set, to time its reading too")
    arguments = parser.parse_args(argv)
    scale, rows = SCALES[arguments.scale], []
    config = training.Config(stream=True, image_size=scale.side, augment="shift-flip", attack_examples=0)
    for copies in scale.copies:
        with multiprocessing.get_context("spawn").Pool(1) as pool:  # So that the peak is its own.
            rows.append(pool.apply(_epoch, (config, arguments.data, copies)))
    print(write_table(arguments.out / "streaming", ["Training photos", "Seconds an epoch", "Peak MB"], rows))

    retain_freed_memory()
    sources = {"a folder of photos": arguments.data, "prepared shards": arguments.shards}
    config = dataclasses.replace(config, model=scale.model, method="dense", epochs=1000)
    rows = [
        [name, *_reading(dataclasses.replace(config, data=path), scale.steps)] for name, path in sources.items() if path
    ]
    print(
        write_table(arguments.out / "reading", ["Source", "ms a step, on one batch", "With reading, over that"], rows)
    )


def _epoch(config: training.Config, photos: Path, copies: int) -> list[str]:
    """A narrow network's second epoch, which has no compilation and is mostly reading."""
    retain_freed_memory()
    with tempfile.TemporaryDirectory() as scratch:
        folder, run = Path(scratch, "photos"), Path(scratch, "run")
        for photo, copy in itertools.product(photos.glob("*/*"), range(copies)):
            (folder / photo.parent.name).mkdir(parents=True, exist_ok=True)
            (folder / photo.parent.name / f"{copy}-{photo.name}").symlink_to(photo.resolve())
        small: dict[str, Any] = {"model": "convnet", "width": 0.25, "method": "dense", "epochs": 2, "batch_size": 16}
        report = training.train(dataclasses.replace(config, data=str(folder), **small), run, progress=False)
        last = metrics(run)[-1]
    return [f"{report['examples']['train']:,}", f"{last['seconds']:.1f}", f"{peak_host_bytes() / 1e6:.0f}"]


def _reading(config: training.Config, steps: int) -> list[str]:
    """The trainer's step on its own feed and on a batch that is already there, in turns."""
    stepper = Stepper(config)
    alone, reading = in_turns([stepper.timed(steps), stepper.timed(steps, reading=True)], 1 + _ROUNDS)[:, 1:]
    return [median_and_range(1000 * alone / steps, 0), median_and_range(reading / alone, 3)]


if __name__ == "__main__":
    main()
