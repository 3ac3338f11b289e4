"""Times the dlrt step of a BERT with a tenth of its parameters, beside the dense model's in PyTorch. It needs `peers`.

    python -m experiments.speed.text.steps --scale cpu --out runs/speed

Both have random weights and tokens, BERT's dropout, clipping and AdamW.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from experiments.harness.tables import write_table
from experiments.harness.timing import Benchmark, times_table, timing_arguments

CASES = {"robust-dlrt": "RobustDLRT at a tenth of the size", "torch": "PyTorch, dense"}


@dataclasses.dataclass(frozen=True)
class Texts:
    """A batch, and the BERT that reads it. By default that is BERT-base."""

    batch: int
    tokens: int
    width: int = 768
    depth: int = 12
    vocabulary: int = 30_522

    @property
    def config(self) -> dict[str, int]:
        """In the names of transformers."""
        sizes = {"hidden_size": self.width, "intermediate_size": 4 * self.width, "num_hidden_layers": self.depth}
        sizes |= {"num_attention_heads": self.width // 64, "max_position_embeddings": 512, "type_vocab_size": 2}
        return sizes | {"vocab_size": self.vocabulary}

    def batch_of(self, source: str | None) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng(0)
        return rng.integers(1, self.vocabulary, (self.batch, self.tokens)), rng.integers(2, size=self.batch)


SCALES = {"smoke": Texts(2, 4, 64, 1, 1000), "cpu": Texts(16, 32), "paper": Texts(128, 128)}


def main(argv: Sequence[str] | None = None) -> None:
    with timing_arguments(argv, __doc__, SCALES, "runs/speed", cases=()) as arguments:
        benchmark = Benchmark("experiments.speed.text", arguments, "text", ("jax", "torch", "transformers"))
    work = SCALES[arguments.scale]
    for allocator in arguments.allocators:
        benchmark.time(allocator, {"robust-dlrt": 10, "torch": 2}, work, allocator)
    title = f"BERT, {work.batch} texts of {work.tokens} tokens"
    print(write_table(arguments.out / "text", *times_table(title, benchmark.results, CASES, ["robust-dlrt"])))


if __name__ == "__main__":
    main()
