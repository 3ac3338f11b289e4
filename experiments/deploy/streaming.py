"""Measures how a streamed epoch grows with the data, and what reading adds to a step. Run it while nothing else runs.

    python -m experiments.deploy.streaming --data photos/ --shards tfds:NAME --out runs/streaming

The larger folders are links to the same photos, so the operating system's cache serves the reads.
"""

import argparse
import dataclasses
import itertools
import json
import multiprocessing
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from experiments.speed.workers import peak_host_bytes
from experiments.tables import median_and_range, write_table
from robustlr import training
from robustlr.runtime import retain_freed_memory
from robustlr.training import LOOK_EVERY, batches, make_plan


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
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--scale", choices=SCALES, default="cpu")
    parser.add_argument("--data", type=Path, required=True, help="a folder with a folder of photos for each class")
    parser.add_argument("--shards", help="a prepared data set, to time its reading too")
    parser.add_argument("--out", type=Path, default=Path("runs/streaming"))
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
        last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    return [f"{report['examples']['train']:,}", f"{last['seconds']:.1f}", f"{peak_host_bytes() / 1e6:.0f}"]


def _reading(config: training.Config, steps: int) -> list[str]:
    """The trainer's step on its own feed and on a batch that is already there, in turns."""
    plan = make_plan(config)
    step, feed = plan.step(), batches(plan, 0)
    state, key = plan.devices.replicate((plan.first_state(), plan.key("steps")))

    def timed(source: Iterable[Any]) -> float:
        nonlocal state
        began = time.perf_counter()
        for count, (index, examples) in enumerate(itertools.islice(source, steps), 1):
            state = step(state, key, index, *examples, False)
            if count % LOOK_EVERY == 0 or count == steps:
                jax.block_until_ready(state)
        return 1000 * (time.perf_counter() - began) / steps

    resident = itertools.repeat(next(feed))
    _, *rounds = ((timed(resident), timed(feed)) for _ in range(_ROUNDS + 1))
    return [median_and_range([alone for alone, _ in rounds], 0), median_and_range([b / a for a, b in rounds], 3)]


if __name__ == "__main__":
    main()
