"""Searches for the settings of private training on SST-2, on held-out training sentences.

    python -m experiments.fedsvd.search --data SST-2/ --out runs/fedsvd/search

A study fixes the adapters and the shape of the rounds. It then multiplies or divides the adapters' scale, the rate and
the clip by 3, one at a time, while that helps. Those three are traced, so a study compiles once.
"""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import optax

from experiments.fedsvd import tuning_split
from experiments.harness.arguments import chosen_studies, count, parsed, script_parser
from experiments.harness.logbook import Logbook
from experiments.harness.runs import Options
from experiments.harness.tables import percentages, write_table
from robustlr import privacy
from robustlr._compile import jit
from robustlr.federated import Message
from robustlr.simulation import FederateConfig, Meter, make_plan

HEADER = ["Study", "Trials", "Alpha / rank", "Rate", "Clip", "Held-out sentences %"]
_COMMON: Options = {"epsilon": 6, "clients": 6, "public_labels": True, "rank": 8}
_QV, _ALL = {"targets": "query|value"}, {"targets": "query|key|value|output|up|down"}
_FIVE_STEPS: Options = {"rounds": 60, "per_round": 3, "local_steps": 5, "batch_size": 128}
_ONE_STEP: Options = {"rounds": 100, "per_round": 6, "local_steps": 1, "batch_size": 192}
_LARGE = _ONE_STEP | {"batch_size": 768}
_STUDIES = {
    "five-steps": _FIVE_STEPS | _QV,
    "five-steps-all": _FIVE_STEPS | _ALL,
    "one-step-all": _ONE_STEP | _ALL,
    "short-all": _ONE_STEP | _ALL | {"rounds": 60, "batch_size": 128, "precision": "bfloat16"},
    "large": _LARGE | _QV,
    "large-all": _LARGE | _ALL,
    "large-all-32": _LARGE | _ALL | {"rank": 32},
}
_SMOKE: Options = {"rounds": 2, "per_round": 1, "local_steps": 1, "batch_size": 4, "max_tokens": 8}
SCALES: dict[str, dict[str, Options]] = {"smoke": {"smoke": _SMOKE}, "cpu": _STUDIES, "paper": _STUDIES}

Point = tuple[int, ...]  # The powers of 3 in the scale, the step (rate times clip) and the clip.


def settings_at(point: Point) -> tuple[float, float, float]:
    """The adapters' scale, the rate and the clip."""
    scale, step, clip = (3.0**power for power in point)
    return scale, 1.5 * step / clip, clip


def climb(accuracy: Callable[[Point], float], start: Point, trials: int) -> None:
    """Tries neighbours along each axis in turn, until none is better or `trials` are spent."""
    seen, best, before = {start: accuracy(start)}, start, None
    while best != before:
        before = best
        for axis, direction in ((axis, direction) for axis in range(len(start)) for direction in (1, -1)):
            while (point := tuple(np.add(best, direction * np.eye(len(start), dtype=int)[axis]).tolist())) not in seen:
                if len(seen) == trials:
                    return
                seen[point] = accuracy(point)
                best = max(best, point, key=seen.__getitem__)


def trainer(given: FederateConfig) -> Callable[[float, float, float], float]:
    """A function of the three settings, which gives the mean accuracy of the last tenth of the rounds."""
    plan = make_plan(given)
    config, federation, learner, longest = plan.config, plan.federation, plan.learner, max(plan.sizes)
    assert plan.ledger is not None
    microbatch, lengths = learner.batching(plan.arrays["train"])
    held = jax.device_put((plan.params, plan.arrays["train"], lengths))
    rows = [jax.device_put(np.pad(own, (0, longest - len(own)), constant_values=-1)) for own in plan.clients]

    def scaled(params: Any, scale: jax.Array) -> Any:
        return jax.tree.map_with_path(lambda path, x: x * scale if getattr(path[-1], "name", "") == "B" else x, params)

    @jit
    def client(held: Any, seed: int, message: Message, rows: jax.Array, terms: jax.Array) -> Any:
        (params, data, lengths), (sample_rate, noise, scale, rate, clip) = held, terms
        batches = {"rows": rows, "sample_rate": sample_rate, "microbatch": microbatch, "lengths": lengths}
        gradient = functools.partial(privacy.gradient, data=data, clip=clip, noise_multiplier=noise, **batches)

        def loss(params: Any, example: Any, key: jax.Array) -> jax.Array:
            return learner.loss(scaled(params, scale), example, key)

        training = loss, gradient, optax.sgd(rate)
        return federation.client_step(jax.random.key(seed), params, message, *training, steps=config.local_steps)[0]

    def accuracy(message: Message, scale: float) -> float:
        arrays = {path: x * scale if path.endswith("/B") else x for path, x in message.arrays.items()}
        return meter(Message(arrays, message.round), "validation")[1] or 0.0

    meter, server, key, accounts = Meter(plan), jit(federation.server_step), plan.key("server"), plan.ledger.accounts

    def train(scale: float, rate: float, clip: float) -> float:
        message, measured = plan.first, []
        for index, chosen in enumerate(plan.schedule.tolist()):
            own, updates = (scale, rate * (1 - index / config.rounds), clip), []
            for i in chosen:
                terms = np.array([accounts[i].sample_rate, accounts[i].noise_multiplier, *own], np.float32)
                updates.append(client(held, index * len(rows) + i, message, rows[i], terms))
            message = server(key, held[0], message, updates, np.array(plan.sizes, np.float32)[chosen])
            if index + 1 > 0.9 * config.rounds:
                measured.append(accuracy(message, scale))
        return float(np.mean(measured))

    return train


def main(argv: Sequence[str] | None = None) -> None:
    parser = script_parser(__doc__, SCALES, "runs/fedsvd/search")
    parser.add_argument("--data", required=True, help="SST-2")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--studies", nargs="+")
    parser.add_argument("--trials", type=count, default=12, help="the most for one study")
    with parsed(parser, argv) as arguments:
        studies = chosen_studies(SCALES[arguments.scale], arguments.studies)
        data, table = tuning_split.write(arguments.data, arguments.out / "tuning"), []
    for name, options in studies.items():
        logbook = Logbook(arguments.out / f"{name}.json", _COMMON | options, ["jax"])
        config = FederateConfig(data=(data,), model=arguments.model, **_COMMON | options)
        _search(logbook, config, arguments.trials)
        point, best = max(logbook.results.items(), key=lambda trial: trial[1])
        settings = (f"{value:.3g}" for value in settings_at(json.loads(point)))
        table.append([name, str(len(logbook.results)), *settings, percentages([best])])
    print(write_table(arguments.out / "search", HEADER, table))


def _search(logbook: Logbook, config: FederateConfig, trials: int) -> None:
    prepared = functools.cache(lambda: trainer(config))
    climb(lambda p: logbook.recorded(json.dumps(p), lambda: prepared()(*settings_at(p))), (0, 0, 0), trials)


if __name__ == "__main__":
    main()
