"""Times a private step beside Opacus with PEFT, and the server's step beside dense SVDs. It needs the `peers` extra.

    python -m experiments.fedsvd.step_times --data SST-2/ --out runs/fedsvd

Run it while nothing else runs. Both sides train B of the query and value adapters and a head on the mean token,
without dropout, on the same batches.
"""

import argparse
import dataclasses
import statistics
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from experiments.speed.workers import ALLOCATORS, measure
from experiments.tables import median_and_range, write_table

_MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@dataclasses.dataclass(frozen=True)
class Workload:
    """`steps` batches of real rows, at their own lengths or all filled to `tokens`."""

    model: str
    batch: int
    steps: int
    tokens: int | None = None

    def batch_of(self, source: str) -> tuple[list[str], np.ndarray]:
        from robustlr.data import Columns, text_pool

        columns = text_pool([source], Columns()).columns
        rows = np.random.default_rng(0).choice(np.flatnonzero(columns["part"] == "train"), self.batch * self.steps)
        texts = [" ".join([text] * (self.tokens or 1)) for text in columns["text"][rows]]
        return texts, np.unique(columns["label"], return_inverse=True)[1][rows]


# The workloads, and the number and width of the server's adapters.
SCALES = {
    "smoke": ([Workload(_MINILM, 8, 1, 8)], 2, 64),
    "cpu": ([Workload(_MINILM, 32, 6), Workload(_MINILM, 128, 2), Workload(_MINILM, 32, 2, 64)], 48, 1024),
    "paper": ([Workload("FacebookAI/roberta-large", 64, 8, tokens) for tokens in (None, 128)], 48, 1024),
}
HEADER = ["Work", "Allocator", "Ours, ms", "Peer, ms", "The peer's time over ours"]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--scale", choices=SCALES, default="cpu")
    parser.add_argument("--data", required=True, help="SST-2, or other texts in two classes")
    parser.add_argument("--allocators", nargs="+", choices=ALLOCATORS, default=["default"])
    parser.add_argument("--rounds", type=int, default=3, help="timings of each case")
    parser.add_argument("--out", type=Path, default=Path("runs/fedsvd"))
    arguments = parser.parse_args(argv)
    if arguments.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {arguments.rounds}")
    (workloads, adapters, width), rows = SCALES[arguments.scale], []
    for allocator in arguments.allocators:
        for work in workloads:
            options = {"allocator": allocator, "rounds": arguments.rounds, "source": arguments.data}
            timed = measure(dict.fromkeys(("ours", "torch"), work.steps), work, package="experiments.fedsvd", **options)
            name = (
                f"A private step on {work.batch} rows of {f'{work.tokens} tokens' if work.tokens else 'real lengths'}"
            )
            rows.append(_row(name, allocator, *(result["milliseconds"] for result in timed.values())))
    name = f"The server's step for {adapters} adapters of width {width}"
    rows.append(_row(name, "default", *_server_times(adapters, width, arguments.rounds)))
    print(write_table(arguments.out / "step-times", HEADER, rows))


def _row(name: str, allocator: str, ours: list[float], theirs: list[float]) -> list[str]:
    ratios = [b / a for a, b in zip(ours, theirs, strict=True)]
    times = (f"{statistics.median(values):,.1f}" for values in (ours, theirs))
    return [name, allocator, *times, median_and_range(ratios, 0 if min(ratios) > 100 else 2)]


def _server_times(count: int, width: int, rounds: int) -> tuple[list[float], list[float]]:
    """Ours averages three clients too. The peer is the faster of PyTorch and NumPy, and only decomposes."""
    import torch

    from experiments.fedsvd.ours import server_step

    step, products = server_step(count, width)
    calls = [step, lambda: [torch.linalg.svd(torch.from_numpy(p))[1].sum().item() for p in products]]
    calls.append(lambda: [np.linalg.svd(p)[1].sum() for p in products])
    times = np.zeros((rounds, len(calls)))
    for round, side in np.ndindex(times.shape):
        start = time.perf_counter()
        calls[side]()
        times[round, side] = 1000 * (time.perf_counter() - start)
    return times[:, 0].tolist(), times[:, 1:].min(1).tolist()


if __name__ == "__main__":
    main()
