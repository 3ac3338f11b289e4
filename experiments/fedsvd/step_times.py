"""Times a private step beside Opacus with PEFT, and the server's step beside dense SVDs. It needs the `peers` extra.

    python -m experiments.fedsvd.step_times --data SST-2/ --out runs/fedsvd

Both sides train B of the query and value adapters and a head on the mean token, without dropout, on the same batches.
"""

import dataclasses
import statistics
from collections.abc import Sequence

import numpy as np

from experiments.harness.tables import median_and_range, write_table
from experiments.harness.timing import SHARE, Benchmark, in_turns, share, timing_arguments

_MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@dataclasses.dataclass(frozen=True)
class Workload:
    """`steps` batches of real rows, at their own lengths or all filled to `tokens`."""

    model: str
    batch: int
    steps: int
    tokens: int | None = None

    @property
    def name(self) -> str:
        return f"A private step on {self.batch} rows of {f'{self.tokens} tokens' if self.tokens else 'real lengths'}"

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
HEADER = ["Work", "Allocator", "Ours, ms", "Peer, ms", "The peer's time over ours", SHARE]


def main(argv: Sequence[str] | None = None) -> None:
    with timing_arguments(argv, __doc__, SCALES, "runs/fedsvd", cases=(), texts=True, earlier=True) as arguments:
        benchmark = Benchmark("experiments.fedsvd", arguments, "step-times", ("jax", "torch", "opacus", "peft"))
    (workloads, adapters, width), rows = SCALES[arguments.scale], []
    for allocator in arguments.allocators:
        for work in workloads:
            steps = dict.fromkeys(("ours", "torch"), work.steps)
            timings = benchmark.time(f"{work.name}, {allocator} allocator", steps, work, allocator, "ours")
            for case in (case for case in timings if case != "torch"):
                name = work.name + ", in the earlier version" * (case != "ours")
                times = (timings[side]["milliseconds"] for side in (case, "torch"))
                rows.append([*_row(name, allocator, *times), share(timings[case])])
    name = f"The server's step for {adapters} adapters of width {width}"
    of_server = benchmark.recorded(name, lambda: _server_times(adapters, width, arguments.rounds))
    rows.append([*_row(name, "default", *of_server), ""])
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
    times = 1000 * in_turns(calls, rounds)
    return times[0].tolist(), times[1:].min(0).tolist()


if __name__ == "__main__":
    main()
