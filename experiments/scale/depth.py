"""Times the tracing and compiling of a scanned transformer's training step at several depths.

python -m experiments.scale.depth --scale cpu --out runs/scale
"""

import functools
import itertools
import time
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from experiments.harness.arguments import script_parser
from experiments.harness.logbook import Logbook
from experiments.harness.tables import median_and_range, write_table
from experiments.scale.decoder import Decoder, optimizer_for, step_of

SCALES = {"smoke": ((2,), 1), "cpu": ((2, 16, 32), 3)}  # The depths, and the rounds.
RANKS = {"Dense AdamW": None, "dlrt at rank 16": 16}


def main(argv: Sequence[str] | None = None) -> None:
    arguments = script_parser(__doc__, SCALES, "runs/scale").parse_args(argv)
    depths, rounds = SCALES[arguments.scale]
    book = Logbook(arguments.out / "depth.json", {"scale": arguments.scale}, ["jax"])
    _seconds(1, 16) if rounds > 1 else None  # Libraries load on their first use.
    seconds: dict[tuple[str, int], list[float]] = {}
    for turn, name, depth in itertools.product(range(rounds), RANKS, depths):
        taken = book.recorded(f"{name}, {depth} layers, {turn}", functools.partial(_seconds, depth, RANKS[name]))
        seconds.setdefault((name, depth), []).append(taken)
    rows = [
        [
            name,
            *(median_and_range(seconds[name, depth], 1) for depth in depths),
            median_and_range(
                [a / b for a, b in zip(seconds[name, depths[-1]], seconds[name, depths[0]], strict=True)], 2
            ),
        ]
        for name in RANKS
    ]
    header = ["Seconds to trace and compile", *(f"{depth} layers" for depth in depths), "Deepest / shallowest"]
    print(write_table(arguments.out / "depth", header, rows))


def _seconds(depth: int, rank: int | None) -> float:
    model, optimizer = Decoder(128, depth, 384, 4, 1024), optimizer_for(rank, 1e-3)
    params = jax.eval_shape(functools.partial(model.first_params, rank=rank), jax.random.key(0))
    shapes = (params, jax.eval_shape(optimizer.init, params)), jax.ShapeDtypeStruct((8, 65), jnp.int32)
    jax.clear_caches()
    began = time.perf_counter()
    jax.jit(step_of(model, optimizer, bases=True)).lower(*shapes).compile()
    return round(time.perf_counter() - began, 2)


if __name__ == "__main__":
    main()
