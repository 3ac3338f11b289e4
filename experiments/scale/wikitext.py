"""Trains a small scanned language model from scratch: dense, by dlrt, and dense at dlrt's size.

python -m experiments.scale.wikitext --scale cpu --data FOLDER --out runs/scale

The folder has WikiText-2's raw train.txt and test.txt. The last tenth of the first is the validation split.
"""

import dataclasses
import functools
import math
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
import tokenizers

import robustlr
from experiments.harness.arguments import script_parser
from experiments.harness.logbook import Logbook
from experiments.harness.tables import column, mean_and_spread, mean_count, write_table
from experiments.harness.timing import in_turns
from experiments.harness.workloads import CYCLE
from experiments.scale.decoder import Decoder, losses, optimizer_for, step_of
from robustlr._compile import jit

BATCH, TOKENS = 16, 64


class Scale(NamedTuple):
    model: Decoder
    rank: int
    epochs: int
    rates: tuple[float, ...]
    seeds: int


SCALES = {
    "smoke": Scale(Decoder(16, 2, 48, 2, 300), 2, 1, (1e-2,), 1),
    "cpu": Scale(Decoder(128, 4, 384, 4, 1024), 16, 3, (2e-3, 6e-3, 1.8e-2), 3),
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = script_parser(__doc__, SCALES, "runs/scale")
    parser.add_argument("--data", type=Path, required=True, help="a folder with train.txt and test.txt")
    arguments = parser.parse_args(argv)
    if missing := [name for name in ("train.txt", "test.txt") if not (arguments.data / name).is_file()]:
        parser.error(f"--data must be a folder with {missing[0]}")
    scale, settings = SCALES[arguments.scale], {"scale": arguments.scale, "device": jax.devices()[0].device_kind}
    book, texts = Logbook(arguments.out / "wikitext.json", settings, ["jax"]), _read(arguments.data, scale.model)

    def study(name: str, model: Decoder, rank: int | None) -> list[dict[str, Any]]:
        def run(rate: float, seed: int) -> dict[str, Any]:
            train = functools.partial(_train, model, rank, rate, seed, scale.epochs, texts)
            return book.recorded(f"{name}, rate {rate:g}, seed {seed}", train)

        rate = min(scale.rates, key=lambda rate: run(rate, 0)["validation"])
        return [run(rate, seed) for seed in range(scale.seeds)]

    arms = {"Dense": (scale.model, None), "dlrt": (scale.model, scale.rank)}
    runs = {name: study(name, *arm) for name, arm in arms.items()}
    arms["Narrow and dense"] = _narrowed(scale.model, runs["dlrt"][0]["parameters"]), None
    runs["Narrow and dense"] = study("Narrow and dense", *arms["Narrow and dense"])
    costs = book.recorded("costs", lambda: _costs(arms, texts[0][:BATCH]))
    rows = [
        [
            f"{name}, width {arms[name][0].width}",
            mean_count(column(own, "parameters")),
            f"{own[0]['rate']:g}",
            mean_and_spread(column(own, "test"), 1),
            f"{statistics.median(costs[name]['milliseconds']):.1f}",
            *(f"{costs[name][part] / 1e6:.1f}" for part in ("held", "temporary")),
        ]
        for name, own in runs.items()
    ]
    header = ["Model", "Parameters", "Rate", "Test perplexity", "ms per step"]
    print(write_table(arguments.out / "wikitext", [*header, "Weights and optimizer, MB", "Temporaries, MB"], rows))


def _read(folder: Path, model: Decoder) -> list[np.ndarray]:
    """The training, validation and test texts as rows that overlap by one token. The first decides the tokens."""
    train, test = ((folder / name).read_text("utf-8").splitlines(keepends=True) for name in ("train.txt", "test.txt"))
    parts = train[: 9 * len(train) // 10], train[9 * len(train) // 10 :], test
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(parts[0], model.vocabulary, show_progress=False)

    def encoded(text: str) -> np.ndarray:
        ids = np.array(tokenizer.encode(text).ids, np.int32)
        rows = np.lib.stride_tricks.sliding_window_view(ids, TOKENS + 1)[::TOKENS]
        return rows[: len(rows) // BATCH * BATCH]

    return [encoded("".join(lines)) for lines in parts]


def _narrowed(model: Decoder, parameters: int) -> Decoder:
    """The narrowest that has at least that many."""
    widths = range(2 * model.heads, model.width + 1, 2 * model.heads)
    models = (dataclasses.replace(model, width=w, hidden=w * model.hidden // model.width) for w in widths)
    return next(each for each in models if _size(each.shapes()) >= parameters)


def _size(params: Any) -> int:
    return sum(x.size for x in jax.tree.leaves(params))


def _train(
    model: Decoder, rank: int | None, rate: float, seed: int, epochs: int, texts: Sequence[np.ndarray]
) -> dict[str, Any]:
    """The figures of the epoch that does best on the validation split."""
    rows, rng = texts[0], np.random.default_rng(seed)
    per_epoch = len(rows) // BATCH
    optimizer, steps = _steps(model, rank, epochs * per_epoch)
    params = model.first_params(jax.random.key(seed), rank)
    trained, found = (params, optax.tree.set(optimizer.init(params), peak=np.float32(rate))), []
    for epoch in range(epochs):
        for index, batch in enumerate(rng.permutation(rows).reshape(per_epoch, BATCH, -1), epoch * per_epoch):
            trained = steps[index % CYCLE](trained, batch)
        params = trained[0] if rank is None else robustlr.optim.compact(*trained)
        validation, test = (_perplexity(model, robustlr.densify(params), text) for text in texts[1:])
        found.append({"epoch": epoch + 1, "validation": validation, "test": test, "parameters": _size(params)})
    best = min(found, key=lambda row: row["validation"]) | {"rate": rate}
    print(model.width, rank, seed, best, flush=True)
    return best


@functools.cache
def _steps(model: Decoder, rank: int | None, count: int) -> tuple[Any, list[Callable[..., Any]]]:
    """The optimizer, whose peak rate is in its state, and the step for each batch of a cycle."""
    course = optax.warmup_cosine_decay_schedule(0, 1, max(count // 20, 1), count + 1)
    optimizer: Any = optax.inject_hyperparams(lambda peak: optimizer_for(rank, lambda step: peak * course(step)))(1e-3)
    usual, first = (jit(step_of(model, optimizer, bases=bases), donate_argnums=0) for bases in (False, True))
    return optimizer, [usual if rank is None else first] + [usual] * (CYCLE - 1)


_losses = jit(losses, static_argnums=0)


def _perplexity(model: Decoder, params: Any, text: np.ndarray) -> float:
    each = [_losses(model, params, batch) for batch in text.reshape(-1, BATCH, TOKENS + 1)]
    return math.exp(min(np.nan_to_num(np.mean(each), nan=np.inf), 700))


def _costs(arms: dict[str, tuple[Decoder, int | None]], batch: np.ndarray) -> dict[str, Any]:
    """The times of steps in turns, and the memory that XLA plans for the step that needs the most."""
    costs, cycles = {}, []
    for name, (model, rank) in arms.items():
        optimizer, params = optimizer_for(rank, 1e-3), model.first_params(jax.random.key(0), rank)
        trained = params, optimizer.init(params)
        kinds = (False, True) if rank else (False,)
        steps = [
            jax.jit(step_of(model, optimizer, bases=b), donate_argnums=0).lower(trained, batch).compile() for b in kinds
        ]
        memory: Any = steps[-1].memory_analysis()
        costs[name] = {"held": memory.argument_size_in_bytes, "temporary": memory.temp_size_in_bytes}
        cycles.append(functools.partial(_cycle, [steps[-1]] + [steps[0]] * (CYCLE - 1), [trained], batch))
    times = 1000 * in_turns(cycles, 8)[:, 1:] / CYCLE
    return {
        name: own | {"milliseconds": ms.round(2).tolist()} for (name, own), ms in zip(costs.items(), times, strict=True)
    }


def _cycle(steps: Sequence[Callable[..., Any]], trained: list[Any], batch: np.ndarray) -> None:
    for step in steps:
        trained[0] = step(trained[0], batch)
    jax.block_until_ready(trained)


if __name__ == "__main__":
    main()
